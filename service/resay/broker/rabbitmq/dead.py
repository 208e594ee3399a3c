"""Dead letters: the message as it was, with headers that say what happened."""

import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Literal, cast

from aiormq import Channel

from resay.broker.rabbitmq.connection import AmqpConnection, close_channel
from resay.broker.rabbitmq.delivery import AckBatcher, Delivery
from resay.broker.rabbitmq.faults import broker_errors
from resay.broker.rabbitmq.frames import ContentHeader
from resay.broker.rabbitmq.queues import Queue
from resay.broker.rabbitmq.wire import Outgoing
from resay.jsontext import as_text

NO_REPLY_QUEUE = "no_reply_queue"  # the one reason that is not an error code

Kind = Literal["request", "result"]


def dead_letter(message: Outgoing, kind: Kind, reason: str, detail: str) -> Outgoing:
    headers = {
        "resay-version": 1,
        "resay-letter": secrets.token_hex(5),
        "resay-kind": kind,
        "resay-reason": reason,
        "resay-detail": detail[:1000],  # headers must fit in one frame
        "resay-died-at": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return message._replace(headers=headers)


class Letter:
    """A dead letter that is being looked at. Anyone may have put it there."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.id = self._header("letter") or hashlib.sha256(delivery.body).hexdigest()[:10]
        self.kind = self._header("kind") or "request"
        self.reason = self._header("reason") or "unknown"
        self.detail = self._header("detail")
        self.died_at = self._header("died-at")

    def _header(self, name: str) -> str:
        return as_text(self.delivery.headers.get(f"resay-{name}"))


@asynccontextmanager
async def letters(amqp: AmqpConnection, queue: Queue) -> AsyncIterator[AsyncIterator[Letter]]:
    """The letters that are there now, once each. Those not acked are back when the block ends."""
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
) -> AsyncIterator[Letter]:
    for _ in range(count):
        with broker_errors():
            message = await channel.basic_get(queue.name)
        if message.delivery_tag is None:  # someone else took the rest
            return
        header = cast(ContentHeader, message.header.properties)
        yield Letter(Delivery(message.body, header, message.delivery_tag, False, acks))
