"""Fair shares, budgets and limits, on three real workers."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from resay.testing import Drop, Http, default_script
from tests.support.bodies import ask, ask_many, completion, outcomes
from tests.support.lab import eventually
from tests.support.limited import LimitedScript, TokenBucket

# Each scripted answer has 20 tokens in and 10 out, and so costs $1.
PRICED = 'providers.openai.prices."gpt-*" = {input = 25000, output = 50000}\n'


async def three_workers(lab, toml, **settings):
    lab.configure(toml, **settings)
    return await asyncio.gather(*(lab.spawn() for _ in range(3)))


async def submit_many(client, team, count, **more):
    bodies = (ask(f"{team} {n}") for n in range(count))
    return await asyncio.gather(*(client.submit(body, namespace=team, **more) for body in bodies))


def slowly(seconds):
    async def script(asked):
        await asyncio.sleep(seconds)
        return default_script(asked)

    return script


def teams_of(provider):
    return [each.prompt.split()[0] for each in provider.requests]


async def test_a_team_passes_another_s_backlog_and_busy_teams_get_their_shares(lab, provider):
    named = "providers.openai.concurrency = 4\nnamespaces.big.share = 3\nnamespaces.'é 1' = {}"
    workers, client = await three_workers(lab, named), await lab.client()
    provider.script = slowly(0.1)
    provider.hold()
    await submit_many(client, "big", 5000, priority=5)
    await lab.until_depth("requests", 0)
    provider.release()

    before = provider.calls
    await client.request(ask("unnamed"), priority=1)
    assert teams_of(provider).index("unnamed") - before < 3 * 12  # 12 calls are made at once

    provider.hold()
    await submit_many(client, "é 1", 400, priority=1)
    await lab.until_depth("requests", 0)
    provider.release()
    await provider.wait_for_calls(provider.calls + 50)
    provider.requests.clear()
    await provider.wait_for_calls(provider.calls + 400)
    calls = Counter(teams_of(provider))
    assert calls["big"] / calls["é"] == pytest.approx(3, rel=0.1)

    waiting = {
        each["name"]: each["messages"]
        for each in json.loads((await lab.cli("stats", "--json")).out)["queues"]
    }
    assert waiting[lab.name("dispatch.openai@big")] > 1000
    assert f"{lab.name('dispatch.openai@big')}: " in (await lab.cli("doctor")).out
    counted = [
        await each.metric("resay_queue_duration_seconds_count", resay_namespace="big")
        for each in workers
    ]
    assert sum(counted) >= 300


async def test_shares_also_hold_at_a_provider_s_rate_limit(lab, provider):
    await three_workers(lab, "providers.openai.concurrency = 8\nnamespaces.big.share = 3")
    taken, limited, client = (
        [],
        LimitedScript(TokenBucket(80, 0.25), "requests"),
        await lab.client(),
    )

    async def script(asked):
        if not isinstance(reply := await limited(asked), Http) or reply.status == 200:
            taken.append(asked.prompt.split()[0])
        return reply

    provider.script = script
    provider.hold()
    await asyncio.gather(submit_many(client, "big", 900), submit_many(client, "small", 500))
    provider.release()
    await eventually(lambda: len(taken) >= 600)
    calls = Counter(taken[200:600])
    assert calls["big"] / calls["small"] == pytest.approx(3, rel=0.15)


async def test_many_requests_at_once_pass_a_budget_by_at_most_one_call(lab, provider):
    budget = "namespaces.default.budget_usd = 20.5\nnamespaces.other.budget_usd = 9"
    workers, client = await three_workers(lab, PRICED + budget), await lab.client()
    provider.script = slowly(0.1)
    results = await ask_many(client, 200)
    assert Counter(each.error and each.error.code for each in results) == {
        None: 21,
        "over_budget": 179,
    }
    assert provider.calls == 21
    assert await lab.depth("dead") == 0

    midnight = (datetime.now(UTC) + timedelta(days=1)).replace(
        hour=0, minute=0, second=0, microsecond=0
    )
    assert next(each.error for each in results if each.error).retry_at == midnight
    paid = next(n for n, each in enumerate(results) if not each.error)
    assert outcomes([await client.request(ask(str(paid)))]) == ["hit"]
    assert outcomes([await client.request(ask(), namespace="other")]) == ["miss"]
    refused = await (await lab.gateway()).post(ask("new"))
    assert (refused.status, refused.headers["x-should-retry"]) == (429, "false")
    assert f"is spent until {midnight:%Y-%m-%d} 00:00 UTC" in refused.said

    budgets = json.loads((await lab.cli("stats", "--json")).out)["budgets"]
    assert [(each["spent_usd"], each["left_usd"]) for each in budgets] == [(21, 0), (1, 8)]
    assert "$21.00" in (await lab.cli("stats")).out
    assert "warn budget of default: $0.00 is left" in (await lab.cli("doctor")).out

    async def is_shown():  # by the worker that spent it. The others look only twice a minute
        left = (w.metric("resay_budget_left_dollars", resay_namespace="other") for w in workers)
        return 8 in await asyncio.gather(*left)

    await eventually(is_shown)
    spent = [
        await each.metric("resay_namespace_dollars_spent_total", resay_namespace="default")
        for each in workers
    ]
    assert sum(spent) == 21


async def spent_usd(lab):
    return json.loads((await lab.cli("stats", "--json")).out)["budgets"][0]["spent_usd"]


async def test_a_killed_worker_s_calls_count_as_spent(lab, provider):
    lab.configure(PRICED + "namespaces.default.budget_usd = 5", lease_s=1)
    doomed, client = await lab.spawn(), await lab.client()
    await client.request(ask("first"))
    provider.hold()
    results = asyncio.create_task(ask_many(client, 3, max_tokens=10))
    await provider.wait_for_calls(4)
    await doomed.process.stop(0)
    provider.release()
    await lab.worker()
    assert Counter(each.status for each in await results) == {"ok": 1, "error": 2}
    assert provider.calls == 5
    assert await spent_usd(lab) == 5


async def test_a_worker_that_drains_leaves_no_reservation_behind(lab, provider):
    toml = "providers.openai.concurrency = 1\nnamespaces.default.budget_usd = 9\n"
    lab.configure(toml + PRICED, lease_s=0.5)
    worker, client = await lab.spawn(), await lab.client()
    await client.request(ask("first"))
    provider.hold()
    results = asyncio.create_task(ask_many(client, 3, max_tokens=10))
    await provider.wait_for_calls(2)
    stopping = asyncio.create_task(worker.process.stop(30))
    await eventually(lambda: "draining" in worker.logs())
    provider.release()
    await stopping
    await lab.worker()
    await results
    assert await spent_usd(lab) == 4


async def test_under_a_budget_no_call_begins_while_its_total_is_unknown(lab, redis, provider):
    lab.configure(PRICED + "namespaces.capped.budget_usd = 3")
    worker, client = await lab.worker(), await lab.client()
    run = client.run(namespace="capped")
    await run.request(ask("before"))
    await redis.stop(0)
    await lab.worker()  # which has never seen the total
    during = asyncio.gather(*(run.request(ask(str(n)), check=False) for n in range(4)))
    assert outcomes(await ask_many(client, 4, "no budget")) == ["degraded"] * 4
    assert provider.calls == 5
    await redis.start()
    await worker.until("resay_cache_up", 1)
    assert Counter(each.status for each in await during) == {"ok": 2, "error": 2}


async def test_spending_outlives_the_loss_of_redis_s_data(lab, redis):
    lab.configure(PRICED + "namespaces.'*'.budget_usd = 5")
    await lab.worker()
    await ask_many(client := await lab.client(), 4, "before")
    await (await lab.redis_client(redis)).flushall()

    async def is_restored():
        return await spent_usd(lab) == 4

    await eventually(is_restored)
    assert Counter(each.status for each in await ask_many(client, 3)) == {"ok": 1, "error": 2}


async def test_a_try_that_may_have_been_billed_counts_and_a_rejection_does_not(anywhere, provider):
    _, client = await anywhere(PRICED + "namespaces.default.budget_usd = 3")
    await client.request(ask("one"))
    provider.then(*[Http({"error": {}}, 400)] * 3, Drop())
    assert {each.error.code for each in await ask_many(client, 3)} == {"provider_rejected"}
    await client.request(ask("dropped, and then answered"))
    assert (await client.request(ask(), check=False)).error.code == "over_budget"


async def test_a_model_of_unknown_price_gets_one_call_under_a_budget(anywhere, provider):
    _, client = await anywhere("namespaces.default.budget_usd = 5")
    results = await ask_many(client, 5, model="home-made")
    assert Counter(each.error and each.error.code for each in results) == {
        None: 1,
        "unknown_price": 4,
    }
    stated = Http(completion({"content": "a"}, usage={"prompt_tokens": 1, "cost": 0.5}))
    provider.script = lambda _: stated
    assert outcomes(await ask_many(client, 5, model="priced-by-its-provider")) == ["miss"] * 5


@pytest.mark.parametrize("limit", ["requests_per_minute = 1", "tokens_per_minute = 30"])
async def test_a_team_past_its_rate_waits_and_holds_up_nobody(lab, provider, limit):
    lab.configure(f"providers.openai.concurrency = 1\nnamespaces.slow.{limit}")
    await lab.worker(), await lab.worker()
    client = await lab.client()
    await client.request(ask("first"), namespace="slow")
    deadline = datetime.now(UTC) + timedelta(seconds=1.5)
    late = [
        client.request(ask(f"late {n}"), namespace="slow", deadline=deadline, check=False)
        for n in range(6)
    ]
    *expired, others = await asyncio.gather(*late, ask_many(client, 5))
    assert {each.error.code for each in expired} == {"expired"}
    assert outcomes([*others, await client.request(ask("first"), namespace="slow")]) == [
        "miss"
    ] * 5 + ["hit"]
    assert "late" not in teams_of(provider)


async def test_a_team_uses_only_its_models_even_as_fallbacks(anywhere, provider):
    gateway, client = await anywhere("""
        providers.openai = {max_tries = 1, fallbacks = [{provider = "openai", model = "o3"}]}
        namespaces.default.models = ["gpt-*"]""")
    assert (await gateway.post(ask(model="o3"))).status == 403
    provider.then(Http({}, 500), Http({}, 500))
    assert (await client.request(ask(), check=False)).error.code == "provider_error"
    assert (await client.request(ask(), namespace="other")).fallback.model == "o3"


@pytest.mark.parametrize(
    ("toml", "asked", "given"), [("9", None, 5), ("9", "9", 9), ("9", "0", 0), ("2", None, 2)]
)
async def test_a_gateway_caller_sets_a_priority_up_to_the_most(lab, toml, asked, given):
    lab.configure(f"namespaces.default.max_priority = {toml}")
    gateway, seen = await lab.gateway(), asyncio.Queue()
    await (await lab.declare("requests")).consume(seen.put)
    assert (await gateway.post(ask(), {"x-resay-priority": "10"})).status == 403
    posting = asyncio.create_task(gateway.post(ask(), asked and {"x-resay-priority": asked}))
    assert (await seen.get()).priority == given
    posting.cancel()


async def test_a_budget_whose_record_is_damaged_is_an_error_until_it_is_removed(lab, provider):
    lab.configure("namespaces.default.budget_usd = 5")
    await lab.redis.set(name := f"{lab.prefix}:limits:quota%20default:v1", b"\xc1 damaged")
    worker, client = await lab.worker(), await lab.client()
    error = (await client.request(ask(), check=False)).error
    assert "default has spent is damaged" in error.message
    assert provider.calls == 0
    assert await worker.samples()
    _, [failure] = await lab.doctor()
    assert "is damaged" in failure
    assert (await lab.cli("stats")).code == 1
    await lab.redis.delete(name)
    assert (await client.request(ask())).status == "ok"
