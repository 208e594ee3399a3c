"""resay beside its peers, in interleaved rounds, on the same requests and servers."""

import itertools
from collections.abc import Iterable
from contextlib import AsyncExitStack

from benchmarks import peers, workload
from benchmarks.load import GATEWAY_KEY, Amqp, Http, Round, drive, encoded, median
from benchmarks.table import ROUNDS, Row, described
from tests.support.lab import Lab, Service

DISTINCT = 2000
_ROUND_S = 2
_ANSWERED = b"tool_calls"


def _bodies(numbers: Iterable[int]) -> list[bytes]:
    return [encoded(workload.request(number)) for number in numbers]


async def queue_hit(lab: Lab) -> list[Row]:
    bodies, worker, echo = _bodies(range(DISTINCT)), await lab.spawn(), await peers.start_echo(lab)
    async with Amqp(lab.env["RESAY_AMQP_URL"], lab.prefix) as amqp:
        to_worker, to_echo = ([amqp.to(lab.name(queue))] * 256 for queue in ("requests", "echo"))
        await drive(to_worker, bodies, [], 300, b'"outcome":"miss"')
        await drive(to_echo, bodies, [], 300, _ANSWERED)
        sides = (
            (to_worker, worker.process.pid, b'"outcome":"hit"'),
            (to_echo, echo.pid, _ANSWERED),
        )
        rounds = [
            [
                await drive(to, itertools.cycle(bodies), [pid], _ROUND_S, expect)
                for to, pid, expect in sides
            ]
            for _ in range(ROUNDS)
        ]
    assert lab.provider.calls == DISTINCT, "a hit called the provider"
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratio = ours.cpu_us / theirs.cpu_us
    figures = (described(ours), f"aio-pika echo: {described(theirs)}", f"{ratio:.2f} times its CPU")
    bars = {"resay": ours.cpu_us, "aio-pika echo": theirs.cpu_us}
    return [Row("Queue hit, 2 KB, 256 in flight", *figures, "at most 1.0", ratio <= 1, bars)]


async def _over_http(
    services: list[Service], connections: int, bodies: Iterable[bytes], seconds: float
) -> Round:
    """Load on the first service, with the CPU of them all."""
    async with AsyncExitStack() as stack:
        senders = [
            await stack.enter_async_context(Http(services[0].port)) for _ in range(connections)
        ]
        return await drive(
            senders, bodies, [each.process.pid for each in services], seconds, _ANSWERED
        )


async def gateway(lab: Lab) -> list[Row]:
    resay = [await lab.spawn("gateway", RESAY_GATEWAY_KEY=GATEWAY_KEY), await lab.spawn()]
    sides, bodies = (resay, [await peers.start_litellm(lab)]), _bodies(range(DISTINCT))
    for side in sides:
        await _over_http(side, 32, bodies, 600)

    async def compare(connections: int, bodies_for_round) -> list[Round]:
        rounds = [
            [await _over_http(side, connections, bodies_for_round(n), _ROUND_S) for side in sides]
            for n in range(ROUNDS)
        ]
        return list(map(median, zip(*rounds, strict=True)))

    def cached(round_number: int) -> Iterable[bytes]:
        return itertools.islice(itertools.cycle(bodies), round_number * DISTINCT // ROUNDS, None)

    many, one = await compare(32, cached), await compare(1, cached)
    assert lab.provider.calls == 2 * DISTINCT, "a hit called the provider"
    misses = await compare(32, lambda n: _bodies(range((n + 1) * DISTINCT, (n + 2) * DISTINCT)))
    assert await resay[1].metric("resay_requests_total", outcome="miss") > DISTINCT
    return _gateway_rows(many, one, misses)


def _gateway_rows(many: list[Round], one: list[Round], misses: list[Round]) -> list[Row]:
    def row(
        work: str, pair: list[Round], reached: str, target: str, met: bool, chart: bool = True
    ) -> Row:
        bars = {"resay": pair[0].cpu_us, "LiteLLM proxy": pair[1].cpu_us} if chart else {}
        return Row(
            work, described(pair[0]), f"LiteLLM: {described(pair[1])}", reached, target, met, bars
        )

    cpu, rate = many[1].cpu_us / many[0].cpu_us, many[0].per_second / many[1].per_second
    latency, miss_cpu = one[1].p50_ms / one[0].p50_ms, misses[1].cpu_us / misses[0].cpu_us
    both = f"{cpu:.1f} times less CPU, {rate:.1f} times the rate"
    return [
        row("Gateway hit, 2 KB, 32 connections", many, both, "50 and 50", min(cpu, rate) >= 50),
        row(
            "Gateway hit, 1 connection",
            one,
            f"{latency:.0f} times lower p50",
            "15",
            latency >= 15,
            chart=False,
        ),
        row(
            "Miss through gateway and queue",
            misses,
            f"{miss_cpu:.1f} times less CPU",
            "6",
            miss_cpu >= 6,
        ),
    ]
