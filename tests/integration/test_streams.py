"""Streams through the queue, and through the gateway to the official SDKs' stream helpers."""

import asyncio
import json
import re
import ssl
from contextlib import nullcontext

import anthropic
import openai
import pytest
import trustme

from resay import RequestFailed
from resay.protocol.apis import APIS, sse
from resay.testing import Events, Http, Say
from tests.support.bodies import (
    CHAT,
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    ask,
    completion,
    text_of,
    with_tool,
)
from tests.support.stream_helpers import DONE, HELPERS, chunk, read

TWO_CALLS = Say("Let me look.", [("get_tide", {"port": "Brest"}), ("get_tide", {"port": "Oban"})])
THINKING = {
    CHAT: {},
    RESPONSES: {"reasoning": {"effort": "low"}},
    MESSAGES: {"thinking": {"type": "adaptive"}},
}
ERRORS = {
    CHAT: {"error": {"message": "on fire", "type": "server_error"}},
    RESPONSES: {"type": "response.failed", "response": {"error": {"message": "on fire"}}},
    MESSAGES: {"type": "error", "error": {"type": "overloaded_error", "message": "on fire"}},
}

each_api = pytest.mark.parametrize("api", CONVERSATIONAL)


def assembled(api, events):
    assembler = APIS[api].assembler({})
    for event in events:
        assembler.feed(event)
    return assembler.answer(saw_done=True)


def ids_in(events):
    """Every tool call id that the events show, in order of first sight."""
    return list(
        dict.fromkeys(re.findall(r"'((?:r[ctpxn]-|call_|toolu_|run/)(?!id')[^']*)'", str(events)))
    )


@each_api
async def test_one_answer_serves_streamed_and_plain_callers(client, provider, api):
    events, streamed = await read(client.stream(ask("one", api, **THINKING[api]), api=api))
    plain = await client.request(ask("one", api, **THINKING[api]), api=api)
    assert (streamed.cache.outcome, plain.cache.outcome) == ("miss", "hit")
    assert re.sub(r"ri-\w{13}", "", json.dumps(plain.body)) == json.dumps(streamed.body)
    assert APIS[api].text(assembled(api, events)) == text_of(plain) == "You said: one"

    plain = await client.request(ask("two", api), api=api)
    events, streamed = await read(client.stream(ask("two", api), api=api))
    assert (plain.cache.outcome, streamed.cache.outcome) == ("miss", "hit")
    assert APIS[api].text(assembled(api, events)) == "You said: two"
    assert provider.calls == 2


@each_api
async def test_a_cut_stream_is_an_error_and_is_not_stored(client, provider, events_of, api):
    provider.then(Events((await events_of(api, Say("Half")))[:-1]))
    with pytest.raises(RequestFailed, match="stream_cut"):
        await read(client.stream(ask(api=api), api=api))
    assert provider.calls == 1
    assert (await client.request(ask(api=api), api=api)).cache.outcome == "miss"


@each_api
async def test_an_error_inside_a_stream_follows_its_events(client, provider, events_of, api):
    begun = (await events_of(api, Say("Half")))[:-1]
    provider.then(Events([*begun, ERRORS[api]]))
    seen = []
    with pytest.raises(RequestFailed, match="on fire") as failed:
        async for event in client.stream(ask(api=api), api=api):
            seen.append(event)
    assert (seen, failed.value.result.body) == (begun, ERRORS[api])
    assert (await client.request(ask(api=api), api=api)).cache.outcome == "miss"


@each_api
@pytest.mark.parametrize("form", ["tagged", "path"])
async def test_a_miss_is_live_and_has_our_ids_at_once(client, provider, events_of, api, form):
    if form == "path":
        provider.make_id = lambda *_: ""
    *most, last = await events_of(api, TWO_CALLS)
    both_seen = asyncio.Event()

    async def until_both_are_seen():
        for event in most:
            yield event
        await both_seen.wait()
        yield last
        yield APIS[api].end_of_stream

    provider.then(Events(until_both_are_seen()))
    run, seen = client.run("run", api=api), []
    async for event in (stream := run.stream(with_tool(api=api))):
        seen.append(event)
        if len(ids_in(seen)) == 2:
            both_seen.set()
    again, hit = await read(run.stream(with_tool(api=api), cache={"sample": 0}))

    assert ids_in(seen) == list(stream.result.tool_calls)
    assert ids_in(again) == list(hit.tool_calls)
    assert (len(ids_in(seen + again)), provider.calls) == (4, 1)
    if form == "path":
        paths = [f"run/turn-1/attempt-{a}/get_tide/{i}" for a in (1, 2) for i in (0, 1)]
        assert ids_in(seen + again) == paths


async def test_a_stream_of_several_choices_gets_distinct_tagged_ids(client, provider):
    provider.make_id = lambda *_: None
    provider.then(TWO_CALLS)
    events, result = await read(client.run("run").stream(with_tool(n=2)))
    assert ids_in(events) == list(result.tool_calls)
    assert [id[:3] for id in result.tool_calls] == ["rn-"] * 4
    assert "several choices" in result.warnings[0]


@pytest.mark.parametrize("indexes", [(0, 1), (0, 0)], ids=["interleaved", "all index 0"])
async def test_calls_streamed_in_odd_ways_come_out_whole(client, provider, indexes):
    def chunk(call, **function):
        piece = {"index": indexes[call], "id": f"call_{call}", "function": function}
        return {"choices": [{"index": 0, "delta": {"tool_calls": [piece]}}]}

    opened = [chunk(call, name="get_tide", arguments='{"port":') for call in (0, 1)]
    rest = [chunk(1, arguments='"Oban"}'), chunk(0, arguments='"Brest"}')]
    ending = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
    provider.then(Events([*opened, *rest, ending, DONE]))
    events, result = await read(client.stream(with_tool()))
    assert [call.arguments["port"] for call in result.tool_calls.values()] == ["Brest", "Oban"]
    assert assembled(CHAT, events) == result.body


@pytest.mark.parametrize("asked_first", [False, True])
async def test_usage_is_always_counted_but_streamed_only_if_asked_for(
    client, provider, asked_first
):
    for asked in (asked_first, not asked_first):
        options = {"stream_options": {"include_usage": True}} if asked else {}
        events, result = await read(client.stream(ask(**options)))
        shown = [event["usage"]["total_tokens"] for event in events if "usage" in event]
        assert shown == ([30] if asked else [])
        assert result.usage.output_tokens == 10
    assert provider.calls == 1


async def test_a_provider_that_answers_plainly_is_streamed_all_the_same(client, provider):
    provider.then(Http(completion({"content": "All at once"})))
    events, _ = await read(client.stream(ask()))
    assert APIS[CHAT].text(assembled(CHAT, events)) == "All at once"


async def test_twins_that_stream_share_one_call_and_no_id(client, worker, provider):
    provider.hold()
    twins = asyncio.gather(*(read(client.stream(with_tool())) for _ in range(5)))
    await provider.wait_for_calls(1)
    provider.release()
    streams = await twins
    assert all(ids_in(events) == list(result.tool_calls) for events, result in streams)
    assert (len(ids_in([events for events, _ in streams])), provider.calls) == (5, 1)


async def test_a_reader_who_leaves_has_still_paid_for_the_answer(client, provider, events_of):
    role, first, *rest = await events_of(CHAT, Say("Kept"))
    left = asyncio.Event()

    async def after_the_reader_left():
        yield role
        yield first
        await left.wait()
        for event in [*rest, DONE]:
            yield event

    provider.then(Events(after_the_reader_left()))
    stream = client.stream(ask())
    await anext(aiter(stream))
    await stream.aclose()
    left.set()
    assert (text_of(await client.request(ask())), provider.calls) == ("Kept", 1)


@each_api
async def test_stream_helpers_get_the_same_from_a_miss_and_a_hit(gateway, provider, api):
    provider.then(TWO_CALLS)
    body = with_tool(api=api, **THINKING[api])
    (text, miss), (text_again, hit) = [await HELPERS[api](gateway.url, body) for _ in range(2)]
    assert (text, text_again, provider.calls) == ("Let me look.", "Let me look.", 1)
    assert [hit["usage"][name] for name in APIS[api].usage_fields] == [20, 10]
    calls = APIS[api].calls(miss) + APIS[api].calls(hit)
    assert [call.arguments["port"] for call in calls] == ["Brest", "Oban"] * 2
    assert len({call.holder.pop(call.field) for call in calls}) == 4
    assert re.sub(r"ri-\w{13}", "", json.dumps(hit, sort_keys=True)) == json.dumps(
        miss, sort_keys=True
    )


@each_api
async def test_stream_helpers_raise_when_a_stream_breaks(gateway, provider, events_of, api):
    begun = (await events_of(api, Say("Half")))[:-1]
    provider.then(Events([*begun, ERRORS[api]]), Events(begun))
    for cause in ("on fire", "before the last event"):
        with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
            await HELPERS[api](gateway.url, ask(api=api))
    assert provider.calls == 2


async def test_the_first_event_waits_for_no_tick_and_the_later_ones_share_a_chunk(
    lab, worker, provider, monkeypatch
):
    # A tick that never comes: only the stream's end lets the later events go.
    monkeypatch.setattr("resay.engine.pending._TICK_S", 1e9)
    monkeypatch.setattr("resay.backends.providers.sockets._left_in_the_kernel", nullcontext)
    first_seen = asyncio.Event()

    async def words():
        yield chunk({"content": "first"})
        await first_seen.wait()
        for _ in range(20):
            yield chunk({"content": " more"})
            await asyncio.sleep(0.001)
        yield chunk(finish_reason="stop")

    provider.then(Events(words()))
    await lab.declare("replies")
    await lab.publish({"id": "1", "body": ask(stream=True)}, reply_to=lab.name("replies"))
    assert len(json.loads((await lab.take("replies")).body)["events"]) == 1
    first_seen.set()
    assert len(json.loads((await lab.take("replies")).body)["events"]) >= 20


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_provider_that_hangs_up_within_a_tick_loses_no_event(lab, scheme):
    async def serve(reader, writer):
        await reader.readuntil(b"true")  # the end of its body
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9999\r\n\r\n")
        writer.write(sse.write(chunk({"content": "Hel"})))
        await first_seen.wait()
        for event in (sse.write(chunk({"content": "lo"}, "stop")), DONE):
            writer.write(event)
            await asyncio.sleep(0.002)
        writer.transport.abort()

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(trusted := lab.folder / "ca.pem")
    serving = asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls if scheme == "https" else None)
    port = (await lab.stack.enter_async_context(await serving)).sockets[0].getsockname()[1]
    lab.configure(openai_base_url=f"{scheme}://127.0.0.1:{port}/v1")
    await lab.spawn(SSL_CERT_FILE=str(trusted))
    client = await lab.client()
    for number in range(10):
        first_seen = asyncio.Event()
        async for _ in (stream := client.stream(ask(str(number)))):
            first_seen.set()
        assert text_of(stream.result) == "Hello"
