"""resay marks the prefixes that requests share, and lets one call write each."""

import asyncio
import json

import pytest

from resay.testing import Http, Say, default_script
from tests.support.bodies import CHAT, MESSAGES, ask, outcomes
from tests.support.lab import eventually
from tests.support.waiting import LONG, defer, quick, tiers

RULES = "Sort the ticket by the rules. " * 400
MARKER = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(autouse=True)
def _billed(provider):
    provider.bill.counts_tokens = True


def ticket(number, system=RULES):
    return ask(f"ticket {number}", MESSAGES, system=system)


def marked(provider):
    return ["cache_control" in json.dumps(each.body) for each in provider.requests]


async def unhurried(asked):
    await asyncio.sleep(0.2)
    return default_script(asked)


async def test_a_shared_prefix_is_marked_and_keys_do_not_change(lab, anywhere, provider):
    _, client = await anywhere()
    results = [await client.request(ticket(n), api=MESSAGES) for n in range(6)]
    assert (marked(provider), provider.bill.cache_writes) == ([False] * 2 + [True] * 4, 1)
    assert sum(each.usage.cost_usd for each in results) == pytest.approx(provider.bill.dollars)
    assert (
        results[2].usage.saved_by_prompt_cache_usd < 0 < results[3].usage.saved_by_prompt_cache_usd
    )
    message = json.dumps({"id": "1", "api": MESSAGES, "body": ticket(5)}).encode()
    assert (await lab.cli("key", "-", stdin=message)).out.strip() == results[5].cache.key
    assert outcomes([await client.request(ticket(5), api=MESSAGES)]) == ["hit"]


async def test_nothing_is_marked_that_would_not_pay(anywhere, provider):
    _, client = await anywhere()
    for number in range(6):
        await client.request(ticket(number, f"{number} {RULES}"), api=MESSAGES)
        await client.request(ticket(number, "Too short."), api=MESSAGES)
        await client.request(ticket(number), api=MESSAGES, namespace=f"team-{number}")
    assert not any(marked(provider))

    for number in range(60):  # each prefix comes three times, so no write is ever read
        await client.request(ticket(number, f"{number // 3}. {RULES}"), api=MESSAGES)
    assert 1 <= provider.bill.cache_writes <= 3


async def test_a_callers_markers_and_the_setting_are_obeyed(anywhere, provider):
    _, client = await anywhere("[providers.plain]\nbase_url = " + repr(provider.url))
    own = [{"type": "text", "text": RULES} | MARKER, {"type": "text", "text": RULES}]
    for number in range(5):
        await client.request(ticket(number, own), api=MESSAGES)
        assert provider.requests[-1].body == ticket(number, own)
        await client.request(ticket(number), api=MESSAGES, provider="plain")
        assert provider.requests[-1].body == ticket(number)


@pytest.mark.parametrize("system", [RULES, [{"type": "text", "text": RULES} | MARKER]])
async def test_one_call_of_a_map_writes_the_prefix_across_workers(lab, provider, system):
    provider.script = unhurried
    *_, client = await lab.worker(), await lab.worker(), await lab.worker(), await lab.client()
    bodies = (ticket(number, system) for number in range(300))
    results = [each async for each in client.map(bodies, api=MESSAGES, concurrency=128)]
    assert (provider.calls, provider.bill.cache_writes) == (300, 1)
    assert sum(each.usage.saved_by_prompt_cache_usd > 0 for each in results) >= 293


async def test_a_request_that_cannot_wait_does_not_wait_for_a_prefix(anywhere, provider):
    _, client = await anywhere()
    provider.hold()
    waiting = defer(client, 10, MESSAGES, 600, body={"system": RULES})
    await eventually(lambda: provider.calls == 3)
    urgent = defer(client, 4, MESSAGES, 0, "urgent", body={"system": RULES})
    await eventually(lambda: provider.calls == 7)
    provider.release()
    assert set(tiers(await waiting + await urgent)) == {"standard"}


async def test_another_call_writes_the_prefix_if_the_first_fails(anywhere, provider):
    _, client = await anywhere()
    provider.then(Say("a"), Say("b"), Http({"error": {"message": "no"}}, 400))
    results = await defer(client, 10, MESSAGES, 600, body={"system": RULES})
    assert ([each.status for each in results].count("ok"), provider.bill.cache_writes) == (9, 1)


async def test_a_prefix_is_written_for_an_hour_before_a_batch_goes(anywhere, provider):
    _, client = await anywhere(quick().replace("0.1", "0.4"))
    results = await defer(client, 150, MESSAGES, LONG, body={"system": RULES})
    assert (provider.calls_by_tier, provider.bill.cache_writes) == (
        {"standard": 1, "batch": 150},
        1,
    )
    assert provider.requests[0].body["system"][0]["cache_control"]["ttl"] == "1h"
    assert sum(each.usage.cost_usd for each in results) == pytest.approx(provider.bill.dollars)


async def test_cached_reads_are_chosen_over_a_batch_that_has_none(anywhere, provider):
    _, client = await anywhere(quick())
    system = {"role": "system", "content": RULES}
    bodies = [ask(f"{n}", model="gpt-4.1", max_tokens=20) for n in range(20)]
    bodies = [each | {"messages": [system, *each["messages"]]} for each in bodies]
    results = [each async for each in client.map(bodies, api=CHAT, within_s=LONG)]
    assert sorted(tiers(results)) == ["batch"] * 2 + ["standard"] * 18
    assert sum(each.usage.saved_by_prompt_cache_usd > 0 for each in results) == 17
