"""A batch survives the loss of its worker, and restarts of RabbitMQ and Redis."""

import asyncio

import pytest

from resay.backends.broker.headers import CHEAPEST, LEFT_BATCH
from resay.backends.store.redis.answers import RedisValues
from resay.core.errors import CacheDown
from resay.engine.deferred.deferrer import Deferrer
from tests.support.bodies import CHAT, GEMINI, MESSAGES, ask
from tests.support.lab import eventually
from tests.support.waiting import LONG, defer, quick, tiers, until_cleaned_up, until_lines


@pytest.fixture(autouse=True)
def _quick(lab):
    lab.configure(quick(), lease_s=0.5)


async def paid_once(provider, results, count):
    assert tiers(await results) == ["batch"] * count
    assert provider.calls == count
    await until_cleaned_up(provider)


@pytest.mark.parametrize("api", [CHAT, MESSAGES, GEMINI])
async def test_a_worker_is_killed_between_creating_a_batch_and_recording_it(lab, provider, api):
    worker, client, killed = await lab.spawn(), await lab.client(), asyncio.Event()

    async def kill():
        provider.batches.on_create = None
        await worker.process.stop(0)
        killed.set()

    provider.batches.on_create = kill
    results = defer(client, 20, api)
    await killed.wait()
    await lab.worker()
    await paid_once(provider, results, 20)


async def test_a_worker_is_killed_while_it_gathers(lab, provider):
    lab.configure(quick().replace("0.1", "1"))
    worker, client = await lab.spawn(), await lab.client()
    await lab.declare("deferred.openai.1")
    results = defer(client, 20)
    await lab.until_depth("deferred.openai.1", 20)
    await worker.process.stop(0)
    assert not provider.batches.made
    await lab.worker()
    await paid_once(provider, results, 20)


async def test_a_worker_is_killed_while_it_collects(lab, provider):
    worker, client, provider.batches.stall_after = await lab.spawn(), await lab.client(), 0
    results = defer(client, 1500)
    await until_lines(provider, 1500)
    provider.batches.finish()
    await eventually(lambda: lab.keys("answer"))
    await worker.process.stop(0)
    assert len(await lab.keys("answer")) < 1500
    await lab.worker()
    await paid_once(provider, results, 1500)


@pytest.mark.parametrize("keeps_data", [True, False])
async def test_redis_restarts(lab, redis, provider, keeps_data):
    _, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    results = defer(client, 20)
    await until_lines(provider, 20)
    await asyncio.sleep(0.3)
    if not keeps_data:
        await lab.redis.flushall()
    await redis.stop()
    provider.batches.finish()
    await asyncio.sleep(1)
    await redis.start()
    await paid_once(provider, results, 20)


async def test_if_the_record_and_the_worker_are_both_lost_no_request_is(lab, redis, provider):
    worker, client, provider.batches.stall_after = await lab.spawn(), await lab.client(), 0
    results = defer(client, 20)
    await until_lines(provider, 20)
    await worker.process.stop(0)
    await lab.redis.flushall()
    provider.batches.stall_after = None
    await lab.worker()
    assert tiers(await results) == ["batch"] * 20


async def test_twins_share_a_line_although_redis_failed_as_it_was_added(lab, provider, monkeypatch):
    put_many, failed, failures = RedisValues.put_many, asyncio.Event(), iter(range(21, 0, -1))

    async def fail_for_long(self, values, *arguments, **options):
        if any(each.kind == "deferred" and each.namespace for each in values) and next(failures, 0):
            failed.set()
            raise CacheDown("Redis is restarting")
        await put_many(self, values, *arguments, **options)

    monkeypatch.setattr(RedisValues, "put_many", fail_for_long)
    provider.batches.delay_s = 3
    await lab.worker()
    client = await lab.client()
    first = defer(client, 1, within_s=3600)
    await failed.wait()
    second = defer(client, 1, within_s=36000)  # which would go into another batch
    assert [each.status for each in (*await first, *await second)] == ["ok", "ok"]
    assert provider.calls_by_tier == {"batch": 1}


async def test_a_request_that_left_a_batch_joins_its_twins_line(lab, provider):
    _, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    twin = defer(client, 1)
    await until_lines(provider, 1)
    headers = {LEFT_BATCH: "earlier", CHEAPEST: "flex"}
    await lab.publish(
        {"id": "left", "body": ask("q0"), "within_s": LONG}, "dispatch.openai", headers=headers
    )

    async def has_chosen():
        return provider.calls_by_tier["standard"] or await lab.depth("deferred.openai.1") == 2

    await eventually(has_chosen)
    provider.batches.finish()
    assert ((await lab.result())["status"], (await twin)[0].status) == ("ok", "ok")
    assert +provider.calls_by_tier == {"batch": 1}


async def test_a_request_gets_no_line_while_its_twin_is_at_flex(lab, provider):
    _, client, body = await lab.worker(), await lab.client(), {"model": "gpt-5"}
    provider.hold()
    sooner = defer(client, 1, within_s=80, body=body)
    await provider.wait_for_calls(1)
    later = defer(client, 1, body=body)
    await asyncio.sleep(1.5)  # in which its batch would be submitted
    provider.release()
    assert [each.status for each in (*await sooner, *await later)] == ["ok", "ok"]
    assert (provider.calls_by_tier, provider.batches.made) == ({"flex": 1}, [])


async def test_a_twin_gets_no_line_if_the_batch_ends_just_after_its_lookup(
    lab, provider, monkeypatch
):
    _, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    first, join_twin = defer(client, 1), Deferrer.join_twin
    await until_lines(provider, 1)

    async def too_late(deferrer, *arguments):
        monkeypatch.undo()
        provider.batches.stall_after = None
        provider.batches.finish()
        await eventually(lambda: not deferrer.book.latest.batches)
        return await join_twin(deferrer, *arguments)

    monkeypatch.setattr(Deferrer, "join_twin", too_late)
    assert [each.status for each in (*await defer(client, 1), *await first)] == ["ok", "ok"]
    assert provider.calls_by_tier == {"batch": 1}


async def test_a_batch_stops_gathering_once_those_before_it_have_ended(lab, provider):
    _, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    # Each has another urgency, and so its own batch. With eight out, the next waits for minutes.
    earlier = [defer(client, 1, within_s=LONG * 2**n / 4, text=str(n)) for n in range(8)]
    await until_lines(provider, 8)
    last = defer(client, 1)
    await lab.until_depth("deferred.openai.9", 1)
    provider.batches.stall_after = None
    provider.batches.finish()
    assert [tiers(await each) for each in (*earlier, last)] == [["batch"]] * 9
