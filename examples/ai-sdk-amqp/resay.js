// A language model for the AI SDK (6 or 7) that sends its call options to resay's queue.
import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { createRequire } from "node:module";
import amqp from "amqplib";

const { version } = createRequire(import.meta.url)("ai/package.json");

function bytesAsBase64(name, value) {
  return this[name] instanceof Uint8Array ? Buffer.from(this[name]).toString("base64") : value;
}

export async function connect({
  url = process.env.RESAY_AMQP_URL ?? "amqp://guest:guest@127.0.0.1/",
  prefix = process.env.RESAY_PREFIX ?? "resay",
  timeoutMs = 600_000,
} = {}) {
  const connection = await amqp.connect(url);
  const channel = await connection.createChannel();
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const replies = new EventEmitter();
  const onReply = ({ properties, content }) => replies.emit(properties.correlationId, content);
  await channel.consume(queue, onReply, { noAck: true });
  await channel.checkQueue(`${prefix}.requests`); // fails if no worker has ever started

  async function request(body, abortSignal) {
    const id = randomUUID();
    const signal = AbortSignal.any([AbortSignal.timeout(timeoutMs), abortSignal].filter(Boolean));
    const message = Buffer.from(JSON.stringify({ id, api: "ai-sdk", body }, bytesAsBase64));
    channel.sendToQueue(`${prefix}.requests`, message, { replyTo: queue, persistent: true });
    const result = JSON.parse((await once(replies, id, { signal }))[0]);
    if (result.error) throw new Error(`${result.error.code}: ${result.error.message}`);
    return result;
  }

  return {
    close: () => connection.close(),
    model: (modelId) => ({
      specificationVersion: version.startsWith("6.") ? "v3" : "v4",
      provider: "resay",
      modelId,
      supportedUrls: { "image/*": [/^https?:\/\//] },
      async doGenerate({ abortSignal, ...options }) {
        const { body, cache } = await request({ model: modelId, ...options }, abortSignal);
        return { ...body, providerMetadata: { ...body.providerMetadata, resay: cache } };
      },
      doStream: () => Promise.reject(new Error("To stream, point a provider at resay's gateway")),
    }),
  };
}
