"""Tool loops on the official SDKs."""

import json

from anthropic import AsyncAnthropic, beta_async_tool
from openai import AsyncOpenAI

from tests.acceptance.agents.job import CLAUDE, GPT, QUESTION, REASONER, SYSTEM
from tests.support.bodies import MESSAGES, RESPONSES, tool

ASKED = {"role": "user", "content": QUESTION}
THINKING = {"model": CLAUDE, "max_tokens": 2048, "system": SYSTEM, "thinking": {"type": "adaptive"}}


async def answer(resource, final, stream, **body):
    """From `create`, or from the stream helper's method `final`."""
    if not stream:
        return await resource.create(**body)
    async with resource.stream(**body) as events:
        return await getattr(events, final)()


async def chat(job, stream=False):
    messages = [ASKED]
    async with AsyncOpenAI(**job.openai) as sdk:
        while True:
            body = {"model": GPT, "messages": messages, "tools": [tool()]}
            whole = await answer(sdk.chat.completions, "get_final_completion", stream, **body)
            messages.append(said := whole.choices[0].message)
            if not said.tool_calls:
                return said.content
            for call in said.tool_calls:
                output = await job.tool(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


async def responses(job, stream=False, chained=False):
    body = {"model": REASONER, "reasoning": {"effort": "low"}, "input": [ASKED]}
    body["tools"] = [tool(api=RESPONSES)]
    async with AsyncOpenAI(**job.openai) as sdk:
        while True:
            said = await answer(sdk.responses, "get_final_response", stream, **body)
            results = [await _output(job, c) for c in said.output if c.type == "function_call"]
            if not results:
                return said.output_text
            if chained:
                body |= {"previous_response_id": said.id, "input": results}
            else:
                body["input"] += said.output + results


async def _output(job, call):
    output = await job.tool(**json.loads(call.arguments))
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


async def messages(job, stream=False):
    body = {**THINKING, "tools": [tool(api=MESSAGES)], "messages": [ASKED]}
    async with AsyncAnthropic(**job.anthropic) as sdk:
        while True:
            said = await answer(sdk.messages, "get_final_message", stream, **body)
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": await job.tool(**b.input)}
                for b in said.content
                if b.type == "tool_use"
            ]
            if not results:
                return said.content[-1].text
            body["messages"] += [
                {"role": "assistant", "content": said.content},
                {"role": "user", "content": results},
            ]


async def tool_runner(job, stream=False):
    async with AsyncAnthropic(**job.anthropic) as sdk:
        tools = [beta_async_tool(job.tool)]
        runner = sdk.beta.messages.tool_runner(
            **THINKING, tools=tools, messages=[ASKED], stream=stream
        )
        return (await runner.until_done()).content[-1].text
