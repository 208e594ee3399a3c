"""Runs the benchmarks, or those named, and prints the table of docs/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import capacity, chart, keying, speed, table, workload
from resay.cli.serve import allow_many_connections
from resay.local import run_servers
from tests.support.lab import Lab

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(speed.queue_hit, speed.gateway, keying.keying),
        *(capacity.in_flight, capacity.scaling, capacity.hits_behind_misses, capacity.stored_size),
    )
}


async def measure(names: list[str], folder: Path) -> list[table.Row]:
    rows = []
    async with run_servers(folder) as servers:
        for name in names:
            async with Lab(servers.rabbitmq.url, servers.redis.url, folder) as lab:
                lab.provider.script = lambda _: workload.ANSWER
                for row in await BENCHMARKS[name](lab):
                    print(table.markdown(row), flush=True)
                    rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in [name for name in os.environ if name.startswith(("RESAY_", "OPENAI_", "OTEL_"))]:
        del os.environ[name]
    allow_many_connections()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print(table.HEAD, flush=True)
    with tempfile.TemporaryDirectory(prefix="resay-bench-") as folder:
        rows = uvloop.run(measure(options.names or list(BENCHMARKS), Path(folder)))
    if options.chart:
        options.chart.write_text(chart.svg(rows))
    sys.exit(any(row.met is False for row in rows))


main()
