"""Agents on the Python frameworks."""

import agents
import pydantic_ai
from anthropic import AsyncAnthropic
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI as LlamaIndexChat
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.acceptance.agents.job import CLAUDE, GPT, KEY, QUESTION, SYSTEM

THINKING = {"type": "adaptive"}


async def langgraph(job, model):
    graph = create_agent(model, [job.tool], system_prompt=SYSTEM)
    return (await graph.ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text


async def langchain_openai(job, **options):
    model = ChatOpenAI(model=GPT, **job.openai, http_async_client=job.http, **options)
    return await langgraph(job, model)


async def langchain_anthropic(job, **options):
    options |= {"thinking": THINKING, "max_tokens": 2048, "http_async_client": job.http}
    return await langgraph(job, ChatAnthropic(model=CLAUDE, **job.anthropic, **options))


async def llama_index(job, kind=LlamaIndexChat, streaming=True):
    llm = kind(model=GPT, api_base=f"{job.url}/v1", api_key=KEY, async_http_client=job.http)
    agent = FunctionAgent(llm=llm, tools=[job.tool], system_prompt=SYSTEM, streaming=streaming)
    return str(await agent.run(QUESTION))


async def pydantic_agent(job, model, stream):
    async def read(_context, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(model, instructions=SYSTEM, tools=[job.tool])
    return (await agent.run(QUESTION, event_stream_handler=read if stream else None)).output


async def pydantic_openai(job, kind, stream=False):
    async with AsyncOpenAI(**job.openai) as sdk:
        model = kind(GPT, provider=OpenAIProvider(openai_client=sdk))
        return await pydantic_agent(job, model, stream)


async def pydantic_anthropic(job, stream=False):
    async with AsyncAnthropic(**job.anthropic) as sdk:
        provider, settings = (
            AnthropicProvider(anthropic_client=sdk),
            {"anthropic_thinking": THINKING},
        )
        model = AnthropicModel(CLAUDE, provider=provider, settings=settings)
        return await pydantic_agent(job, model, stream)


async def openai_agents(job, kind=agents.OpenAIResponsesModel, stream=False, **options):
    async with AsyncOpenAI(**job.openai) as sdk:
        tools = [agents.function_tool(job.tool)]
        agent = agents.Agent(name="tides", instructions=SYSTEM, model=kind(GPT, sdk), tools=tools)
        if not stream:
            return (await agents.Runner.run(agent, QUESTION, **options)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output
