"""A gateway's life: listen, serve, drain."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.core.settings import Settings
from resay.core.tasks import until_first
from resay.core.telemetry import health
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.channel import open_channel
from resay.engine.channel.base import BROKER_PROBLEMS, Channel
from resay.engine.engine import Engine
from resay.gateway.access import Access
from resay.gateway.handler import GatewayHandler
from resay.gateway.pass_through import PassThrough
from resay.gateway.processes import Siblings
from resay.gateway.routes import Routes
from resay.protocol import http
from resay.protocol.messages import MAX_METADATA_BYTES

log = Logger(__name__)

# Metadata of the greatest size, with each character escaped as ASCII, and room to spare.
_LONGEST_HEADER = 8 * MAX_METADATA_BYTES


class Gateway:
    """Serves the providers' own HTTP routes.

    Make it inside a running event loop. The gateway's keys are read from `environ`.
    """

    def __init__(
        self,
        settings: Settings,
        tracer: Tracer | None = None,
        *,
        environ: Mapping[str, str] = os.environ,
        clock: Clock = SYSTEM_CLOCK,
        siblings: Siblings | None = None,
    ) -> None:
        self.port: int | None = None  # once it listens
        self._settings = settings
        self._siblings = siblings
        self._access = Access(settings, environ)
        self._environ = environ
        self._engine = Engine(
            settings, environ, tracer or Tracer(), clock, calls=bool(settings.cache_file)
        )

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish what has begun. Raises ConfigError."""
        settings, engine = self._settings, self._engine
        async with (
            engine,
            open_channel(settings, engine.tracer, engine, over_http=True) as channel,
            AsyncExitStack() as stack,
        ):
            source = GatewayHandler(engine, channel)
            passing = await stack.enter_async_context(
                PassThrough(settings, self._environ, engine.store)
            )
            routes = Routes(engine, source, passing, self._access)
            handler = self._handler(channel, routes)
            server = web.Server(
                handler, access_log=None, handler_cancellation=True, max_field_size=_LONGEST_HEADER
            )
            runner = await stack.enter_async_context(serving(server, settings.drain_s))
            stack.callback(routes.responder.bodies.stop)
            if siblings := self._siblings:
                stack.callback((await siblings.offer(engine.metrics.exposition)).close)
            self.port = await health.listen(runner, *address_in(settings), shared=bool(siblings))
            log.info("gateway started", host=settings.gateway_host, port=self.port)
            await until_first(stop.wait(), channel.watch())
        log.info("gateway stopped")

    def _handler(self, channel: Channel, routes: Routes) -> health.Handler:
        metrics, problems = self._engine.metrics, self._engine.store.health.problems

        def not_ready() -> str | None:
            # With either, it can still answer: hits from Redis, or all through the queue.
            if problems and not channel.connected:
                return "neither RabbitMQ nor Redis can be reached"
            return None

        def warnings() -> list[str]:
            return [*channel.problems().values(), *self._engine.warnings()]

        metrics.watch(metrics.broker_problem, BROKER_PROBLEMS, channel.problems)
        of_all = self._siblings.exposition if self._siblings else None
        watching = health.handlers(metrics, not_ready, warnings, of_all)

        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            if watch := watching.get(path := request.rel_url.raw_path):
                return watch(request)
            return routes.serve(request, http.read_path(path, lambda: request.query))

        return handle


def address_in(settings: Settings) -> tuple[str, int, str]:
    """A host and a port, and the setting to name if they cannot be used."""
    return settings.gateway_host, settings.gateway_port, "RESAY_GATEWAY_PORT"


@asynccontextmanager
async def serving(server: web.Server, drain_s: float) -> AsyncIterator[web.BaseRunner]:
    """A server that has yet to listen."""
    runner = web.ServerRunner(server, shutdown_timeout=drain_s)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()
