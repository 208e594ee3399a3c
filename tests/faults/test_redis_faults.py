"""Redis away, frozen, full or corrupt."""

import asyncio
import json
import random
import re
import signal
import time
from pathlib import Path

import pytest
from redis.exceptions import DataError

import resay
from resay.backends.store.base import Address
from resay.backends.store.redis.connection import RedisConnection
from resay.backends.store.redis.names import Names
from resay.testing import Say
from tests.support.bodies import all_ids, ask, outcomes, with_tool
from tests.support.lab import eventually
from tests.support.proxy import Proxy

DEPLOYING = (Path(__file__).parents[2] / "docs/how-to/deploying.md").read_text()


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
    await worker.until("resay_held_answers", 0)
    assert outcomes([await client.request(ask(text)) for text in ("new", "newer")]) == [
        "hit",
        "miss",
    ]


async def test_a_corrupt_entry_is_a_counted_miss(lab, client, worker):
    await client.request(ask())
    [name] = await lab.keys("answer")
    await lab.redis.setrange(name, 40, b"??")
    assert outcomes([await client.request(ask()) for _ in "12"]) == ["miss", "hit"]
    assert await worker.metric("resay_corrupt_entries_total") == 1


async def test_a_busy_pool_is_not_an_outage(lab, provider):
    await lab.spawn(RESAY_REDIS_TIMEOUT_S="2")
    client = await lab.client()
    provider.make_id = lambda *_: (
        None
    )  # so each hit also claims its attempt, with a command of its own
    await client.request(with_tool())
    results = await asyncio.gather(*(client.run().request(with_tool()) for _ in range(200)))
    assert outcomes(results) == ["hit"] * 200
    assert all("/attempt-1/" in made for made in all_ids(results))


async def test_a_busy_process_is_not_an_outage(lab):
    connection = RedisConnection(lab.settings(RESAY_REDIS_TIMEOUT_S="0.2"))
    lab.stack.push_async_callback(connection.close)
    await connection.run(lambda redis: redis.ping())

    async def blocked_meanwhile(redis):
        time.sleep(0.6)
        return await redis.ping()

    assert await connection.run(blocked_meanwhile)


@pytest.mark.parametrize("on_cache_down", ["call", "wait"])
@pytest.mark.parametrize("kind", ["limits", "lease", "answer", "receipt", "purges", "stats"])
async def test_a_key_of_the_wrong_type_fails_only_its_command(lab, caplog, kind, on_cache_down):
    worker, client = await lab.worker(RESAY_ON_CACHE_DOWN=on_cache_down), await lab.client()
    await client.request(ask("stored"))
    key = (await client.request(ask(), cache="only", check=False)).cache.key
    names = Names(lab.prefix)
    name = {
        "limits": names.limits("openai"),
        "lease": names.of(Address("lease", "default", key)),
        "answer": names.of(Address("answer", "default", key)),
        "receipt": names.of(Address("receipt", "default", key, "1")),
        "purges": f"{lab.prefix}:purges",
        "stats": names.stats(),
    }[kind]
    await lab.redis.pipeline().delete(name).rpush(name, "a list").execute()
    results = [await client.request(ask(), id="1"), await client.request(ask("stored"))]
    assert outcomes(results) == ["miss", "hit"]
    await eventually(lambda: worker.metric("resay_cache_command_errors_total"))
    assert "cache down" not in caplog.messages
    assert await lab.redis.type(name) == b"list"


async def test_a_bug_of_ours_is_no_outage(lab):
    connection = RedisConnection(lab.settings())
    lab.stack.push_async_callback(connection.close)
    with pytest.raises(DataError):
        await connection.run(lambda redis: redis.set("key", None))
    with pytest.raises(DataError):
        await connection.script("return 1", [], None)
    with pytest.raises(resay.CacheDown, match="failed a command"):
        await connection.script("return nothing.at_all", [])
    assert not connection.health.problems


async def test_a_large_read_over_a_slow_network_is_no_outage(lab, redis, provider):
    await lab.worker()
    client, text = await lab.client(), random.Random(1).randbytes(2_000_000).hex()
    provider.then(Say(text))
    await client.request(ask())
    slow = await lab.stack.enter_async_context(Proxy(redis.port))
    slow.bytes_per_s = 2_000_000
    url = f"redis://127.0.0.1:{slow.port}"
    gateway = await lab.gateway(RESAY_REDIS_URL=url, RESAY_REDIS_TIMEOUT_S="0.4")
    assert text in (await gateway.post(ask())).said
    assert await gateway.metric("resay_requests_total", outcome="hit") == 1


async def as_user(lab, redis, *rules):
    await lab.redis.execute_command("ACL", "SETUSER", "narrow", "reset", "on", ">secret", *rules)
    lab.configure(redis_url=f"redis://narrow:secret@127.0.0.1:{redis.port}/0")


async def test_a_redis_that_refuses_scripts_is_named_and_still_gives_hits(lab, redis, provider):
    sound, client = await lab.worker(), await lab.client()
    await client.request(ask())
    await sound.stop()
    await as_user(lab, redis, "~*", "+@all", "-@scripting")
    worker, gateway = await lab.spawn(), await lab.gateway()
    code, [failure] = await lab.doctor()
    assert code == 1
    assert "refuses scripts. Allow EVAL" in failure
    assert "refuses scripts" in worker.logs()
    assert "narrow" not in worker.logs()
    assert await worker.metric("resay_cache_problem", cause="permission") == 1
    missed = await gateway.post(ask("new"))
    assert missed.status == 503
    assert "refuses scripts" in missed.said
    hit, queued = await client.request(ask()), await client.request(ask("queued"))
    assert outcomes([hit, queued]) == ["hit", "degraded"]
    assert "refuses scripts" in queued.warnings[0]

    await as_user(lab, redis, "~*", "+@all")
    await worker.until("resay_cache_up", 1)
    assert (await gateway.post(ask("new"))).status == 200


async def test_doctor_names_any_other_command_that_is_refused(lab, redis):
    await as_user(lab, redis, "~*", "+@all", "-hincrbyfloat")
    await lab.worker()
    _, [failure] = await lab.doctor()
    assert "HINCRBYFLOAT" in failure


DOCUMENTED = re.search(r"ACL SETUSER resay on >PASSWORD (.*)", DEPLOYING)


@pytest.mark.parametrize("rules", ["~* +@all -@dangerous", DOCUMENTED[1]])
async def test_a_user_with_few_rights_can_do_everything(lab, redis, provider, rules):
    await as_user(lab, redis, *rules.replace("resay", lab.prefix).split())
    lab.configure("providers.openai.requests_per_minute = 6000")
    workers, client = [await lab.worker(), await lab.worker()], await lab.client()
    provider.make_id = lambda *_: None
    tools = resay.Toolbox(lab.env["RESAY_REDIS_URL"], prefix=lab.prefix)
    tools.tool(lambda: "14:10", name="tide", cache_s=60)
    body = ask(tools=tools.definitions())
    twins = await asyncio.gather(*(client.run().request(body) for _ in range(10)))
    async with tools:
        await tools.run(twins[0])
        assert await tools.invalidate("tide") == 1
    assert provider.calls == 1
    assert await lab.doctor() == (0, [])
    for command in ("stats", "export -o a.jsonl", "purge -n default --yes", "import a.jsonl"):
        assert (await lab.cli(*command.split())).code == 0
    assert [await each.metric("resay_cache_command_errors_total") for each in workers] == [0, 0]
    assert {each["object"] for each in await lab.redis.acl_log()} <= {"info", "client|setinfo"}
