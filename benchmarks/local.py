"""What a program on one machine waits for: starting, and a hit in a large cache file."""

import asyncio
import hashlib
import itertools
import statistics
import sys
import time
from pathlib import Path

from benchmarks import peers, workload
from benchmarks.load import Bench, Http, drive, median
from benchmarks.table import Row, described
from resay.backends.store.base import Address
from tests.support.lab import run_program

_STARTS = {
    "import click": [sys.executable, "-c", "import click"],
    "import resay": [sys.executable, "-c", "import resay"],
    "resay --help": [Path(sys.executable).with_name("resay"), "--help"],
}
_ASKED, _MANY = 1000, 1_000_000


async def starting(lab: Bench) -> list[Row]:
    async def milliseconds(command: list) -> float:
        began = time.perf_counter()
        assert (await run_program(*command)).code == 0
        return (time.perf_counter() - began) * 1000

    rounds = [[await milliseconds(each) for each in _STARTS.values()] for _ in range(lab.rounds)]
    click, *ours = map(statistics.median, zip(*rounds, strict=True))
    beside = f"`import click`: {click:.0f} ms"
    return [
        Row(
            f"`{name}`",
            f"{ms:.0f} ms",
            beside,
            f"{ms / click:.1f} times",
            "at most 2",
            ms <= 2 * click,
        )
        for name, ms in zip(list(_STARTS)[1:], ours, strict=True)
    ]


async def large_file(lab: Bench) -> list[Row]:
    files = [lab.folder / f"{name}.db" for name in ("large", "small")]
    await _fill(lab, files[0], _MANY - _ASKED)
    sides = [await peers.start_resay(lab, file) for file in files]
    bodies = [sides[0].written(workload.request(number)) for number in range(_ASKED)]

    async def ask(side: peers.Side, asked, seconds: float):
        async with Http(side.port, side.route) as send:
            return await drive([send], asked, side.pids, seconds, b"tool_calls")

    await asyncio.gather(*(ask(side, bodies, 300) for side in sides))
    rounds = [
        [await ask(side, itertools.cycle(bodies), 1) for side in sides] for _ in range(lab.rounds)
    ]
    assert lab.provider.calls == 2 * _ASKED, "a hit called the provider"
    large, small = map(median, zip(*rounds, strict=True))
    ratio = large.p50_ms / small.p50_ms
    figures = (described(large), f"with a thousand: {described(small)}", f"p50 {ratio:.2f} times")
    return [Row("Embedded hit, with a million entries", *figures, "at most 2", ratio <= 2)]


async def _fill(lab: Bench, file: Path, count: int) -> None:
    """With values that have an entry's size, and keys that lie among those that are asked for."""
    store, value = lab.store(RESAY_CACHE_FILE=str(file)), workload.prose(800, 0).encode()
    for start in range(0, count, 20_000):
        numbers = range(start, min(start + 20_000, count))
        keys = ("v1:" + hashlib.sha256(b"%d" % number).hexdigest() for number in numbers)
        await store.values.put_many({Address("answer", "default", k): value for k in keys}, 86400)
