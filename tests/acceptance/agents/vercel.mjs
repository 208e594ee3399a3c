// The job of job.py on the Vercel AI SDK. Its one argument is the job, as JSON.
import { setTimeout } from "node:timers/promises";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { url, tides, slow, api, stream, system, prompt } = JSON.parse(process.argv[2]);
const server = { baseURL: `${url}/v1`, apiKey: "unused" };
const models = {
  responses: createOpenAI(server)("gpt-5-mini"),
  chat: createOpenAI(server).chat("gpt-4o-mini"),
  messages: createAnthropic(server)("claude-sonnet-5-5"),
};

const get_tide = tool({
  description: "The next high tide in a port.",
  inputSchema: z.object({ port: z.string() }),
  execute: ({ port }) => setTimeout(port === slow ? 20 : 0, `${port} ${tides[port]}`),
});

const result = await (stream ? streamText : generateText)({
  model: models[api],
  system,
  prompt,
  tools: { get_tide },
  stopWhen: stepCountIs(5),
  providerOptions: {
    openai: api === "responses" ? { reasoningEffort: "low" } : {},
    anthropic: { thinking: { type: "adaptive" } },
  },
  onError: ({ error }) => {
    throw error;
  },
});
console.log(await result.text);
