"""Closed-loop load, bounded in count and time, and what it cost the processes under it."""

import asyncio
import itertools
import re
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from resay.backends.broker.base import Outgoing
from resay.backends.broker.queues import Queues
from resay.backends.broker.rabbitmq.connection import AmqpConnection
from resay.backends.broker.rabbitmq.consumer import RabbitConsumer
from resay.backends.broker.rabbitmq.publisher import Publisher
from resay.backends.broker.rabbitmq.window import Window
from resay.cli.servers import Servers
from resay.core.memory import unlimited
from resay.core.tasks import cancel_all
from tests.support.lab import Lab

GATEWAY_KEY = "sk-benchmark-only"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)

Send = Callable[[bytes], Awaitable[bytes]]


class Bench(Lab):
    """A lab that knows its servers' processes, and how much is to be measured."""

    def __init__(self, servers: Servers, folder: Path, rounds: int, without: Sequence[str]) -> None:
        super().__init__(servers.rabbitmq.url, servers.redis.url, folder)
        self.server_pids = [each.process.pid for each in servers if each.process]
        self.rounds, self.without = rounds, without


class Round(NamedTuple):
    cpu_us: float  # for each request, as are the servers' figures
    per_second: float
    p50_ms: float
    p99_ms: float
    rabbitmq_us: float = 0
    redis_us: float = 0


def median(rounds: Sequence[Round]) -> Round:
    return Round(*map(statistics.median, zip(*rounds, strict=True)))


def cpu_s(pids: Iterable[int]) -> float:
    roots = [psutil.Process(pid) for pid in pids]
    family = [each for root in roots for each in (root, *root.children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in family)


async def cpu_s_once_idle(pids: Sequence[int]) -> float:
    """Servers put work off until after the reply. It belongs to this round, not to the next."""
    used = cpu_s(pids)
    for _ in range(50 if pids else 0):
        await asyncio.sleep(0.6)
        before, used = used, cpu_s(pids)
        if used - before < 0.03:
            break
    return used


async def measured(
    work: Awaitable[Sequence[float]], pids: Sequence[int], server_pids: Sequence[int] = ()
) -> Round:
    """`work` gives the seconds that each of its requests took."""
    servers_before = [cpu_s([pid]) for pid in server_pids]
    cpu_before, began = cpu_s(pids), time.perf_counter()
    latencies = await work
    elapsed, count = time.perf_counter() - began, len(latencies)
    servers = [cpu_s([pid]) - was for pid, was in zip(server_pids, servers_before, strict=True)]
    cpu = await cpu_s_once_idle(pids) - cpu_before
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    ours = (cpu / count * 1e6, count / elapsed, cuts[49] * 1000, cuts[98] * 1000)
    return Round(*ours, *(each / count * 1e6 for each in servers))


async def drive(
    senders: Sequence[Send],
    bodies: Iterable[bytes],
    pids: Sequence[int],
    seconds: float,
    expect: bytes,
    server_pids: Sequence[int] = (),
) -> Round:
    """Each sender has one request out at a time. Every reply must hold `expect`."""
    waiting, latencies = iter(bodies), []

    async def loop(send: Send, until: float) -> None:
        while (sent_at := time.perf_counter()) < until and (body := next(waiting, None)):
            reply = await send(body)
            latencies.append(time.perf_counter() - sent_at)
            assert expect in reply, reply[:1000]

    async def work() -> list[float]:
        async with asyncio.timeout(seconds + 120):
            until = time.perf_counter() + seconds
            await asyncio.gather(*(loop(send, until) for send in senders))
        return latencies

    return await measured(work(), pids, server_pids)


class Http:
    """One keep-alive connection. A real client would cost more than the gateway does."""

    def __init__(self, port: int, route: str) -> None:
        self._port = port
        self._head = (
            f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            f"Authorization: Bearer {GATEWAY_KEY}\r\nContent-Length: %d\r\n\r\n%b"
        ).encode()

    async def __aenter__(self) -> Send:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self._send

    async def __aexit__(self, *_error: object) -> None:
        self._writer.close()

    async def _send(self, body: bytes) -> bytes:
        """Gives the reply's body."""
        self._writer.write(self._head % (len(body), body))
        if length := _LENGTH.search(await self._reader.readuntil(b"\r\n\r\n")):
            return await self._reader.readexactly(int(length[1]))
        blocks = []
        while size := int(await self._reader.readline(), 16):
            blocks.append((await self._reader.readexactly(size + 2))[:-2])
        await self._reader.readline()
        return b"".join(blocks)


class Amqp:
    """A publisher and its reply queue. Each request gets an id of its own."""

    def __init__(self, url: str, prefix: str) -> None:
        self._connections = [AmqpConnection(url, "benchmark") for _ in range(2)]
        self._publisher = Publisher(self._connections[0])
        self._consumer = RabbitConsumer(
            self._connections[1],
            Queues(prefix).new_replies(),
            Window(512, unlimited()),
            self._receive,
        )
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._ids = map(str, itertools.count())

    async def __aenter__(self) -> "Amqp":
        self._consuming = asyncio.create_task(self._consumer.run())
        await self._consumer.attached.wait()
        return self

    async def __aexit__(self, *_error: object) -> None:
        await cancel_all([self._consuming])
        for amqp in self._connections:
            await amqp.close()

    def to(self, queue: str) -> Send:
        async def send(body: bytes) -> bytes:
            id = next(self._ids)
            reply = self._waiting[id] = asyncio.get_running_loop().create_future()
            message = b'{"id":"%b","body":%b}' % (id.encode(), body)
            await self._publisher.send(queue, Outgoing(message, id, self._consumer.queue.name))
            return await reply

        return send

    def _receive(self, delivery) -> None:
        delivery.ack()
        self._waiting.pop(delivery.correlation_id).set_result(delivery.body)


def encoded(body: dict) -> bytes:
    return msgspec.json.encode(body)
