"""An error is classified, retried and passed on alike, whether or not it came inside a 200."""

import json
import time

import anthropic
import openai
import pytest

from resay.testing import Events, Http, Say, default_script
from tests.support.bodies import CHAT, MESSAGES, RESPONSES, ask, completion
from tests.support.stream_helpers import HELPERS, chunk, data_of

OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
CREATED = {"type": "response.created", "response": {"id": "resp_dead", "output": []}}
LIMITED = {"type": "error", "error": {"code": "rate_limit_exceeded", "message": "Slow down"}}
FAILED = {"type": "response.failed", "response": {"status": "failed", "error": None}}
NO_QUOTA = {"type": "error", "error": {"type": "insufficient_quota", "message": "Pay up"}}
TOOL_FAILED = {"code": "tool_use_failed", "failed_generation": "{", "status_code": 400}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        (MESSAGES, Events([OVERLOADED])),
        (
            MESSAGES,
            Events([{"type": "message_start", "message": {}}, {"type": "ping"}, OVERLOADED]),
        ),
        (RESPONSES, Events([CREATED, LIMITED])),
        (RESPONSES, Events([CREATED, FAILED, LIMITED])),
        (CHAT, Events([chunk({"role": "assistant", "content": ""}), {"error": {"code": 503}}])),
        (CHAT, Events([chunk(error={"code": 502, "message": "Upstream failed"})])),
        (CHAT, Http({"error": {"code": 503, "message": "Busy"}})),
    ],
)
async def test_an_error_before_anything_of_substance_is_retried(gateway, provider, api, reply):
    provider.then(reply, Say("Second try"))
    text, answer = await HELPERS[api](gateway.url, ask(api=api))
    assert text == "Second try"
    assert answer["id"] != "resp_dead"
    assert provider.calls == 2


async def test_an_error_after_events_keeps_the_providers_members(gateway, provider):
    provider.then(Events([chunk({"reasoning": "Hm"}), {"error": TOOL_FAILED}]))
    with pytest.raises(openai.APIError) as raised:
        await HELPERS[CHAT](gateway.url, ask())
    assert raised.value.body == TOOL_FAILED
    assert provider.calls == 1


async def test_an_empty_account_inside_a_stream_is_out_of_quota(client, gateway, provider):
    provider.script = lambda _: Events([CREATED, NO_QUOTA, FAILED])
    body = ask(api=RESPONSES, stream=True)
    assert (await client.request(body, api=RESPONSES, check=False)).error.code == "out_of_quota"
    reply = await gateway.post(body, api=RESPONSES)
    assert reply.status == 429
    assert json.loads(reply.said)["error"] == NO_QUOTA["error"]
    assert provider.calls == 2


async def test_a_failed_response_goes_on_as_it_came_and_raises_in_the_sdk(gateway, provider):
    added = {"type": "response.output_item.added", "item": {"type": "reasoning", "id": "rs_1"}}
    failed = FAILED | {"response": {"error": {"code": "server_error", "message": "On fire"}}}
    provider.then(Events([CREATED, added, failed]))
    last = data_of((await gateway.post(ask(api=RESPONSES, stream=True), api=RESPONSES)).said)[-1]
    assert failed.items() <= last.items()
    assert last["error"] == failed["response"]["error"]


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1.2s"}


@pytest.mark.parametrize(
    "limited",
    [
        Http({}, 429, {"retry-after-ms": "0", "retry-after": "1.2"}),
        Http([{"error": {"code": 429, "details": [RETRY_INFO]}}], 429),
    ],
    ids=["a wait of 0 first", "in the body"],
)
async def test_a_hint_to_wait_is_obeyed(client, provider, limited):
    times = []

    def script(asked):
        times.append(time.monotonic())
        return limited if len(times) == 1 else default_script(asked)

    provider.script = script
    await client.request(ask())
    assert times[1] - times[0] >= 1.1  # a pause is by Redis's clock, known to within a round trip


async def test_a_long_wait_and_the_request_id_reach_the_caller(client, gateway, provider):
    provider.script = lambda _: Http({}, 429, {"retry-after": "3600", "x-request-id": "req_7"})
    result = await client.request(ask(), check=False)
    assert result.error.retry_after_s == 3600
    assert result.provider_request_id == "req_7"
    headers = (await gateway.post(ask(stream=True))).headers
    assert headers["retry-after"] == "3600"
    assert headers["x-request-id"] == "req_7"


async def test_the_request_id_of_an_answer_goes_only_to_the_caller_who_paid(client, provider):
    provider.then(Http(completion({"content": "4"}), headers={"x-request-id": "req_7"}))
    ids = [(await client.request(ask())).provider_request_id for _ in range(2)]
    assert ids == ["req_7", None]


async def test_the_sdk_finds_the_request_id_of_a_live_stream(gateway, provider, events_of):
    raw = "".join(
        f"event: {each['type']}\ndata: {json.dumps(each)}\n\n"
        for each in await events_of(MESSAGES, Say("4"))
    )
    provider.then(Http(raw.encode(), headers={"request-id": "req_7"}))
    async with (
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused") as sdk,
        sdk.messages.stream(**ask(api=MESSAGES)) as stream,
    ):
        assert await stream.get_final_text() == "4"
        assert stream.request_id == "req_7"
