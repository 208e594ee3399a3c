"""A benchmark's outcome, as a row of the table."""

from typing import NamedTuple

from benchmarks.load import Round

PEERS = ("TensorZero", "nginx", "LiteLLM")


class Row(NamedTuple):
    work: str
    ours: str
    beside: str
    reached: str
    target: str
    met: bool | None  # None for a figure with no target
    cpu_us: dict[str, float] = {}  # noqa: RUF012  # its bars in the chart


def described(measured: Round) -> str:
    cpu, rate, p50, p99, rabbitmq, redis = measured
    servers = f" (RabbitMQ {rabbitmq:,.0f}, Redis {redis:,.0f})" if rabbitmq else ""
    return f"{cpu:,.0f} µs CPU{servers}, {rate:,.0f}/s, p50 {p50:,.2f} ms, p99 {p99:,.2f} ms"


def markdown(row: Row) -> str:
    verdict = {True: "yes", False: "**no**", None: ""}[row.met]
    return "| " + " | ".join([*row[:5], verdict]) + " |"


def head(module: str) -> str:
    names = {
        "gateways": ("Work", "resay", "RabbitMQ", "Redis", *PEERS, "Times TensorZero"),
        "goodput": ("The provider", "resay", "OpenAI SDK with a semaphore", "LiteLLM's Router"),
        "bill": ("Job", "resay", "The bare SDK", "autobatcher", "The lowest possible", "Reached"),
    }.get(module.removeprefix("benchmarks."), ("Work", "resay", "Beside", "Reached"))
    return f"\n| {' | '.join(names)} | Target | Met |\n|{'---|' * (len(names) + 2)}"
