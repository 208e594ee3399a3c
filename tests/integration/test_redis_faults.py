"""Redis away, frozen, full or corrupt."""

import asyncio
import json
import signal
import time

import pytest

from resay.local import Redis, find_programs
from resay.store.link import RedisLink
from tests.support.bodies import all_ids, ask, outcomes, with_tool


@pytest.fixture
async def redis(lab):
    """A Redis that the test may break."""
    server = Redis((await find_programs()).redis, lab.folder / "redis")
    await server.start()
    lab.stack.push_async_callback(server.stop, 0)
    lab.use_redis(server.url)
    lab.configure(redis_timeout_s=1)
    return server


async def test_a_frozen_redis_is_a_bounded_wait_and_then_recovers(lab, redis, provider):
    worker, client = await lab.spawn(), await lab.client()
    await client.request(ask())
    redis.process.signal(signal.SIGSTOP)
    results = await asyncio.gather(*(client.request(ask(str(n % 50))) for n in range(100)))
    assert "degraded" in outcomes(results)
    assert set(outcomes(results)) <= {"degraded", "shared"}
    only = await client.request(ask(), cache="only", check=False)
    assert (only.error.code, only.error.retryable) == ("cache_down", True)
    redis.process.signal(signal.SIGCONT)
    await worker.until("resay_cache_up", 1)
    assert outcomes([await client.request(ask())]) == ["hit"]
    events = [json.loads(line)["event"] for line in worker.logs().splitlines()]
    assert [event for event in events if event.startswith("cache")] == ["cache down", "cache up"]


async def test_a_worker_starts_without_redis_and_gives_tagged_ids_meanwhile(lab, redis, provider):
    await redis.stop(0)
    worker, client = await lab.worker(), await lab.client()
    provider.make_id = lambda *_: None
    result = await client.run("r").request(with_tool())
    assert (result.cache.outcome, all_ids([result])[0][:3]) == ("degraded", "rn-")
    assert "Redis is away" in result.warnings[0]
    await redis.start()
    await worker.until("resay_cache_up", 1)
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["miss", "hit"]


async def test_on_cache_down_wait_makes_no_call_until_redis_is_back(lab, redis, provider):
    worker, client = await lab.worker(RESAY_ON_CACHE_DOWN="wait"), await lab.client()
    await redis.stop(0)
    waiting = asyncio.create_task(client.request(ask()))
    await worker.until("resay_cache_up", 0)
    with pytest.raises(TimeoutError):
        await provider.wait_for_calls(1, timeout=0.5)
    await redis.start()
    assert outcomes([await waiting]) == ["miss"]


async def test_a_full_redis_still_gives_hits(lab, redis):
    worker, client = await lab.worker(), await lab.client()
    await client.request(ask())
    await lab.redis.config_set("maxmemory", 1)
    assert outcomes([await client.request(ask(text)) for text in ("new", "ping")]) == [
        "degraded",
        "hit",
    ]
    assert await worker.metric("resay_cache_up") == 0
    await lab.redis.config_set("maxmemory", 0)
    await worker.until("resay_cache_up", 1)
    assert outcomes([await client.request(ask("new")) for _ in "12"]) == ["miss", "hit"]


async def test_a_corrupt_entry_is_a_counted_miss(lab, client, worker):
    await client.request(ask())
    [name] = await lab.keys("answer")
    await lab.redis.setrange(name, 40, b"??")
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["miss", "hit"]
    assert await worker.metric("resay_corrupt_entries_total") == 1


async def test_a_busy_pool_is_not_an_outage(lab, provider):
    await lab.spawn()
    client = await lab.client()
    provider.make_id = lambda *_: (
        None
    )  # so each hit also claims its attempt, with a command of its own
    await client.request(with_tool())
    results = await asyncio.gather(*(client.run().request(with_tool()) for _ in range(200)))
    assert outcomes(results) == ["hit"] * 200
    assert all("/attempt-1/" in made for made in all_ids(results))


async def test_a_busy_process_is_not_an_outage(lab):
    link = RedisLink(lab.settings(RESAY_REDIS_TIMEOUT_S="0.2"))
    lab.stack.push_async_callback(link.close)
    await link.run(lambda redis: redis.ping())

    async def blocked_meanwhile(redis):
        time.sleep(0.6)
        return await redis.ping()

    assert await link.run(blocked_meanwhile)
