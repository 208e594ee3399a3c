// generateText with a tool, over AMQP. Run it twice: the second time, every step is a hit.
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";
import { connect } from "./resay.js";

const get_tide = tool({
  description: "The time of the next high tide at a port.",
  inputSchema: z.object({ port: z.string() }),
  execute: async ({ port }) => ({ port, high: "14:10" }),
});

const resay = await connect();
try {
  const { text, steps } = await generateText({
    model: resay.model("gpt-4o-mini"),
    prompt: "When is high tide at Brest?",
    tools: { get_tide },
    stopWhen: stepCountIs(5),
  });
  for (const { providerMetadata, toolCalls } of steps) {
    console.log(providerMetadata.resay.outcome, ...toolCalls.map((call) => call.toolCallId));
  }
  console.log(text);
} finally {
  await resay.close();
}
