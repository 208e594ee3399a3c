"""Our fresh ids do not hurt a program that works without them."""

import json
import re

import pytest

from resay.protocol.apis import APIS
from resay.testing import Http, Say
from tests.support.bodies import (
    CHAT,
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    ask,
    continued,
    outcomes,
    text_of,
    tool,
    with_tool,
)
from tests.support.stream_helpers import HELPERS, read

THINKING = {CHAT: {}, RESPONSES: {}, MESSAGES: {"thinking": {"type": "adaptive"}}}
REASONING = {"reasoning": {"effort": "low"}}


def reads_what_was_saved(asked):
    if not asked.results:
        return Say(calls=[("get_tide", {"port": "Brest"})])
    path = asked.results[0].split()[-1]
    if len(asked.results) == 1:
        return Say(f"I will read {path}", [("read", {"port": path})])
    return Say(f"{path} says {asked.results[1]}")


def streamed_text(events):
    """All that the deltas of any API say, text and arguments alike."""
    members = r'"(?:content|arguments|delta|text|partial_json)": "((?:[^"\\]|\\.)*)"'
    deltas = [each for each in events if "delta" in each.get("type", "delta")]
    return "".join(re.findall(members, json.dumps(deltas)))


async def agent(sender, api, *, stream):
    """Saves a result under its call's id, and then reads the path that the model gives."""
    body = ask(api=api, tools=[tool(api=api), tool("read", api=api)], **THINKING[api])
    results, files = [], {}
    for _ in range(3):
        if stream:
            events, result = await read(sender.stream(body, api=api))
            assert all(path in streamed_text(events) for path in files)
            assert "Qid-" not in streamed_text(events)
        else:
            result = await sender.request(body, api=api)
        results.append(result)
        if not files:
            files = {f"/results/{id}.txt": "14:10" for id in result.tool_calls}
            body = continued(body, result, lambda _, files=files: f"Saved at {next(iter(files))}")
        else:
            body = continued(body, result, lambda call, files=files: files[call.arguments["port"]])
    assert text_of(result) == f"{next(iter(files))} says 14:10"
    return results, next(iter(files))


@pytest.mark.parametrize("api", CONVERSATIONAL)
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("form", ["tagged", "path"])
async def test_a_run_that_quotes_its_ids_replays_with_its_own(client, provider, api, stream, form):
    provider.script = reads_what_was_saved
    if form == "path":
        provider.make_id = lambda *_: ""
    first, first_path = await agent(client.run(), api, stream=stream)
    second, second_path = await agent(client.run(), api, stream=stream)
    assert outcomes(first + second) == ["miss"] * 3 + ["hit"] * 3
    assert first_path != second_path


async def test_a_quoted_id_goes_as_it_is_where_the_provider_holds_the_history(client, provider):
    first = await client.request(with_tool(api=RESPONSES), api=RESPONSES)
    [id] = first.tool_calls
    output = {"type": "function_call_output", "call_id": id, "output": f"Saved at /{id}"}
    body = with_tool(api=RESPONSES, input=[output], previous_response_id=first.body["id"])
    assert id in text_of(await client.request(body, api=RESPONSES))


def ids_of(answer):
    return [answer["id"], *(item["id"] for item in answer["output"])]


async def answer_and_hits(client, body, count=1):
    return [await client.request(body, api=RESPONSES) for _ in range(1 + count)]


async def test_a_responses_hit_has_ids_of_its_own_that_keep_their_kinds(client):
    miss, *hits = await answer_and_hits(client, ask(api=RESPONSES, **REASONING), 2)
    assert len({id for each in (miss, *hits) for id in ids_of(each.body)}) == 9
    assert [id.partition("_")[0] for id in ids_of(hits[0].body)] == ["resp", "rs", "msg"]


async def test_a_request_that_is_sent_again_gets_the_ids_that_it_got(client):
    for id in ("the miss", "a hit"):
        once, again = [await client.request(ask(api=RESPONSES), api=RESPONSES, id=id) for _ in "12"]
        assert once.body == again.body


@pytest.mark.parametrize("how", ["items", "references", "previous_response_id"])
async def test_those_ids_are_restored_on_the_way_back(client, provider, how):
    def follow_up(result):
        question, items = ask("And then?")["messages"], result.body["output"]
        if how == "previous_response_id":
            return ask(api=RESPONSES, input=question, previous_response_id=result.body["id"])
        references = [{"type": "item_reference", "id": item["id"]} for item in items]
        return ask(api=RESPONSES, input=(items if how == "items" else references) + question)

    miss, hit = await answer_and_hits(client, ask(api=RESPONSES, **REASONING))
    results = [await client.request(follow_up(each), api=RESPONSES) for each in (hit, miss)]
    assert outcomes(results) == ["miss", "hit"]
    assert provider.requests[-1].body == follow_up(miss)


@pytest.mark.parametrize("order", [1, -1], ids=["the hit last", "the hit first"])
async def test_an_answer_and_its_hit_go_back_with_no_id_twice(client, provider, order):
    provider.then(Say("Let me look.", [("get_tide", {"port": "Brest"})]))
    body = with_tool(api=RESPONSES, **REASONING)
    for result in (await answer_and_hits(client, body))[::order]:
        body = continued(body, result)
    await client.request(body, api=RESPONSES)
    sent = provider.requests[-1].body["input"]
    ids = [item["id"] for item in sent if "id" in item]
    assert len(ids) == len(set(ids)) == 3
    assert [item.get("type") for item in sent].count("function_call") == 2
    assert [item.get("role") for item in sent].count("assistant") == 2


@pytest.mark.parametrize(("api", "given"), [(MESSAGES, "functions.f:0"), (RESPONSES, "a" * 65)])
async def test_an_id_is_not_restored_into_a_form_that_the_api_refuses(client, provider, api, given):
    provider.make_id = lambda *_: given
    from_chat = await client.request(with_tool())
    result = await client.request(body := with_tool(api=api), api=api)
    [ours], [call] = from_chat.tool_calls, APIS[api].calls(result.body)
    call.holder[call.field], result.tool_calls = ours, {ours: None}
    await client.request(continued(body, result), api=api)
    assert json.dumps(provider.requests[-1].body).count('"rs0000000"') == 2
    await client.request(continued(with_tool(), from_chat))
    assert provider.requests[-1].body["messages"][-1]["tool_call_id"] == given


async def test_items_that_a_provider_gave_one_id_replay_and_go_back_as_they_came(
    client, gateway, provider
):
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}] * 2
    part = {"type": "output_text", "text": "4", "annotations": []}
    output.append({"type": "message", "id": "msg_1", "role": "assistant", "content": [part]})
    provider.then(Http({"id": "resp_1", "status": "completed", "output": output}))
    _, hit = await answer_and_hits(client, body := ask(api=RESPONSES))
    assert (await HELPERS[RESPONSES](gateway.url, body))[0] == "4"
    await client.request(continued(body, hit), api=RESPONSES)
    assert provider.requests[-1].body["input"][1:] == output
