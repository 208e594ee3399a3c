"""The Broker on RabbitMQ: confirmed publishing and consuming, through any loss of connection."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager

from resay.backends.broker.base import Broker, BrokerProblem, Delivery, Outgoing, QueueState
from resay.backends.broker.queues import Queue, Queues, Topic
from resay.backends.broker.rabbitmq import checks, consumer, topology
from resay.backends.broker.rabbitmq.connection import AmqpConnection
from resay.backends.broker.rabbitmq.consumer import RabbitConsumer
from resay.backends.broker.rabbitmq.publisher import Publisher
from resay.backends.broker.rabbitmq.window import ReplyWindow, Window
from resay.core.memory import BytePool
from resay.core.telemetry.findings import Finding


class RabbitBroker(Broker):
    """The Broker on RabbitMQ.

    It has two connections, because a broker that is short of memory blocks a publisher's.

    A worker's broker is `unattended`: it waits for a missing right, and refuses an old RabbitMQ.
    """

    def __init__(self, url: str, purpose: str, *, unattended: bool = False) -> None:
        self._consuming = AmqpConnection(url, f"{purpose} consuming", refuse_old=unattended)
        self._publishing = AmqpConnection(url, f"{purpose} publishing", refuse_old=unattended)
        self._publisher = Publisher(self._publishing, wait_for_rights=unattended)
        self.address = self._consuming.address
        self.on_alarm = lambda: None
        self._publishing.on_alarm = lambda: self.on_alarm()

    @property
    def user(self) -> str:
        return self._publishing.user

    @property
    def alarm(self) -> str | None:
        return self._publishing.alarm

    @property
    def outage(self) -> str | None:
        return self._consuming.problem or self._publishing.problem

    def problems(self) -> dict[BrokerProblem, str]:
        found: dict[BrokerProblem, str | None] = {
            "alarm": self.alarm,
            "permission": self._consuming.refusal or self._publishing.refusal,
        }
        return {problem: words for problem, words in found.items() if words}

    def consume(
        self,
        queue: Queue,
        receive: Callable[[Delivery], None],
        prefetch: int,
        budget: BytePool,
        *,
        only_consumer: bool = False,
    ) -> RabbitConsumer:
        window = (ReplyWindow if only_consumer else Window)(prefetch, budget)
        return RabbitConsumer(self._consuming, queue, window, receive)

    async def put(self, queue: Queue, message: Outgoing) -> None:
        await self._publisher.put(queue, message)

    async def submit(self, inbox: Topic, queue: Queue, message: Outgoing) -> None:
        await self._publisher.submit(inbox, queue, message)

    async def bind(self, inbox: Topic, *queues: Queue) -> None:
        async with self._publishing.own_channel(optional=True) as channel:
            await topology.bind(channel, inbox, queues)

    async def send(self, reply_to: str, message: Outgoing, *, wait: bool = True) -> None:
        await (self._publisher.send if wait else self._publisher.send_once)(reply_to, message)

    async def announce(self, topic: Topic, routing_key: str, message: Outgoing) -> None:
        await self._publisher.send(routing_key, message, topic.name)

    async def declare(self, *places: Queue | Topic) -> None:
        await self._publisher.declare(*places)

    async def make_ready(self, queue: Queue) -> bool:
        return await self._publisher.make_ready(queue)

    async def delete(self, queue: Queue) -> None:
        async with self._consuming.own_channel() as channel:
            await channel.queue_delete(queue.name, timeout=5)

    async def depth(self, queue: Queue) -> QueueState | None:
        return await self._consuming.queue_state(queue.name)

    async def may_have_queue(self, reply_to: str) -> bool:
        return await self._publishing.may_have_queue(reply_to)

    def browse(self, queue: Queue) -> AbstractAsyncContextManager[AsyncIterator[Delivery]]:
        return consumer.browse(self._consuming, queue)

    async def try_publishing(self) -> None:
        await checks.try_publishing(self._publishing)

    async def examine(self, queues: Queues, providers: Iterable[str]) -> list[Finding]:
        consumed = queues.consumed(providers)
        return [each async for each in checks.examine(self._publishing, queues, consumed)]

    async def close(self) -> None:
        try:
            await self._consuming.close()
        finally:
            await self._publishing.close()
