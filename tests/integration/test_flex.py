"""Flex, for callers that hold a connection and where a batch would take too long."""

import asyncio
import json

import pytest

from resay.testing import Http, default_script
from tests.support.bodies import CHAT, GEMINI, RESPONSES, ask, outcomes
from tests.support.lab import eventually
from tests.support.waiting import defer, tiers

GPT5 = {"model": "gpt-5-mini"}
NO_ROOM = Http({"error": {"message": "Resource unavailable", "code": "resource_unavailable"}}, 429)


def refusing_flex(after_s=0):
    return lambda a: asyncio.sleep(after_s, NO_ROOM) if a.tier == "flex" else default_script(a)


@pytest.mark.parametrize(("api", "body"), [(CHAT, GPT5), (RESPONSES, GPT5), (GEMINI, {})])
async def test_minutes_buy_flex_whose_answer_is_a_hit_for_all(anywhere, provider, api, body):
    _, client = await anywhere()
    [flex] = await defer(client, 1, api, 120, body=body)
    [standard] = await defer(client, 1, api, 0, "other", body=body)
    assert tiers([flex, standard]) == ["flex", "standard"]
    assert flex.usage.cost_usd == pytest.approx(standard.usage.cost_usd / 2)
    assert outcomes(await defer(client, 1, api, 0, body=body)) == ["hit"]


async def test_a_model_without_flex_is_called_as_usual(anywhere, provider):
    _, client = await anywhere()
    assert tiers(await defer(client, 1, within_s=120)) == ["standard"]
    provider.then(Http({"error": {"message": "Invalid service_tier argument"}}, 400))
    assert tiers(await defer(client, 1, within_s=120, body=GPT5)) == ["standard"]
    assert tiers(await defer(client, 1, within_s=120, text="x", body=GPT5)) == ["standard"]
    assert provider.calls_by_tier["flex"] == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_holds_a_connection_gets_flex(anywhere, provider, stream):
    gateway, _ = await anywhere()
    reply = await gateway.post(ask(**GPT5, stream=stream), {"x-resay-within": "12h"})
    assert (reply.status, provider.calls_by_tier) == (200, {"flex": 1})
    assert stream or reply.headers["x-resay-tier"] == "flex"
    refused = await gateway.post(ask(), {"x-resay-within": "soon"})
    assert (refused.status, "x-resay-within" in refused.said) == (400, True)


@pytest.mark.parametrize("wait_s", [0, 5])
async def test_it_steps_up_in_time(anywhere, provider, wait_s):
    _, client = await anywhere()
    provider.script = refusing_flex(wait_s)
    assert tiers(await defer(client, 3, within_s=3, body=GPT5)) == ["standard"] * 3
    assert provider.calls_by_tier["standard"] == 3 <= provider.calls_by_tier["flex"] + 2


@pytest.mark.parametrize(
    "asks", [{"within_s": 200}, {"within_s": 0, "body": {"service_tier": "flex"}}]
)
async def test_refusals_of_flex_teach_the_standard_tier_nothing(lab, anywhere, provider, asks):
    _, client = await anywhere()
    provider.script = refusing_flex()
    flex = defer(client, 10, **(asks | {"body": GPT5 | asks.get("body", {})}))
    await eventually(lambda: provider.calls >= 10)
    provider.hold()
    urgent = defer(client, 20, within_s=0, text="urgent", body=GPT5)
    await eventually(lambda: provider.calls_by_tier["standard"] == 20, 10)  # all at once
    provider.release()
    assert set(tiers(await urgent)) == {"standard"}
    assert not any(
        e["limits"] for e in json.loads((await lab.cli("stats", "--json")).out)["endpoints"]
    )
    provider.script = default_script
    flex.cancel()
    await asyncio.gather(flex, return_exceptions=True)


@pytest.mark.parametrize(
    "asks", [{"within_s": 200}, {"within_s": 800}, {"body": {"service_tier": "flex"}}]
)
async def test_slow_flex_calls_take_no_standard_slot(anywhere, provider, asks):
    _, client = await anywhere("[providers.openai]\nconcurrency = 2")
    go = asyncio.Event()

    async def script(asked):
        await (go.wait() if asked.tier == "flex" else asyncio.sleep(0))
        return default_script(asked)

    provider.script = script
    flex = defer(client, 30, **({"within_s": 0} | asks | {"body": GPT5 | asks.get("body", {})}))
    await eventually(lambda: provider.calls == 2)
    twins_and_others = await defer(client, 40, within_s=0, body=GPT5)
    assert set(tiers(twins_and_others)) == {"standard"}
    go.set()
    assert all(each.status == "ok" for each in await flex)


async def test_resay_run_passes_its_time_on(project):
    ran = await project.run("print(say('ping', 'gpt-5-mini'))", "--within", "5m")
    assert (ran.out, project.provider.calls_by_tier) == ("answer 0\n", {"flex": 1})
