"""Requests that are tagged, fetched later, or cancelled."""

import asyncio
import gzip
import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from aio_pika import Message

import resay
from resay.testing import Events, Http, Say
from tests.support.bodies import CHAT, ask, outcomes, text_of, with_tool
from tests.support.lab import eventually

TAG = {"ticket": [42, "é", 2**70]}
TRACE = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "a=1"}


async def test_metadata_and_the_trace_come_back_on_all_that_follows(lab, worker, provider):
    calls = await (await lab.channel()).declare_queue(exclusive=True)
    await calls.bind(lab.name("tool_calls"), "#")
    request = {"id": "1", "body": with_tool(), "metadata": TAG, "publish_tool_calls": True}
    for more in ({}, {"id": "2", "metadata": "another"}):
        await lab.publish(request | more, headers=TRACE)
        for message in (
            await lab.take(),
            await eventually(lambda: calls.get(fail=False, no_ack=True)),
        ):
            assert json.loads(message.body)["metadata"] == (request | more)["metadata"]
            assert TRACE.items() <= message.headers.items()
    assert [each.body for each in provider.requests] == [with_tool()]

    await lab.publish(request | {"provider": "nobody"})
    assert (await lab.result())["metadata"] == TAG
    assert json.loads((await lab.cli("dead", "list", "--json")).out)["metadata"] == TAG


async def test_metadata_past_its_limit_is_refused(lab, client):
    assert (await client.request(ask(), metadata="x" * 16382)).metadata == "x" * 16382
    await lab.publish({"id": "1", "body": ask(), "metadata": "x" * 16383})
    result = await lab.result()
    assert "`metadata` has 16,385 bytes, over the limit" in result["error"]["message"]
    assert result["metadata"] is None


async def test_a_kept_result_is_fetched_by_its_namespace_and_id_alone(lab, anywhere, provider):
    (gateway, client), job, team = await anywhere(), "a/b {é}", {"namespace": "a:b"}
    provider.hold()
    assert await client.submit(ask(), id=job, metadata=TAG, **team) == job
    with pytest.raises(resay.ResultTimeout, match="may still be under way"):
        await client.result(job, timeout=0, **team)
    provider.release()
    result = await (await lab.client()).result(job, **team)
    assert (text_of(result), result.metadata) == ("You said: ping", TAG)
    printed = json.loads((await lab.cli("result", job, "-n", "a:b")).out)
    assert printed["body"] == result.body
    assert (await lab.cli("result", job)).code == 1

    async def over_http(namespace):
        url = f"{gateway.url}/ns/{namespace}/v1/results/{quote(job, safe='')}"
        async with lab.http.get(url) as reply:
            return await reply.json()

    assert await over_http("a:b") == printed
    assert (await over_http("a"))["error"]["code"] == "no_result"
    await lab.cli("purge", "--model", "gpt-4o-mini", "--yes")
    assert (await over_http("a:b"))["error"]["code"] == "no_result"


async def test_errors_and_hits_are_kept_too_and_an_answer_stands(lab, client, gateway, provider):
    await client.submit(ask(), id="job", provider="nobody")
    assert (await client.result("job", check=False)).error.code == "invalid_request"
    assert await lab.depth("results") == 0
    await client.request(ask(), id="job", keep_result_s=60)
    provider.then(Http({}, 400))
    await client.request(ask("other"), id="job", keep_result_s=60, check=False)
    assert text_of(await client.result("job")) == "You said: ping"
    sent = {"idempotency-key": "hit", "x-resay-keep-result": "60", "x-resay-metadata": "[1]"}
    await gateway.post(ask(), sent)
    hit = await client.result("hit", timeout=0)
    assert (hit.cache.outcome, hit.metadata, text_of(hit)) == ("hit", [1], "You said: ping")


async def test_a_result_that_cannot_be_kept_goes_to_the_results_queue(lab, redis):
    await lab.worker()
    await redis.stop(0)
    await (await lab.client()).submit(ask())
    result = await lab.result()
    assert result["status"] == "ok"
    assert "This result was not kept" in result["warnings"][0]


async def publish_run(lab, count):
    requests = ({"id": str(n), "body": ask(str(n)), "run": {"id": "night"}} for n in range(count))
    await asyncio.gather(*map(lab.publish, requests))


async def codes_of(lab, count):
    await lab.until_depth("results", count)
    return Counter([((await lab.result())["error"] or {}).get("code") for _ in range(count)])


async def test_500_queued_requests_that_are_cancelled_cost_nothing(lab, provider):
    lab.configure("providers.openai.concurrency = 1")
    workers = await asyncio.gather(*(lab.spawn() for _ in range(3)))
    provider.hold()
    await publish_run(lab, 503)
    await provider.wait_for_calls(3)
    assert "Cancelled" in (await lab.cli("cancel", "--run", "night")).out
    assert await codes_of(lab, 500) == {"cancelled": 500}
    provider.release()
    assert await codes_of(lab, 3) == {None: 3}
    assert (provider.calls, await lab.depth("dead")) == (3, 0)

    await asyncio.gather(*(each.process.stop() for each in workers))
    client = await lab.client()
    jobs = [await client.submit(ask(f"{n} more")) for n in range(100)]
    assert not any([await client.cancel(job) for job in jobs])
    await asyncio.gather(*(lab.spawn() for _ in range(3)))
    assert {(await client.result(job, check=False)).error.code for job in jobs} == {"cancelled"}
    assert provider.calls == 3


@pytest.mark.parametrize("cancelled", ["before the outage", "during the outage"])
async def test_a_cancel_holds_while_redis_is_down(lab, redis, provider, cancelled):
    await lab.worker()
    client = await lab.client()
    if cancelled == "before the outage":
        await client.cancel(run="nightly")
    await redis.stop(0)
    if cancelled == "during the outage":
        with pytest.raises(resay.ResultTimeout):
            await (await lab.client(timeout=2)).cancel(run="nightly")
    assert (await client.run("nightly").request(ask(), check=False)).error.code == "cancelled"
    assert provider.calls == 0


async def test_a_cancelled_request_is_not_tried_again(client, provider):
    provider.then(Http({"error": {"message": "Busy"}}, 503))
    provider.hold()
    result = asyncio.create_task(client.request(ask(), id="job", check=False))
    await provider.wait_for_calls(1)
    await client.cancel("job")
    provider.release()
    assert (await result).error.code == "cancelled"
    assert provider.calls == 1


async def test_a_cancel_takes_one_request_of_one_namespace_and_not_its_twin(
    lab, anywhere, provider
):
    _, client = await anywhere("providers.openai.concurrency = 1")
    provider.hold()
    await client.submit(ask("in the slot"))
    await provider.wait_for_calls(1)
    for job, namespace in (("a", "default"), ("twin", "default"), ("a", "other")):
        await client.submit(ask(), id=job, namespace=namespace)
    assert await client.cancel("a")
    assert (await client.result("a", check=False)).error.code == "cancelled"
    provider.release()
    assert (
        outcomes([await client.result("twin"), await client.result("a", namespace="other")])
        == ["miss"] * 2
    )


async def test_any_language_can_cancel_and_a_bad_message_is_a_dead_letter(lab, worker, provider):
    inbox = await (await lab.channel()).get_exchange(lab.name("inbox"))
    for message in ({"type": "cancel"}, {"type": "cancel", "run": "night"}):
        sent = Message(json.dumps(message).encode(), reply_to=lab.name("results"))
        await inbox.publish(sent, "control")
        reply = await lab.result()
    assert reply["status"] == "ok"
    letter = await lab.take("dead")
    assert "give one of `id` and `run`" in letter.headers["resay-detail"]
    await publish_run(lab, 1)
    assert await codes_of(lab, 1) == {"cancelled": 1}


async def test_a_stream_that_bypasses_the_cache_ends_when_its_caller_hangs_up(
    lab, anywhere, provider, events_of
):
    events, ended = await events_of(CHAT, Say("ping")), asyncio.Event()

    async def endless():
        try:
            while True:
                yield events[1]
                await asyncio.sleep(0.02)
        finally:
            ended.set()

    gateway, _ = await anywhere()
    provider.then(Events(endless()))
    url, off = f"{gateway.url}/v1/chat/completions", {"x-resay-cache": "off"}
    async with lab.http.post(url, json=ask(stream=True), headers=off) as reply:
        await reply.content.readline()
        reply.close()
    await asyncio.wait_for(ended.wait(), 30)


@pytest.mark.parametrize(
    ("setting", "headers", "called"),
    [
        (False, {"x-resay-cache": "off"}, False),
        (False, {}, True),
        (None, {}, False),
        (True, {"x-resay-cache": "off", "idempotency-key": "mine"}, True),
    ],
    ids=["bypass", "kept by the setting", "stored", "with an id"],
)
async def test_a_queued_request_whose_caller_hangs_up(lab, provider, setting, headers, called):
    given = {} if setting is None else {"cancel_on_hang_up": setting}
    lab.configure("providers.openai.concurrency = 1", **given)
    worker, gateway = await lab.worker(), await lab.gateway()
    provider.hold()
    begun = asyncio.create_task(gateway.post(ask("begun")))
    await provider.wait_for_calls(1)
    queued = asyncio.create_task(gateway.post(ask("queued"), headers))

    async def both_wait():
        return len([key for key in await lab.keys("lease") if key.endswith(b":holder")]) == 2

    await eventually(both_wait)
    for caller in (begun, queued):
        caller.cancel()
    if not called:
        await worker.until("resay_errors_total", 1, code="cancelled")
    provider.release()
    await worker.until("resay_requests_total", 2)
    assert [each.prompt for each in provider.requests] == ["begun", "queued"][: 1 + called]
    assert (await gateway.post(ask("begun"))).headers["x-resay-cache"] == "hit"


async def test_a_gzipped_request_is_read_within_the_limit(lab, provider):
    lab.configure(max_request_bytes=1_000_000)
    await lab.worker()
    zipped = [
        gzip.compress(json.dumps({"id": "1", "body": ask("x" * n)}).encode())
        for n in (900_000, 50_000_000)
    ]
    said = []
    for body in (zipped[0], zipped[0], zipped[1], zipped[0][:-20]):
        await lab.publish(body, content_encoding="gzip", correlation_id="1")
        result = await lab.result()
        said.append(result["error"]["code"] if result["error"] else result["cache"]["outcome"])
    assert said == ["miss", "hit", "too_large", "invalid_request"]
    assert provider.requests[0].body == ask("x" * 900_000)


async def test_waiting_is_timed_from_the_publisher_s_timestamp(lab, worker):
    for ago in (timedelta(minutes=10), timedelta(days=400)):
        await lab.publish({"id": "1", "body": ask(str(ago))}, timestamp=datetime.now(UTC) - ago)
    for name in ("resay_queue_duration_seconds", "resay_result_duration_seconds"):
        await worker.until(f"{name}_count", 2, resay_namespace="*")
        assert 600 <= await worker.metric(f"{name}_sum") < 900


@pytest.mark.parametrize(
    ("text", "status"),
    [("a" * 16_000, 200), ("é" * 8000, 200), ("a" * 17_000, 400)],
    ids=["long", "escaped", "over"],
)
async def test_metadata_in_a_header_has_the_limit_that_is_stated(gateway, text, status):
    reply = await gateway.post(ask(), {"x-resay-metadata": json.dumps(text)})
    assert reply.status == status
    assert ("over the limit of 16,384" in reply.said) == (status == 400)


async def test_a_kept_result_that_is_damaged_is_an_error_and_not_a_wait(lab, client):
    await client.request(ask(), id="kept", keep_result_s=60)
    await lab.redis.set((await lab.keys("result"))[0], b"damaged")
    with pytest.raises(resay.ResayError, match="is damaged"):
        await client.result("kept")
