"""Two requests share an answer only if nothing that can change the answer differs."""

import asyncio

import pytest

from resay.testing import Http, ScriptedProvider
from tests.support.bodies import (
    CONVERSATIONAL,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    ask,
    completion,
    function_call,
    outcomes,
    tool,
    with_first_ids,
    with_tool,
)


def image(url):
    return ask([{"type": "image_url", "image_url": {"url": url}}])


def schema(*names):
    described = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    return {"type": "json_schema", "json_schema": {"name": "out", "schema": described}}


NAMED = {"type": "function", "function": {"name": "get_tide"}}
DISTINCT = {
    "tools": [
        with_tool(),
        ask(tools=[tool("get_wind")]),
        ask(tools=[tool(description="The next low tide")]),
        ask(),
    ],
    "tool_choice": [with_tool(tool_choice=choice) for choice in ("required", "none", NAMED)],
    "sampling": [ask(), ask(seed=1), ask(seed=2), ask(stop="x"), ask(temperature=1)],
    "unknown field": [ask(), ask(invented_next_year=1), ask(invented_next_year=2)],
    "images": [image("data:image/png;base64,AAEC"), image("data:image/png;base64,AAED")],
}


@pytest.mark.parametrize("bodies", DISTINCT.values(), ids=DISTINCT)
async def test_each_variant_has_its_own_answer(client, provider, bodies):
    first = [await client.request(body) for body in bodies]
    second = [await client.request(body) for body in bodies]
    assert provider.calls == len(bodies)
    assert [result.body["id"] for result in second] == [result.body["id"] for result in first]
    assert [asked.body for asked in provider.requests] == bodies


@pytest.mark.parametrize("api", [*CONVERSATIONAL, EMBEDDINGS])
async def test_a_hit_equals_its_miss(client, provider, api):
    miss, hit = [await client.request(ask(api=api), api=api) for _ in range(2)]
    assert outcomes([miss, hit]) == ["miss", "hit"]
    assert with_first_ids(hit.body) == miss.body
    assert (hit.usage, hit.cache.key) == (miss.usage, miss.cache.key)
    assert miss.usage.input_tokens == 20
    assert miss.usage.cost_usd > 0
    assert provider.calls == 1


async def test_a_beta_header_is_sent_on_and_counts(client, provider):
    for headers in ({}, {"Anthropic-Beta": "new-thing"}, {"anthropic-version": "2026-10-21"}):
        await client.request(ask(api=MESSAGES), api=MESSAGES, headers=headers)
    sent = [
        (r.headers["anthropic-version"], r.headers.get("anthropic-beta")) for r in provider.requests
    ]
    assert sent == [("2023-06-01", None), ("2023-06-01", "new-thing"), ("2026-10-21", None)]


async def test_the_base_url_counts_and_the_api_key_does_not(lab, monkeypatch):
    client, other = await lab.client(), await lab.stack.enter_async_context(ScriptedProvider())
    results = []
    for server, key in ((lab.provider, "key-one"), (other, "key-one"), (other, "key-two")):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        worker = await lab.worker(RESAY_OPENAI_BASE_URL=server.openai_url)
        results.append(await client.request(ask()))
        await worker.stop()
    assert outcomes(results) == ["miss", "miss", "hit"]
    assert other.requests[0].headers["authorization"] == "Bearer key-one"


async def test_namespaces_share_nothing(client, provider):
    in_turn = [await client.request(ask(), namespace=name) for name in "ab"]
    provider.hold()
    at_once = asyncio.gather(*(client.request(ask("both"), namespace=name) for name in "ab"))
    await provider.wait_for_calls(4)
    provider.release()
    assert outcomes(in_turn + await at_once) == ["miss"] * 4


async def test_a_remote_image_is_keyed_by_its_url_and_never_fetched(client):
    fetched = []
    async with await asyncio.start_server(lambda *_: fetched.append(1), "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        images = [image(f"{url}/{name}.png") for name in "aab"]
        results = [await client.request(each, cache={"ttl_s": 60}) for each in images]
    assert (outcomes(results), fetched) == (["miss", "hit", "miss"], [])


def calling(arguments, name="get_tide"):
    return completion({"tool_calls": [function_call(name, arguments, id="c")]}, "tool_calls")


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"error": {"message": "no such thing", "code": 400}}, "provider_rejected"),
        (b"<html>", "provider_error"),
        (completion({"content": ""}), "empty"),
        (completion({"content": "Well"}, "content_filter"), "filtered"),
        (calling('{"port":'), "bad_arguments"),
        (calling("{}", "rm_rf"), "unknown_tool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_is_not_stored_and_says_why(client, provider, bad, reason):
    provider.then(Http(bad))
    results = [await client.request(with_tool(), check=False) for _ in range(3)]
    assert results[0].cache.reason == reason
    assert outcomes(results) == ["miss", "miss", "hit"]


async def test_a_hit_keeps_every_field_but_the_ids(client, provider):
    calls = [
        function_call(id="call_a", extra_content={"signature": "s"}),
        function_call(id="call_b"),
    ]
    usage = {"prompt_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    message = {"content": None, "reasoning_content": "Hm.", "tool_calls": calls}
    answer = completion(message, "tool_calls", usage=usage, invented=[1.5, None, 2**70])
    provider.then(Http(answer))
    for result in [await client.request(with_tool()) for _ in range(2)]:
        returned = result.body["choices"][0]["message"]["tool_calls"]
        assert [call["id"] for call in returned] == list(result.tool_calls)
        returned[0]["id"], returned[1]["id"] = "call_a", "call_b"
        assert result.body == answer
    assert provider.calls == 1


async def test_a_hit_echoes_its_own_caller(client):
    callers = [{"user": "ann", "metadata": {"n": "1"}}, {"user": "bob", "metadata": {"n": "2"}}, {}]
    results = [await client.request(ask(api=RESPONSES, **who), api=RESPONSES) for who in callers]
    assert outcomes(results) == ["miss", "hit", "hit"]
    shown = [(result.body["user"], result.body["metadata"]) for result in results]
    assert shown == [("ann", {"n": "1"}), ("bob", {"n": "2"}), (None, {})]


async def test_each_sample_replays_its_own_answer(client, provider):
    ids = [(await client.request(ask(), cache={"sample": n})).body["id"] for n in (0, 1, 2) * 2]
    assert ids[:3] == ids[3:]
    assert len(set(ids)) == provider.calls == 3


async def test_the_order_of_schema_properties_counts_and_reaches_the_provider(client, provider):
    orders = [["why", "verdict"], ["verdict", "why"]]
    for names in orders:
        await client.request(ask(response_format=schema(*names)))
    sent = [each.body["response_format"]["json_schema"]["schema"] for each in provider.requests]
    assert [list(each["properties"]) for each in sent] == orders


async def test_the_provider_gets_the_body_as_written(client, provider):
    body = ask(temperature=1.0, stop="END", user="ann", tools=[tool("b"), tool("a")], seed=None)
    await client.request(body)
    assert repr(provider.requests[0].body) == repr(body)
