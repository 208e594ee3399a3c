"""A Redis that is full loses answers, and nothing else."""

import asyncio
import itertools
import re
import secrets
from pathlib import Path

import pytest
import yaml
from redis.asyncio import RedisCluster

import resay
from resay.backends.store import redis as backend
from resay.backends.store.base import EVICTABLE, Address
from resay.backends.store.redis.checks import COMMANDS
from resay.backends.store.redis.urls import open_client
from resay.testing import Say
from tests.support.bodies import ask, ask_many, bulky, outcomes, with_tool
from tests.support.lab import eventually

LIMIT, ANSWER = 8 << 20, 40_000
COMPOSE = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())


@pytest.fixture
async def small(lab):
    """A Redis of 8 MB, with the options that Compose gives it."""
    command = re.sub(r"\$\{REDIS_MAXMEMORY.*?\}", "8mb", COMPOSE["services"]["redis"]["command"])
    server = await lab.start_redis(*command.split(" --")[1:])
    lab.use_redis(server.url)
    return server


async def flood(client, provider, times):
    """Gives the results, in order."""
    provider.script, results = bulky(ANSWER), []
    while len(results) * ANSWER < times * LIMIT:
        results += await ask_many(client, 25, f"flood {len(results)} ")
    return results


async def state_in(lab):
    passing = (*EVICTABLE, "lease", "probe", "board")
    names = {name.decode() async for name in lab.redis.scan_iter()}
    return {name for name in names if name.split(":")[1] not in passing}


async def test_ten_times_its_size_in_answers_evicts_no_state(lab, small, provider):
    lab.configure("namespaces.default.budget_usd = 1000")
    worker, client, ran = await lab.worker(), await lab.client(), []
    url, prefix = small.url, lab.prefix
    sessions = await lab.stack.enter_async_context(resay.Sessions(url, prefix=prefix))
    tools = resay.Toolbox(url, prefix=prefix)
    tools.tool(lambda port: ran.append(port), name="get_tide")
    await lab.stack.enter_async_context(tools)

    await sessions.set("thread", "plan", "book the ferry")
    await tools.run(called := await client.request(with_tool()))
    kept = await client.result(await client.submit(ask("later")))
    uncached = await client.request(ask("once"), id="once", cache="off")
    await client.request(ask("again"), run={"id": "repeats"})
    await client.run("stopped").cancel()
    state = await state_in(lab)

    assert set(outcomes(await flood(client, provider, 10))) == {"miss"}
    assert await state_in(lab) >= state
    assert await sessions.get("thread", "plan") == "book the ferry"
    await tools.run(called)
    assert len(ran) == 1
    assert (await client.result(kept.id)).text == kept.text
    assert (await client.request(ask("once"), id="once", cache="off")).text == uncached.text
    assert (await client.request(ask("again"), run={"id": "repeats"})).cache.sample == 1
    await worker.stop()  # which remembers the cancel by itself
    await lab.worker()
    assert (await client.run("stopped").request(ask("new"), check=False)).error.code == "cancelled"
    assert await lab.doctor() == (0, [])


async def test_with_a_bucket_every_evicted_answer_still_hits(lab, small, s3, provider):
    lab.configure(bucket_url=s3.url(), bucket_timeout_s=30)
    await lab.worker()
    first = await flood(client := await lab.client(), provider, 10)
    assert len(await lab.keys("answer")) < len(first) / 10
    for _ in ("evicted", "flushed"):
        again = await flood(client, provider, 10)
        assert [each.text for each in again] == [each.text for each in first]
        assert provider.calls == len(first)
        await lab.redis.flushall()


async def test_the_answers_in_use_stay_and_room_is_left_for_others(lab, small, provider):
    worker, client = await lab.worker(), await lab.client()
    provider.script = bulky(ANSWER)
    await client.request(ask("used"))
    await ask_many(client, 60, "idle ")
    [idle, *_] = await lab.keys("answer")

    async def aged():
        return await lab.redis.object("idletime", idle) >= 2

    await eventually(aged)
    await client.request(ask("used"))
    while not await worker.metric("resay_evicted_answers_total"):
        await ask_many(client, 5, secrets.token_hex())
    assert outcomes([await client.request(ask("used"))]) == ["hit"]
    assert 0.5 < await worker.metric("resay_cache_memory_ratio") < 0.97
    assert "OOM" not in str(await lab.redis.info("errorstats"))


async def test_it_makes_room_without_the_right_to_info(lab, small, provider):
    await lab.redis.execute_command("ACL", "SETUSER", "default", "-info")
    await lab.worker()
    assert set(outcomes(await flood(await lab.client(), provider, 2))) == {"miss"}


async def test_state_takes_the_room_of_answers_and_then_fails_clearly(lab, small, provider):
    await lab.worker()
    await flood(client := await lab.client(), provider, 1)
    async with resay.Sessions(small.url, prefix=lab.prefix) as sessions:
        written = 0
        with pytest.raises(resay.CacheDown, match=r"is full.*Give it more memory"):
            while True:
                await sessions.set(str(written), "text", secrets.token_hex(10_000))
                written += 1
        assert await lab.keys("answer") == []
        assert len(await sessions.threads()) == written > 300
    await lab.redis.config_set("maxmemory", "6mb")
    provider.then(Say("unkept"))
    [warning] = (await client.request(ask(), keep_result_s=60)).warnings
    assert "was not kept" in warning
    _, [failure] = await lab.doctor()
    assert "Raise maxmemory" in failure


async def test_each_node_of_a_cluster_makes_its_own_room(lab, on_cluster, cluster_url):
    store, cluster = lab.store(), open_client(cluster_url, 1, 5)
    lab.stack.push_async_callback(cluster.aclose)
    await cluster.config_set("maxmemory", "8mb", target_nodes=RedisCluster.PRIMARIES)
    try:
        state = {Address("result", "a", str(n)): b"kept" for n in range(30)}
        await store.values.put_many(state, 600)
        for step in range(50):
            keys = (Address("answer", "a", f"{step} {n}") for n in range(20))
            await asyncio.gather(*(store.values.put_many({at: b"-" * ANSWER}, 600) for at in keys))
        assert await store.values.get_many(list(state)) == list(state.values())
        assert store.memory.evicted > 0
    finally:
        await cluster.config_set("maxmemory", 0, target_nodes=RedisCluster.PRIMARIES)


@pytest.mark.parametrize("place", [0, -1])
async def test_a_node_that_is_full_of_state_keeps_no_other_from_making_room(
    lab, on_cluster, cluster_url, place
):
    store, cluster = lab.store(), open_client(cluster_url, 1, 5)
    lab.stack.push_async_callback(cluster.aclose)
    await cluster.initialize()
    node = sorted(cluster.get_primaries(), key=lambda each: each.name)[place]
    addresses = (Address("answer", "a", str(n)) for n in itertools.count())
    its = (at for at in addresses if cluster.get_node_from_key(store.contents.name_of(at)) == node)
    await cluster.config_set("maxmemory", "1mb", target_nodes=RedisCluster.PRIMARIES)
    try:
        await cluster.config_set("maxmemory", "8mb", target_nodes=node)
        for address in itertools.islice(its, 1000):
            await store.values.put_many({address: b"-" * ANSWER}, 600)
        assert store.memory.evicted > 0
    finally:
        await cluster.config_set("maxmemory", 0, target_nodes=RedisCluster.PRIMARIES)


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru", "volatile-ttl"])
async def test_doctor_fails_on_a_redis_that_could_evict_state(lab, small, policy):
    await lab.worker()
    await lab.redis.config_set("maxmemory-policy", policy)
    code, [failure] = await lab.doctor()
    assert code == 1
    assert "Set maxmemory-policy noeviction" in failure


def test_doctor_asks_for_the_right_to_every_command_in_the_source():
    source = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    calls = r"""redis\.p?call\('(\w+)|command\(\s*"([A-Z]+)"|(?:client|pipeline)\.(\w+)\("""
    used = {"".join(groups).upper() for groups in re.findall(calls, source)}
    no_commands = {"PIPELINE", "EXECUTE", "EXECUTE_COMMAND", "ACLOSE", "DELETE"}
    checked_apart = {"EVAL", "INFO"}
    assert len(used) > 20
    assert used - no_commands - checked_apart <= {each.split()[0] for each in COMMANDS}
