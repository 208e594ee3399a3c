"""How a caller reaches the engine: over RabbitMQ, or in its own process with a cache file.

Each channel is imported only when it is chosen, since neither needs the other's libraries.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from resay.core.clock import SYSTEM_CLOCK
from resay.core.settings import Settings
from resay.core.tasks import Stopping
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.base import Channel

if TYPE_CHECKING:
    from resay.engine.engine import Engine


@asynccontextmanager
async def open_channel(
    settings: Settings,
    tracer: Tracer,
    engine: "Engine | Mapping[str, str]",
    *,
    over_http: bool = False,
    stopping: Stopping | None = None,
) -> AsyncIterator[Channel]:
    """A gateway gives its own `engine`, and a client the environment for one. Raises ConfigError.

    Callers who come `over_http` are told of a fault in the set-up at once, and do not wait.
    """
    async with AsyncExitStack() as stack:
        if settings.cache_file:
            from resay.engine.channel.local import LocalChannel
            from resay.engine.engine import Engine

            if isinstance(engine, Mapping):
                engine = Engine(settings, engine, tracer, SYSTEM_CLOCK)
                await stack.enter_async_context(engine)
            local = LocalChannel(engine, stopping, over_http=over_http)
            yield await stack.enter_async_context(local.running())
        else:
            from resay.engine.channel.amqp import AmqpChannel

            pools = None if isinstance(engine, Mapping) else engine.pools
            remote = AmqpChannel(settings, tracer, SYSTEM_CLOCK, pools, fail_fast=over_http)
            stack.push_async_callback(remote.close)
            yield remote
