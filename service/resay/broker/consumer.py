"""Consuming a queue, through restarts of the broker and deletion of the queue."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from resay.broker.delivery import Delivery, Settler
from resay.broker.link import Link, pause_before_retry
from resay.broker.queues import Queue
from resay.errors import BrokerDown
from resay.logs import get_logger

log = get_logger(__name__)

_STUCK_AFTER_S = 15
_T = TypeVar("_T")


class Consumer:
    """Calls `receive` with each message. That must not block, and sees to it being settled."""

    def __init__(
        self, link: Link, queue: Queue, prefetch: int, receive: Callable[[Delivery], None]
    ) -> None:
        self.queue = queue
        self.attached = asyncio.Event()  # set while the broker has the consumers that are wanted
        self.on_stuck: Callable[[], None] = lambda: None  # it may replace `queue`
        self._link = link
        self._receive = receive
        self._wanted = [prefetch]
        self._changed = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._settler: Settler | None = None

    def want(self, prefetches: list[int]) -> None:
        """Have one AMQP consumer for each prefetch. With none, no more messages come.

        A consumer's prefetch is fixed, so the way to take more at once is to add a consumer.
        """
        if prefetches != self._wanted:
            self._wanted = prefetches
            self._changed.set()

    async def run(self) -> None:
        """Runs until it is cancelled. Raises ConfigError if the broker refuses it."""
        while True:
            try:
                async with self._link.own_channel() as channel:
                    self._settler = settler = Settler(channel)
                    try:
                        await self._consume(channel, settler)
                    finally:
                        settler.closing = True
                        self.attached.clear()
                        self._idle.set()
            except BrokerDown:
                pass
            await pause_before_retry()

    async def idle(self) -> None:
        """After `want([])`, wait until the broker has stopped delivering."""
        await self._idle.wait()

    async def flush(self) -> None:
        """Wait until the acks so far are on their way."""
        if self._settler:
            await self._settler.flush()

    async def _consume(self, channel: Channel, settler: Settler) -> None:
        lost = False

        async def deliver(message: DeliveredMessage) -> None:
            self._receive(Delivery(message, settler))

        def end(_cause: object) -> None:
            nonlocal lost
            lost = True
            self._changed.set()

        channel.closing.add_done_callback(end)
        channel.on_consumer_cancel_callbacks.add(end)  # the queue was deleted
        await self._unless_stuck(self.queue.declare(channel))
        tags: list[str] = []
        while not lost:
            if len(tags) < len(self._wanted):
                self._idle.clear()
                await channel.basic_qos(prefetch_count=self._wanted[len(tags)])
                added = await self._unless_stuck(channel.basic_consume(self.queue.name, deliver))
                tags.append(added.consumer_tag or "")
            elif len(tags) > len(self._wanted):
                await channel.basic_cancel(tags.pop())
            else:
                self.attached.set()
                if not tags:
                    self._idle.set()
                self._changed.clear()
                await self._changed.wait()

    async def _unless_stuck(self, command: Awaitable[_T]) -> _T:
        """A quorum queue with no leader answers nothing, while its connection stays up."""
        try:
            async with asyncio.timeout(_STUCK_AFTER_S):
                return await command
        except TimeoutError:
            log.warning("queue does not answer", queue=self.queue.name)
            self.on_stuck()
            raise
