"""An agent that runs unchanged under `resay run`: LlamaIndex."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI


def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


async def ask(llm):
    return await FunctionAgent(llm=llm, tools=[get_tide]).run("When is high tide in Brest?")


print(asyncio.run(ask(OpenAI(model="gpt-4o-mini"))))
