"""Asks RabbitMQ about this user's rights and the queues, for `resay doctor`."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed
from pamqp import commands

from resay.backends.broker.base import NotAllowed, Outgoing, unless_alarm
from resay.backends.broker.queues import Queue, Queues
from resay.backends.broker.rabbitmq import codec
from resay.backends.broker.rabbitmq.connection import AmqpConnection, too_old, version_of
from resay.backends.broker.rabbitmq.publisher import Confirms
from resay.backends.broker.rabbitmq.topology import declare
from resay.core.errors import BrokerDown, ConfigError
from resay.core.telemetry.findings import Finding, Level

_MOST_RETURNS = 30  # resay publishes a message anew well before this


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
        size = channel.max_content_size
        probe = Outgoing(b"0", signed=True)
        frames = codec.publish(channel.number, size, exchange, "", probe, "", amqp.user)
        codec.write(channel, [frames])
        with suppress(ChannelNotFoundEntity):
            await channel.tx_rollback()


async def try_consuming(amqp: AmqpConnection, queue: str) -> None:
    """Raises NotAllowed or BrokerDown. The queue need not exist."""
    async with amqp.own_channel() as channel:
        with suppress(ChannelPreconditionFailed, ChannelNotFoundEntity):
            # The broker checks the right to read, then refuses the argument, so no message moves.
            await channel.rpc(commands.Basic.Consume(queue=queue, arguments={"x-priority": "none"}))


async def examine(
    amqp: AmqpConnection, queues: Queues, consumed: list[Queue]
) -> AsyncIterator[Finding]:
    try:
        version = version_of(await amqp.connect())
        if too_old(version):
            yield Finding("fail", "RabbitMQ", f"version {version}", "Upgrade it to 4.0 or later.")
        else:
            yield Finding("ok", "RabbitMQ", f"version {version} at {amqp.address}")
        async for finding in _queues(amqp, queues, consumed):
            yield finding
        # These come last, since an alarm blocks them.
        for finding in (lacking := [each async for each in _rights(amqp, queues, consumed)]):
            yield finding
        if not lacking and (limit := await _delivery_limit(amqp, queues.new_probe())) is not None:
            found = f"one with delivery-limit {limit} applies, and destroys waiting messages"
            fix = "Find it with `rabbitmqctl list_policies`, and keep it off resay's queues."
            yield Finding("fail", "RabbitMQ policy", found, fix)
    except NotAllowed as refusal:
        yield Finding.of("fail", "RabbitMQ permissions", str(refusal))
    except (BrokerDown, ConfigError) as error:
        fix = "Check RESAY_AMQP_URL, or start a broker with `resay up`."
        yield Finding("fail", "RabbitMQ", str(error), fix)


async def _delivery_limit(amqp: AmqpConnection, queue: Queue) -> int | None:
    """AMQP cannot list policies, so this returns a message to a queue of its own until it goes."""
    async with amqp.own_channel(confirms=True) as channel:
        await declare(channel, queue)
        try:
            await Confirms(channel).publish("", queue.name, Outgoing(b"0"), amqp.user)
            for returns in range(_MOST_RETURNS):
                if (tag := (await channel.basic_get(queue.name)).delivery_tag) is None:
                    return returns - 1
                await channel.basic_nack(tag)
        finally:
            await channel.queue_delete(queue.name)
    return None


async def _rights(
    amqp: AmqpConnection, queues: Queues, consumed: list[Queue]
) -> AsyncIterator[Finding]:
    checks: list[tuple[Level, Callable[[], Coroutine[Any, Any, None]]]] = [
        *(("fail", partial(try_consuming, amqp, queue.name)) for queue in consumed),
        ("warn", partial(try_consuming, amqp, queues.new_replies().name)),
        ("fail", partial(try_publishing, amqp)),
        ("warn", partial(try_publishing, amqp, queues.tool_calls.name)),
    ]
    for level, check in checks:
        try:
            await unless_alarm(amqp, check())
        except NotAllowed as refusal:
            yield Finding.of(level, "RabbitMQ permissions", str(refusal))
        except BrokerDown as down:
            if not amqp.alarm:
                raise
            yield Finding.of("fail", "RabbitMQ alarm", str(down))
            return


async def _queues(
    amqp: AmqpConnection, queues: Queues, consumed: list[Queue]
) -> AsyncIterator[Finding]:
    for queue in consumed:
        state = await amqp.queue_state(queue.name)
        if state is None:
            yield Finding(
                "fail", queue.name, "does not exist", "Start `resay worker`: it makes it."
            )
            continue
        async with amqp.own_channel() as channel:
            await declare(channel, queue)  # it exists, so this only compares its arguments
        found = f"{state.messages:,} waiting, {state.consumers} consuming"
        if state.consumers:
            yield Finding("ok", queue.name, found)
        elif queue == queues.requests:
            yield Finding("fail", queue.name, found, "Start `resay worker`.")
        else:
            fix = "Unless the provider is paused, start a worker whose settings have it."
            yield Finding("warn", queue.name, found, fix)
    if (state := await amqp.queue_state(queues.dead.name)) and state.messages:
        found = f"{state.messages:,} dead letters"
        yield Finding("warn", queues.dead.name, found, "See `resay dead list`.")
