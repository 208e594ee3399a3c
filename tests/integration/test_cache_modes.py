"""Modes, lifetimes, routing, and what twins pay."""

import asyncio
from functools import partial

import pytest

from resay import RequestFailed
from resay.core.clock import Clock
from resay.testing import Http, ScriptedProvider
from tests.support.bodies import MESSAGES, RESPONSES, all_ids, ask, completion, outcomes, with_tool
from tests.support.lab import eventually


async def test_the_four_modes(client, provider):
    missed = await client.request(ask(), cache="only", check=False)
    assert (missed.error.code, provider.calls) == ("not_cached", 0)
    modes = ["off", "use", "only", "off", "use", "refresh", "use"]
    results = [await client.request(ask(), cache=mode) for mode in modes]
    assert outcomes(results) == ["bypass", "miss", "hit", "bypass", "hit", "miss", "hit"]
    answers = [result.body["id"] for result in results]
    assert [answers.index(each) for each in answers] == [0, 1, 1, 3, 1, 5, 5]


async def test_an_answer_lives_seven_days_or_as_long_as_asked(lab, client):
    await client.request(ask())
    [name] = await lab.keys("answer")
    assert await lab.redis.ttl(name) == pytest.approx(7 * 86400, abs=60)
    await client.request(ask("brief"), cache={"ttl_s": 0.05})

    async def gone():
        return await lab.keys("answer") == [name]

    await eventually(gone)
    assert outcomes([await client.request(ask("brief"))]) == ["miss"]


async def test_an_answer_older_than_max_age_is_made_again(client):
    results = [await client.request(ask(), cache={"max_age_s": age}) for age in (60, 60, 0)]
    assert outcomes(results) == ["miss", "hit", "miss"]
    assert results[1].cache.age_s > 0


async def test_tools_that_the_provider_runs_are_cached_only_with_a_ttl(client):
    body = ask(web_search_options={})
    results = [
        await client.request(body, cache=c) for c in ({}, {}, {"ttl_s": 60}, {"ttl_s": 60}, {})
    ]
    assert outcomes(results) == ["bypass", "bypass", "miss", "hit", "bypass"]
    assert results[0].cache.reason == "provider_tools"


async def test_background_and_threads_are_refused_without_a_call(lab, client, provider):
    background = await client.request(
        ask(api=RESPONSES, background=True), api=RESPONSES, check=False
    )
    threaded = ask(api=MESSAGES, thread={"type": "create"})
    thread = await client.request(threaded, api=MESSAGES, check=False)
    assert [r.error.code for r in (background, thread)] == [
        "unsupported",
        "thread_unsupported_request",
    ]
    assert provider.calls == await lab.depth("dead") == 0
    assert (await client.request(threaded, api=MESSAGES, cache="off")).status == "ok"


async def test_a_request_goes_to_the_provider_that_its_model_or_name_picks(lab, monkeypatch):
    local = await lab.stack.enter_async_context(ScriptedProvider())
    monkeypatch.setenv("LOCAL_KEY", "local-key")
    lab.configure(f"""
        [providers.local]
        base_url = "{local.openai_url}"
        api_key_env = "LOCAL_KEY"
        models = ["llama*"]
        prices."llama*" = {{ input = 1000, output = 2000 }}
    """)
    await lab.worker()
    client = await lab.client()
    priced = await client.request(ask(model="llama3"))
    unpriced = await client.request(ask(model="home-made"), provider="local")
    await client.request(ask())
    assert (local.calls, lab.provider.calls) == (2, 1)
    assert (priced.usage.cost_usd, unpriced.usage.cost_usd) == (0.04, None)
    assert local.requests[0].headers["authorization"] == "Bearer local-key"
    assert "authorization" not in lab.provider.requests[0].headers


async def test_a_hosted_provider_with_no_key_is_an_error_and_no_call(lab, monkeypatch):
    monkeypatch.setenv("https_proxy", lab.provider.url)  # a call, if any, stays on loopback
    worker = await lab.worker(RESAY_OPENAI_BASE_URL="")
    with pytest.raises(RequestFailed, match=r"no_api_key.*OPENAI_API_KEY"):
        await (await lab.client()).request(ask())
    assert await worker.metric("resay_provider_duration_seconds_count") == 0


async def test_map_bounds_its_concurrency_and_keeps_its_order(client, provider):
    running, most = set(), []

    async def script(asked):
        running.add(asked.prompt)
        most.append(len(running))
        await asyncio.sleep(0.05 if asked.prompt == "0" else 0.005)
        running.remove(asked.prompt)
        return Http({}, 400) if asked.prompt == "7" else Http(completion({"content": asked.prompt}))

    provider.script = script
    results = [r async for r in client.map((ask(str(n)) for n in range(40)), concurrency=3)]
    said = [
        r.error.code if r.error else r.body["choices"][0]["message"]["content"] for r in results
    ]
    assert said == ["provider_rejected" if n == 7 else str(n) for n in range(40)]
    assert max(most) <= 3


async def all_taken_by_dispatch(lab, client):
    """A later miss that has reached the provider was behind every earlier one in the queues."""
    before = lab.provider.calls
    marker = asyncio.create_task(client.request(ask("marker"), cache="off"))
    await lab.provider.wait_for_calls(before + 1)
    return marker


async def test_200_twins_over_3_worker_processes_make_one_call(lab, provider):
    workers = await asyncio.gather(*(lab.spawn() for _ in range(3)))
    client = await lab.client()
    provider.hold()
    twins = asyncio.gather(*(client.request(with_tool()) for _ in range(200)))
    await provider.wait_for_calls(1)
    marker = await all_taken_by_dispatch(lab, client)
    provider.release()
    results, _ = await twins, await marker
    assert [asked.prompt for asked in provider.requests] == ["ping", "marker"]
    assert len(set(all_ids(results))) == 200
    assert outcomes(results).count("miss") == 1
    for worker in workers:  # each had some of the twins
        await eventually(partial(worker.metric, "resay_requests_total", outcome="shared"))


@pytest.mark.parametrize(
    "reply",
    [Http(completion({"content": ""})), Http({"error": {"message": "no"}}, 400)],
    ids=["empty", "error"],
)
async def test_twins_share_an_outcome_that_is_not_stored(lab, provider, reply):
    await lab.worker(), await lab.worker()
    client = await lab.client()
    provider.hold()
    provider.script = lambda asked: (
        reply if asked.prompt == "ping" else Http(completion({"content": "x"}))
    )
    twins = asyncio.gather(*(client.request(ask(), check=False) for _ in range(20)))
    await provider.wait_for_calls(1)
    await eventually(lambda: lab.redis.keys(f"{lab.prefix}:lease:*awaited"))
    marker = await all_taken_by_dispatch(lab, client)
    provider.release()
    results, _ = await twins, await marker
    assert sorted(outcomes(results)) == ["miss"] + ["shared"] * 19
    assert provider.calls == 2


async def test_waiting_twins_do_not_hold_back_another_miss(lab, provider):
    lab.configure("providers.openai.concurrency = 2")
    await lab.worker()
    client, slow = await lab.client(), asyncio.Event()

    async def script(asked):
        if asked.prompt == "ping":
            await slow.wait()
        return Http(completion({"content": "x"}))

    provider.script = script
    twins = asyncio.gather(*(client.request(ask()) for _ in range(200)))
    await provider.wait_for_calls(1)
    assert outcomes([await client.request(ask("unrelated"))]) == ["miss"]
    slow.set()
    await twins
    assert provider.calls == 2


async def test_a_hit_is_answered_while_1000_misses_wait_on_a_stalled_provider(
    lab, client, provider
):
    await client.request(ask())
    provider.hold()
    await asyncio.gather(*(lab.publish({"id": str(n), "body": ask(str(n))}) for n in range(1000)))
    await lab.until_depth("dispatch.openai", 1000 - 128)
    assert outcomes([await client.request(ask())]) == ["hit"]
    await provider.wait_for_calls(1 + 64)
    assert provider.calls == 1 + 64


async def test_refresh_takes_no_answer_begun_before_it_and_off_shares_none(lab, client, provider):
    provider.hold()
    first = asyncio.create_task(client.request(ask()))
    await provider.wait_for_calls(1)
    later = asyncio.gather(
        *(client.request(ask(), cache=m) for m in ("refresh", "refresh", "off", "off"))
    )
    await provider.wait_for_calls(3)
    provider.release()
    answers = [result.body["id"] for result in [await first, *await later]]
    assert [answers.index(each) for each in answers] == [0, 1, 1, 3, 4]


@pytest.mark.parametrize("mode", ["off", "refresh"])
async def test_a_repeated_request_id_is_not_paid_again(client, provider, mode):
    first, again = [await client.request(with_tool(), id="job", cache=mode) for _ in "12"]
    assert (again.body, provider.calls) == (first.body, 1)


async def test_a_worker_goes_by_the_clock_and_the_environment_that_it_is_handed(lab, provider):
    now = [1_000_000.0]
    await lab.worker(Clock(now=lambda: now[0]), OPENAI_API_KEY="handed-in")
    client = await lab.client()
    await client.request(ask())
    assert provider.requests[0].headers["authorization"] == "Bearer handed-in"
    now[0] += 3600
    assert (await client.request(ask())).cache.age_s == 3600
    assert (await client.request(ask(), cache={"max_age_s": 3599})).cache.outcome == "miss"
