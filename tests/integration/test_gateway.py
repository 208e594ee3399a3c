"""The gateway's own job: routes, controls, access, bad input and faults."""

import asyncio
import io
import json

import pytest

from resay.cli.servers import free_port
from resay.core.errors import ConfigError
from resay.testing import Events, Http
from tests.support.bodies import (
    CHAT,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    ask,
    with_first_ids,
    with_tool,
)
from tests.support.lab import eventually

COMPLETIONS = "/v1/chat/completions"
ROUTES = {
    CHAT: COMPLETIONS,
    RESPONSES: "/v1/responses",
    MESSAGES: "/v1/messages",
    EMBEDDINGS: "/v1/embeddings",
}
JSON = {"content-type": "application/json"}


@pytest.fixture
def post(lab):
    async def post(gateway, body=None, headers=None, path=COMPLETIONS):
        data = body if isinstance(body, bytes) else json.dumps(body or ask())
        async with lab.http.post(
            gateway.url + path, data=data, headers=JSON | (headers or {})
        ) as reply:
            reply.said = await reply.text()
        return reply

    return post


def outcome(reply):
    return reply.headers["x-resay-cache"]


def message(reply):
    return json.loads(reply.said)["error"]["message"]


@pytest.mark.parametrize("api", ROUTES)
async def test_a_miss_goes_through_the_queue_and_a_hit_does_not(lab, gateway, worker, post, api):
    miss = await post(gateway, ask(api=api), path=ROUTES[api])
    queued = await (await lab.client()).request(ask(api=api), api=api)
    await worker.stop()
    hit = await post(gateway, ask(api=api), path=ROUTES[api].removeprefix("/v1") + "?beta=true")
    assert (outcome(miss), queued.cache.outcome, outcome(hit)) == ("miss", "hit", "hit")
    assert with_first_ids(json.loads(hit.said)) == json.loads(miss.said)
    assert with_first_ids(queued.body) == json.loads(miss.said)
    assert hit.headers["x-resay-key"] == queued.cache.key
    assert int(hit.headers["Age"]) >= 0
    assert await gateway.metric("resay_requests_total") == 1


async def test_controls_in_headers_and_in_the_path(lab, gateway, post, provider):
    asked = [
        ({"x-resay-namespace": "a/b", "x-resay-ttl": "60"}, "", "miss"),
        ({}, "/ns/a%2Fb", "hit"),
        ({}, "/ns/a%2Fb/mode/off", "bypass"),
        ({"x-resay-cache": "only"}, "/ns/a%2Fb/mode/off", "hit"),
        ({"x-resay-max-age": "0"}, "/ns/a%2Fb", "miss"),
        ({"x-resay-sample": "1"}, "/ns/a%2Fb", "miss"),
        ({"x-resay-provider": "openai"}, "", "miss"),
    ]
    for headers, base, expected in asked:
        assert outcome(await post(gateway, None, headers, base + COMPLETIONS)) == expected
    provider.make_id = lambda *_: None
    run = {"x-resay-run": "r", "x-resay-turn": "t", "x-resay-attempt": "2", "Idempotency-Key": "k"}
    first, again = [await post(gateway, with_tool(), run | {"x-resay-cache": "off"}) for _ in "12"]
    assert "r/t/attempt-2/get_tide/0" in first.said
    assert again.said == first.said


BAD = [
    (b'{"model": ', {}, 400, "not JSON"),
    (b"[]", {}, 400, "Expected `object`"),
    (b'{}, "namespace": "other"', {}, 400, "trailing characters"),
    (b'{"x": %b}' % (b"[" * 3000 + b"]" * 3000), {}, 400, "nested more than"),
    (b'{"x": "\xff"}', {}, 400, "not UTF-8"),
    (b'{"x": "%b"}' % (b"x" * 20_000), {}, 413, "max_request_bytes"),
    (b"{}", {"content-encoding": "gzip"}, 400, ""),
    (None, {"x-resay-ttl": "soon"}, 400, "x-resay-ttl is 'soon'"),
    (None, {"x-resay-cache": "never"}, 400, "'never'"),
    (None, {"x-resay-namspace": "a"}, 400, "'x-resay-namspace' is unknown"),
    (None, {"x-resay-turn": "t"}, 400, "need x-resay-run"),
    (None, {"x-resay-provider": "nobody"}, 400, "'nobody' is unknown"),
    (None, {"x-resay-cache": "only"}, 404, "never calls the provider"),
]


async def test_bad_input_gets_a_quick_error_that_names_the_cause(lab, post):
    gateway = await lab.gateway(RESAY_MAX_REQUEST_BYTES="10000")  # with no worker to help
    for body, headers, status, cause in BAD:
        reply = await post(gateway, body, headers)
        assert (reply.status, cause in reply.said) == (status, True), reply.said
    unknown = await post(gateway, path="/v1/images/generations")
    assert (unknown.status, "does not support POST" in message(unknown)) == (404, True)
    background = await post(gateway, ask(api=RESPONSES, background=True), path="/v1/responses")
    assert (background.status, "background" in message(background)) == (400, True)
    thread = await post(gateway, ask(api=MESSAGES, thread={}), path="/v1/messages")
    assert json.loads(thread.said)["error"]["details"]["error_code"] == "thread_unsupported_request"


@pytest.mark.parametrize(
    "how", [{}, {"expect100": True}, {"chunked": True}, {"compress": "gzip"}], ids=str
)
async def test_a_large_body_is_read_up_to_the_limit_however_it_is_sent(lab, worker, how):
    gateway = await lab.gateway(RESAY_MAX_REQUEST_BYTES="3000000")
    for size, status in ((2_000_000, 200), (4_000_000, 413)):
        data = io.BytesIO(json.dumps(ask(padding="x" * size)).encode())
        async with lab.http.post(gateway.url + COMPLETIONS, data=data, headers=JSON, **how) as got:
            assert got.status == status


@pytest.mark.parametrize("stream", [False, True])
async def test_a_providers_error_keeps_its_status_and_body(gateway, post, provider, stream):
    body = {"error": {"message": "no money", "type": "insufficient_quota"}}
    provider.then(Http(body, 429))
    reply = await post(gateway, ask(stream=stream))
    assert (reply.status, json.loads(reply.said)) == (429, body)
    assert reply.headers["x-should-retry"] == "false"


async def test_models_are_listed_in_the_callers_shape(lab):
    lab.configure('providers.openai.models = ["gpt-4o-mini", "o*"]')
    url = (await lab.gateway()).url + "/v1/models"
    for headers, member in (({}, "object"), ({"anthropic-version": "2023-06-01"}, "type")):
        async with lab.http.get(url, headers=headers) as reply:
            [model] = (await reply.json())["data"]
        assert (model["id"], model[member]) == ("gpt-4o-mini", "model")


async def test_a_key_opens_only_its_namespaces_and_stays_off_the_queue(lab, post, monkeypatch):
    lab.configure('gateway_keys.team = { key_env = "TEAM_KEY", namespaces = ["a", "b"] }')
    monkeypatch.setenv("TEAM_KEY", "team-secret")
    gateway, bearer = await lab.gateway(), {"authorization": "Bearer team-secret"}
    for headers, status in (
        ({}, 401),
        ({"x-api-key": "team-secre"}, 401),
        (bearer | {"x-resay-namespace": "c"}, 403),
    ):
        assert (await post(gateway, None, headers)).status == status
    assert (await post(gateway, None, bearer, "/ns/c" + COMPLETIONS)).status == 403

    seen = asyncio.Queue()
    await (await lab.declare("requests")).consume(seen.put, no_ack=True)
    for headers, namespace in (
        (bearer, "a"),
        ({"x-api-key": "team-secret", "x-resay-namespace": "b"}, "b"),
    ):
        waiting = asyncio.create_task(post(gateway, None, headers))
        queued = await seen.get()
        waiting.cancel()
        assert json.loads(queued.body)["namespace"] == namespace
        assert "team-secret" not in f"{queued.body}{queued.info()}"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"host": "page.example:8080"},
        {"content-type": "text/plain"},
    ],
)
async def test_without_keys_a_web_page_cannot_spend(lab, post, headers):
    assert (await post(await lab.gateway(), None, headers)).status in (403, 415)


async def test_without_keys_a_web_page_cannot_read_even_if_anyone_is_allowed(lab, client):
    await client.request(ask(), id="job", keep_result_s=60)
    gateway = await lab.gateway(RESAY_GATEWAY_ALLOW_ANYONE="true")

    async def status(path, host):
        async with lab.http.get(gateway.url + path, headers={"host": host}) as reply:
            return reply.status

    assert await status("/v1/results/job", "page.example:8080") == 403
    assert await status("/v1/results/job", "10.1.2.3:8080") == 200
    assert await status("/v1/results/job", "localhost:8080") == 200
    assert await status("/v1/models", "gateway:8080") == 200
    assert (await gateway.post(ask(), {"host": "gateway:8080"})).status == 200


async def test_it_will_not_listen_beyond_loopback_without_keys(lab):
    with pytest.raises(ConfigError, match="RESAY_GATEWAY_ALLOW_ANYONE"):
        await lab.gateway(RESAY_GATEWAY_HOST="0.0.0.0")


async def test_with_no_worker_or_no_broker_a_miss_says_which_and_hits_go_on(lab, worker, post):
    await (await lab.client()).request(ask())
    await worker.stop()
    no_worker = await lab.gateway()
    no_broker = await lab.gateway(RESAY_AMQP_URL=f"amqp://127.0.0.1:{free_port()}/")
    for gateway, cause in ((no_worker, "No worker"), (no_broker, "RabbitMQ at amqp://127.0.0.1")):
        missed = await post(gateway, ask("new"))
        assert (missed.status, cause in message(missed)) == (503, True)
        assert outcome(await post(gateway)) == "hit"


async def test_a_slow_provider_is_a_504(lab, worker, post, provider):
    provider.hold()
    reply = await post(await lab.gateway(RESAY_GATEWAY_TIMEOUT_S="0.5"))
    assert (reply.status, "provider may be slow" in message(reply)) == (504, True)


def handlers():
    return [task for task in asyncio.all_tasks() if "_handle_request" in repr(task.get_coro())]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_who_hangs_up_leaks_nothing_and_the_answer_is_kept(
    lab, worker, post, provider, stream
):
    gateway = await lab.gateway()
    provider.hold()
    caller = asyncio.create_task(post(gateway, ask(stream=stream)))
    await provider.wait_for_calls(1)
    assert len(handlers()) == 2  # the gateway's and the provider's
    caller.cancel()
    await eventually(lambda: len(handlers()) == 1)
    provider.release()
    await eventually(lambda: lab.keys("answer"))
    assert (outcome(await post(gateway)), provider.calls) == ("hit", 1)


def text_chunk(text, **choice):
    return {"choices": [{"index": 0, "delta": {"content": text}, **choice}]}


async def test_a_slow_reader_is_cut_off_and_the_answer_is_kept(lab, gateway, provider, monkeypatch):
    monkeypatch.setattr("resay.engine.channel.replies.MAX_UNREAD_BYTES", 100_000)
    padded = {"obfuscation": "x" * 100_000, **text_chunk("a")}
    provider.then(
        Events([*[padded] * 300, text_chunk("", finish_reason="stop"), b"data: [DONE]\n\n"])
    )
    async with lab.http.post(gateway.url + COMPLETIONS, json=ask(stream=True)) as reply:
        await eventually(lambda: lab.keys("answer"))
        said = await reply.read()
    assert len(said) < 25_000_000
    assert "not read fast enough" in json.loads(said.split(b"data: ")[-1])["error"]["message"]


async def test_a_stream_that_breaks_ends_with_an_error_event(gateway, post, provider):
    provider.then(Events([text_chunk("Hel")]))
    *events, last = (await post(gateway, ask(stream=True))).said.strip().split("\n\n")
    assert "Hel" in events[0]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "stream_cut"


async def test_sigterm_lets_a_request_finish(lab, worker, post, provider):
    gateway = await lab.spawn("gateway")
    provider.hold()
    caller = asyncio.create_task(post(gateway))
    await provider.wait_for_calls(1)
    stopping = asyncio.create_task(gateway.process.stop())

    async def closed():
        return await gateway.status() is None

    await eventually(closed)
    provider.release()
    assert ((await caller).status, await stopping) == (200, 0)
