"""Gemini's own API, through the whole path."""

import asyncio
import json

import pytest

from resay.protocol.apis import APIS
from resay.testing import Events, Http, Say
from tests.support.bodies import GEMINI, all_ids, ask, continued, outcomes, tool_loop, with_tool

PORTS = ("Brest", "Oban")
IDS = {
    "none": lambda _prefix, _position: None,
    "repeated": lambda _prefix, _position: "same",
    "own": lambda _prefix, position: f"id.{position}",
}


def two_calls(asked):
    calls = [("get_tide", {"port": port}) for port in PORTS]
    return Say("; ".join(asked.results)) if asked.results else Say(calls=calls)


def answer(*parts, reason="STOP", **more):
    ending = {"finishReason": reason} if reason else {}
    return {"candidates": [{"content": {"parts": list(parts), "role": "model"}, **ending}], **more}


def events_in(reply):
    return [json.loads(line.removeprefix("data: ")) for line in reply.said.splitlines() if line]


def parts_in(events):
    return [event["candidates"][0]["content"]["parts"] for event in events]


@pytest.mark.parametrize("ids", IDS)
async def test_a_run_replays_with_new_ids_and_the_provider_gets_only_its_own(client, provider, ids):
    provider.script, provider.make_id = two_calls, IDS[ids]
    body, how = with_tool(api=GEMINI), {"output": lambda call: call.arguments["port"]}
    first = await tool_loop(client, body, GEMINI, reverse=True, **how)
    second = await tool_loop(client, body, GEMINI, **how)

    assert outcomes(first + second) == ["miss", "miss", "hit", "hit"]
    assert second[-1].text == "Brest; Oban"
    assert len(set(all_ids(first + second))) == 4
    _, said, results = provider.requests[-1].body["contents"]
    given = [IDS[ids]("", position) for position in range(2)]
    assert [part["functionCall"].get("id") for part in said["parts"]] == given
    assert [part["functionResponse"].get("id") for part in results["parts"]] == given


async def test_path_ids_and_quoted_ids_do_not_reach_the_provider(client, provider):
    provider.script, provider.make_id, body = two_calls, IDS["none"], with_tool(api=GEMINI)
    for name in ("one", "two"):
        run = client.run(name)
        called = await run.request(body, api=GEMINI)
        [quoted, _] = called.tool_calls
        said = await run.request(continued(body, called, lambda _, id=quoted: id), api=GEMINI)
        assert quoted.startswith(f"{name}/")
        assert said.text == f"{quoted}; {quoted}"
    assert provider.calls == 2
    assert "attempt-" not in json.dumps(provider.requests[-1].body)


async def test_ids_that_a_program_made_go_on_as_they_are_and_do_not_count(client, provider):
    provider.script = lambda _asked: Http(answer({"text": "14:10"}))
    provider.make_id, results = IDS["none"], []
    provider.then(Say(calls=[("get_tide", {})]))
    body = with_tool(api=GEMINI)
    [part] = (await client.request(body, api=GEMINI)).body["candidates"][0]["content"]["parts"]
    del part["functionCall"]["id"]
    for id in ("mine-1", "mine-2"):
        result = {"function_response": {"id": id, "name": "get_tide", "response": {}}}
        call = {"function_call": part["functionCall"] | {"id": id}}
        contents = [{"role": "model", "parts": [call]}, {"role": "user", "parts": [result]}]
        results.append(await client.request(body | {"contents": contents}, api=GEMINI, check=False))
    assert results[0].cache.key == results[1].cache.key
    assert provider.requests[-1].body["contents"] == contents


async def test_a_stream_is_replayed_with_the_cuts_and_signatures_that_it_had(gateway, provider):
    pieces = [
        [{"text": "Hm", "thought": True}],
        [{"text": "m.", "thought": True}, {"text": "High "}],
        [{"text": "tide"}],
        [{"text": "", "thoughtSignature": "c2ln"}],
    ]
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
    *earlier, last = pieces
    events = [answer(*parts, reason=None) for parts in earlier]
    provider.then(Events([*events, answer(*last, usageMetadata=usage)]))
    body = ask(api=GEMINI, stream=True)
    live, again = [await gateway.post(body, api=GEMINI) for _ in range(2)]
    plain = await gateway.post(ask(api=GEMINI), api=GEMINI)

    assert parts_in(events_in(live)) == parts_in(events_in(again)) == pieces
    assert events_in(again)[-1]["usageMetadata"] == usage
    assert parts_in([json.loads(plain.said)]) == [
        [{"text": "Hmm.", "thought": True}, {"text": "High tide"}, *last]
    ]
    assert provider.calls == 1
    assert await gateway.metric("resay_tokens_saved_total", type="output") == 2 * 7
    assert float(plain.headers["x-resay-cost"]) == pytest.approx((10 * 0.3 + 7 * 2.5) / 1e6)


async def test_a_stream_that_stops_short_ends_in_google_s_error_and_is_not_stored(
    gateway, provider
):
    provider.then(Events([answer({"text": "High"}, reason=None)]))
    body = ask(api=GEMINI, stream=True)
    assert events_in(await gateway.post(body, api=GEMINI))[-1]["error"]["code"] == 502
    assert (await gateway.post(body, api=GEMINI)).headers["x-resay-cache"] == "miss"


async def test_a_silent_stream_is_kept_alive_with_no_comment(lab, gateway, provider):
    finish = asyncio.Event()

    async def slow():
        yield answer({"text": "High"}, reason=None)
        await finish.wait()
        yield answer({"text": " tide"})

    provider.then(Events(slow()))
    url = APIS[GEMINI].url(gateway.url, ask(api=GEMINI, stream=True))
    async with lab.http.post(url, json={"contents": []}) as reply:
        await reply.content.readuntil(b"\n\n")
        assert await reply.content.readline() == b"\n"
        finish.set()
        assert b" tide" in await reply.read()


JSON_MODE = {"generationConfig": {"responseMimeType": "application/json"}}


@pytest.mark.parametrize(
    ("more", "reply", "reason"),
    [
        ({}, answer({"text": "No"}, reason="SAFETY"), "filtered"),
        ({}, {"promptFeedback": {"blockReason": "OTHER"}}, "filtered"),
        ({}, answer(reason="MALFORMED_FUNCTION_CALL"), "incomplete"),
        ({}, answer({"text": "Hm", "thought": True}, reason="MAX_TOKENS"), "empty"),
        ({}, answer({"functionCall": {"name": "invented"}}), "unknown_tool"),
        (JSON_MODE, answer({"text": "Sure!"}), "bad_json"),
        ({"tools": [{"googleSearch": {}}]}, answer({"text": "News"}), "provider_tools"),
        ({"cachedContent": "cachedContents/a"}, answer({"text": "Yes"}), "provider_state"),
        ({}, answer({"text": "High"}, reason="MAX_TOKENS"), None),
        ({}, answer({"inlineData": {"mimeType": "image/png", "data": "AA=="}}), None),
    ],
)
async def test_only_whole_answers_are_stored(client, provider, more, reply, reason):
    provider.script = lambda _asked: Http(reply)
    for _ in range(2):
        result = await client.request(ask(api=GEMINI, **more), api=GEMINI)
    for call in APIS[GEMINI].calls(result.body):
        assert call.holder.pop("id") in result.tool_calls
    assert result.body == reply
    assert result.cache.reason == reason
    assert provider.calls == (2 if reason else 1)


async def test_twins_share_a_call_that_has_the_worker_s_key_and_the_model_in_its_url(lab, provider):
    await lab.worker(GEMINI_API_KEY="of-the-worker")
    gateway, client = await lab.gateway(RESAY_GATEWAY_KEY="of-the-caller"), await lab.client()
    provider.hold()
    queued = asyncio.create_task(client.request(ask(api=GEMINI, model="models/a b"), api=GEMINI))
    await provider.wait_for_calls(1)
    url, body = f"{gateway.url}/v1beta/models/a%20b:generateContent", ask(api=GEMINI)
    posted = asyncio.create_task(lab.http.post(f"{url}?key=of-the-caller", json=body).__aenter__())
    provider.release()
    async with await posted as reply:
        assert await reply.json() == (await queued).body

    [asked] = provider.requests
    assert asked.path == "/v1beta/models/a b:generateContent"
    assert asked.headers["x-goog-api-key"] == "of-the-worker"
    denied = await gateway.post(body, {"x-goog-api-key": "wrong"}, GEMINI)
    assert json.loads(denied.said)["error"]["status"] == "UNAUTHENTICATED"


async def test_each_version_of_the_api_is_called_as_it_was_asked_for(lab, gateway, provider):
    paths = [f"/{version}/models/m:generateContent" for version in ("v1", "v1beta", "v1alpha")]
    for path in paths * 2:
        async with lab.http.post(gateway.url + path, json=ask(api=GEMINI)) as reply:
            assert reply.status == 200
    assert [asked.path for asked in provider.requests] == paths


async def test_a_provider_for_google_s_compatible_api_serves_this_one_too(lab, provider):
    lab.configure(
        f'[providers.g]\nbase_url = "{provider.url}/v1beta/openai"\nmodels = ["gemini-*"]'
    )
    await lab.worker()
    result = await (await lab.client()).request(ask(api=GEMINI), api=GEMINI)
    assert (result.provider, result.text) == ("g", "You said: ping")
