"""The Broker inside one process. Its messages end with that process."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from resay.backends.broker import base
from resay.backends.broker.base import BrokerProblem, NotTaken, Outgoing, QueueState
from resay.backends.broker.memory.queues import USER, Consumer, Delivery, Messages
from resay.backends.broker.queues import Queue, Queues, Topic
from resay.core.memory import BytePool
from resay.core.telemetry.findings import Finding


class MemoryBroker(base.Broker):
    address = "this process"
    durable = False
    user = USER
    alarm = outage = None

    def __init__(self) -> None:
        self.on_alarm = lambda: None
        self._queues: dict[str, Messages] = {}

    def problems(self) -> dict[BrokerProblem, str]:
        return {}

    def consume(
        self,
        queue: Queue,
        receive: Callable[[base.Delivery], None],
        prefetch: int,
        budget: BytePool,
        *,
        only_consumer: bool = False,
    ) -> Consumer:
        return Consumer(queue, self._of, receive, prefetch, budget, only_consumer=only_consumer)

    async def put(self, queue: Queue, message: Outgoing) -> None:
        self._of(queue).add(message)

    async def submit(self, inbox: Topic, queue: Queue, message: Outgoing) -> None:
        await self.put(queue, message)

    async def bind(self, inbox: Topic, *queues: Queue) -> None:
        await self.declare(*queues)

    async def send(self, reply_to: str, message: Outgoing, *, wait: bool = True) -> None:
        if reply_to not in self._queues:
            raise NotTaken("there is no such queue")
        self._queues[reply_to].add(message)

    async def announce(self, topic: Topic, routing_key: str, message: Outgoing) -> None:
        raise NotTaken("no other process can subscribe")

    async def declare(self, *places: Queue | Topic) -> None:
        for place in places:
            if isinstance(place, Queue):
                self._of(place)

    async def delete(self, queue: Queue) -> None:
        self._queues.pop(queue.name, None)

    async def depth(self, queue: Queue) -> QueueState | None:
        found = self._queues.get(queue.name)
        return QueueState(len(found.waiting), len(found.consumers)) if found else None

    async def may_have_queue(self, reply_to: str) -> bool:
        return reply_to in self._queues

    @asynccontextmanager
    async def browse(self, queue: Queue) -> AsyncIterator[AsyncIterator[base.Delivery]]:
        source = self._queues.get(queue.name) or Messages()
        found = [Delivery(source, each, lambda _: None) for each in sorted(source.waiting)]
        source.waiting = []

        async def each() -> AsyncIterator[base.Delivery]:
            for delivery in found:
                yield delivery

        try:
            yield each()
        finally:
            for delivery in found:
                delivery.requeue()

    async def try_publishing(self) -> None:
        """Nothing can refuse a message."""

    async def examine(self, queues: Queues, providers: Iterable[str]) -> list[Finding]:
        return [Finding("ok", "queue", "is inside each process, and needs no server")]

    async def close(self) -> None:
        """There is no connection."""

    def _of(self, queue: Queue) -> Messages:
        return self._queues.get(queue.name) or self._queues.setdefault(queue.name, Messages())
