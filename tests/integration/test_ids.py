"""Two different tool calls never share an id, and the provider gets its own back."""

import json
import secrets

import pytest

from resay.testing import Http, Say
from tests.support.bodies import (
    CONVERSATIONAL,
    MESSAGES,
    all_ids,
    ask,
    completion,
    continued,
    function_call,
    outcomes,
    tool,
    tool_loop,
    with_tool,
)

TIDE = ("get_tide", {"port": "Brest"})


def steps(count, width=1):
    """A script that calls the tool on `count` turns, `width` times each, and then answers."""
    return lambda asked: (
        Say(calls=[TIDE] * width) if len(asked.results) < count * width else Say("Done")
    )


def no_id(_prefix, _position):
    return None


async def test_calls_with_an_empty_a_null_and_no_id_get_three_ids(client, provider):
    calls = [function_call(id=""), function_call(id=None), function_call()]
    provider.then(Http(completion({"tool_calls": calls}, "tool_calls")))
    result = await client.request(with_tool())
    assert [call.index for call in result.tool_calls.values()] == [0, 1, 2]
    assert (await client.request(continued(with_tool(), result))).status == "ok"


@pytest.mark.parametrize("run", [None, {"id": "r", "turn": "t", "attempt": 1}])
async def test_equal_calls_in_several_choices_are_all_distinct(client, provider, run):
    provider.script, provider.make_id = steps(1, width=2), no_id
    result = await client.request(with_tool(n=2), run=run)
    assert [call.index for call in result.tool_calls.values()] == [0, 1, 2, 3]


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_a_provider_that_says_call_0_on_five_turns(client, provider, api):
    provider.script, provider.make_id = steps(5), lambda *_: "call_0"
    assert len(set(all_ids(await tool_loop(client, with_tool(api=api), api)))) == 5


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_a_four_step_loop_replays_whatever_the_order_of_its_results(client, provider, api):
    provider.script = steps(3, width=2)
    output = lambda call: f"result {call.index}"  # noqa: E731
    first = await tool_loop(client, with_tool(api=api), api, output=output)
    second = await tool_loop(client, with_tool(api=api), api, output=output, reverse=True)
    assert (outcomes(first), outcomes(second), provider.calls) == (["miss"] * 4, ["hit"] * 4, 4)
    assert len(set(all_ids(first + second))) == 12


async def test_a_conversation_of_40_messages_hits(client):
    turns = [{"role": ("assistant", "user")[n % 2], "content": str(n)} for n in range(40)]
    assert outcomes([await client.request(ask(messages=turns)) for _ in "12"]) == ["miss", "hit"]


@pytest.mark.parametrize("value", [print, b"bytes", {1, 2}, float("nan"), {1: "a"}])
async def test_a_value_that_is_not_json_raises(client, provider, value):
    with pytest.raises(TypeError, match=r"body\.tools\[0\]"):
        await client.request(ask(tools=[value]))
    assert provider.calls == 0


async def test_a_new_request_gets_new_ids_and_a_repeated_one_its_own(client, provider):
    first, other, again = [await client.request(with_tool(), id=id) for id in "aba"]
    assert list(again.tool_calls) == list(first.tool_calls) != list(other.tool_calls)
    assert provider.calls == 1


async def test_a_run_counts_attempts_into_path_ids(client, provider, worker):
    provider.script, provider.make_id = steps(3), no_id
    results = await tool_loop(client.run("run-7"), with_tool())
    assert all_ids(results) == [f"run-7/turn-1/attempt-{n}/get_tide/0" for n in (1, 2, 3)]
    await worker.until("resay_tool_call_ids_total", 3, form="path")


async def test_an_attempt_that_is_stuck_gives_warnings_and_no_collision(client, provider, worker):
    provider.script, provider.make_id = steps(3), no_id
    body, results, run = with_tool(), [], {"id": "r", "turn": "t", "attempt": 1}
    for number in range(3):
        results.append(await client.request(body, run=run, id=str(number)))
        body = continued(body, results[-1])
    assert len(set(all_ids(results))) == 3
    assert [len(result.warnings) for result in results] == [0, 1, 1]
    assert await worker.metric("resay_attempt_conflicts_total") == 2
    redelivered = await client.request(with_tool(), run=run, id="0")
    assert all_ids([redelivered]) == all_ids(results[:1]) == ["r/t/attempt-1/get_tide/0"]


async def test_path_segments_are_never_folded(client, provider):
    provider.make_id = no_id
    provider.script = lambda _: Say(calls=[("svc.get", {}), ("svc-get", {})])
    body = ask(tools=[tool("svc.get"), tool("svc-get")])
    runs = [{"id": id, "turn": turn, "attempt": 1} for id, turn in (("a/b", "c"), ("a", "b/c"))]
    assert all_ids([await client.request(body, run=run) for run in runs]) == [
        "a%2Fb/c/attempt-1/svc.get/0",
        "a%2Fb/c/attempt-1/svc-get/1",
        "a/b%2Fc/attempt-1/svc.get/0",
        "a/b%2Fc/attempt-1/svc-get/1",
    ]


async def test_a_path_that_is_too_long_gives_a_tagged_id_and_a_warning(client, provider):
    provider.make_id = no_id
    result = await client.run("r" * 300).request(with_tool())
    assert all_ids([result])[0].startswith("rn-")
    assert "255 bytes" in result.warnings[0]


@pytest.mark.parametrize("issued", ["Ab3dE6gH9", "functions.f:0", secrets.token_hex(300)], ids=len)
async def test_a_provider_gets_back_the_id_that_it_issued(client, provider, issued):
    provider.make_id = lambda *_: issued
    await tool_loop(client, with_tool())
    _, call, result = provider.requests[1].body["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] == issued


async def test_a_signature_on_a_call_survives_miss_hit_and_the_way_back(client, provider):
    signed = {"google": {"thought_signature": "c2ln"}}
    provider.then(Http(completion({"tool_calls": [function_call(id="", extra_content=signed)]})))
    for result in [await client.request(with_tool()) for _ in "12"]:
        assert result.body["choices"][0]["message"]["tool_calls"][0]["extra_content"] == signed
    await client.request(continued(with_tool(), result))
    assert provider.requests[1].body["messages"][1]["tool_calls"][0]["extra_content"] == signed


async def test_only_a_tool_use_blocks_own_id_changes(client, provider):
    content = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "tool_use", "id": "toolu_1", "name": "get_tide", "input": {"id": "toolu_1"}},
    ]
    provider.then(Http({"type": "message", "content": content, "stop_reason": "tool_use"}))
    result = await client.request(with_tool(api=MESSAGES), api=MESSAGES)
    [made] = result.tool_calls
    assert result.body["content"] == [content[0], content[1] | {"id": made}]
    assert made != "toolu_1"


async def test_a_run_that_diverges_after_hits_keeps_its_signed_thinking_valid(client, provider):
    provider.script = steps(3, width=2)
    body = with_tool(api=MESSAGES, thinking={"type": "adaptive"})
    await tool_loop(client, body, MESSAGES)
    outputs = iter(["14:10"] * 4 + ["the tide is late"] * 2)
    run_b = await tool_loop(client, body, MESSAGES, output=lambda _: next(outputs), reverse=True)
    assert outcomes(run_b) == ["hit", "hit", "hit", "miss"]
    assert "rt-" not in json.dumps(provider.requests[-1].body)
