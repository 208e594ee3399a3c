"""Retries, pauses, rate limits and priority."""

import asyncio
import itertools
import time

import pytest

from resay.cli.servers import free_port
from resay.core import jsontext
from resay.engine.limits.state import unpack
from resay.testing import Drop, Http, default_script
from resay.testing.script import Events
from tests.support.bodies import CHAT, EMBEDDINGS, ask, outcomes
from tests.support.lab import eventually

BUSY = {"error": {"message": "busy"}}
PICTURE = "data:image/png;base64," + "A" * 50_000


def timed(provider, script=default_script):
    """The times at which the provider is called from now on."""
    times = []
    provider.script = lambda asked: times.append(time.monotonic()) or script(asked)
    return times


async def test_failures_that_no_retry_would_help_or_that_may_be_billed(lab, provider):
    await lab.spawn()
    client = await lab.client()
    cases = [
        (Http({"error": {"type": "insufficient_quota"}}, 429), "out_of_quota", 1),
        (Http(BUSY, 429, {"retry-after": "900000"}), "rate_limited", 1),
        (Drop(), "provider_unreachable", 2),
        (Http(BUSY, 503, {"retry-after-ms": "1"}), "provider_error", 5),
    ]
    for reply, code, tries in cases:
        provider.script, before = lambda _, reply=reply: reply, provider.calls
        result = await client.request(ask(), check=False)
        assert (result.error.code, provider.calls - before) == (code, tries)
        assert (await lab.take("dead")).headers["resay-reason"] == code


async def test_a_provider_that_is_not_there_is_named(lab):
    lab.configure("providers.openai.max_tries = 2")
    url = f"http://127.0.0.1:{free_port()}/v1"
    await lab.worker(RESAY_OPENAI_BASE_URL=url)
    error = (await (await lab.client()).request(ask(), check=False)).error
    assert (error.code, error.retryable, url in error.message) == (
        "provider_unreachable",
        True,
        True,
    )


async def test_a_provider_that_trickles_for_ever_meets_the_deadline(lab, provider):
    async def trickle():
        for _ in range(600):
            yield b" "
            await asyncio.sleep(0.05)

    lab.configure("providers.openai.deadline_s = 0.5")
    await lab.spawn()
    provider.then(Events(trickle()))
    result = await (await lab.client()).request(ask(), check=False)
    assert (result.error.code, provider.calls) == ("provider_timeout", 1)


async def test_a_429_pauses_every_worker_while_hits_flow(lab, provider):
    lab.configure("providers.openai.max_tries = 2")
    workers = await asyncio.gather(lab.spawn(), lab.spawn())
    client = await lab.client()
    await client.request(ask())
    times = timed(provider, lambda _: Http(BUSY, 429, {"retry-after": "2"}))
    first = asyncio.create_task(client.request(ask("first"), check=False))
    await provider.wait_for_calls(2)
    for worker in workers:
        await worker.until("resay_provider_paused", 1, provider="openai")
    others = asyncio.gather(*(client.request(ask(str(n)), check=False) for n in range(4)))
    assert outcomes([await client.request(ask())]) == ["hit"]
    assert {result.error.code for result in [await first, *await others]} == {"rate_limited"}
    assert len(times) == 5 * 2
    assert times[1] - times[0] >= 2


async def test_an_outage_leaves_the_backlog_in_the_queue(lab, provider):
    lab.configure("providers.openai.concurrency = 8")
    worker, client = await lab.worker(), await lab.client()
    provider.script = lambda _: Http(BUSY, 503)
    requests = asyncio.gather(*(client.request(ask(str(n))) for n in range(100)))
    await worker.until("resay_provider_paused", 1)
    await provider.wait_for_calls(8 + 1)
    await lab.until_depth("waiting.openai.1", 100 - 4 - 16)  # less those that the worker holds
    assert provider.calls <= 8 + 2  # one at a time tries it
    provider.script = default_script
    assert outcomes(await requests) == ["miss"] * 100


async def test_requests_per_minute_holds_across_workers(lab, provider):
    lab.configure("providers.openai.requests_per_minute = 1200")
    await lab.worker(), await lab.worker()
    client, times = await lab.client(), timed(provider)
    began = time.monotonic()
    await asyncio.gather(*(client.request(ask(str(n))) for n in range(60)))
    # 20 a second, and at most a second's worth ahead.
    assert all(count <= 20 * (at - began + 1) + 1 for count, at in enumerate(times, 1))


async def test_tokens_are_estimated_before_a_call_and_settled_after(lab, provider):
    lab.configure("providers.openai.tokens_per_minute = 6000")
    workers = [await lab.worker(), await lab.worker()]
    client = await lab.client(timeout=20)
    provider.hold()
    # Each reserves most of a minute, and uses 30 tokens.
    requests = asyncio.gather(*(client.request(ask(str(n), max_tokens=5000)) for n in range(3)))
    await provider.wait_for_calls(1)
    with pytest.raises(TimeoutError):
        await provider.wait_for_calls(2, timeout=0.7)
    provider.release()
    await requests

    async def all_counted():
        return sum([await each.metric("resay_tokens_spent_total") for each in workers]) == 90

    await eventually(all_counted)


async def test_an_interactive_request_overtakes_bulk_work(lab, provider):
    lab.configure("providers.openai.concurrency = 2")
    await lab.worker()
    client = await lab.client()
    provider.hold()
    bulk = asyncio.ensure_future(_all(client.map((ask(str(n)) for n in range(60)), concurrency=60)))
    await lab.until_depth("dispatch.openai", 60 - 4)
    urgent = asyncio.create_task(client.request(ask("urgent")))
    await lab.until_depth("dispatch.openai", 61 - 4)
    provider.release()
    await bulk, await urgent
    before = itertools.takewhile(lambda asked: asked.prompt != "urgent", provider.requests)
    assert len(list(before)) < 10


async def _all(results):
    return [result async for result in results]


@pytest.mark.parametrize(
    ("body", "api", "tokens"),
    [
        (ask("潮" * 50_000), CHAT, 50_000),
        (ask(list(range(100_000)), EMBEDDINGS), EMBEDDINGS, 100_000),
        (ask("ACGT" * 50_000), CHAT, 50_000),
        (ask(PICTURE), CHAT, 12_500),
        (
            ask([{"type": "document", "source": {"type": "text", "data": "ACGT" * 50_000}}]),
            CHAT,
            50_000,
        ),
        (ask([{"type": "image_url", "image_url": {"url": PICTURE}}] * 20), CHAT, 30_000),
    ],
    ids=[
        "Chinese",
        "token ids",
        "one long word",
        "a data URL as text",
        "a text document",
        "pictures",
    ],
)
async def test_tokens_are_estimated_within_a_factor_of_two(lab, provider, body, api, tokens):
    lab.configure("providers.openai.tokens_per_minute = 120_000")  # two each millisecond
    await lab.worker()
    provider.hold()
    await lab.publish(jsontext.encode({"id": "1", "api": api, "body": body}))
    await provider.wait_for_calls(1)
    seen = await lab.store().limits.read("openai")
    ahead_s = unpack(seen.state, seen.now).endpoint("1").tokens_due - seen.now
    assert tokens / 2 < ahead_s * 2000 < tokens * 2
