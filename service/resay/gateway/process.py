"""A gateway's life: listen, serve, drain."""

import asyncio
import os
from contextlib import AsyncExitStack

from aiohttp import web

from resay.answering.answerer import Answerer
from resay.broker.rabbitmq.connection import PROBLEMS
from resay.gateway.access import Access
from resay.gateway.routes import Routes
from resay.relay.channel import RequestChannel
from resay.settings import Settings
from resay.tasks import until_first
from resay.telemetry import health
from resay.telemetry.logs import get_logger
from resay.telemetry.traces import Tracer

log = get_logger(__name__)


class Gateway:
    """Make it inside a running event loop."""

    def __init__(self, settings: Settings, tracer: Tracer | None = None) -> None:
        self.port: int | None = None  # once it listens
        self._settings = settings
        self._access = Access(settings, os.environ)
        self._answerer = Answerer(settings, tracer or Tracer())

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish what has begun. Raises ConfigError."""
        settings = self._settings
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._answerer.close)
            await self._answerer.start()
            tracer, budgets = self._answerer.tracer, self._answerer.budgets
            channel = RequestChannel(
                settings.amqp_url, settings.prefix, tracer, budgets, fail_fast=True
            )
            routes = Routes(self._answerer, channel, self._access)
            stack.push_async_callback(channel.close)
            server = web.Server(
                self._handler(channel, routes.serve),
                access_log=None,
                handler_cancellation=True,  # a caller who hangs up is forgotten at once
            )
            runner = web.ServerRunner(server, shutdown_timeout=settings.drain_s)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            stack.callback(routes.bodies.stop)
            address = (settings.gateway_host, settings.gateway_port)
            self.port = await health.listen(runner, *address, "RESAY_GATEWAY_PORT")
            log.info("gateway started", host=settings.gateway_host, port=self.port)
            await until_first(stop.wait(), _refusal_by_broker(channel), channel.watch())
        log.info("gateway stopped")

    def _handler(self, channel: RequestChannel, serve: health.Handler) -> health.Handler:
        metrics, link = self._answerer.metrics, self._answerer.link

        def not_ready() -> str | None:
            # With either, it can still answer: hits from Redis, or all through the queue.
            if not (channel.connected or link.healthy):
                return "neither RabbitMQ nor Redis can be reached"
            return None

        def warnings() -> list[str]:
            return [*channel.problems().values(), *link.health.problems.values()]

        metrics.watch(metrics.broker_problem, PROBLEMS, channel.problems)
        watching = health.handlers(metrics, not_ready, warnings)
        return lambda request: watching.get(request.rel_url.raw_path, serve)(request)


async def _refusal_by_broker(channel: RequestChannel) -> None:
    await asyncio.shield(channel.consuming)
