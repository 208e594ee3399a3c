"""Keying a request, beside the least that any key of a whole request can cost."""

import gc
import hashlib
import statistics
import time
from collections.abc import Callable

import msgspec

from benchmarks import workload
from benchmarks.load import encoded
from benchmarks.table import Row
from resay.cli.shell import tune_collector
from resay.engine.plan import make_plan
from tests.support.lab import Lab

_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder(order="sorted").encode


def _bare(raw: bytes) -> str:
    return hashlib.sha256(_encode(_decode(raw))).hexdigest()


def _cpu_us(key: Callable[[bytes], object], messages: list[bytes]) -> float:
    began = time.process_time()
    for message in messages:
        key(message)
    return (time.process_time() - began) / len(messages) * 1e6


async def keying(lab: Lab) -> list[Row]:
    settings, rows, thresholds = lab.settings(), [], gc.get_threshold()
    tune_collector()  # as in a worker, and for both sides
    for kilobytes, label in ((20, "20 KB"), (200, "200 KB"), (2000, "2 MB")):
        bodies = [workload.request(number, kilobytes) for number in range(20_000 // kilobytes)]
        messages = [encoded({"id": "1", "body": body}) for body in bodies]
        sides = (lambda raw: make_plan(raw, settings), _bare)
        rounds = [[_cpu_us(side, messages) for side in sides] for _ in range(15)]
        ours, bare = map(statistics.median, zip(*rounds, strict=True))
        figures = (f"{ours:,.0f} µs CPU", f"decode, sorted encode, SHA-256: {bare:,.0f} µs")
        rows.append(
            Row(
                f"Keying {label}",
                *figures,
                f"{ours / bare:.1f} times",
                "at most 3",
                ours <= 3 * bare,
            )
        )
    gc.set_threshold(*thresholds)
    return rows
