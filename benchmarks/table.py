"""A benchmark's outcome, as a row of the table."""

from typing import NamedTuple

from benchmarks.load import Round

ROUNDS = 15  # many short ones, since a shared machine's speed drifts


class Row(NamedTuple):
    work: str
    ours: str
    beside: str
    reached: str
    target: str
    met: bool | None  # None for a figure with no target
    cpu_us: dict[str, float] = {}  # noqa: RUF012  # its bars in the chart


def described(measured: Round) -> str:
    cpu, rate, p50, p99 = measured
    return f"{cpu:,.0f} µs CPU, {rate:,.0f}/s, p50 {p50:,.2f} ms, p99 {p99:,.2f} ms"


def markdown(row: Row) -> str:
    verdict = {True: "yes", False: "**no**", None: ""}[row.met]
    return "| " + " | ".join([*row[:5], verdict]) + " |"


HEAD = "| Work | resay | Beside | Reached | Target | Met |\n|---|---|---|---|---|---|"
