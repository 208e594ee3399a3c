"""Publishing that returns only when the broker has confirmed."""

import asyncio
import itertools
from typing import Any, NamedTuple

from aiormq import Channel, spec
from aiormq.exceptions import ChannelPreconditionFailed, DeliveryError, PublishError

from resay.broker.link import Link, as_broker_down, pause_before_retry
from resay.broker.queues import Queue
from resay.errors import BrokerDown, ResayError

# A message over the broker's limit closes its channel, so a large one gets a channel of its own.
_LARGE = 1 << 20
# A reply queue with no leader never confirms, and must not hold a worker's messages for ever.
_CONFIRM_TIMEOUT_S = 120


class NotTaken(ResayError):
    """No queue took a message: there is none, it is full, or it does not answer."""


class TooLarge(ResayError):
    """A message is over the broker's max_message_size."""


class Outgoing(NamedTuple):
    body: bytes
    correlation_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    headers: dict[str, Any] | None = None


class Publisher:
    """Give it a link of its own: a broker short of memory blocks a publisher's whole connection."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._channel: Channel | None = None
        self._opening = asyncio.Lock()
        # aiormq matches a returned message to its publish by message id, so none may repeat.
        self._message_ids = map(str, itertools.count())

    async def put(self, queue: Queue, message: Outgoing) -> None:
        """Publish to one of resay's own queues, however long that takes. Raises TooLarge."""
        declared = False
        while True:
            try:
                return await self.send(queue.name, message)
            except NotTaken:
                if declared:  # so it is full
                    await pause_before_retry()
                await self.declare(queue)
                declared = True

    async def send(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        """Publish, waiting for the broker if it is away. Raises NotTaken or TooLarge."""
        while True:
            try:
                return await self.send_once(routing_key, message, exchange)
            except BrokerDown:
                await pause_before_retry()
                if exchange:  # a missing exchange closes the channel
                    await self.declare(exchange)

    async def send_once(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        """Raises BrokerDown, NotTaken or TooLarge."""
        if len(message.body) > _LARGE:
            async with self.link.own_channel(confirms=True) as own:
                return await self._publish(own, exchange, routing_key, message)
        channel = self._channel
        if channel is None or channel.is_closed:
            channel = await self._reopen()
        return await self._publish(channel, exchange, routing_key, message)

    async def declare(self, *places: Queue | str) -> None:
        """Declare queues, and topic exchanges by name, waiting for the broker if it is away."""
        while True:
            try:
                async with self._opening, self.link.own_channel() as channel:
                    for place in places:
                        if isinstance(place, Queue):
                            await place.declare(channel)
                        else:
                            await channel.exchange_declare(
                                place, exchange_type="topic", durable=True
                            )
                return
            except BrokerDown:
                await pause_before_retry()

    async def _reopen(self) -> Channel:
        async with self._opening:
            if self._channel is None or self._channel.is_closed:
                self._channel = await self.link.channel(confirms=True)
            return self._channel

    async def _publish(
        self, channel: Channel, exchange: str, routing_key: str, message: Outgoing
    ) -> None:
        properties = spec.Basic.Properties(
            content_type="application/json",
            delivery_mode=2,
            message_id=next(self._message_ids),
            correlation_id=message.correlation_id,
            reply_to=message.reply_to,
            priority=message.priority,
            headers=message.headers or None,
        )
        try:
            await channel.basic_publish(
                message.body,
                exchange=exchange,
                routing_key=routing_key,
                properties=properties,
                mandatory=True,
                wait=False,
                timeout=_CONFIRM_TIMEOUT_S,
            )
        except (PublishError, DeliveryError, TimeoutError):
            raise NotTaken(f"No queue took the message for {routing_key!r}") from None
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, ChannelPreconditionFailed) and _is_about(error, message):
                size = f"{len(message.body):,} bytes"
                raise TooLarge(f"{size} is over RabbitMQ's max_message_size; raise that") from None
            raise as_broker_down(error) from None


def _is_about(error: ChannelPreconditionFailed, message: Outgoing) -> bool:
    """Every publish in flight on a channel gets the error that closed it."""
    return f"message size {len(message.body)} is larger" in str(error)
