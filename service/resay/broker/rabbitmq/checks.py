"""What `resay doctor` checks of RabbitMQ: its version, the queues, and its user's rights."""

from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from resay.broker.base import NotAllowed
from resay.broker.queues import Queue, Queues
from resay.broker.rabbitmq import probes
from resay.broker.rabbitmq.connection import AmqpConnection, version_of
from resay.broker.rabbitmq.faults import too_old
from resay.broker.rabbitmq.topology import declare
from resay.broker.watching import unless_alarm
from resay.core.errors import BrokerDown, ConfigError
from resay.core.telemetry.findings import Finding, Level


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
        async for finding in _rights(amqp, queues, consumed):  # last, since an alarm blocks it
            yield finding
    except NotAllowed as refusal:
        yield Finding.of("fail", "RabbitMQ permissions", str(refusal))
    except (BrokerDown, ConfigError) as error:
        fix = "Check RESAY_AMQP_URL, or start a broker with `resay up`."
        yield Finding("fail", "RabbitMQ", str(error), fix)


async def _rights(
    amqp: AmqpConnection, queues: Queues, consumed: list[Queue]
) -> AsyncIterator[Finding]:
    checks: list[tuple[Level, Callable[[], Coroutine[Any, Any, None]]]] = [
        *(("fail", partial(probes.try_consuming, amqp, queue.name)) for queue in consumed),
        ("warn", partial(probes.try_consuming, amqp, queues.new_replies().name)),
        ("fail", partial(probes.try_publishing, amqp)),
        ("warn", partial(probes.try_publishing, amqp, queues.tool_calls.name)),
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
