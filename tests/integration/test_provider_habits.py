"""What real providers do that decides who may share an answer, and whether it is whole."""

import asyncio
import json

import pytest

from resay.testing import Events, Http, Say
from tests.support.bodies import (
    CHAT,
    CONVERSATIONAL,
    MESSAGES,
    PORT,
    RESPONSES,
    ask,
    completion,
    function_call,
    outcomes,
    text_of,
    with_tool,
)
from tests.support.stream_helpers import read

REASONING = {"reasoning": {"effort": "low"}}


def as_user(name, **more):
    return ask(api=RESPONSES, **more) | ({"safety_identifier": name} if name else {})


async def twice(client, body, api=CHAT):
    return [await client.request(body, api=api) for _ in range(2)]


@pytest.mark.parametrize("users", [("ann", "bob"), ("ann", None), (None, "bob")])
async def test_reasoning_is_shared_only_under_one_safety_identifier(client, provider, users):
    provider.then(Say("first"), Say("second"))
    bodies = [as_user(name, **REASONING) for name in users * 2]
    results = [await client.request(body, api=RESPONSES) for body in bodies]
    assert outcomes(results) == ["miss", "miss", "hit", "hit"]
    assert [text_of(result) for result in results] == ["first", "second"] * 2


async def test_an_answer_without_reasoning_is_shared_by_all_end_users(client):
    results = [await client.request(as_user(name), api=RESPONSES) for name in ("ann", "bob", None)]
    assert outcomes(results) == ["miss", "hit", "hit"]


async def test_twins_of_other_end_users_each_get_a_call_and_do_not_queue(worker, client, provider):
    second_round = asyncio.Barrier(3)

    async def script(asked):
        if provider.calls > 1:
            await second_round.wait()
        return Say(asked.body["safety_identifier"])

    provider.script, names = script, ["ann", "bob", "cy", "di"] * 2
    provider.hold()
    asking = (client.request(as_user(name, **REASONING), api=RESPONSES) for name in names)
    results = asyncio.gather(*asking)
    await worker.until("resay_held_requests", 7, state="waiting")
    await provider.wait_for_calls(1)
    provider.release()
    assert [text_of(result) for result in await results] == names
    assert provider.calls == 4


async def test_a_late_twin_joins_the_call_of_its_own_end_user(worker, client, provider):
    ends = {"ann": asyncio.Event(), "bob": asyncio.Event()}

    async def script(asked):
        await ends[name := asked.body["safety_identifier"]].wait()
        return Say(name)

    async def send(name, held):
        result = asyncio.create_task(client.request(as_user(name, **REASONING), api=RESPONSES))
        await worker.until("resay_held_requests", held)
        return result

    provider.script = script
    ann, bob = await send("ann", 1), await send("bob", 2)
    ends["ann"].set()
    await ann
    await provider.wait_for_calls(2)
    late = await send("bob", 2)
    ends["bob"].set()
    assert outcomes([await bob, await late]) == ["miss", "shared"]
    assert provider.calls == 2


async def test_nor_do_those_that_come_after_an_answer_for_no_end_user(client, provider):
    provider.script = lambda asked: Say(asked.body.get("safety_identifier", "nobody"))
    await client.request(as_user(None, **REASONING), api=RESPONSES)
    provider.hold()
    names = ["bob", "cy", "di"] * 2
    asking = (client.request(as_user(name, **REASONING), api=RESPONSES) for name in names)
    results = asyncio.gather(*asking)
    await provider.wait_for_calls(4)
    provider.release()
    assert [text_of(result) for result in await results] == names
    assert provider.calls == 4


async def test_an_end_users_answer_is_refreshed_exported_and_purged(lab, client, provider):
    ann, bob = as_user("ann", **REASONING), as_user("bob", **REASONING)
    provider.then(Say("old"), Say("bob's"), Say("new"))
    for body, mode in ((ann, "use"), (bob, "use"), (ann, "refresh")):
        key = (await client.request(body, api=RESPONSES, cache=mode)).cache.key
    assert (await lab.cli("export", "-o", "answers.jsonl")).code == 0
    assert (await lab.cli("purge", "--key", key, "--yes")).code == 0
    assert await lab.keys("answer") == []
    assert (await lab.cli("import", "answers.jsonl")).code == 0
    again = [await client.request(body, api=RESPONSES, cache="only") for body in (ann, bob)]
    assert [text_of(result) for result in again] == ["new", "bob's"]


@pytest.mark.parametrize(
    ("body", "member", "second"),
    [
        (with_tool(), "tool_choice", "miss"),
        (ask(logprobs=True), "top_logprobs", "miss"),
        (ask(), "tool_choice", "hit"),
        (ask(), "top_logprobs", "hit"),
    ],
)
async def test_null_differs_from_absent_where_vllm_acts_on_it(client, body, member, second):
    results = [await client.request(each) for each in (body | {member: None}, body)]
    assert outcomes(results) == ["miss", second]


@pytest.mark.parametrize("model", ["sonar", "groq/compound", "openai/gpt-4o:online"])
async def test_a_model_that_searches_is_bypassed_unless_a_lifetime_is_set(client, model):
    assert (await client.request(ask(model=model))).cache.reason == "provider_tools"
    timed = [await client.request(ask(model=model), cache={"ttl_s": 60}) for _ in range(2)]
    assert outcomes(timed) == ["miss", "hit"]


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "aborted"])
async def test_half_a_sentence_with_an_unknown_finish_reason_is_not_stored(
    client, provider, reason
):
    provider.then(Http(completion({"content": "The tide is"}, reason)))
    first, second = await twice(client, ask())
    assert first.cache.reason == "incomplete"
    assert second.cache.outcome == "miss"


async def test_a_block_that_is_closed_as_incomplete_is_not_content(client, provider, events_of):
    events = await events_of(MESSAGES, Say("Let me look.", [("get_tide", {"port": "Brest"})]))
    events[-3]["incomplete"] = True
    provider.then(Events(events))
    _, result = await read(client.stream(with_tool(api=MESSAGES), api=MESSAGES))
    assert result.cache.reason == "incomplete"
    assert result.tool_calls == {}
    assert [block["type"] for block in result.body["incomplete_content"]] == ["incomplete_tool_use"]
    assert (await client.request(with_tool(api=MESSAGES), api=MESSAGES)).cache.outcome == "miss"


def structured(api):
    form = {"type": "json_schema", "name": "port", "schema": PORT, "strict": True}
    members = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": form}},
        RESPONSES: {"text": {"format": form}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": PORT}}},
    }
    return ask(api=api) | members[api]


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_structured_output_is_stored_once_it_parses_and_fits(client, provider, api):
    fenced = f"```json\n{json.dumps({'port': 'Brest'})}\n```"
    provider.then(Say("Sorry, try later."), Say('{"port": 7}'), Say(fenced))
    results = [await client.request(structured(api), api=api) for _ in range(4)]
    assert [each.cache.reason for each in results] == ["bad_json", "schema_mismatch", None, None]
    assert outcomes(results) == ["miss", "miss", "miss", "hit"]


async def test_an_apology_in_place_of_a_json_object_is_not_stored(client, provider):
    provider.then(Say("Sorry, try later."))
    results = await twice(client, ask(response_format={"type": "json_object"}))
    assert outcomes(results) == ["miss", "miss"]


@pytest.mark.parametrize("function", [{"name": "now", "arguments": ""}, {"name": "now"}])
async def test_a_call_with_no_arguments_is_stored_if_its_tool_needs_none(
    client, provider, function
):
    call = {"id": "call_1", "type": "function", "function": function}
    provider.then(Http(completion({"tool_calls": [call]}, "tool_calls")))
    body = ask(tools=[{"type": "function", "function": {"name": "now"}}])
    assert outcomes(await twice(client, body)) == ["miss", "hit"]


async def test_a_tool_with_no_type_counts_as_offered(client, provider):
    call = function_call(arguments='{"port": "Brest"}', id="KikbB849t")
    provider.then(Http(completion({"tool_calls": [call]}, "tool_calls")))
    body = ask(tools=[{"function": {"name": "get_tide", "parameters": PORT}}])
    assert outcomes(await twice(client, body)) == ["miss", "hit"]
