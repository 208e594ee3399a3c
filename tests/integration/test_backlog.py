"""Nothing that waits is hidden or left behind, however the settings change."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from resay.backends.broker.queues import Queues
from resay.core.clock import Clock
from tests.support.bodies import ask, ask_many, outcomes
from tests.support.lab import eventually

MANY = "".join(f"namespaces.team-{number}.share = 1\n" for number in range(200))


async def stats(lab, *options):
    return json.loads((await lab.cli("stats", "--json", *options)).out)


async def test_requests_to_a_silent_provider_are_shown_by_team_with_their_age(lab, provider):
    lab.configure("namespaces.search.share = 1\nproviders.openai.concurrency = 4")
    ahead = [0]
    clock = Clock(lambda: time.time() + ahead[0], lambda: time.monotonic() + ahead[0])
    worker, client = await lab.worker(clock), await lab.client()
    provider.hold()
    asking = asyncio.gather(*(client.request(ask(str(n)), namespace="search") for n in range(20)))
    await worker.until("resay_held_requests", 4, resay_namespace="search", state="waiting")
    await lab.until_depth("dispatch.openai@search", 12)
    await provider.wait_for_calls(4)
    ahead[0] = 45

    async def shown():
        report = await stats(lab)
        return report if report["silent_s"].get("openai", 0) >= 45 else None

    [load] = (await eventually(shown))["work"]
    assert (load["namespace"], load["provider"]) == ("search", "openai")
    assert (load["queued"], load["waiting"], load["calling"]) == (12, 4, 4)
    assert load["oldest_s"] >= 45
    assert await worker.metric("resay_oldest_request_seconds", resay_namespace="search") >= 45
    assert await worker.metric("resay_provider_silent_seconds", provider="openai") >= 45
    assert "openai has sent nothing for" in (await lab.cli("stats")).out
    doctor = (await lab.cli("doctor")).out
    assert "12 queued, 4 waiting and 4 calling" in doctor
    assert "warn calls to openai: has sent nothing for" in doctor

    provider.release()
    await asking
    assert await worker.metric("resay_provider_silent_seconds") == 0

    async def cleared():
        return (await stats(lab))["work"] == []

    await eventually(cleared)


async def test_what_waits_beside_a_cache_file_is_shown_too(lab, provider):
    lab.embed()
    lab.configure("providers.openai.concurrency = 2")
    provider.hold()
    asking = asyncio.ensure_future(ask_many(await lab.client(), 10))

    async def shown():
        return (await stats(lab))["work"]

    [load] = await eventually(shown)
    assert (load["waiting"], load["calling"]) == (8, 2)
    provider.release()
    await asking


async def test_since_gives_each_team_s_counts_and_its_reasons_for_not_storing(lab, anywhere):
    _, client = await anywhere("namespaces.a.share = 1")
    for namespace, model in (("a", "gpt-4o"), ("a", "gpt-4o"), ("a", "gpt-4o-mini"), ("b", "m")):
        await client.request(ask(model=model), namespace=namespace)
    await client.request(ask(), namespace="a", cache="off")
    today = datetime.now(UTC).date()

    async def counted():
        rows = (await stats(lab, "--since", today - timedelta(days=1)))["namespaces"]
        return rows if sum(row["requests"] for row in rows) == 5 else None

    a, b = await eventually(counted)
    assert (a["namespace"], a["hit_share"], a["not_stored"]) == ("a", 0.25, {"mode_off": 1})
    assert a["dollars_spent"] > a["dollars_saved"] > 0
    assert b["not_stored"] == {}
    assert "Not stored in a: 1 mode_off." in (await lab.cli("stats", "--since", "2000-01-01")).out
    assert (await lab.cli("stats", "--since", today + timedelta(days=2))).code == 2
    await lab.cli("stats", "--reset")
    assert (await stats(lab, "--since", "2000-01-01"))["namespaces"] == []


async def test_since_leaves_out_earlier_days(lab):
    today = datetime.now(UTC).date()
    for back, requests in ((1, 1), (2, 10), (3, 100)):
        name = f"{lab.prefix}:stats:{{v1}}:day:{today - timedelta(days=back)}"
        await lab.redis.hset(name, "a::requests", requests)
    [row] = (await stats(lab, "--since", today - timedelta(days=2)))["namespaces"]
    assert row["requests"] == 11


async def accept_twelve(lab, provider, queue, **fields):
    """Leaves them in a dispatch queue, with no worker."""
    worker = await lab.worker()
    provider.hold()
    for number in range(12):
        await lab.publish({"id": str(number), "body": ask(str(number)), **fields})
    await lab.until_depth(queue, 10)

    async def listed():
        return lab.name(queue) in await lab.store().boards.read("queues")

    await eventually(listed)
    await worker.kill()
    provider.release()


async def test_the_requests_of_a_namespace_that_is_removed_are_answered(lab, provider):
    lab.configure("namespaces.old.share = 1\nproviders.openai.concurrency = 1")
    await accept_twelve(lab, provider, "dispatch.openai@old", namespace="old")
    lab.configure()
    await lab.worker()
    results = [await lab.result() for _ in range(12)]
    assert {each["status"] for each in results} == {"ok"}


async def test_the_requests_of_a_provider_that_is_removed_go_to_no_other(lab, provider):
    own = await lab.another_provider()
    lab.configure(f"providers.own = {{base_url='{own.openai_url}', models=['*'], concurrency=1}}")
    await accept_twelve(lab, own, "dispatch.own")
    lab.configure()
    await lab.worker()
    results = [await lab.result() for _ in range(12)]
    assert {each["error"]["code"] for each in results} == {"unknown_model"}
    assert "own, was removed" in results[0]["error"]["message"]
    assert provider.calls == 0
    await lab.until_depth("dead", 12)


async def test_a_provider_that_another_worker_has_is_left_to_it(lab):
    own = await lab.another_provider()
    lab.configure(f"providers.own = {{base_url='{own.openai_url}', concurrency=1}}")
    await lab.worker()
    own.hold()
    asking = asyncio.gather(
        *[(await lab.client()).request(ask(str(n)), provider="own") for n in range(5)]
    )
    await lab.until_depth("dispatch.own", 3)
    lab.configure()
    turns = [0]

    def minute_by_minute():
        turns[0] += 60
        return time.monotonic() + turns[0]

    await lab.worker(Clock(time.time, minute_by_minute))
    async with lab.redis.monitor() as commands:
        for _ in range(3):  # the last read follows two whole turns of this worker
            while "board:providers" not in (line := (await commands.next_command())["command"]) or (
                "HGETALL" not in line
            ):
                pass
    own.release()
    assert set(outcomes(await asking)) == {"miss"}


async def existing(lab, providers=("openai", "anthropic")):
    broker, queues = lab.broker(), Queues(lab.prefix)
    wanted = [queues.dispatch(name, f"team-{n}") for name in providers for n in range(10)]
    return [each.name for each in wanted if await broker.depth(each)]


async def test_of_200_namespaces_only_those_in_use_have_a_queue(lab):
    lab.configure(MANY)
    first, client = await lab.worker(), await lab.client()
    assert await existing(lab) == []
    assert outcomes([await client.request(ask(), namespace="team-7")]) == ["miss"]
    assert await existing(lab) == [lab.name("dispatch.openai@team-7")]
    await lab.worker()
    await lab.until_consumers("dispatch.openai@team-7", 2)
    await first.stop()
    assert await lab.doctor() == (0, [])


@pytest.mark.parametrize("redis_is_up", [True, False])
async def test_a_team_s_queue_is_found_without_the_roster(lab, redis, redis_is_up):
    lab.configure(MANY)
    await lab.declare("dispatch.openai@team-7")
    await lab.publish({"id": "1", "body": ask(), "namespace": "team-7"}, "dispatch.openai@team-7")
    if not redis_is_up:
        await redis.stop(0)
    await lab.worker()
    assert (await lab.result())["status"] == "ok"
    assert (await (await lab.client()).request(ask("new"), namespace="team-8")).status == "ok"
