"""Consuming a queue, through restarts of the broker and deletion of the queue."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar, cast

from aiormq import Channel
from pamqp import commands

from resay.backends.broker.base import pause_before_retry
from resay.backends.broker.queues import Queue
from resay.backends.broker.rabbitmq.codec import ContentHeader
from resay.backends.broker.rabbitmq.connection import AmqpConnection, broker_errors, close_channel
from resay.backends.broker.rabbitmq.delivery import AckBatcher, RabbitDelivery
from resay.backends.broker.rabbitmq.tolerant import TolerantConnection
from resay.backends.broker.rabbitmq.topology import declare
from resay.backends.broker.rabbitmq.window import Subscription, Window
from resay.core.errors import BrokerDown
from resay.core.telemetry.logs import Logger, Throttled

log = Logger(__name__)

_STUCK_AFTER_S = 15
_T = TypeVar("_T")


class RabbitConsumer:
    """One queue's subscriptions, on a channel that is opened again whenever it is lost."""

    def __init__(
        self,
        amqp: AmqpConnection,
        queue: Queue,
        window: Window,
        receive: Callable[[RabbitDelivery], None],
    ) -> None:
        self.queue = queue
        self.attached = asyncio.Event()  # set while the broker has the consumers that are wanted
        self.on_stuck: Callable[[], None] = lambda: None  # it may replace `queue`
        self._amqp = amqp
        self._window = window
        self._receive = receive
        self._changed = asyncio.Event()
        window.on_change = self._changed.set
        self._idle = asyncio.Event()
        self._idle.set()
        self._inbox: _Inbox | None = None
        self._log = Throttled(log)

    @property
    def connected(self) -> bool:
        return self.attached.is_set() and self._amqp.connected

    def want(self, prefetches: list[int]) -> None:
        """Have one AMQP consumer for each prefetch. With none, no more messages come.

        A consumer's prefetch is fixed, so the way to take more at once is to add a consumer.
        """
        if prefetches != self._window.prefetches:
            self._window.prefetches = prefetches
            self._changed.set()

    async def run(self) -> None:
        while True:
            try:
                async with self._amqp.own_channel() as channel:
                    self._inbox = inbox = _Inbox(channel, self._window, self._receive)
                    try:
                        await self._consume(channel, inbox)
                    finally:
                        inbox.close()
                        self.attached.clear()
                        self._idle.set()
            except BrokerDown as down:
                if self._amqp.connected:  # otherwise the connection has logged it
                    self._log.warning("consumer lost", queue=self.queue.name, cause=str(down))
            await pause_before_retry()

    async def idle(self) -> None:
        await self._idle.wait()

    def flush(self) -> None:
        if self._inbox:
            self._inbox.acks.flush()

    async def _consume(self, channel: Channel, inbox: "_Inbox") -> None:
        closing = channel.closing
        deleted = asyncio.Event()

        def note_deleted(_frame: object) -> None:
            deleted.set()
            self._changed.set()

        closing.add_done_callback(lambda _: self._changed.set())
        channel.on_consumer_cancel_callbacks.add(note_deleted)
        await self._unless_stuck(declare(channel, self.queue), inbox)
        tags: dict[Subscription, str] = {}
        while not closing.done():
            if deleted.is_set():
                raise BrokerDown("The queue was deleted")
            self._changed.clear()
            await self._subscribe(channel, inbox, tags)
            inbox.requeue_dropped(set(tags.values()))
            self.attached.set()
            if not tags:
                self._idle.set()
            await self._changed.wait()
        closing.result()

    async def _subscribe(
        self, channel: Channel, inbox: "_Inbox", tags: dict[Subscription, str]
    ) -> None:
        """Start the subscriptions that are wanted now, and then cancel the others."""
        wanted = self._window.subscriptions()
        for missing in [each for each in wanted if each not in tags]:
            self._idle.clear()
            await channel.basic_qos(prefetch_count=missing.prefetch)
            subscribing = channel.basic_consume(self.queue.name, _never_called)
            tags[missing] = (await self._unless_stuck(subscribing, inbox)).consumer_tag or ""
        for unwanted in [each for each in tags if each not in wanted]:
            await channel.basic_cancel(tags.pop(unwanted))

    async def _unless_stuck(self, command: Awaitable[_T], inbox: "_Inbox") -> _T:
        """Await a command with a timeout, since a quorum queue with no leader never answers."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_STUCK_AFTER_S) as timeout:
                # The reply may be behind gigabytes of messages.
                inbox.on_message = lambda: (
                    None if timeout.expired() else timeout.reschedule(loop.time() + _STUCK_AFTER_S)
                )
                return await command
        except TimeoutError:
            log.warning("queue does not answer", queue=self.queue.name)
            self.on_stuck()
            raise
        finally:
            inbox.on_message = None


async def _never_called(_message: object) -> None:
    """aiormq demands a callback. The connection gives deliveries to the channel's _Inbox."""


class _Inbox:
    """One channel's deliveries. It hands on those that there is room for."""

    def __init__(
        self, channel: Channel, window: Window, receive: Callable[[RabbitDelivery], None]
    ) -> None:
        self.acks = AckBatcher(channel)
        self.on_message: Callable[[], None] | None = None
        self._loop = asyncio.get_running_loop()
        self._window = window
        self._receive = receive
        # The deliveries that there was no room for, each with its consumer's tag.
        self._dropped: deque[tuple[str | None, RabbitDelivery]] = deque()
        self._arriving: int | None = None  # the size of a body that is admitted, and not yet whole
        self._closed = False
        cast(TolerantConnection, channel.connection).receivers[channel.number] = self

    def admits(self, size: int) -> bool:
        if self._closed or not self._window.admits(size):
            return False
        self._arriving = size
        return True

    def receive(
        self, method: commands.Basic.Deliver, header: ContentHeader, body: bytes | None
    ) -> None:
        if self._closed:
            return
        self._arriving = None
        tag, redelivered = method.delivery_tag or 0, bool(method.redelivered)
        delivery = RabbitDelivery(body or b"", header, tag, redelivered, self.acks)
        if body is None:
            self._dropped.append((method.consumer_tag, delivery))
            self._window.on_change()
        else:
            delivery.on_settled = self._window.settled
            self._loop.call_soon(self._receive, delivery)
        if self.on_message:
            self.on_message()

    def requeue_dropped(self, subscribed: set[str]) -> None:
        """Requeue the deliveries that there was no room for.

        One whose consumer is still subscribed would come straight back, so it waits for room.
        """
        waiting: deque[tuple[str | None, RabbitDelivery]] = deque()
        for consumer, delivery in self._dropped:
            if consumer in subscribed:
                waiting.append((consumer, delivery))
            else:
                delivery.requeue()
        self._dropped = waiting
        if waiting and self._window.has_room:
            waiting.popleft()[1].requeue()

    def close(self) -> None:
        self._closed = True
        if self._arriving is not None:
            self._window.settled(self._arriving)


@asynccontextmanager
async def browse(
    amqp: AmqpConnection, queue: Queue
) -> AsyncIterator[AsyncIterator[RabbitDelivery]]:
    state = await amqp.queue_state(queue.name)
    channel = await amqp.channel()
    acks = AckBatcher(channel)
    try:
        yield _get(channel, acks, queue, state.messages if state else 0)
    finally:
        acks.flush()
        await close_channel(channel)


async def _get(
    channel: Channel, acks: AckBatcher, queue: Queue, count: int
) -> AsyncIterator[RabbitDelivery]:
    for _ in range(count):
        with broker_errors():
            message = await channel.basic_get(queue.name)
        if message.delivery_tag is None:  # someone else took the rest
            return
        header = cast(ContentHeader, message.header.properties)
        yield RabbitDelivery(message.body, header, message.delivery_tag, False, acks)
