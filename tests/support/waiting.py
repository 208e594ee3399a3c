"""Settings under which batches take moments, and requests that can wait."""

import asyncio

from tests.support.bodies import CHAT, ask
from tests.support.lab import eventually

LONG = 3600


def quick(reserve_s=60, **more):
    lines = "".join(f"{name} = {value}\n" for name, value in more.items())
    return "".join(
        f"[providers.{name}]\nbatch_poll_s = 0.1\nbatch_reserve_s = {reserve_s}\n{lines}"
        for name in ("openai", "anthropic", "gemini")
    )


def defer(client, count, api=CHAT, within_s=LONG, text="q", body=None, **options):
    """A future of the results of so many different requests."""
    bodies = [ask(f"{text}{number}", api, **(body or {})) for number in range(count)]
    options |= {"api": api, "within_s": within_s, "check": False, "timeout": 60}
    return asyncio.gather(*(client.request(each, **options) for each in bodies))


def tiers(results):
    return [each.usage.tier if each.usage else each.error.code for each in results]


async def until_lines(provider, count):
    await eventually(lambda: sum(len(each.lines) for each in provider.batches.made) >= count)


async def until_cleaned_up(provider):
    batches = provider.batches
    kept = lambda: [e for e in batches.made if not (e.deleted or e.id.startswith("batch_"))]  # noqa: E731
    await eventually(lambda: not (batches.files or kept()))
