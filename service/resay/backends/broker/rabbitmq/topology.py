"""How each queue and topic is declared."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from aiormq import Channel
from aiormq.exceptions import ChannelAccessRefused, ChannelPreconditionFailed

from resay.backends.broker.queues import Queue, Topic
from resay.core.errors import ConfigError

# The default limit of 20 counts prefetching and peeking, and so destroys good messages.
# Nothing here may be a setting, because a queue cannot be declared again with other arguments.
_QUORUM: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": -1}


async def declare(channel: Channel, place: Queue | Topic) -> None:
    if isinstance(place, Topic):
        await channel.exchange_declare(place.name, exchange_type="topic", durable=True)
        return
    arguments = _QUORUM | ({"x-expires": place.idle_s * 1000} if place.idle_s else {})
    try:
        await channel.queue_declare(place.name, durable=True, arguments=arguments)
    except ChannelPreconditionFailed:
        raise ConfigError(
            f"The queue {place.name} exists with other arguments than {arguments}. "
            "Empty and delete it, or set another RESAY_PREFIX"
        ) from None
    except ChannelAccessRefused:
        raise ConfigError(
            f"The user in RESAY_AMQP_URL may not declare the queue {place.name}. "
            "Give it configure, write and read permission"
        ) from None


async def flush_to_disk(channel: Channel, newest: Queue) -> None:
    """Make RabbitMQ write down the queues that it has made, by making one that soon expires.

    It records a quorum queue about a second late, or when it makes the next. If it is killed
    before that, the queue loses its messages and never has a leader again.
    """
    with suppress(ConfigError):  # this user may make only the queues that it needs
        await declare(channel, Queue(f"{newest.name}.flush-{secrets.token_hex(4)}", idle_s=1))


async def bind(channel: Channel, inbox: Topic, queues: Iterable[Queue]) -> None:
    await declare(channel, inbox)
    for queue in queues:
        await declare(channel, queue)
        await channel.queue_bind(queue.name, inbox.name, queue.routing_key)
