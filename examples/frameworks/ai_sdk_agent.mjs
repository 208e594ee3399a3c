// An agent on the Vercel AI SDK, which runs unchanged under `resay run`.

import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const get_tide = tool({
  description: "The next high tide in a port.",
  inputSchema: z.object({ port: z.string() }),
  execute: async ({ port }) => `14:10 in ${port}`,
});

const models = [openai("gpt-4o-mini"), anthropic("claude-sonnet-5-5")];
for (const model of models) {
  const prompt = "When is high tide in Brest?";
  const result = await generateText({ model, prompt, tools: { get_tide }, stopWhen: stepCountIs(5) });
  console.log(result.text);
}

// resay's controls travel as headers.
const headers = { "x-resay-namespace": "evals", "x-resay-ttl": "3600" };
const stream = streamText({ model: models[0], prompt: "Hello", headers });
for await (const text of stream.textStream) process.stdout.write(text);
