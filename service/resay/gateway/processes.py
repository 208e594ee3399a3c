"""The processes of one gateway. They share its port, and any of them answers a scrape for all."""

import asyncio
import operator
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_SCRAPE_TIMEOUT_S = 5

_Merge = Callable[[float, float], float]

# The gauges that are amounts. Any other states one fact of which each process has its own view.
_AMOUNTS = (
    "process_max_fds",
    "process_open_fds",
    "process_resident_memory_bytes",
    "process_virtual_memory_bytes",
    "resay_held_answers",
    "resay_held_bytes",
    "resay_provider_calls_in_flight",
)
_LEAST = ("_up", "_created", "_start_time_seconds", "_left_dollars")  # the worst, or the earliest


class Siblings(NamedTuple):
    """The other processes of this gateway."""

    own: socket.socket  # on loopback. Whoever connects is sent this process's own metrics.
    ports: list[int]  # of every process's socket, this one's included

    @classmethod
    def make(cls, count: int) -> list[Self]:
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        ports = [each.getsockname()[1] for each in sockets]
        return [cls(each, ports) for each in sockets]

    async def offer(self, exposition: Callable[[], bytes]) -> asyncio.Server:
        def send(_reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(exposition())
            writer.close()

        return await asyncio.start_server(send, sock=self.own)

    async def exposition(self) -> bytes:
        """It is all or nothing, since Prometheus would take a sum that falls for a restart."""
        try:
            async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
                parts = await asyncio.gather(*map(_read, self.ports))
        except OSError:  # a timeout is one
            raise web.HTTPServiceUnavailable(text="A gateway process does not answer\n") from None
        return await asyncio.to_thread(merged, parts)


async def _read(port: int) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if not (exposition := await reader.read()):
            raise ConnectionResetError
        return exposition
    finally:
        writer.close()


def _merge_for(family: Metric) -> _Merge:
    if family.type != "gauge" or family.name in _AMOUNTS:
        return operator.add
    return min if family.name.endswith(_LEAST) else max


class _Merged(Collector):
    """The sum of the processes' metrics."""

    def __init__(self, expositions: Iterable[bytes]) -> None:
        self._families: dict[str, list[Metric]] = {}
        for exposition in expositions:
            for family in text_string_to_metric_families(exposition.decode()):
                self._families.setdefault(family.name, []).append(family)

    def collect(self) -> Iterable[Metric]:
        return map(_merged_family, self._families.values())


def _merged_family(families: list[Metric]) -> Metric:
    first, merge = families[0], _merge_for(families[0])
    values: dict[tuple[str, frozenset[tuple[str, str]]], float] = {}
    for sample in (sample for family in families for sample in family.samples):
        series = (sample.name, frozenset(sample.labels.items()))
        values[series] = merge(values[series], sample.value) if series in values else sample.value
    family = Metric(first.name, first.documentation, first.type)
    for (name, labels), value in values.items():
        family.add_sample(name, dict(labels), value)
    return family


def merged(expositions: Iterable[bytes]) -> bytes:
    return generate_latest(_Merged(expositions))
