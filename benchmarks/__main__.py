"""Runs the benchmarks, or those named, and prints the tables of docs/explanation/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import (
    bill,
    bucket,
    capacity,
    chart,
    gateways,
    goodput,
    keying,
    local,
    queue_hit,
    table,
    workload,
)
from benchmarks.load import Bench
from resay.cli.serve import allow_many_connections
from resay.cli.servers import run_servers

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(gateways.hits, gateways.misses, gateways.light_misses),
        *(gateways.embedded_misses, gateways.run_misses, gateways.streams, gateways.agents),
        *(queue_hit.queue_hit, keying.keying, local.starting, local.large_file, bucket.bucket),
        *(capacity.in_flight, capacity.scaling, capacity.hits_behind_misses, capacity.stored_size),
        *(goodput.goodput, bill.bill, capacity.deferred),
    )
}


async def measure(options: argparse.Namespace, folder: Path) -> list[table.Row]:
    rows, head = [], None
    async with run_servers(folder) as servers:
        for name in options.names or BENCHMARKS:
            if head != (head := table.head(BENCHMARKS[name].__module__)):
                print(head, flush=True)
            async with Bench(servers, folder, options.rounds, options.without) as lab:
                lab.provider.script = lambda _: workload.ANSWER
                for row in await BENCHMARKS[name](lab):
                    print(table.markdown(row), flush=True)
                    rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    # Many short rounds, since a shared machine's speed drifts.
    parser.add_argument("--rounds", type=int, default=15)
    peers = ["LiteLLM", "autobatcher"]
    parser.add_argument("--without", action="append", default=[], choices=peers, help="a peer")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in [name for name in os.environ if name.startswith(("RESAY_", "OPENAI_", "OTEL_"))]:
        del os.environ[name]
    allow_many_connections()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="resay-bench-") as folder:
        rows = uvloop.run(measure(options, Path(folder)))
    if options.chart:
        options.chart.write_text(chart.svg(rows))
    sys.exit(any(row.met is False for row in rows))


main()
