// Runs generateText in several ways, and prints what resay did for each. Sits beside the example.
import { generateText, jsonSchema, Output, stepCountIs, tool } from "ai";
import { connect } from "./resay.js";

const schema = (name) =>
  jsonSchema({ type: "object", properties: { [name]: { type: "string" } }, required: [name] });
const make = (parameter = "port", execute = () => "14:10") =>
  tool({ description: "The next high tide", inputSchema: schema(parameter), execute });
const tools = { get_tide: make() };
const png = Uint8Array.from([0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a]);
const image = { type: "file", data: png, mediaType: "image/png" };

const calls = {
  plain: {},
  tool: { tools },
  closure: { tools: { get_tide: make("port", () => "another") } },
  name: { tools: { get_wind: make() } },
  schema: { tools: { get_tide: make("harbour") } },
  two: { tools: { get_tide: make(), get_wind: make() } },
  reordered: { tools: { get_wind: make(), get_tide: make() } },
  seed: { seed: 1 },
  stopSequences: { stopSequences: ["END"] },
  maxOutputTokens: { maxOutputTokens: 50 },
  toolChoice: { tools, toolChoice: "required" },
  responseFormat: { output: Output.object({ schema: schema("port") }) },
  image: { prompt: [{ role: "user", content: [image] }] },
  failing: {
    prompt: "fail",
    tools: { get_tide: make("port", () => Promise.reject(new Error("no tide"))) },
    stopWhen: stepCountIs(2),
  },
  refused: { providerOptions: { anthropic: { effort: "low" } } },
};

const resay = await connect();
const seen = {};
for (const [name, options] of Object.entries(calls)) {
  try {
    const result = await generateText({ model: resay.model("gpt-4o-mini"), prompt: "ping", ...options });
    const { providerMetadata, text, usage } = result.steps.at(-1);
    const output = options.output && result.output;
    seen[name] = { ...providerMetadata.resay, text, output, tokens: usage.totalTokens };
  } catch (error) {
    seen[name] = { error: error.message };
  }
}
await resay.close();
console.log(JSON.stringify(seen));
