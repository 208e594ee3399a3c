"""A message from a queue, and how it is settled."""

import asyncio
from collections.abc import Callable

from aiormq import Channel

from resay.backends.broker.rabbitmq import codec
from resay.backends.broker.rabbitmq.codec import ContentHeader
from resay.core.jsontext import as_count


class AckBatcher:
    """Sends one channel's acks, many in one frame where it can."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._latest = 0
        self._unsettled: dict[int, None] = {}  # in order of delivery
        self._acks: list[int] = []
        self._returns: list[int] = []

    def received(self, tag: int) -> None:
        self._latest = tag
        self._unsettled[tag] = None

    def settle(self, tag: int, *, requeue: bool) -> None:
        self._unsettled.pop(tag, None)
        if not (self._acks or self._returns):
            asyncio.get_running_loop().call_soon(self.flush)
        (self._returns if requeue else self._acks).append(tag)

    def flush(self) -> None:
        # Without its channel a message is redelivered, and there is nothing left to settle.
        if self._acks or self._returns:
            codec.write(self.channel, self._take_frames())

    def _take_frames(self) -> list[bytes]:
        acks, returns, self._acks, self._returns = self._acks, self._returns, [], []
        number, oldest = self.channel.number, next(iter(self._unsettled), self._latest + 1)
        frames = [codec.requeue(number, tag) for tag in returns]
        frames += [codec.ack(number, tag) for tag in acks if tag > oldest]
        if together := max((tag for tag in acks if tag < oldest), default=0):
            frames.append(codec.ack(number, together, and_earlier=True))
        return frames


class RabbitDelivery:
    """A Delivery from RabbitMQ."""

    __slots__ = (
        *("_batcher", "_tag", "body", "correlation_id", "headers"),
        *("on_settled", "priority", "redeliveries", "reply_to", "timestamp", "user_id"),
    )

    def __init__(
        self, body: bytes, header: ContentHeader, tag: int, redelivered: bool, batcher: AckBatcher
    ) -> None:
        self.body = body
        self.reply_to = header.reply_to or None
        self.correlation_id = header.correlation_id or None
        self.priority = header.priority
        self.headers = header.headers
        self.timestamp, self.user_id = header.timestamp, header.user_id
        # On a first delivery the header is not the broker's, but a publisher's stale copy.
        self.redeliveries = as_count(self.headers.get("x-delivery-count")) if redelivered else 0
        self.on_settled: Callable[[int], None] | None = None  # is given the body's size
        self._tag = tag
        self._batcher = batcher
        batcher.received(tag)

    @property
    def held(self) -> bool:
        """False once the channel is lost: the broker has then taken the message back."""
        return codec.is_open(self._batcher.channel)

    def ack(self) -> None:
        self._settle(requeue=False)

    def requeue(self) -> None:
        self._settle(requeue=True)

    def _settle(self, *, requeue: bool) -> None:
        if tag := self._tag:  # settling twice would close the channel
            self._tag = 0
            self._batcher.settle(tag, requeue=requeue)
            if self.on_settled:
                self.on_settled(len(self.body))
