"""Opens a channel to the workers. With a cache file, it runs one inside this process."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from resay.backends import make_broker
from resay.backends.broker.queues import Queues
from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.core.settings import Settings
from resay.core.tasks import Stopping
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.amqp import RequestChannel

if TYPE_CHECKING:
    from resay.engine.engine import Runtime

log = Logger(__name__)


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
    stopping: Stopping | None = None,
) -> AsyncIterator[RequestChannel]:
    """A gateway gives its `runtime`, and its channel is then bounded. Raises ConfigError."""
    broker, pools = make_broker(settings, "client"), runtime.pools if runtime else None
    vouches, worker = runtime is not None, None
    async with AsyncExitStack() as stack:
        if not broker.durable:
            from resay.worker.embedded import EmbeddedWorker
            from resay.worker.wiring import Stages

            runtime = runtime or await stack.enter_async_context(
                _runtime(settings, environ, tracer, clock)
            )
            stages = Stages(
                settings, environ, runtime, broker, tracer, clock, callers_keys=callers_keys
            )
            worker = EmbeddedWorker(stages, settings.drain_s, stopping or Stopping(log.warning))
            await stack.enter_async_context(worker.running())
            pools = None  # the worker counts these same bytes
        queues = Queues(settings.prefix)
        channel = RequestChannel(
            broker, queues, tracer, pools, fail_fast=fail_fast, vouches=vouches
        )
        stack.push_async_callback(channel.close)
        if worker:
            worker.submitted = lambda: channel.submitted
        yield channel


@asynccontextmanager
async def _runtime(
    settings: Settings, environ: Mapping[str, str], tracer: Tracer, clock: Clock
) -> AsyncIterator["Runtime"]:
    from resay.engine.engine import Runtime  # here, since a client of RabbitMQ needs none of it

    async with Runtime(settings, environ, tracer, clock) as runtime:
        yield runtime
