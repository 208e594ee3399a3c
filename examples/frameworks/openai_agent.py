"""An agent that runs unchanged under `resay run`: OpenAI SDK."""

import json

from openai import OpenAI

client = OpenAI()
port = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
tools = [{"type": "function", "name": "get_tide", "parameters": port}]
items = [{"role": "user", "content": "When is high tide in Brest?"}]

while True:
    response = client.responses.create(model="gpt-4o-mini", input=items, tools=tools)
    calls = [item for item in response.output if item.type == "function_call"]
    if not calls:
        break
    items += response.output
    for call in calls:
        tide = f"14:10 in {json.loads(call.arguments)['port']}"
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": tide})

print(response.output_text)

# resay's controls travel as headers.
hello = [{"role": "user", "content": "Hello"}]
controls = {"x-resay-namespace": "evals", "x-resay-sample": "0"}  # repeats share one answer
for _ in range(2):
    raw = client.chat.completions.with_raw_response.create(
        model="gpt-4o-mini", messages=hello, extra_headers=controls
    )
print(raw.headers["x-resay-cache"])  # hit
