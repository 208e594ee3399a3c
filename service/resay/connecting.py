"""Opens a channel to the workers. With a cache file, it runs one inside this process."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from resay.backends import make_broker
from resay.broker.base import Broker
from resay.broker.queues import Queues
from resay.clock import SYSTEM_CLOCK, Clock
from resay.relay.channel import RequestChannel
from resay.settings import Settings
from resay.tasks import cancel_all
from resay.telemetry.traces import Tracer

if TYPE_CHECKING:
    from resay.runtime import Runtime

_LAST_CALLS_S = 5  # for calls that are paid for, and that nobody waits for any more


@asynccontextmanager
async def open_channel(
    settings: Settings,
    tracer: Tracer,
    runtime: "Runtime | None" = None,
    *,
    fail_fast: bool = False,
    callers_keys: bool = False,
    environ: Mapping[str, str] = os.environ,
    clock: Clock = SYSTEM_CLOCK,
) -> AsyncIterator[RequestChannel]:
    """A gateway gives its `runtime`, and its channel is then bounded. Raises ConfigError."""
    broker, budgets = make_broker(settings, "client"), runtime.budgets if runtime else None
    vouches = runtime is not None
    async with AsyncExitStack() as stack:
        if not broker.durable:
            runtime = runtime or await stack.enter_async_context(
                _runtime(settings, environ, tracer, clock)
            )
            worker = _worker(settings, environ, runtime, broker, tracer, clock, callers_keys)
            await stack.enter_async_context(worker)
            budgets = None  # the worker counts these same bytes
        queues = Queues(settings.prefix)
        channel = RequestChannel(
            broker, queues, tracer, budgets, fail_fast=fail_fast, vouches=vouches
        )
        stack.push_async_callback(channel.close)
        yield channel


@asynccontextmanager
async def _runtime(
    settings: Settings, environ: Mapping[str, str], tracer: Tracer, clock: Clock
) -> AsyncIterator["Runtime"]:
    from resay.runtime import Runtime  # here, since a client of RabbitMQ needs none of it

    async with Runtime(settings, environ, tracer, clock) as runtime:
        yield runtime


@asynccontextmanager
async def _worker(
    settings: Settings,
    environ: Mapping[str, str],
    runtime: "Runtime",
    broker: Broker,
    tracer: Tracer,
    clock: Clock,
    callers_keys: bool,
) -> AsyncIterator[None]:
    from resay.worker.wiring import Stages

    stages = Stages(settings, environ, runtime, broker, tracer, clock, callers_keys=callers_keys)
    working = asyncio.create_task(stages.run())
    try:
        await stages.intake.consumer.attached.wait()
        yield
        with suppress(TimeoutError):
            await asyncio.wait_for(stages.drain(0), min(settings.drain_s, _LAST_CALLS_S))
    finally:
        await cancel_all([working])
        await stages.close()
