"""A queue in this process, and the consumers that it hands its messages to."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from resay.backends.broker.base import DEFAULT_PRIORITY, Outgoing, has_room
from resay.backends.broker.queues import Queue
from resay.core.memory import SMALL, BytePool

USER = "this process"


class _Waiting(NamedTuple):
    rank: tuple[int, int]  # higher priority first, and then earlier arrival
    message: Outgoing
    redeliveries: int


class Messages:
    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []  # a heap
        self.consumers: list[Consumer] = []
        self._numbers = itertools.count()
        self._due = False

    def add(self, message: Outgoing) -> None:
        priority = DEFAULT_PRIORITY if message.priority is None else message.priority
        self.put_back(_Waiting((-priority, next(self._numbers)), message, 0))

    def put_back(self, waiting: _Waiting) -> None:
        heapq.heappush(self.waiting, waiting)
        self.deliver_soon()

    def deliver_soon(self) -> None:
        """Not at once, since a consumer's `receive` may itself publish or settle."""
        if self.waiting and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._deliver)

    def _deliver(self) -> None:
        self._due, passed = False, []
        while self.waiting and (ready := [each for each in self.consumers if each.wants_one]):
            waiting = heapq.heappop(self.waiting)
            if taker := next((each for each in ready if each.fits(waiting.message)), None):
                taker.deliver(self, waiting)
            else:
                passed.append(waiting)
        for waiting in passed:
            heapq.heappush(self.waiting, waiting)


class Delivery:
    def __init__(
        self, source: Messages, waiting: _Waiting, on_settled: Callable[["Delivery"], None]
    ) -> None:
        self.body, self.correlation_id, self.reply_to, self.priority, headers, signed = (
            waiting.message
        )
        self.user_id: str | None = USER if signed else None
        self.timestamp: int | None = None
        self.headers: Mapping[str, str | int] = headers or {}
        self.redeliveries = waiting.redeliveries
        self.held = True
        self._source = source
        self._waiting = waiting
        self._on_settled = on_settled

    def ack(self) -> None:
        if self.held:
            self.held = False
            self._on_settled(self)
            self._source.deliver_soon()

    def requeue(self) -> None:
        if self.held:
            self._source.put_back(self._waiting._replace(redeliveries=self.redeliveries + 1))
            self.ack()


class Consumer:
    def __init__(
        self,
        queue: Queue,
        declare: Callable[[Queue], Messages],
        receive: Callable[[Delivery], None],
        prefetch: int,
        budget: BytePool,
        *,
        only_consumer: bool,
    ) -> None:
        self.queue = queue
        self.attached = asyncio.Event()
        self.on_stuck: Callable[[], None] = lambda: None
        self._source = declare(queue)
        self._receive = receive
        self._prefetch = prefetch
        self._budget = budget
        self._only_consumer = only_consumer
        self._held: set[Delivery] = set()
        self._bytes = 0

    @property
    def connected(self) -> bool:
        return self.attached.is_set()

    @property
    def wants_one(self) -> bool:
        has_place = len(self._held) < self._prefetch
        return has_place and (self._only_consumer or has_room(self._budget, self._bytes))

    def fits(self, message: Outgoing) -> bool:
        return len(message.body) <= SMALL or has_room(self._budget, self._bytes)

    def deliver(self, source: Messages, waiting: _Waiting) -> None:
        self._held.add(delivery := Delivery(source, waiting, self._settled))
        self._bytes += len(delivery.body)
        self._budget.take(len(delivery.body))
        self._receive(delivery)

    async def run(self) -> None:
        source = self._source
        source.consumers.append(self)
        self._budget.on_room.add(source.deliver_soon)
        self.attached.set()
        source.deliver_soon()
        try:
            await asyncio.Future()
        finally:
            self.attached.clear()
            self._budget.on_room.discard(source.deliver_soon)
            source.consumers.remove(self)
            for delivery in list(self._held):
                delivery.requeue()

    def want(self, prefetches: list[int]) -> None:
        self._prefetch = sum(prefetches)
        self._source.deliver_soon()

    async def idle(self) -> None:
        """Nothing is ever on its way."""

    def flush(self) -> None:
        """An ack takes effect at once."""

    def _settled(self, delivery: Delivery) -> None:
        self._held.remove(delivery)
        self._bytes -= len(delivery.body)
        self._budget.give_back(len(delivery.body))
