// Runs each published tool call once, however many runners get it. docs/how-to/tools.md has the recipe.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import amqp from "amqplib";
import { createClient } from "redis";

const { RESAY_AMQP_URL, RESAY_REDIS_URL, RESAY_PREFIX: prefix = "resay" } = process.env;
const LEASE_MS = 1000 * (process.env.RESAY_LEASE_S ?? 10);
const KEEP_MS = 7 * 86_400_000;

const tools = {
  async ship_order({ order }) {
    console.log(`shipping ${order}`);
    await sleep(500);
    return `Order ${order} is on its way.`;
  },
};

// KEYS: the outcome and the runner. ARGV: a token, the lease and the time to keep, in ms.
// The holder calls it again to renew its lease.
const CLAIM = `
if redis.call('EXISTS', KEYS[1]) == 1 then return 'done' end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local token, ends = unpack(redis.call('HMGET', KEYS[2], 'token', 'until'))
if token and token ~= ARGV[1] and tonumber(ends) > now then return 'busy' end
redis.call('HSET', KEYS[2], 'token', ARGV[1], 'until', string.format('%d', now + ARGV[2]))
redis.call('PEXPIRE', KEYS[2], ARGV[2] + ARGV[3])
return token and 'interrupted' or 'first'`;

const redis = createClient({ url: RESAY_REDIS_URL });
redis.on("error", (error) => console.error(`Redis: ${error.message}`));
await redis.connect();

// JavaScript would round a whole number above 2^53, such as an order's id.
const exact = (_name, value, { source }) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source)
    ? BigInt(source)
    : value;
const asWritten = (_name, value) => (typeof value === "bigint" ? JSON.rawJSON(`${value}`) : value);

const escape = (text) =>
  encodeURIComponent(text).replace(/[!'()*]/g, (c) => `%${c.charCodeAt().toString(16).toUpperCase()}`);

async function outcomeOf(call, turn) {
  try {
    if (turn === "interrupted") {
      throw new Error("the call was interrupted. It may or may not have had its effect");
    }
    return { content: await tools[call.name](call.arguments), is_error: false };
  } catch (error) {
    return { content: `Error: ${error.message}`, is_error: true };
  }
}

async function runOnce(call) {
  const place = `${escape(call.namespace)}:{${escape(call.tool_call_id)}}`;
  const keys = [`${prefix}:outcome:${place}`, `${prefix}:runner:${place}`];
  const terms = { keys, arguments: [randomUUID(), `${LEASE_MS}`, `${KEEP_MS}`] };
  let turn;
  while ((turn = await redis.eval(CLAIM, terms)) === "busy") await sleep(200);
  if (turn === "done") return;

  const renewing = setInterval(() => redis.eval(CLAIM, terms).catch(() => {}), LEASE_MS / 3);
  const outcome = await outcomeOf(call, turn).finally(() => clearInterval(renewing));
  const record = { version: 1, name: call.name, arguments: call.arguments, ...outcome };
  await redis.sendCommand(["SET", keys[0], JSON.stringify(record, asWritten), "NX", "PX", `${KEEP_MS}`]);
}

const channel = await (await amqp.connect(RESAY_AMQP_URL ?? "amqp://127.0.0.1")).createChannel();
await channel.prefetch(16);
await channel.assertExchange(`${prefix}.tool_calls`, "topic");
const { queue } = await channel.assertQueue(`${prefix}.orders`);
for (const name of Object.keys(tools)) await channel.bindQueue(queue, `${prefix}.tool_calls`, name);
await channel.consume(queue, async (message) => {
  await runOnce(JSON.parse(message.content.toString(), exact));
  channel.ack(message);
});
console.log("ready");
