"""Requests that can wait go into providers' batches, on the queue and with a cache file."""

import asyncio
import json
import time

import pytest

from resay.backends.providers.batches import OpenAiBatches
from resay.testing import Http, Say, default_script
from tests.support.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    GEMINI,
    MESSAGES,
    RESPONSES,
    all_ids,
    ask,
    continued,
    outcomes,
    with_tool,
)
from tests.support.lab import eventually
from tests.support.waiting import LONG, defer, quick, tiers, until_cleaned_up, until_lines

MAKERS = [CHAT, MESSAGES, GEMINI]


@pytest.fixture(params=["servers", "embedded"])
def start(request, lab):
    async def start(toml=None):
        lab.configure(toml or quick())
        await lab.worker() if request.param == "servers" else lab.embed()
        return await lab.client()

    return start


async def stats(lab, requests):
    async def counted():
        report = json.loads((await lab.cli("stats", "--json")).out)
        return sum(each["requests"] for each in report["namespaces"]) == requests and report

    return await eventually(counted)


async def test_every_api_is_batched_at_half_price_and_then_hits(lab, start, provider):
    client, apis = await start(), [CHAT, RESPONSES, COMPLETIONS, EMBEDDINGS, MESSAGES, GEMINI]
    first = await asyncio.gather(*(defer(client, 5, api) for api in apis))
    live = await asyncio.gather(*(defer(client, 1, api, 0, "live") for api in apis))
    assert provider.calls_by_tier == {"batch": 30, "standard": 6}
    for results, [standard] in zip(first, live, strict=True):
        assert (tiers(results), outcomes(results)) == (["batch"] * 5, ["miss"] * 5)
        half = pytest.approx(standard.usage.cost_usd / 2)
        assert (results[0].usage.cost_usd, results[0].usage.saved_by_waiting_usd) == (half, half)
    assert [each.text for each in first[4]] == [f"You said: q{n}" for n in range(5)]
    await until_cleaned_up(provider)

    for api, within_s in zip(apis, [0, LONG] * 3, strict=True):
        assert outcomes(await defer(client, 5, api, within_s)) == ["hit"] * 5
    assert provider.calls == 36
    [counts] = (await stats(lab, 66))["namespaces"]
    waited = sum(each.usage.cost_usd for results in first for each in results)
    assert counts["dollars_saved_by_waiting"] == pytest.approx(waited)
    assert "Waiting saved another $" in (await lab.cli("stats")).out


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
async def test_twins_share_one_line_and_get_ids_of_their_own(start, provider, api):
    client, provider.batches.stall_after = await start(), 0
    body, options = with_tool(api=api), {"api": api, "within_s": LONG}
    early = asyncio.gather(*(client.request(body, **options) for _ in range(10)))
    await until_lines(provider, 1)
    late = asyncio.create_task(client.request(body, **options))
    await asyncio.sleep(0.5)
    provider.batches.finish()
    results = [*await early, await late]
    assert (provider.calls, outcomes(results).count("miss")) == (1, 1)
    assert len(set(all_ids(results))) == 11
    ends = await asyncio.gather(*(client.request(continued(body, e), **options) for e in results))
    assert ({each.text for each in ends}, provider.calls) == ({"The tool says: 14:10"}, 2)


async def test_an_urgent_twin_does_not_wait(start, provider):
    client, provider.batches.stall_after = await start(), 0
    deferred = defer(client, 1)
    await until_lines(provider, 1)
    assert tiers([await client.request(ask("q0"))]) == ["standard"]
    provider.batches.finish()
    assert (await deferred)[0].text == "You said: q0"


async def test_only_the_new_inputs_of_a_list_go_into_a_batch(start, provider):
    client = await start()
    await client.request(ask(["a", "b"], EMBEDDINGS), api=EMBEDDINGS)
    body = ask(["c", "a", "d", "c"], EMBEDDINGS)
    result = await client.request(body, api=EMBEDDINGS, within_s=LONG)
    assert (provider.requests[-1].tier, provider.requests[-1].body["input"]) == (
        "batch",
        ["c", "d"],
    )
    direct = await client.request(body, api=EMBEDDINGS, cache="off")
    assert result.body["data"] == direct.body["data"]


async def test_a_namespace_can_wait_unless_a_request_says_otherwise(start, provider):
    client = await start(quick() + "[namespaces.nightly]\nwithin_s = 3600")
    assert tiers(await defer(client, 2, within_s=None, namespace="nightly")) == ["batch"] * 2
    assert tiers(await defer(client, 1, within_s=0, text="x", namespace="nightly")) == ["standard"]
    assert tiers(await defer(client, 1, within_s=None)) == ["standard"]


async def test_lines_are_split_by_model_and_by_the_providers_limits(start, provider, monkeypatch):
    monkeypatch.setattr(OpenAiBatches, "most_lines", 8)
    client = await start()
    both = await asyncio.gather(defer(client, 20), defer(client, 3, body={"model": "gpt-4.1"}))
    assert set(tiers(both[0] + both[1])) == {"batch"}
    assert max(len(each.lines) for each in provider.batches.made) == 8
    assert provider.calls == 23


@pytest.mark.parametrize("api", MAKERS)
async def test_a_stalled_batch_is_cancelled_in_time_and_what_it_did_is_kept(start, provider, api):
    client, provider.batches.stall_after = await start(quick(reserve_s=3)), 4
    began = time.time()
    results = await defer(client, 10, api, within_s=6)
    assert sorted(tiers(results)) == ["batch"] * 4 + ["standard"] * 6
    assert (provider.calls, provider.batches.made[0].state) == (10, "cancelled")
    assert time.time() - began > 1
    await until_cleaned_up(provider)


async def test_a_cancel_that_takes_too_long_is_not_waited_for(lab, start, provider):
    client = await start(quick(reserve_s=2))
    provider.batches.stall_after, provider.batches.cancel_s = 2, 5
    assert tiers(await defer(client, 4, within_s=4)) == ["standard"] * 4
    assert provider.batches.made[0].state == "cancelling"
    await until_cleaned_up(provider)

    async def is_all_counted():
        [counts] = (await stats(lab, 4))["namespaces"]
        return counts["dollars_spent"] == pytest.approx(provider.bill.dollars)

    await eventually(is_all_counted)


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
async def test_what_an_expired_batch_left_is_made_live(start, provider, api):
    client, provider.batches.stall_after = await start(), 2
    results = defer(client, 5, api)
    await eventually(lambda: provider.calls == 2)
    provider.batches.finish(expire=True)
    assert sorted(tiers(await results)) == ["batch"] * 2 + ["standard"] * 3


@pytest.mark.parametrize("api", MAKERS)
async def test_a_batch_that_is_refused_is_made_live(start, provider, api):
    client, provider.batches.refuse = await start(), [400] * 3
    assert "batch" not in tiers(results := await defer(client, 3, api))
    assert outcomes(results) == ["miss"] * 3
    await until_cleaned_up(provider)


async def test_a_provider_with_no_such_route_is_not_asked_again(start, provider):
    client, provider.batches.enabled = await start(), False
    assert tiers(await defer(client, 3)) == ["standard"] * 3
    provider.batches.enabled = True
    assert tiers(await defer(client, 3, text="later")) == ["standard"] * 3


@pytest.mark.parametrize("api", MAKERS)
async def test_over_a_quota_smaller_batches_go_in_turn(start, provider, api):
    client = await start()
    provider.batches.quota_tokens, provider.batches.delay_s = 200, 0.2
    assert tiers(await defer(client, 24, api)) == ["batch"] * 24
    assert provider.calls == 24
    assert sum(each.state == "completed" for each in provider.batches.made) >= 2
    await until_cleaned_up(provider)


@pytest.mark.parametrize("api", MAKERS)
async def test_a_line_that_fails_fails_alone(start, provider, api):
    client, refusal = await start(), Http({"error": {"message": "no", "code": 400}}, 400)
    provider.script = lambda asked: refusal if asked.prompt == "q1" else default_script(asked)
    assert tiers(await defer(client, 3, api)) == ["batch", "provider_rejected", "batch"]


async def test_a_line_for_which_a_whole_file_is_refused_goes_alone(start, provider):
    client = await start()
    good, bad = await asyncio.gather(defer(client, 4), defer(client, 1, body={"invalid": 1}))
    assert (tiers(good), tiers(bad)) == (["batch"] * 4, ["standard"])


@pytest.mark.parametrize("api", MAKERS)
async def test_a_batch_whose_creation_got_no_reply_is_found(start, provider, api):
    client, provider.batches.lose_replies = await start(), 1
    assert tiers(await defer(client, 3, api)) == ["batch"] * 3
    assert (len(provider.batches.made), provider.calls) == (1, 3)
    await until_cleaned_up(provider)


async def test_a_cancel_reaches_a_batch_and_spares_other_requests(start, provider):
    client, provider.batches.stall_after = await start(), 0
    run = {"id": "nightly", "turn": "t", "attempt": 1}
    doomed = [defer(client, 1, text=f"{n}-", run=run | {"attempt": n + 1}) for n in range(3)]
    others = defer(client, 2)
    await until_lines(provider, 5)
    provider.batches.stall_after = None
    await asyncio.sleep(0.3)
    await client.cancel(run="nightly")
    assert [tiers(await each) for each in doomed] == [["cancelled"]] * 3
    assert (tiers(await others), provider.calls) == (["batch"] * 2, 2)
    assert provider.batches.made[0].state == "cancelled"


async def test_a_budget_is_reserved_at_submission(lab, start, provider):
    provider.bill.counts_tokens, provider.batches.stall_after = True, 0
    client = await start(quick() + "[namespaces.small]\nbudget_usd = 0.01")
    provider.script = lambda _asked: Say("word " * 80)
    results = defer(client, 40, MESSAGES, namespace="small")
    await until_lines(provider, 1)
    assert len(provider.batches.made[0].lines) < 10
    assert (await client.request(ask("urgent"), namespace="small")).status == "ok"
    provider.batches.finish()
    assert set(tiers(await results)) >= {"batch", "over_budget"}
    assert 0.008 < provider.bill.dollars < 0.012


async def test_a_map_sends_all_its_bodies_in_one_batch(start, provider):
    client, bodies = await start(quick().replace("0.1", "0.4")), [ask(f"{n}") for n in range(300)]
    results = [each async for each in client.map(bodies, concurrency=2, within_s=LONG)]
    assert [each.text for each in results] == [f"You said: {n}" for n in range(300)]
    assert [len(each.lines) for each in provider.batches.made] == [300]


async def test_a_submitted_request_outlives_its_process(lab, provider):
    lab.configure(quick())
    lab.embed()
    provider.batches.stall_after = 0
    first = await lab.client()
    id = await first.submit(ask(), within_s=LONG)
    await until_lines(provider, 1)
    provider.batches.finish()
    ran = await lab.cli("result", id, "--wait", "30")
    assert (json.loads(ran.out)["usage"]["tier"], provider.calls) == ("batch", 1)


async def test_an_operator_sees_the_batches_that_are_out(lab, provider):
    lab.configure(quick())
    worker, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    results = defer(client, 7)
    await until_lines(provider, 7)
    await worker.until("resay_deferred_requests", 7, provider="openai")
    assert await worker.metric("resay_provider_batches", provider="openai") == 1
    [shown] = json.loads((await lab.cli("stats", "--json")).out)["batches"]
    assert (shown["model"], shown["requests"], shown["state"]) == ("gpt-4o-mini", 7, "running")
    assert "The rest go live at" in (await lab.cli("stats")).out
    assert await lab.depth("deferred.openai.1") == 7  # and no worker holds them
    provider.batches.finish()
    saved = sum(each.usage.saved_by_waiting_usd for each in await results)
    await worker.until("resay_dollars_saved_by_waiting_total", pytest.approx(saved))
