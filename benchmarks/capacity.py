"""How much a worker holds, how workers add up, and what an answer takes in Redis."""

import asyncio
import itertools
import statistics

import psutil

from benchmarks import workload
from benchmarks.load import Amqp, cpu_s, cpu_s_once_idle, drive, encoded, median
from benchmarks.table import Row, described
from resay.testing import Say
from tests.support.jobs import line, start_batch, write
from tests.support.lab import Lab, eventually

_MISS, _HIT = b'"outcome":"miss"', b'"outcome":"hit"'


def _fresh_bodies():
    return (encoded(workload.request(number)) for number in itertools.count())


def _slow(lab: Lab, seconds: float) -> None:
    async def script(_asked) -> Say:
        await asyncio.sleep(seconds)
        return workload.ANSWER

    lab.provider.script = script


async def in_flight(lab: Lab) -> list[Row]:
    lab.configure("providers.openai.concurrency = 2000")
    _slow(lab, 2)
    worker = await lab.spawn()
    process = psutil.Process(worker.process.pid)
    async with Amqp(lab.env["RESAY_AMQP_URL"], lab.prefix) as amqp:
        # Held at first, so that all 2,000 are in flight together however fast they can be begun.
        lab.provider.hold()
        senders = [amqp.to(lab.name("requests"))] * 4000
        load = asyncio.create_task(drive(senders, _fresh_bodies(), [process.pid], 20, _MISS))
        await lab.provider.wait_for_calls(2000, 120)
        most, peak = await worker.metric("resay_provider_calls_in_flight"), 0
        lab.provider.release()
        while not load.done():
            peak = max(peak, process.memory_info().rss / 1e6)
            await asyncio.sleep(0.1)
    reached = f"{most:,.0f} in flight, {peak:.0f} MB"
    met = most == 2000 and peak < 300
    return [
        Row(
            "2,000 calls on a 2 s provider",
            described(load.result()),
            "",
            reached,
            "one worker, under 300 MB",
            met,
        )
    ]


async def scaling(lab: Lab) -> list[Row]:
    lab.configure("providers.openai.concurrency = 16")
    _slow(lab, 0.5)
    bodies, rates = _fresh_bodies(), {1: [], 2: [], 4: []}
    async with Amqp(lab.env["RESAY_AMQP_URL"], lab.prefix) as amqp:
        for _, count in itertools.product(range(3), rates):
            workers = await asyncio.gather(*(lab.spawn() for _ in range(count)))
            senders, batch = (
                [amqp.to(lab.name("requests"))] * 64 * count,
                itertools.islice(bodies, 256 * count),
            )
            rates[count].append((await drive(senders, batch, [], 120, _MISS)).per_second)
            await asyncio.gather(*(worker.process.stop() for worker in workers))
    rate = {count: statistics.median(measured) for count, measured in rates.items()}
    worst = min(rate[count] / count / rate[1] for count in (2, 4))
    ours = ", ".join(f"{each:.1f}/s" for each in rate.values())
    work = "1, 2 and 4 workers, 16 calls each, 0.5 s provider"
    return [Row(work, ours, "", f"{worst:.0%} of linear", "at least 90%", worst >= 0.9)]


async def hits_behind_misses(lab: Lab) -> list[Row]:
    fresh, rounds = _fresh_bodies(), []
    bodies = list(itertools.islice(fresh, 2000))
    async with Amqp(lab.env["RESAY_AMQP_URL"], lab.prefix) as amqp:
        send, worker = amqp.to(lab.name("requests")), await lab.spawn()
        await drive([send] * 64, bodies, [], 300, _MISS)
        lab.provider.hold()
        channel = await lab.channel()
        for _ in range(5):
            clear = await drive([send], itertools.cycle(bodies), [worker.process.pid], 3, _HIT)
            for _ in range(20):
                messages = (b'{"id":"waiting","body":%b}' % next(fresh) for _ in range(500))
                await asyncio.gather(*map(lab.publish, messages))
            await lab.until_depth("dispatch.openai", 10_000 - 128)
            behind = await drive([send], itertools.cycle(bodies), [worker.process.pid], 3, _HIT)
            rounds.append((behind, clear))
            await worker.process.stop(0)
            await channel.queue_delete(lab.name("dispatch.openai"))
            worker = await lab.spawn()
    behind, clear = map(median, zip(*rounds, strict=True))
    ratio = behind.p99_ms / clear.p99_ms
    figures = (described(behind), f"no backlog: {described(clear)}", f"p99 {ratio:.2f} times")
    return [
        Row("Queue hits, one at a time, behind 10,000 misses", *figures, "at most 2", ratio <= 2)
    ]


async def stored_size(lab: Lab) -> list[Row]:
    await lab.spawn()
    client, shares = await lab.client(), []
    for seed, size in enumerate([20_500, 50_000, 100_000] * 10):
        lab.provider.then(Say(workload.prose(size, seed)))
        result = await client.request(workload.request(seed))
        name = f"{lab.prefix}:answer:default:{{{result.cache.key}}}"
        shares.append(await lab.redis.memory_usage(name) / len(encoded(result.body)))
    ours = f"median {statistics.median(shares):.0%}, worst {max(shares):.0%} (MEMORY USAGE)"
    work = "An entry for 20 to 100 KB of prose"
    return [
        Row(
            work,
            ours,
            "the provider's JSON",
            f"{max(shares):.0%} of its bytes",
            "at most 50%",
            max(shares) <= 0.5,
        )
    ]


async def deferred(lab: Lab) -> list[Row]:
    count, idle_s, batches = 100_000, 60, lab.provider.batches
    worker, batches.stall_after = await lab.spawn(), 0
    write(lab, (line(str(number)) for number in range(count)))
    job = await start_batch(lab, "--within", "12h")
    await eventually(lambda: sum(len(each.lines) for each in batches.made) == count, 1800)
    pids = [worker.process.pid]
    before = await cpu_s_once_idle(pids)
    await asyncio.sleep(idle_s)
    share = (cpu_s(pids) - before) / idle_s
    held, used = await worker.metric("resay_held_requests"), psutil.Process(pids[0]).memory_info()
    batches.finish()
    assert (await job.wait(), lab.provider.calls) == (0, count)
    ours = f"{share:.1%} of a core, {used.rss / 1e6:,.0f} MB, {held:.0f} requests in the worker"
    return [Row(f"{count:,} requests wait in batches", ours, "", "", "under 2%", share < 0.02)]
