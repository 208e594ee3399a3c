"""A stream loses nothing, ends at its last event, and neither dies in silence nor hangs in it."""

import asyncio
import json
import socket

import aiohttp
import psutil
import pytest

from resay import RequestFailed
from resay.protocol.apis import APIS, sse
from resay.testing import Events, Http, Say
from tests.support.bodies import CHAT, CONVERSATIONAL, MESSAGES, ask, text_of, with_tool
from tests.support.stream_helpers import DONE, HELPERS, chunk, data_of, read

USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
STOP = chunk(finish_reason="stop")

each_api = pytest.mark.parametrize("api", CONVERSATIONAL)


def thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


async def then_silence(*events):
    for event in events:
        yield event
    await asyncio.Future()


async def streamed_then_plain(client, provider, *events):
    provider.then(Events([*events, DONE]))
    await read(client.stream(ask()))
    hit = await client.request(ask())
    assert hit.cache.outcome == "hit"
    return hit.body["choices"][0]


@pytest.mark.parametrize(
    ("ending", "stored"), [([], False), ([{"choices": [], "usage": USAGE}], True)]
)
async def test_a_stream_with_no_finish_reason_is_relayed_as_it_came(
    gateway, provider, ending, stored
):
    events = [chunk({"role": "assistant", "content": "4"}), *ending]
    provider.then(Events([*events, DONE]))
    body = ask(stream=True, stream_options={"include_usage": True})
    said = (await gateway.post(body)).said
    assert data_of(said) == events
    assert said.endswith(DONE.decode())
    assert (await gateway.post(body)).headers["x-resay-cache"] == ("hit" if stored else "miss")


async def test_a_call_that_is_still_held_back_at_the_end_is_relayed(client, provider):
    call = {"index": 0, "function": {"name": "get_tide"}}
    provider.then(Events([chunk({"tool_calls": [call]}), DONE]))
    events, result = await read(client.stream(with_tool()))
    [relayed] = events[-1]["choices"][0]["delta"]["tool_calls"]
    assert [relayed["id"]] == list(result.tool_calls)


@pytest.mark.parametrize("answer", [["It is ", "4"], [[{"type": "text", "text": "It is 4"}]]])
async def test_content_that_changes_type_is_kept_whole(client, provider, answer):
    contents = ["", [thinking("Two and")], [thinking(" two")], *answer, ""]
    deltas = [chunk({"content": content}) for content in contents]
    choice = await streamed_then_plain(client, provider, *deltas, STOP)
    whole = [thinking("Two and two"), {"type": "text", "text": "It is 4"}]
    assert choice["message"]["content"] == whole
    replayed = [event["choices"][0]["delta"] for event in (await read(client.stream(ask())))[0]]
    assert [delta.get("content") for delta in replayed] == ["", whole[:1], "It is 4", None]


async def test_an_answer_keeps_the_id_that_its_stream_began_with(client, provider):
    provider.then(Events([chunk({"content": "4"}) | {"id": "first"}, STOP | {"id": "stub"}, DONE]))
    assert (await read(client.stream(ask())))[1].body["id"] == "first"


async def test_a_list_beside_the_delta_grows(client, provider):
    deltas = [chunk({"content": "a"}, token_ids=[number]) for number in (1, 2, 3)]
    assert (await streamed_then_plain(client, provider, *deltas, STOP))["token_ids"] == [1, 2, 3]


@pytest.mark.parametrize(
    "halves", [(rb"a\ud83c", rb"\udf0ab"), (b"a\xf0\x9f", b"\x8c\x8ab")], ids=["UTF-16", "UTF-8"]
)
async def test_a_character_that_is_split_over_two_deltas_is_joined(client, provider, halves):
    deltas = [sse.write(chunk({"content": "@"})).replace(b"@", half) for half in halves]
    provider.then(Events([*deltas, STOP, DONE]))
    events, result = await read(client.stream(ask()))
    assert [event["choices"][0]["delta"].get("content") for event in events] == ["a", "🌊b", None]
    assert text_of(result) == "a🌊b"


async def test_a_hit_sends_a_compaction_as_the_provider_does(client, provider, events_of):
    start, *rest = await events_of(MESSAGES, Say("Hello"))
    opening = {"type": "compaction", "content": None}
    summary = {"type": "compaction_delta", "content": "So far: tides."}
    compaction = [
        {"type": "content_block_start", "index": 0, "content_block": opening},
        {"type": "content_block_delta", "index": 0, "delta": summary},
        {"type": "content_block_stop", "index": 0},
    ]
    events = [
        start,
        *compaction,
        *(each | {"index": 1} if "index" in each else each for each in rest),
    ]
    provider.then(Events(events))
    for outcome in ("miss", "hit"):
        seen, result = await read(client.stream(ask(api=MESSAGES), api=MESSAGES))
        assert result.cache.outcome == outcome
        assert seen == events


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ("", [STOP | {"usage": USAGE}]),
        ("providers.openai.stream_usage = false", [STOP | {"usage": USAGE}]),
        (
            "providers.openai.stream_usage = false",
            [STOP, {"object": "chat.completion.chunk", "choices": [], "usage": USAGE}],
        ),
    ],
)
async def test_usage_that_a_provider_sends_unasked_is_relayed(lab, provider, settings, ending):
    lab.configure(settings)
    await lab.worker()
    gateway = await lab.gateway()
    provider.then(Events([chunk({"content": "4"}), *ending, DONE]))
    for outcome in ("miss", "hit"):
        reply = await gateway.post(ask(stream=True))
        assert reply.headers["x-resay-cache"] == outcome
        assert data_of(reply.said)[-len(ending) :] == ending


@each_api
async def test_a_stream_ends_at_its_last_event_whatever_follows(client, provider, events_of, api):
    whole = b"".join(map(sse.write, await events_of(api, Say("All")))) + APIS[api].end_of_stream
    provider.then(Events(then_silence(whole + b"data: not JSON\n\n")))
    _, result = await read(client.stream(ask(api=api), api=api))
    assert text_of(result) == "All"
    assert result.cache.reason is None


@pytest.mark.parametrize("label", ["text/plain", "application/json"])
async def test_a_stream_with_a_wrong_content_type_is_read(gateway, provider, label):
    raw = b"\n" + sse.write(chunk({"role": "assistant", "content": "4"}, "stop")) + DONE
    provider.then(Http(raw, headers={"content-type": label}))
    assert (await HELPERS[CHAT](gateway.url, ask()))[0] == "4"


@pytest.mark.parametrize("first", [b"", b'{"error": {"code": 503}}'], ids=["empty", "JSON"])
async def test_what_is_labelled_a_stream_and_is_none_is_tried_again(client, provider, first):
    provider.then(Events([first]))
    assert text_of((await read(client.stream(ask())))[1]) == "You said: ping"


async def lines_of(lab, gateway):
    """The lines of a stream, for a caller who bears only so much silence."""
    url, patience = gateway.url + APIS[CHAT].route, aiohttp.ClientTimeout(sock_read=30)
    reply = await lab.http.post(url, json=ask(stream=True), timeout=patience)
    return (await lab.stack.enter_async_context(reply)).content


async def after_keep_alives(lines, count):
    while count:
        count -= await lines.readline() == b": keep-alive\n"


@pytest.mark.parametrize("start", [b": PROCESSING\n\n", b" "], ids=["a comment", "nothing"])
async def test_the_gateway_keeps_a_silent_stream_alive(lab, gateway, provider, start):
    heard = asyncio.Event()

    async def slow():
        yield start
        await heard.wait()
        yield b"\n" + sse.write(chunk({"content": "4"}, "stop")) + DONE

    provider.then(Events(slow()))
    await after_keep_alives(lines := await lines_of(lab, gateway), 2)
    heard.set()
    assert data_of((await lines.read()).decode()) == [chunk({"content": "4"}, "stop")]


async def test_so_it_does_while_no_provider_has_begun(lab, gateway, provider, monkeypatch):
    monkeypatch.setattr("resay.engine.channel.http_reply._LONGEST_WAIT_FOR_STATUS_S", 0.1)
    provider.hold()
    provider.then(Http({"error": {"message": "no", "code": "their_code"}}, 400))
    await after_keep_alives(lines := await lines_of(lab, gateway), 1)
    provider.release()
    assert data_of((await lines.read()).decode()) == [
        {"error": {"message": "no", "code": "their_code"}}
    ]


async def test_a_publisher_that_did_not_ask_gets_no_keep_alives(lab, worker, provider):
    async def slow():
        for _ in range(6):
            yield b": PROCESSING\n\n"
            await asyncio.sleep(0.25)
        yield sse.write(chunk({"content": "4"}, "stop")) + DONE

    provider.then(Events(slow()))
    await lab.publish({"id": "1", "body": ask(stream=True)}, reply_to=lab.name("results"))
    assert (await lab.result())["events"]


@pytest.mark.parametrize(
    "beat", [chunk({"content": "a"}), b": PROCESSING\n\n"], ids=["text", "comments"]
)
async def test_the_gateways_timeout_does_not_cut_a_stream_that_flows(lab, worker, provider, beat):
    async def long():
        for _ in range(16):
            yield beat
            await asyncio.sleep(0.25)
        yield sse.write(chunk({"content": "z"}, "stop")) + DONE

    gateway = await lab.gateway(RESAY_GATEWAY_TIMEOUT_S="3")
    provider.then(Events(long()))
    assert data_of((await gateway.post(ask(stream=True))).said)[-1] == chunk(
        {"content": "z"}, "stop"
    )


async def test_a_retry_does_not_share_the_fate_of_a_stream_that_stalls(lab, provider):
    lab.configure("providers.openai.idle_timeout_s = 1")
    await lab.worker()
    client = await lab.client()
    provider.then(Events(then_silence(chunk({"content": "Half"}))))
    stalling = aiter(client.stream(ask()))
    await anext(stalling)
    _, retried = await read(client.stream(ask()))
    assert text_of(retried) == "You said: ping"
    with pytest.raises(RequestFailed, match=r"provider_timeout.*idle_timeout_s"):
        await anext(stalling)
    assert provider.calls == 2


async def test_a_provider_that_never_begins_a_stream_is_tried_again(lab, provider):
    lab.configure("providers.openai.idle_timeout_s = 0.5")
    await lab.worker()
    provider.then(Events(then_silence(chunk({"role": "assistant"}))))
    events, _ = await read((await lab.client()).stream(ask()))
    assert json.dumps(events).count("assistant") == 1
    assert provider.calls == 2


async def test_a_socket_to_a_provider_has_tcp_keepalive(client, provider):
    await client.request(ask())
    port = int(provider.url.rpartition(":")[2])
    [ours] = [each for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)]
    with socket.fromfd(ours.fd, ours.family, ours.type) as copy:
        assert copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
