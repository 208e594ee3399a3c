"""Builds a worker's stages, and hands each class the parts that it uses."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import get_args

from resay.backends.broker.base import Broker
from resay.backends.broker.queues import Queue, Queues
from resay.backends.providers.auth import Keyring
from resay.backends.providers.http import ProviderClient
from resay.backends.providers.prices import Prices
from resay.backends.store.pins import Pins
from resay.core.clock import Clock
from resay.core.memory import BytePool
from resay.core.settings import Settings, endpoints_of
from resay.core.tasks import Interruptible, until_first
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine.affinity import Placer
from resay.engine.call import Admission, Caller, Trier
from resay.engine.cancels import Cancellations
from resay.engine.engine import Runtime
from resay.engine.hangs import Hangs
from resay.engine.lease import Lease, Twins
from resay.engine.limits import ledger, state
from resay.engine.limits.admission import Throttle
from resay.engine.limits.quota import Quotas
from resay.engine.limits.shared import SharedState
from resay.engine.limits.views import EndpointProblem, EndpointView
from resay.engine.lookup import OutagePolicy
from resay.engine.miss import Chain, Dispatcher, NewInputsCaller
from resay.engine.write_behind import WriteBehind
from resay.worker import consume
from resay.worker.backlog import Backlog
from resay.worker.consume import Handle, Misses, MissParts, Reader, Stage
from resay.worker.control import Control
from resay.worker.outbox import Outbox
from resay.worker.poison import PoisonDetector


class Stages:
    """Intake first, and then the stages of each provider."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        runtime: Runtime,
        broker: Broker,
        tracer: Tracer,
        clock: Clock,
        *,
        callers_keys: bool = False,
    ) -> None:
        self._settings, self._runtime = settings, runtime
        self._broker, self._tracer, self._clock = broker, tracer, clock
        self._queues = Queues(settings.prefix, settings.teams)
        self._outbox = Outbox(broker, self._queues, runtime.results, runtime.metrics, tracer, clock)
        self._reader = Reader(settings, broker)
        self._cancellations = Cancellations(runtime.cancels)
        self._quotas = self._make_quotas()
        self._poison = PoisonDetector(runtime.store.claims)
        self._pins = Pins(runtime.store.values)
        self.prices = Prices()
        self._opened = AsyncExitStack()
        self.until_drain = Interruptible()  # closed when the worker begins to drain
        health, waits = runtime.store.health, settings.on_cache_down == "wait"
        self._outages = OutagePolicy(
            runtime.answerer, runtime.samples, health, self.until_drain, clock, waits=waits
        )
        self._keeper = WriteBehind(runtime.cache, health, runtime.pools, runtime.metrics, clock)
        # Any of these may raise ConfigError, and nothing is open yet.
        keyrings = {
            name: Keyring(name, endpoints_of(provider), environ, callers_keys=callers_keys)
            for name, provider in settings.providers.items()
        }
        self._throttles: dict[str, Throttle] = {}
        self._dispatchers: dict[str, Dispatcher] = {}
        self._misses: dict[str, Misses] = {}
        self._chain = Chain(settings, self._dispatchers, self._throttles, self._pins, clock)
        self._backlogs = [self._backlog(*each) for each in keyrings.items()]
        handle = consume.Intake(self._reader, self._misses, self._outages, clock).handle
        budget = runtime.pools.arriving
        self.intake = self._stage(self._queues.requests, consume.PREFETCH, budget, handle)
        jobs = (self._cancellations, runtime.results)
        self._control = Control(
            broker, self._queues, self._reader, self._outbox, jobs, runtime.pools
        )
        runtime.metrics.before_scrape.append(
            partial(export_endpoints, runtime.metrics, self._throttles)
        )

    @property
    def all(self) -> list[Stage]:
        return [self.intake, *(stage for each in self._backlogs for stage in each.stages)]

    @property
    def calls_in_flight(self) -> int:
        return self._cancellations.calling

    @property
    def jobs_done(self) -> int:
        return self._outbox.jobs_done

    @property
    def _consuming(self) -> list[Stage | Control]:
        return [*self.all, self._control]

    async def run(self) -> None:
        """Consume until cancelled. Raises ConfigError."""
        loops = (self._control, self._cancellations, self._quotas)
        await until_first(*(each.run() for each in loops), self._consume())

    async def _consume(self) -> None:
        await self._control.caught_up()
        backlogs = (each.run(self._broker) for each in self._backlogs)
        await until_first(self.intake.consumer.run(), *backlogs)

    async def drain(self, hold_s: float) -> None:
        """Take no more messages, hand back those that have not begun, and finish the rest.

        Answers that the store has not taken are then held for `hold_s` more.
        """
        self.until_drain.close()
        self.intake.consumer.want([])
        self._control.consumer.want([])
        self._adjust()
        for stage in self._consuming:
            await stage.consumer.idle()
            await stage.tasks.wait()
            stage.consumer.flush()
        await self._quotas.flush()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._keeper.holding.wait(), hold_s)

    async def close(self) -> None:
        for stage in self._consuming:
            await stage.tasks.cancel()
        await self._keeper.holding.cancel()
        await self._opened.aclose()

    def _adjust(self) -> None:
        """All of them, since one provider's pause matters to those that fall back on it."""
        for backlog in self._backlogs:
            backlog.adjust()
        for throttle in self._throttles.values():
            throttle.wake()

    def _backlog(self, name: str, keyring: Keyring) -> Backlog:
        throttle, twins = self._throttle(name, keyring), Twins(self.until_drain)
        self._dispatchers[name] = self._dispatcher(
            self._caller(name, keyring, throttle, twins), twins
        )
        parts = MissParts(
            self._queues,
            self._reader,
            self._chain,
            self._outages,
            self._cancellations,
            self._outbox,
        )
        misses = Misses(name, throttle, parts, self._clock)
        self._misses[name], budget = misses, self._runtime.pools.misses

        def new_stage(queue: Queue, prefetch: int) -> Stage:
            return self._stage(queue, prefetch, budget, partial(misses.handle, queue))

        backlog = Backlog(name, self._queues, new_stage, throttle, twins, self.until_drain)
        twins.on_change = backlog.adjust
        return backlog

    def _throttle(self, name: str, keyring: Keyring) -> Throttle:
        shared = SharedState(self._runtime.store.limits, name, state.FORMAT, self._clock)
        weights = {team: each.share for team, each in self._settings.teams.items()}
        self._throttles[name] = throttle = Throttle(name, keyring, shared, weights)
        others = [each.provider for each in self._settings.providers[name].fallbacks]
        throttle.fallbacks_paused = lambda: all(self._throttles[n].health.paused for n in others)
        throttle.on_change = self._adjust
        return throttle

    def _make_quotas(self) -> Quotas:
        store, metrics = self._runtime.store.limits, self._runtime.metrics
        shared = partial(SharedState, store, form=ledger.FORMAT, clock=self._clock)
        quotas = Quotas(self._settings.teams, shared, self._settings.lease_s)
        for team, quota in quotas.teams.items():
            if quota.limits.budget_usd is not None:
                metrics.budget.labels(team).set(quota.limits.budget_usd)
                metrics.budget_left.labels(team).set_function(quota.dollars_left)
        return quotas

    def _caller(self, name: str, keyring: Keyring, throttle: Throttle, twins: Twins) -> Caller:
        providers, clock = self._settings.providers, self._clock
        provider, clients = providers[name], {}
        for each in keyring.usable:
            shown = f"{name} (endpoint {each.name})" if provider.endpoints else name
            client = ProviderClient(shown, each.settings, self._settings.max_result_bytes, clock)
            self._opened.push_async_callback(client.close)
            clients[each.name] = client
        trier = Trier(
            name,
            provider,
            clients,
            keyring,
            self._runtime.secrets,
            self.prices,
            self._runtime.metrics,
            self._tracer,
            clock,
        )
        is_fallback = any(
            to.provider == name for each in providers.values() for to in each.fallbacks
        )
        placer = Placer(endpoints_of(provider), self._pins, is_fallback=is_fallback)
        hangs = Hangs(throttle)
        self._opened.push_async_callback(hangs.left_open.cancel)
        admission = Admission(throttle, self._quotas, twins, self.prices, hangs)
        return Caller(provider, keyring.missing, placer, admission, trier, self.until_drain, clock)

    def _dispatcher(self, caller: Caller, twins: Twins) -> Dispatcher:
        new_lease = partial(Lease, self._runtime.store, lease_s=self._settings.lease_s)
        answerer, outages = self._runtime.answerer, self._outages
        by_input = NewInputsCaller(caller, self._runtime.store.values, self._clock)
        return Dispatcher(answerer, outages, twins, new_lease, by_input, self._keeper, self._clock)

    def _stage(self, queue: Queue, prefetch: int, budget: BytePool, handle: Handle) -> Stage:
        return Stage(
            lambda receive: self._broker.consume(queue, receive, prefetch, budget),
            handle,
            reader=self._reader,
            outbox=self._outbox,
            messages=budget,
            poison=self._poison,
            samples=self._runtime.samples,
            answers=self._runtime.pools.answers,
            emit=self._runtime.emit,
            tracer=self._tracer,
            clock=self._clock,
        )


def export_endpoints(metrics: Metrics, throttles: Mapping[str, Throttle]) -> None:
    metrics.learned_limit.clear()  # so that a model that is forgotten leaves no series
    for provider, throttle in throttles.items():
        views = throttle.views()
        held = [({*view.paused_models, *view.models_left_out}, view.problem) for view in views]
        waits = [models for models, problem in held if models or not problem]
        one_model_waits = bool(waits and set.intersection(*waits))
        metrics.paused.labels(provider).set(throttle.health.paused or one_model_waits)
        for view in views:
            _export(metrics, view)


def _export(metrics: Metrics, view: EndpointView) -> None:
    at = (view.provider, view.endpoint)
    metrics.endpoint_up.labels(*at).set(view.problem is None)
    for cause in get_args(EndpointProblem):
        metrics.endpoint_problem.labels(*at, cause).set(view.problem == cause)
    for each in view.limits:
        metrics.learned_limit.labels(*at, each.model, each.kind, each.source).set(each.per_minute)
