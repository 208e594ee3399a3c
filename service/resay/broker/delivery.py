"""A message from a queue, and how it is settled."""

import asyncio
from typing import Any

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from resay.broker import wire
from resay.broker.wire import Outgoing
from resay.jsontext import as_count


class Settler:
    """Sends one channel's acks, many in one frame where it can."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.closing = False  # a frame that follows the channel's close would end the connection
        self._latest = 0
        self._unsettled: dict[int, None] = {}  # in order of delivery
        self._acks: list[int] = []
        self._returns: list[int] = []
        self._sending: asyncio.Task[None] | None = None
        channel.closing.add_done_callback(lambda _: self._sending and self._sending.cancel())

    def received(self, tag: int) -> None:
        # aiormq drops a delivery to a cancelled consumer, and a later ack must not cover that.
        for dropped in range(self._latest + 1, tag):
            self.settle(dropped, requeue=True)
        self._latest = tag
        self._unsettled[tag] = None

    def settle(self, tag: int, *, requeue: bool) -> None:
        self._unsettled.pop(tag, None)
        (self._returns if requeue else self._acks).append(tag)
        if self._sending is None:
            self._sending = asyncio.create_task(self._send())

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    async def _send(self) -> None:
        # Without its channel a message is redelivered, and there is nothing left to settle.
        while (self._acks or self._returns) and not self.closing:
            await wire.write(self.channel, self._take_frames())
        self._sending = None

    def _take_frames(self) -> list[bytes]:
        acks, returns, self._acks, self._returns = self._acks, self._returns, [], []
        number, oldest = self.channel.number, next(iter(self._unsettled), self._latest + 1)
        frames = [wire.requeue(number, tag) for tag in returns]
        frames += [wire.ack(number, tag) for tag in acks if tag > oldest]
        if together := max((tag for tag in acks if tag < oldest), default=0):
            frames.append(wire.ack(number, together, and_earlier=True))
        return frames


class Delivery:
    __slots__ = (
        *("_settler", "_tag", "body", "correlation_id"),
        *("headers", "priority", "redeliveries", "reply_to"),
    )

    def __init__(self, message: DeliveredMessage, settler: Settler) -> None:
        properties = message.header.properties
        self.body = message.body
        self.reply_to = properties.reply_to or None
        self.correlation_id = properties.correlation_id or None
        self.priority = properties.priority
        self.headers: dict[str, Any] = properties.headers or {}
        # On a first delivery the header is not the broker's, but a publisher's stale copy.
        counted = self.headers and message.redelivered
        self.redeliveries = as_count(self.headers.get("x-delivery-count")) if counted else 0
        self._tag = message.delivery_tag or 0
        self._settler = settler
        settler.received(self._tag)

    @property
    def held(self) -> bool:
        """False once the channel is lost: the broker has then taken the message back."""
        return not (self._settler.closing or self._settler.channel.is_closed)

    def as_it_came(self) -> Outgoing:
        """The message to publish again. It has no headers, and so no old delivery count."""
        return Outgoing(self.body, self.correlation_id, self.reply_to, self.priority)

    def ack(self) -> None:
        self._settler.settle(self._tag, requeue=False)

    def requeue(self) -> None:
        self._settler.settle(self._tag, requeue=True)
