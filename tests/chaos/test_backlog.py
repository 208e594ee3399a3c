"""A backlog waits in the broker, and not in a worker's memory."""

import asyncio
import os

import psutil
import pytest

from tests.support.bodies import with_tool
from tests.support.lab import eventually

BACKLOG = int(os.environ.get("CHAOS_BACKLOG", 10_000))


@pytest.mark.timeout(1200)
async def test_a_worker_stays_under_150_mb(lab, provider):
    await lab.declare("requests")
    for start in range(0, BACKLOG, 500):
        bodies = {str(n): with_tool(f"{n} " + "tide " * 350) for n in range(start, start + 500)}
        await asyncio.gather(
            *(lab.publish({"id": id, "body": body}) for id, body in bodies.items())
        )
    provider.hold()
    process, peak = psutil.Process((await lab.spawn()).process.pid), 0

    async def when(reached):
        nonlocal peak
        peak = max(peak, process.memory_info().rss)
        return await reached()

    async def all_forwarded():
        # To the dispatch queue, or to a lane once the provider has been silent for a minute.
        return await lab.depth("requests") == 0

    async def many_answered():
        return await lab.depth("results") >= BACKLOG // 10

    await eventually(lambda: when(all_forwarded), 900)
    provider.release()
    await eventually(lambda: when(many_answered), 300)
    print(f"\nbacklog of {BACKLOG:,}: the worker's peak was {peak / 1e6:.0f} MB")
    assert peak < 150e6
