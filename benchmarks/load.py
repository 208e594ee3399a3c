"""Closed-loop load, bounded in count and time, and what it cost the processes under it."""

import asyncio
import itertools
import json
import re
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

import psutil

from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.consumer import Consumer
from resay.broker.rabbitmq.publisher import Publisher
from resay.broker.rabbitmq.queues import Queues
from resay.broker.rabbitmq.window import Window
from resay.broker.rabbitmq.wire import Outgoing
from resay.memory import unlimited
from resay.tasks import cancel_all

GATEWAY_KEY = "sk-benchmark-only"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)

Send = Callable[[bytes], Awaitable[bytes]]


class Round(NamedTuple):
    cpu_us: float  # for each request
    per_second: float
    p50_ms: float
    p99_ms: float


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


async def drive(
    senders: Sequence[Send],
    bodies: Iterable[bytes],
    pids: Sequence[int],
    seconds: float,
    expect: bytes,
) -> Round:
    """Each sender has one request out at a time. Every reply must hold `expect`."""
    waiting, latencies = iter(bodies), []

    async def loop(send: Send) -> None:
        while (sent_at := time.perf_counter()) < began + seconds and (body := next(waiting, None)):
            reply = await send(body)
            latencies.append(time.perf_counter() - sent_at)
            assert expect in reply, reply[:1000]

    cpu_before, began = cpu_s(pids), time.perf_counter()
    async with asyncio.timeout(seconds + 120):
        await asyncio.gather(*map(loop, senders))
    elapsed, count = time.perf_counter() - began, len(latencies)
    cpu = await cpu_s_once_idle(pids) - cpu_before
    cuts = statistics.quantiles(latencies, n=100)
    return Round(cpu / count * 1e6, count / elapsed, cuts[49] * 1000, cuts[98] * 1000)


class Http:
    """One keep-alive connection. A real client would cost more than the gateway does."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._head = (
            "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            "Content-Type: application/json\r\n"
            f"Authorization: Bearer {GATEWAY_KEY}\r\nContent-Length: %d\r\n\r\n%b"
        ).encode()

    async def __aenter__(self) -> Send:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self._send

    async def __aexit__(self, *_error: object) -> None:
        self._writer.close()

    async def _send(self, body: bytes) -> bytes:
        self._writer.write(self._head % (len(body), body))
        head = await self._reader.readuntil(b"\r\n\r\n")
        return head + await self._reader.readexactly(int(_LENGTH.search(head)[1]))


class Amqp:
    """A publisher and its reply queue. Each request gets an id of its own."""

    def __init__(self, url: str, prefix: str) -> None:
        self._links = [AmqpConnection(url, "benchmark") for _ in range(2)]
        self._publisher = Publisher(self._links[0])
        self._consumer = Consumer(
            self._links[1], Queues(prefix).new_replies(), Window(512, unlimited()), self._receive
        )
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._ids = map(str, itertools.count())

    async def __aenter__(self) -> "Amqp":
        self._consuming = asyncio.create_task(self._consumer.run())
        await self._consumer.attached.wait()
        return self

    async def __aexit__(self, *_error: object) -> None:
        await cancel_all([self._consuming])
        for link in self._links:
            await link.close()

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
    return json.dumps(body, separators=(",", ":")).encode()
