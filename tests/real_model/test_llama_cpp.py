"""resay in front of llama.cpp, which speaks chat, Responses and Messages in its own ways."""

import re

import pytest

from resay.protocol.apis import APIS
from tests.support.bodies import (
    CHAT,
    CONVERSATIONAL,
    all_ids,
    ask,
    continued,
    outcomes,
    text_of,
)
from tests.support.lab import RESAY, run_program
from tests.support.stream_helpers import HELPERS

PORT = {"type": "string", "enum": ["Brest", "Oban"]}
PARAMETERS = {"type": "object", "properties": {"port": PORT}, "required": ["port"]}

pytestmark = pytest.mark.timeout(600)  # a busy CPU writes two tokens a second
each_api = pytest.mark.parametrize("api", CONVERSATIONAL)


def tide_question(api):
    tool = APIS[api].tool_definition("get_tide", "The next high tide", PARAMETERS)
    return ask("When is high tide in Brest? Use the tool.", api, model="smol", tools=[tool])


async def provider_calls(worker):
    return await worker.metric("resay_provider_duration_seconds_count")


@each_api
async def test_a_tool_conversation_replays_with_no_call(client, worker, api):
    async def converse():
        body = tide_question(api)
        first = await client.request(body, api=api, timeout=300)
        return [first, await client.request(continued(body, first), api=api, timeout=300)]

    paid, replayed = await converse(), await converse()
    (call,) = paid[0].tool_calls.values()
    assert (call.name, call.arguments) == ("get_tide", {"port": "Brest"})
    assert "14:10" in text_of(paid[1])
    # A Responses hit has ids of its own, which are the provider's with a tag.
    assert re.sub(r"ri-\w{13}", "", repr(replayed[1].body)) == repr(paid[1].body)
    assert outcomes(paid + replayed) == ["miss", "miss", "hit", "hit"]
    assert len(set(all_ids(paid + replayed))) == 2
    assert await provider_calls(worker) == 2


@each_api
async def test_streamed_text_is_the_same_on_a_miss_and_a_hit(gateway, worker, api):
    stop = {"stop": ["."]} if api == CHAT else {}  # its helper raises at the token limit
    body = ask("What is the capital of France?", api, model="smol", **stop)
    (text, miss), (text_again, hit) = [await HELPERS[api](gateway.url, body) for _ in range(2)]
    assert "Paris" in text
    assert text == text_again == APIS[api].text(miss) == APIS[api].text(hit)
    counts = [[each["usage"][name] for name in APIS[api].usage_fields] for each in (miss, hit)]
    assert counts[0] == counts[1]
    assert counts[0][1] > 0
    assert await provider_calls(worker) == 1


@each_api
async def test_a_streamed_call_has_a_new_id_on_the_hit(gateway, worker, api):
    body = tide_question(api)
    answers = [(await HELPERS[api](gateway.url, body))[1] for _ in range(2)]
    miss, hit = [call for answer in answers for call in APIS[api].calls(answer)]
    assert miss.arguments == hit.arguments == {"port": "Brest"}
    assert miss.provider_id != hit.provider_id
    assert await provider_calls(worker) == 1


async def test_the_demo_runs_on_a_real_server(lab, llama):
    command = [*RESAY, "demo", "--base-url", f"{llama}/v1", "--model", "smol"]
    ran = await run_program(*command, cwd=lab.folder, timeout=500)
    assert ran.code == 0, ran.err
    assert re.findall(r"provider calls: (\d+)", ran.out) == ["2", "0", "1", "1"], ran.out
    assert "100 tool calls with 100 different ids" in ran.out
