"""A worker's life: start, consume, drain."""

import asyncio
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from resay.answering.answerer import Answerer
from resay.broker.rabbitmq import probes
from resay.broker.rabbitmq.connection import (
    PROBLEMS,
    AmqpConnection,
    pause_before_retry,
    problems_of,
)
from resay.broker.rabbitmq.faults import NotAllowed
from resay.broker.rabbitmq.publisher import Publisher
from resay.broker.rabbitmq.queues import Queues
from resay.errors import BrokerDown, ConfigError
from resay.provider import prices
from resay.settings import Settings
from resay.tasks import until_first
from resay.telemetry import health
from resay.telemetry.logs import get_logger
from resay.telemetry.traces import Tracer
from resay.worker.dispatch import Dispatch
from resay.worker.intake import Intake
from resay.worker.keeper import Keeper
from resay.worker.outbox import Outbox
from resay.worker.poison import PoisonDetector
from resay.worker.stage import Shared
from resay.worker.waiting import Interruptible

log = get_logger(__name__)

_DEFAULT_METRICS_PORT = 9464
_QUEUE_POLL_S = 5
_LAST_HOLD_S = 15  # how long a worker that is stopping waits for Redis to take its answers


class Worker:
    """Make it inside a running event loop."""

    def __init__(self, settings: Settings, tracer: Tracer | None = None) -> None:
        self._settings = settings
        self._answerer = answerer = Answerer(settings, tracer or Tracer())
        self.metrics = answerer.metrics
        self.metrics_port = 0  # once it listens
        self._queues = queues = Queues(settings.prefix)
        publishing = AmqpConnection(settings.amqp_url, "worker publishing", refuse_old=True)
        self._publisher = Publisher(publishing, wait_for_rights=True)
        self._shared = shared = Shared(
            answerer,
            AmqpConnection(settings.amqp_url, "worker consuming", refuse_old=True),
            queues,
            Outbox(self._publisher, queues, answerer.metrics),
            PoisonDetector(answerer.link),
            Interruptible(),
        )
        self._intake = Intake(shared)
        self._keeper = Keeper(shared)
        self._dispatches = [Dispatch(shared, name, self._keeper) for name in settings.providers]
        self._stages = [self._intake.stage, *(each.stage for each in self._dispatches)]
        self._cannot_publish: str | None = None
        self.metrics.watch(self.metrics.broker_problem, PROBLEMS, self._broker_problems)

    def _broker_problems(self) -> dict[str, str]:
        return problems_of(self._publisher.amqp, self._shared.link)

    def not_ready(self) -> str | None:
        if self._shared.until_drain.closed:
            return "draining"
        if problem := self._publisher.amqp.alarm or self._cannot_publish:
            return problem
        link = self._shared.link
        for stage in self._stages:
            if not (stage.consumer.attached.is_set() and link.connected):
                cause = link.problem or self._publisher.amqp.problem
                cause = cause or self._broker_problems().get("permission")
                return cause or f"not consuming {stage.consumer.queue.name}"
        return None

    async def run(self, stop: asyncio.Event) -> None:
        """Work until `stop` is set, then drain. Raises ConfigError for a bad setting."""
        async with AsyncExitStack() as stack:
            for close in (
                self._answerer.close,
                self._publisher.amqp.close,
                self._shared.link.close,
            ):
                stack.push_async_callback(close)
            for dispatch in self._dispatches:
                stack.push_async_callback(dispatch.caller.close)
            self.metrics_port = port = await self._serve_metrics(stack)
            await self._answerer.start()
            prices.warm_up()
            log.info("worker started", metrics_port=port, providers=list(self._settings.providers))
            stack.push_async_callback(self._keeper.holding.cancel)
            for stage in self._stages:
                stack.push_async_callback(stage.tasks.cancel)
            await until_first(self._consume(), self._drain_on(stop))
        log.info("worker stopped")

    async def _serve_metrics(self, stack: AsyncExitStack) -> int:
        app = web.Application()
        warnings = self._answerer.link.health.problems.values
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
        await self._publisher.declare(queues.results, queues.dead, queues.tool_calls_exchange)
        while not await self._can_publish():  # what it took, another worker could answer
            await pause_before_retry()
        consuming = (stage.consumer.run() for stage in self._stages)
        await until_first(self._watch_queues(), probes.repeat(self._can_publish), *consuming)

    async def _can_publish(self) -> bool:
        try:
            await probes.try_publishing(self._publisher.amqp)
        except BrokerDown as down:
            self._cannot_publish = str(down) if isinstance(down, NotAllowed) else None
            return False
        self._cannot_publish = None
        return True

    async def _watch_queues(self) -> None:
        """Export the queues' depths, so that dashboards need no plugin on the broker."""
        metrics, queues = self._answerer.metrics, self._queues
        watched = [*(stage.consumer.queue for stage in self._stages), queues.results, queues.dead]
        await self._intake.stage.consumer.attached.wait()
        while True:
            try:
                for queue in watched:
                    if state := await self._shared.link.queue_state(queue.name):
                        metrics.queue_messages.labels(queue.name).set(state.messages)
                        metrics.queue_consumers.labels(queue.name).set(state.consumers)
            except BrokerDown:  # stale numbers would hide the outage from the alerts
                metrics.queue_messages.clear()
                metrics.queue_consumers.clear()
            await asyncio.sleep(_QUEUE_POLL_S)

    async def _drain_on(self, stop: asyncio.Event) -> None:
        await stop.wait()
        log.info("draining")
        self._shared.until_drain.close()
        self._intake.stage.consumer.want([])
        for dispatch in self._dispatches:
            dispatch.throttle.adjust()
        try:
            async with asyncio.timeout(self._settings.drain_s):
                for stage in self._stages:
                    await stage.consumer.idle()
                    await stage.tasks.wait()
                    stage.consumer.flush()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._keeper.holding.wait(), _LAST_HOLD_S)
        except TimeoutError:
            log.warning("drain_s is over; unfinished requests go back to their queues")
