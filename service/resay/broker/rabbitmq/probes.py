"""Finds out whether publishing and consuming would work, without doing either."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiormq import Channel
from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed
from pamqp import commands

from resay.broker.rabbitmq import wire
from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.wire import Outgoing
from resay.errors import BrokerDown
from resay.tasks import until_first

_WATCH_EVERY_S = 5


async def try_publishing(amqp: AmqpConnection, exchange: str = "") -> None:
    """Raises NotAllowed or BrokerDown. During an alarm it waits, and `amqp.alarm` says so.

    The transaction is rolled back, so the broker checks the right and blocks the connection as for
    any publish, and routes nothing.
    """
    async with amqp.own_channel() as channel:
        await channel.tx_select()
        size = channel.max_content_size
        wire.write(channel, [wire.publish(channel.number, size, exchange, "", Outgoing(b"0"), "")])
        with suppress(ChannelNotFoundEntity):
            await channel.tx_rollback()


async def unless_alarm(amqp: AmqpConnection, publishing: Coroutine[Any, Any, object]) -> None:
    """Raise BrokerDown in place of waiting for an alarm to end."""
    blocked = asyncio.Event()
    amqp.on_alarm = blocked.set
    await until_first(publishing, blocked.wait())
    if alarm := amqp.alarm:
        raise BrokerDown(alarm)


async def repeat(probe: Callable[[], Awaitable[object]]) -> None:
    """Runs until it is cancelled, so that an idle process also learns of an alarm or a refusal."""
    while True:
        with suppress(BrokerDown):
            await probe()
        await asyncio.sleep(_WATCH_EVERY_S)


async def try_consuming(amqp: AmqpConnection, queue: str) -> None:
    """Raises NotAllowed or BrokerDown. The queue need not exist."""
    async with amqp.own_channel() as channel:
        with suppress(ChannelPreconditionFailed, ChannelNotFoundEntity):
            await _subscribe_wrongly(channel, queue)


async def _subscribe_wrongly(channel: Channel, queue: str) -> None:
    """The broker checks the right to read before it refuses the argument, so no message moves."""
    await channel.rpc(commands.Basic.Consume(queue=queue, arguments={"x-priority": "none"}))
