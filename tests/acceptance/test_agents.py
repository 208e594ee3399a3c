"""Unchanged agents replay with no call, and may then diverge, whatever ids the provider gives."""

import json
from functools import partial

import httpx2
import pytest
from agents import OpenAIChatCompletionsModel
from llama_index.llms.openai import OpenAIResponses
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

from resay.cli.servers import free_port
from resay.client.transport import AsyncTransport
from resay.testing.model import random_id
from tests.acceptance.agents import on_frameworks as frameworks
from tests.acceptance.agents import on_sdks as sdks
from tests.acceptance.agents.job import QUESTION, SYSTEM, Job, script
from tests.support.lab import run_program

TIDES = {"Brest": "14:10", "Cork": "15:20", "Oban": "16:30"}
IDS = {
    "random": random_id,
    "repeated": lambda prefix, position: f"{prefix}{position}",
    "empty": lambda prefix, position: "",
}

STREAM_OR_NOT = {
    "openai chat": sdks.chat,
    "openai responses": sdks.responses,
    "anthropic": sdks.messages,
    "anthropic tool_runner": sdks.tool_runner,
    "pydantic-ai responses": partial(frameworks.pydantic_openai, kind=OpenAIResponsesModel),
    "pydantic-ai chat": partial(frameworks.pydantic_openai, kind=OpenAIChatModel),
    "pydantic-ai anthropic": frameworks.pydantic_anthropic,
    "openai-agents responses": frameworks.openai_agents,
    "openai-agents chat": partial(frameworks.openai_agents, kind=OpenAIChatCompletionsModel),
}
TAKE_A_TRANSPORT = {
    "langchain chat": frameworks.langchain_openai,
    "langchain responses": partial(frameworks.langchain_openai, use_responses_api=True),
    "langchain anthropic": frameworks.langchain_anthropic,
    "llamaindex chat": frameworks.llama_index,
    "llamaindex responses": partial(frameworks.llama_index, kind=OpenAIResponses),
}
# These send only their results, and leave the calls at the provider.
CHAINED = {
    "openai": partial(sdks.responses, chained=True),
    "langchain": partial(frameworks.langchain_openai, use_previous_response_id=True),
    "openai-agents": partial(frameworks.openai_agents, auto_previous_response_id=True),
}

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # LlamaIndex
plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(params=IDS, autouse=True)
def ids(request, provider):
    provider.script, provider.make_id = script, IDS[request.param]
    return request.param


async def calls_of_three_runs(provider, agent, url, http=None):
    """A first run, the same with its tools finishing in another order, and one that diverges."""
    counts = []
    for tides, slow in [(TIDES, "Oban"), (TIDES, "Brest"), (TIDES | {"Cork": "never"}, "Oban")]:
        before = provider.calls
        text = await agent(Job(url, tides, slow, http))
        assert text == "; ".join(f"{port} {time}" for port, time in tides.items())
        counts.append(provider.calls - before)
    return counts


@plain_and_streamed
@pytest.mark.parametrize("name", STREAM_OR_NOT)
async def test_an_agent_replays(gateway, provider, name, stream):
    agent = partial(STREAM_OR_NOT[name], stream=stream)
    assert await calls_of_three_runs(provider, agent, gateway.url) == [3, 0, 1]


@plain_and_streamed
@pytest.mark.parametrize("name", TAKE_A_TRANSPORT)
async def test_langchain_and_llamaindex_replay(gateway, provider, name, stream):
    agent = partial(TAKE_A_TRANSPORT[name], streaming=stream)
    assert await calls_of_three_runs(provider, agent, gateway.url) == [3, 0, 1]


@plain_and_streamed
@pytest.mark.parametrize("name", TAKE_A_TRANSPORT)
async def test_they_replay_through_the_transport_too(lab, worker, provider, name, stream):
    agent = partial(TAKE_A_TRANSPORT[name], streaming=stream)
    transport = AsyncTransport(lab.env["RESAY_AMQP_URL"], prefix=lab.prefix)
    async with httpx2.AsyncClient(transport=transport) as http:
        nowhere = f"http://127.0.0.1:{free_port()}"
        assert await calls_of_three_runs(provider, agent, nowhere, http) == [3, 0, 1]


@pytest.mark.parametrize("name", CHAINED)
async def test_an_agent_on_previous_response_id_replays(gateway, provider, name, ids):
    # Two results with one id cannot be told apart, so that step is never stored.
    expected = [3, 2, 2] if ids == "empty" else [3, 0, 1]
    assert await calls_of_three_runs(provider, CHAINED[name], gateway.url) == expected


@plain_and_streamed
@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
async def test_a_vercel_agent_replays(gateway, provider, node_env, agent_project, api, stream):
    async def agent(job):
        given = job._asdict() | {"api": api, "stream": stream, "system": SYSTEM, "prompt": QUESTION}
        ran = await run_program(
            "node", "vercel.mjs", json.dumps(given), env=node_env, cwd=agent_project
        )
        assert ran.code == 0, ran.err
        return ran.out.strip()

    assert await calls_of_three_runs(provider, agent, gateway.url) == [3, 0, 1]
    if api == "responses":
        assert "item_reference" in {
            item.get("type") for item in provider.requests[-1].body["input"]
        }
