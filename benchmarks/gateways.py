"""resay's gateway beside others, in interleaved rounds, on the same requests and servers."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial

from benchmarks import peers, workload
from benchmarks.load import Bench, Http, Round, Send, drive, measured, median
from benchmarks.peers import Side
from benchmarks.table import PEERS, Row
from resay.testing import Events

_ROUND_S = 2
_ANSWERED = b"tool_calls"
_DISTINCT = {2: 2000, 200: 100}  # requests that hits cycle through, by their kilobytes
_STREAMS, _EVENTS, _EVENT_GAP_S = 4, 500, 0.01
_AGENTS, _STEPS = 3, 50

Figures = dict[str, Round]  # by side


async def _sides(
    lab: Bench, start: Callable[[Bench], Awaitable[Side]] = peers.start_resay
) -> list[Side]:
    sides = [await peers.start_tensorzero(lab), await start(lab)]
    return sides if "LiteLLM" in lab.without else [*sides, await peers.start_litellm(lab)]


async def _load(
    lab: Bench,
    side: Side,
    connections: int,
    bodies: Iterable[bytes],
    seconds: float = _ROUND_S,
    expect: bytes = _ANSWERED,
) -> Round:
    async with AsyncExitStack() as stack:
        opening = (Http(side.port, side.route) for _ in range(connections))
        senders = [await stack.enter_async_context(each) for each in opening]
        return await drive(senders, bodies, side.pids, seconds, expect, lab.server_pids)


async def _compare(
    sides: list[Side], rounds: int, one_round: Callable[[Side, int], Awaitable[Round]]
) -> Figures:
    done = [[await one_round(side, number) for side in sides] for number in range(rounds)]
    medians = map(median, zip(*done, strict=True))
    return {side.name: each for side, each in zip(sides, medians, strict=True)}


def _row(work: str, figures: Figures, target: float | None, *, broker: bool = False) -> Row:
    """With `broker`, RabbitMQ's CPU counts as resay's."""
    ours = figures["resay"]
    counted = ours.cpu_us + (ours.rabbitmq_us if broker else 0)
    bars = {name: each.cpu_us for name, each in figures.items()} | {"resay": counted}
    ratio = counted / bars["TensorZero"]
    others = (ours.rabbitmq_us, ours.redis_us, *(bars.get(name) for name in PEERS))
    return Row(
        work,
        f"{ours.cpu_us:,.0f}",
        " | ".join("" if each is None else f"{each:,.0f}" for each in others),
        f"{ratio:.2f}",
        f"{target}" if target else "",
        ratio <= target if target else None,
        {name: bars[name] for name in ("resay", *PEERS) if name in bars and target},
    )


async def hits(lab: Bench) -> list[Row]:
    sides, nginx = await _sides(lab), await peers.start_nginx(lab)
    small, one = await _hits(lab, [*sides, nginx] if nginx else sides, 2, (32, 1))
    [large] = await _hits(lab, sides, 200, (32,))
    return [
        _row("Gateway hit, 2 KB", small, 0.5),
        _row("Gateway hit, 200 KB", large, 0.4),
        _row("Gateway hit, 2 KB, one at a time", one, None),
    ]


async def _hits(
    lab: Bench, sides: list[Side], kilobytes: int, connections: Iterable[int]
) -> list[Figures]:
    requests = [workload.request(number, kilobytes) for number in range(_DISTINCT[kilobytes])]
    bodies = {side.name: list(map(side.written, requests)) for side in sides}
    for side in sides:
        await _fill_cache(lab, side, bodies[side.name])
    cycles = {name: itertools.cycle(each) for name, each in bodies.items()}
    calls = lab.provider.calls
    figures = [
        await _compare(
            sides, lab.rounds, lambda side, _, n=n: _load(lab, side, n, cycles[side.name])
        )
        for n in connections
    ]
    assert lab.provider.calls == calls, "a hit called the provider"
    return figures


async def _fill_cache(lab: Bench, side: Side, bodies: list[bytes]) -> None:
    """A peer that writes its cache in the background may drop some writes while it is busy."""
    for _ in range(5):
        calls = lab.provider.calls
        await _load(lab, side, 8, bodies, 600)
        if lab.provider.calls == calls:
            return
    raise AssertionError(f"{side.name} does not cache these requests")


async def misses(lab: Bench) -> list[Row]:
    sides = await _sides(lab)
    return [
        _row("Miss through gateway and queue, 2 KB", await _misses(lab, sides, 2), 2.3),
        _row("Miss through gateway and queue, 200 KB", await _misses(lab, sides, 200), 1.1),
    ]


async def embedded_misses(lab: Bench) -> list[Row]:
    sides = await _sides(lab, partial(peers.start_resay, cache_file=lab.folder / "misses.db"))
    return [_row("Miss at a gateway with a cache file, 2 KB", await _misses(lab, sides, 2), 1.5)]


async def light_misses(lab: Bench) -> list[Row]:
    figures = await _misses(lab, await _sides(lab, peers.start_without_shortcut), 2)
    return [_row("Miss through gateway and queue, 2 KB, with no shortcut", figures, None)]


async def run_misses(lab: Bench) -> list[Row]:
    figures = await _misses(lab, await _sides(lab, peers.start_run), 2)
    return [_row("Miss under `resay run`, with its journal, 2 KB", figures, None)]


async def _misses(lab: Bench, sides: list[Side], kilobytes: int) -> Figures:
    count = _DISTINCT[kilobytes]

    async def one_round(side: Side, number: int) -> Round:
        numbers = range(number * count, (number + 1) * count)
        bodies = iter([side.written(workload.request(each, kilobytes)) for each in numbers])
        calls, figures = lab.provider.calls, await _load(lab, side, 32, bodies)
        assert lab.provider.calls - calls == count - len(list(bodies)), "a miss made no call"
        return figures

    await _compare(sides, 1, lambda side, _: one_round(side, lab.rounds))  # to warm up
    return await _compare(sides, lab.rounds, one_round)


async def streams(lab: Bench) -> list[Row]:
    async def paced() -> AsyncIterator[dict | bytes]:
        for event in workload.stream(_EVENTS):
            await asyncio.sleep(_EVENT_GAP_S)
            yield event
        yield b"data: [DONE]\n\n"

    async def one_round(side: Side, number: int) -> Round:
        asked = (workload.request(number * _STREAMS + each) for each in range(_STREAMS))
        bodies = [side.written(each | {"stream": True}) for each in asked]
        whole = await _load(lab, side, _STREAMS, bodies, expect=workload.LAST_WORD.encode())
        return Round(*(each / _EVENTS for each in whole))

    lab.provider.script = lambda _: Events(paced())
    sides = await _sides(lab)
    await _compare(sides, 1, lambda side, _: one_round(side, lab.rounds))  # to warm up
    figures = await _compare(sides, (lab.rounds + 2) // 3, one_round)
    return [_row("A live stream's event, RabbitMQ counted", figures, 3.3, broker=True)]


async def agents(lab: Bench) -> list[Row]:
    async def one_round(side: Side, number: int) -> Round:
        async def one_after_another() -> list[float]:
            async with Http(side.port, side.route) as send:
                return [await _agent(side, send, number * _AGENTS + n) for n in range(_AGENTS)]

        return await measured(one_after_another(), side.pids, lab.server_pids)

    sides, rounds = await _sides(lab), (lab.rounds + 2) // 3
    await _compare(sides, 1, lambda side, _: one_round(side, rounds))  # to warm up
    first = await _compare(sides, rounds, one_round)
    calls, replay = lab.provider.calls, await _compare(sides, rounds, one_round)
    assert calls == (rounds + 1) * len(sides) * _AGENTS * _STEPS, "a first run hit"
    assert lab.provider.calls == calls, "a replay called the provider"
    return [
        _row("A 50-step agent that grows to 200 KB, first run", first, 1.8),
        _row("The same agent, replayed", replay, 0.55),
    ]


async def _agent(side: Side, send: Send, number: int) -> float:
    """Each step sends back the answer's calls, with their ids and results. Gives the seconds."""
    body, began = workload.request(number, 1), time.perf_counter()
    for step in range(_STEPS):
        calls = json.loads(await send(side.written(body)))["choices"][0]["message"]["tool_calls"]
        body["messages"] += workload.follow_up(calls, number * _STEPS + step)
    return time.perf_counter() - began
