"""Finds out whether publishing and consuming would work, without doing either."""

from contextlib import suppress

from aiormq import Channel
from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed
from pamqp import commands

from resay.broker.base import Outgoing
from resay.broker.rabbitmq import wire
from resay.broker.rabbitmq.connection import AmqpConnection
from resay.core.errors import BrokerDown


async def try_publishing(amqp: AmqpConnection, exchange: str = "") -> None:
    """Raises NotAllowed or BrokerDown. During an alarm it waits, and `amqp.alarm` says so.

    The transaction is rolled back, so the broker checks the right and blocks the connection as for
    any publish, and routes nothing.
    """
    assumed = amqp.user
    try:
        await _publish_and_roll_back(amqp, exchange)
    except BrokerDown:
        if amqp.user == assumed:
            raise
        await _publish_and_roll_back(amqp, exchange)


async def _publish_and_roll_back(amqp: AmqpConnection, exchange: str) -> None:
    async with amqp.own_channel() as channel:
        await channel.tx_select()
        size, probe = channel.max_content_size, Outgoing(b"0", signed=True)
        wire.write(
            channel, [wire.publish(channel.number, size, exchange, "", probe, "", amqp.user)]
        )
        with suppress(ChannelNotFoundEntity):
            await channel.tx_rollback()


async def try_consuming(amqp: AmqpConnection, queue: str) -> None:
    """Raises NotAllowed or BrokerDown. The queue need not exist."""
    async with amqp.own_channel() as channel:
        with suppress(ChannelPreconditionFailed, ChannelNotFoundEntity):
            await _subscribe_wrongly(channel, queue)


async def _subscribe_wrongly(channel: Channel, queue: str) -> None:
    """The broker checks the right to read before it refuses the argument, so no message moves."""
    await channel.rpc(commands.Basic.Consume(queue=queue, arguments={"x-priority": "none"}))
