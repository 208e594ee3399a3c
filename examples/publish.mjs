// Publishes a request to the queue with amqplib, and prints its answer.

import amqp from "amqplib";

const url = process.env.RESAY_AMQP_URL ?? "amqp://127.0.0.1";
const body = { model: "gpt-4o-mini", messages: [{ role: "user", content: "ping" }] };

const connection = await amqp.connect(url);
const channel = await connection.createConfirmChannel();
const { queue: replyTo } = await channel.assertQueue("", { exclusive: true });
const request = Buffer.from(JSON.stringify({ id: "job-43", body }));
const userId = new URL(url).username || "guest";
channel.publish("resay.inbox", "requests", request, { replyTo, userId });
await channel.waitForConfirms();
const result = await new Promise((done) => channel.consume(replyTo, done, { noAck: true }));
console.log(JSON.parse(result.content).body.choices[0].message.content);
await connection.close();
