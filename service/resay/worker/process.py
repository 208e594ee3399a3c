"""A worker's life: start, consume, drain."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import get_args

from aiohttp import web

from resay.backends import make_broker
from resay.backends.broker import base
from resay.backends.broker.base import BrokerProblem, NotAllowed, QueueState
from resay.backends.broker.queues import Queue, Queues
from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.core.errors import BrokerDown, ConfigError
from resay.core.settings import Settings, require_servers
from resay.core.tasks import until_first
from resay.core.telemetry import health
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.engine import Engine
from resay.worker.consume import RequestHandler, Stage
from resay.worker.control import Control
from resay.worker.dispatch import DispatchQueues
from resay.worker.outbox import Outbox
from resay.worker.parking import QueueParking

log = Logger(__name__)

_DEFAULT_METRICS_PORT = 9464
_INTAKE_PREFETCH = 256
_QUEUE_POLL_S = 5
_LAST_HOLD_S = 15  # how long a worker that is stopping waits for Redis to take its answers


class Worker:
    """Answers requests from RabbitMQ.

    Make it inside a running event loop. The providers' keys are read from `environ`.
    """

    def __init__(
        self,
        settings: Settings,
        tracer: Tracer | None = None,
        *,
        environ: Mapping[str, str] = os.environ,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        require_servers(settings, "A worker")
        self._settings = settings
        self._engine = engine = Engine(settings, environ, tracer or Tracer(), clock)
        self.metrics = engine.metrics
        self.metrics_port = 0  # once it listens
        self._queues = queues = Queues(settings.prefix, settings.teams)
        self._broker = broker = make_broker(settings, "worker", unattended=True)
        outbox = Outbox(engine, broker, queues)
        handler = RequestHandler(engine, broker, queues, outbox)
        self._dispatch = dispatch = DispatchQueues(engine, broker, queues, handler)
        handler.queue_for, handler.lane = dispatch.queue_for, dispatch.lane
        self._parking = QueueParking(engine, broker, queues, handler)
        self._intake = handler.stage(
            queues.requests, handler.intake, _INTAKE_PREFETCH, engine.pools.arriving
        )
        self._control = Control(engine, broker, queues, handler, outbox)
        engine.on_places = dispatch.adjust
        self._cannot_publish: str | None = None
        self.metrics.watch(self.metrics.broker_problem, get_args(BrokerProblem), broker.problems)

    @property
    def _stages(self) -> list[Stage]:
        return [self._intake, *self._dispatch.all_stages]

    def not_ready(self) -> str | None:
        if self._engine.until_drain.closed:
            return "draining"
        if problem := self._broker.alarm or self._cannot_publish:
            return problem
        for stage in (self._intake, *self._dispatch.stages_at_start):
            if not stage.consumer.connected:
                cause = self._broker.outage or self._broker.problems().get("permission")
                return cause or f"not consuming {stage.consumer.queue.name}"
        return None

    async def run(self, stop: asyncio.Event) -> None:
        """Work until `stop` is set, then drain. Raises ConfigError for a bad setting."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._engine)
            stack.push_async_callback(self._broker.close)
            stack.push_async_callback(self._cancel_tasks)
            self.metrics_port = port = await self._serve_metrics(stack)
            await self._engine.prices.load()
            log.info("worker started", metrics_port=port, providers=list(self._settings.providers))
            await until_first(self._consume(), self._drain_on(stop))
        log.info("worker stopped")

    async def _serve_metrics(self, stack: AsyncExitStack) -> int:
        app = web.Application()
        warnings = self._engine.warnings
        for path, handler in health.handlers(self.metrics, self.not_ready, warnings).items():
            app.router.add_get(path, handler)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, port = self._settings.metrics_host, self._settings.metrics_port
        if port is None:  # a second worker on one machine takes the next port
            for port in range(_DEFAULT_METRICS_PORT, _DEFAULT_METRICS_PORT + 64):
                with suppress(ConfigError):
                    return await health.listen(runner, host, port, "RESAY_METRICS_PORT")
        return await health.listen(runner, host, port or 0, "RESAY_METRICS_PORT")

    async def _consume(self) -> None:
        queues = self._queues
        others = (queues.control, queues.results, queues.dead, queues.tool_calls)
        await self._broker.declare(*queues.consumed(self._engine.providers), *others)
        # Take no request before it can be answered, since another worker may be able to.
        while not await self._can_publish():
            await base.pause_before_retry()
        await until_first(
            self._watch_queues(),
            base.repeat(self._can_publish),
            self._engine.run(),
            self._control.run(),
            self._consume_requests(),
        )

    async def _consume_requests(self) -> None:
        await self._control.caught_up()
        batches = self._engine.run_batches(self._parking)
        await until_first(batches, self._intake.consumer.run(), self._dispatch.run())

    async def _can_publish(self) -> bool:
        try:
            await self._broker.try_publishing()
        except BrokerDown as down:
            self._cannot_publish = str(down) if isinstance(down, NotAllowed) else None
            return False
        self._cannot_publish = None
        return True

    async def _watch_queues(self) -> None:
        """Export the queues' depths, so that dashboards need no plugin on the broker."""
        metrics = self.metrics
        workload = self._engine.workload
        states: dict[Queue, QueueState] = {}
        await self._intake.consumer.attached.wait()
        while True:
            try:
                for queue in self._may_have_changed(states):
                    if state := await self._broker.depth(queue):
                        states[queue] = state
                        metrics.queue_messages.labels(queue.name).set(state.messages)
                        metrics.queue_consumers.labels(queue.name).set(state.consumers)
            except BrokerDown:  # stale numbers would hide the outage from the alerts
                states.clear()
                metrics.queue_messages.clear()
                metrics.queue_consumers.clear()
            since, now = workload.unconsumed_since, self._engine.clock.now()
            workload.unconsumed_since = {
                (at := (team or "(flex)", provider)): since.get(at, now)
                for queue, (provider, team) in self._dispatch.routes.items()
                if (state := states.get(queue)) and state.messages and not state.consumers
            }
            await asyncio.sleep(_QUEUE_POLL_S)

    def _may_have_changed(self, states: dict[Queue, QueueState]) -> list[Queue]:
        """The queues to measure again. A team's is skipped while this worker finds it idle."""
        queues, dispatch = self._queues, self._dispatch
        idle: set[Queue] = set()
        for queue, (provider, team) in dispatch.routes.items():
            stage, was = dispatch.stages[queue], states.get(queue)
            takes = stage.consumer.connected and self._engine.providers[provider].places()
            was_idle = was and was.consumers and not was.messages
            if team not in queues.teams_at_start and takes and was_idle and not stage.tasks:
                idle.add(queue)
        consumed = (stage.consumer.queue for stage in self._stages)
        return [*(each for each in consumed if each not in idle), queues.results, queues.dead]

    async def _drain_on(self, stop: asyncio.Event) -> None:
        await stop.wait()
        log.info("draining")
        try:
            async with asyncio.timeout(self._settings.drain_s):
                await self._drain()
        except TimeoutError:
            log.warning("drain_s is over; unfinished requests go back to their queues")

    async def _drain(self) -> None:
        """Take no more messages, hand back those that have not begun, and finish the rest."""
        self._intake.consumer.want([])
        self._control.consumer.want([])
        self._dispatch.stop_orphans()
        self._engine.begin_drain()
        for stage in self._consumers():
            await stage.consumer.idle()
            await stage.tasks.wait()
            stage.consumer.flush()
        await self._engine.end_drain(_LAST_HOLD_S)

    async def _cancel_tasks(self) -> None:
        for stage in self._consumers():
            await stage.tasks.cancel()

    def _consumers(self) -> list[Stage | Control]:
        return [*self._stages, self._control]
