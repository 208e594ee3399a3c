"""One confirming channel. All that is published in a turn of the event loop goes in one write."""

import asyncio
from typing import Any, cast

from aiormq import Channel
from aiormq.exceptions import ChannelClosed

from resay.broker.base import Outgoing
from resay.broker.rabbitmq import wire
from resay.broker.rabbitmq.tolerant import TolerantConnection
from resay.core.errors import BrokerDown

# A reply queue with no leader never confirms, and must not hold a worker's messages for ever.
_CONFIRM_TIMEOUT_S = 120
_CHECK_EVERY_S = 5


class Confirms:
    """Stands in for `Channel.basic_publish`. aiormq still matches confirms and returns to it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._loop = asyncio.get_running_loop()
        self._frames: list[bytes] = []
        self._waiting: dict[asyncio.Future[Any], float] = {}  # since when
        self._check = self._loop.call_later(_CHECK_EVERY_S, self._end_overdue)
        channel.closing.add_done_callback(self._end_all)

    async def publish(self, exchange: str, routing_key: str, message: Outgoing, user: str) -> None:
        """Raises what aiormq would, BrokerDown, or TimeoutError."""
        channel = self.channel
        if channel.is_closed:
            raise BrokerDown("The channel to RabbitMQ has closed")
        # A returned message is matched to its publish by message id, so none may repeat.
        tag = channel.delivery_tag + 1
        size, message_id = channel.max_content_size, str(tag)
        if not self._frames:
            self._loop.call_soon(self._write)
        self._frames.append(
            wire.publish(channel.number, size, exchange, routing_key, message, message_id, user)
        )
        confirmed = channel.confirmations[tag] = self._loop.create_future()
        channel.delivery_tag = channel.message_id_delivery_tag[message_id] = tag
        self._waiting[confirmed] = self._loop.time()
        try:
            await confirmed
        finally:
            del self._waiting[confirmed], channel.message_id_delivery_tag[message_id]

    def _write(self) -> None:
        frames, self._frames = self._frames, []
        wire.write(self.channel, frames)

    def _end_overdue(self) -> None:
        self._check = self._loop.call_later(_CHECK_EVERY_S, self._end_overdue)
        connection = cast(TolerantConnection, self.channel.connection)
        if connection.alarm is not None:  # no queue is to blame
            self._waiting = dict.fromkeys(self._waiting, self._loop.time())
        for confirmed, since in self._waiting.items():
            if self._loop.time() - since > _CONFIRM_TIMEOUT_S and not confirmed.done():
                confirmed.set_exception(TimeoutError())

    def _end_all(self, closing: asyncio.Future[Any]) -> None:
        self._check.cancel()
        cause = None if closing.cancelled() else closing.exception()
        # Not a TimeoutError, which would say that the queue is at fault.
        error = cause if isinstance(cause, ChannelClosed) else BrokerDown("RabbitMQ has gone")
        for confirmed in self._waiting:
            if not confirmed.done():
                confirmed.set_exception(error)
