"""Builds the engine, which the worker, the gateway and a cache file's channel all call."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, get_args

from resay.backends import make_store
from resay.backends.providers.auth import Keyring
from resay.backends.providers.batches import BatchError
from resay.backends.providers.prices import Prices
from resay.backends.store.base import Address, StoreProblem
from resay.backends.store.bucket import BucketProblem
from resay.backends.store.jobs import (
    Cancels,
    KeptResults,
    announce_cancel,
    cancel_of_request,
    cancel_of_run,
    no_result,
    recent_cancels,
)
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, Code, Refused
from resay.core.memory import BytePools, ByteReservation
from resay.core.network import Network
from resay.core.settings import Provider, Settings, endpoints_of
from resay.core.tasks import Interrupted, Interruptible, Tasks, until_first
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine import events, results
from resay.engine.cache import AnswerCache
from resay.engine.call import CallServices, ProviderCaller
from resay.engine.cancels import KNOWN_WITHIN_S, Cancellations
from resay.engine.collected import Parking
from resay.engine.deferred.book import read_batches, views_of
from resay.engine.events import Settled
from resay.engine.journal import JournalWriter
from resay.engine.limits import ledger
from resay.engine.limits.admission import Requeue
from resay.engine.limits.quota import Quotas
from resay.engine.limits.shared import SharedState
from resay.engine.limits.views import EndpointProblem, EndpointView, holds_a_model_back
from resay.engine.lookup import Lookup, Missed
from resay.engine.miss import MissResolver, Resolved
from resay.engine.pending import Requester
from resay.engine.plan import Plan, make_plan
from resay.engine.prompt_cache import Warming
from resay.engine.results import Answered, ResultMaker
from resay.engine.stats import Flushing, StatsFlusher
from resay.engine.ways import Ways
from resay.engine.workload import Workload
from resay.engine.write_behind import WriteBehind
from resay.protocol.messages import Control, Fetch, ListBatches, Result
from resay.protocol.redaction import KnownSecrets

_CANCEL_S = 10


class Engine:
    """Takes one request to its result: `lookup`, and then `resolve` if that missed.

    A gateway on RabbitMQ only looks up, and gives `calls=False`. `resay run` gives the network
    of its `program`, whose requests may bring their own keys. Make it inside a running event loop.
    It raises ConfigError.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        tracer: Tracer,
        clock: Clock,
        *,
        calls: bool = True,
        program: Network | None = None,
    ) -> None:
        self.settings, self.tracer, self.clock = settings, tracer, clock
        keyrings = {
            name: Keyring(name, endpoints_of(provider), environ, callers_keys=bool(program))
            for name, provider in (settings.providers.items() if calls else ())
        }
        self.secrets = KnownSecrets(settings, environ)
        self.metrics = metrics = Metrics()
        self.pools = BytePools.of(settings.max_held_bytes)
        self.store = store = make_store(settings)
        self.prices = Prices()
        self.kept_results, self.cancels = KeptResults(store.values), Cancels(store.values)
        self.until_drain = Interruptible()  # is closed when the process begins to stop
        self.maker = ResultMaker(store.claims, metrics.attempt_conflicts.inc, clock)
        self.workload = Workload(store.boards, clock)
        # It is told of a provider whose `places` may have changed.
        self.on_places: Callable[[str], None] = lambda _provider: None

        cache, pins = AnswerCache(store, clock, metrics.corrupt_entries.inc), Pins(store.values)
        self._lookup = Lookup(settings, store, cache, self.maker, self.until_drain, clock)
        self._write_behind = WriteBehind(cache, store.health, self.pools, metrics, clock)
        self._cancellations = Cancellations(self.cancels)
        ledgers = partial(SharedState, store.limits, form=ledger.FORMAT, clock=clock)
        self._quotas = Quotas(settings.teams if calls else {}, ledgers, settings.lease_s)
        self._services = services = CallServices(
            store,
            pins,
            self._quotas,
            self.prices,
            self.secrets,
            metrics,
            tracer,
            self.until_drain,
            clock,
            program,
            self._note_unclaimed,
        )
        self._warming = Warming(store, clock)
        self.ways: dict[str, Ways] = {}
        self.providers = {
            name: ProviderCaller(name, settings, each, services) for name, each in keyrings.items()
        }
        self._misses = MissResolver(
            settings,
            store,
            cache,
            self._lookup,
            self.maker,
            self._write_behind,
            self._cancellations,
            self.workload,
            pins,
            self.providers,
            self.ways,
            clock,
        )
        self.lane_for, self.free_sample = self._misses.lane_for, self._lookup.free_sample
        self.numbered = self._lookup.numbered
        for name in self.providers:
            self._connect(name)

        self._stats = StatsFlusher(settings, store, clock)
        self._writers: dict[str, StatsFlusher | JournalWriter] = {"stats": self._stats}
        if any(each.journal for each in settings.namespaces.values()):
            self._writers["the journal"] = JournalWriter(settings, store, self.secrets, clock)
        self._flushing: list[Flushing] = []
        self._added = Tasks()  # the loops that `run` does not have
        self._counters = events.Counters(metrics, settings.providers, settings.teams)
        self.listeners: list[events.EventListener] = [
            self._counters.count,
            events.write_log,
            *([events.noting_in(tracer)] if tracer.on else []),
            *(each.note for each in self._writers.values()),
        ]
        self._export_state()

    # A request

    async def lookup(
        self,
        plan: Plan,
        arrived_at: float,
        memory: ByteReservation,
        wait_until: float | None,
        *,
        new_id: bool = False,
    ) -> Answered | Missed | Requeue:
        """See `Lookup` for the arguments. With no `wait_until` it never requeues."""
        try:
            return await self._lookup.find(plan, arrived_at, memory, wait_until, new_id=new_id)
        except Interrupted:
            return Requeue()

    def fail_fast(
        self, plan: Plan, arrived_at: float, *, no_wait: bool, over_http: bool
    ) -> Answered | None:
        """The error for a miss whose caller would otherwise wait for an operator."""
        if over_http and not plan.bypass and (why := self.store.health.problems.get("permission")):
            return results.refused(plan, Refused(Code.CACHE_DOWN, why), arrived_at)
        throttle = self.providers[plan.provider].throttle
        if no_wait and (cause := throttle.health.cause) and throttle.stopped:
            return results.failed_fast(plan, cause.error, cause.body, arrived_at)
        return None

    async def resolve(self, plan: Plan, requester: Requester, memory: ByteReservation) -> Resolved:
        try:
            return await self._misses.resolve(plan, requester, memory)
        except Interrupted:
            return Requeue()

    async def before_reply(self, message: bytes, answered: Answered) -> None:
        """A failed request frees its sample before its caller can know, and ask again."""
        if answered.result.error and answered.plan and answered.plan.sample is not None:
            await self.free_sample(make_plan(message, self.settings))

    def emit(self, event: Settled) -> None:
        for listener in self.listeners:
            listener(event)

    # Jobs

    async def fetch(self, namespace: str, id: str, memory: ByteReservation) -> bytes:
        """A kept result. Raises Refused."""
        try:
            if result := await self.kept_results.get(namespace, id, memory):
                return result
        except CacheDown as down:
            raise Refused(Code.CACHE_DOWN, str(down)) from None
        raise no_result(id)

    async def control(self, message: Control, memory: ByteReservation) -> bytes:
        """The result of a control message. Raises Refused, or CacheDown for a cancel."""
        if isinstance(message, Fetch):
            return await self.fetch(message.namespace, message.id, memory)
        if isinstance(message, ListBatches):
            team = self.settings.team_of(message.namespace)
            every = await read_batches(self.settings, self.store.limits)
            body = {
                "batches": [e for e in every if (e.namespace, e.job) == (team, message.id)],
                "within_s": self.settings.namespace(message.namespace).within_s,
            }
            return jsontext.encode(Result(message.id, "ok", body, namespace=message.namespace))
        name = message.id or message.run or ""
        address_of = cancel_of_request if message.id else cancel_of_run
        await self._cancellations.cancel(address := address_of(message.namespace, name))
        await self._cancel_in_batches(address)
        await asyncio.sleep(KNOWN_WITHIN_S)  # so that no call begins once its sender is told
        return jsontext.encode(Result(name, "ok", namespace=message.namespace))

    async def _cancel_in_batches(self, address: Address) -> None:
        """Cancel the batches that it empties. With a cache file, no other process may do so."""
        team, boards = self.settings.team_of(address.namespace), self.store.boards
        for place in (each.workplace for each in self.ways.values()):
            with suppress(CacheCommandError):
                every = (await place.book.read()).batches.values()
                batches = [each for each in every if each.group.team == team]
                if batches and not await announce_cancel(boards, address, self.clock.now()):
                    raise CacheDown("The store did not take the cancel")
                for batch in batches:
                    if batch.state == "running" and place.can_drive(batch):
                        with suppress(BatchError, TimeoutError):
                            async with asyncio.timeout(_CANCEL_S):
                                cancels = await recent_cancels(boards, batch.begun_at)
                                await place.cancel_if_unwanted(batch, cancels)

    def _note_unclaimed(self, provider: str, namespace: str, model: str, dollars: float) -> None:
        self._stats.note_spent(namespace, model, dollars)
        self.metrics.dollars_spent.labels(provider).inc(dollars)

    # Starting and stopping

    def run_batches(self, parking: Parking) -> Coroutine[Any, Any, None]:
        """Allow requests to be deferred from now on, and give the loops that serve them."""
        deferrers = [each.deferrer for each in self.ways.values()]
        for each in deferrers:
            each.attach(parking)

        async def run() -> None:
            await until_first(*(each.run() for each in deferrers))

        return run()

    async def __aenter__(self) -> Self:
        """Raises ConfigError."""
        try:
            await self.store.check(rights=True)
        except BaseException:
            await self.store.close()
            raise
        self._flushing = [Flushing(what, each.flush) for what, each in self._writers.items()]
        self._flushing.append(Flushing("the workload", self.workload.flush))
        if self.store.bucket:
            self._added.start(self.store.bucket.watch())
        return self

    async def run(self) -> None:
        """The loops that `resolve` needs. They run until they are cancelled."""
        throttles = (each.throttle.run() for each in self.providers.values())
        await until_first(self._cancellations.run(), self._quotas.run(), *throttles)

    def add_provider(self, name: str, provider: Provider) -> None:
        """Add an address that a program under `resay run` calls, and that no settings name."""
        self.settings.providers[name] = provider
        keyring = Keyring(name, endpoints_of(provider), {}, callers_keys=True)
        self.providers[name] = ProviderCaller(name, self.settings, keyring, self._services)
        self._connect(name)
        self._counters.add_provider(name)
        self._added.start(self.providers[name].throttle.run())

    def warnings(self) -> list[str]:
        """What keeps answers from being stored, in words for an operator."""
        bucket = self.store.bucket.problems if self.store.bucket else {}
        its = (words for problem, words in bucket.items() if problem != "slow")
        return [*self.store.health.problems.values(), *its]

    @property
    def calls_in_flight(self) -> int:
        return self._cancellations.calling

    def begin_drain(self) -> None:
        """From now on, a request that has no try under way is requeued."""
        self.until_drain.close()
        self._on_health()

    async def end_drain(self, hold_s: float) -> None:
        """After the last request: settle the budgets, and wait `hold_s` for unstored answers."""
        await self._quotas.flush()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._write_behind.holding.wait(), hold_s)

    async def __aexit__(self, *_error: object) -> None:
        await self._write_behind.holding.cancel()
        await self._added.cancel()
        await asyncio.gather(*(each.close() for each in self.ways.values()))
        for provider in self.providers.values():
            await provider.close()
        await asyncio.gather(*(each.close() for each in self._flushing))
        await self.store.close()

    def _connect(self, name: str) -> None:
        provider, fallbacks = self.providers[name], self.settings.providers[name].fallbacks
        others = [self.providers[each.provider].throttle for each in fallbacks]
        provider.throttle.fallbacks_paused = lambda: all(each.health.paused for each in others)
        self.workload.silences[name] = provider.silence
        self.ways[name] = Ways(name, self.settings, provider, self._services, self._warming)
        provider.throttle.on_change = self._on_health
        provider.twins.on_change = lambda: self.on_places(name)

    def _on_health(self) -> None:
        """Wake all providers, since one's pause matters to those that fall back on it."""
        for name, provider in self.providers.items():
            self.on_places(name)
            provider.throttle.wake()

    # Metrics

    def _export_state(self) -> None:
        metrics, health = self.metrics, self.store.health
        for name, provider in self.settings.providers.items():
            for fallback in provider.fallbacks:
                metrics.fallbacks.labels(name, fallback.provider)
        metrics.cache_up.set_function(lambda: not health.problems)
        metrics.watch(metrics.cache_problem, get_args(StoreProblem), lambda: health.problems)
        health.on_command_error = metrics.cache_command_errors.inc
        (memory := self.store.memory).on_evicted = metrics.evicted.inc
        metrics.cache_fill.set_function(lambda: max(memory.shares.values(), default=0))
        bucket_problems = bucket.problems if (bucket := self.store.bucket) else {}
        metrics.watch(metrics.bucket_problem, get_args(BucketProblem), lambda: bucket_problems)
        if bucket:
            bucket.on_damaged = metrics.corrupt_entries.inc
        for part, pool in self.pools._asdict().items():
            metrics.held_bytes.labels(part).set_function(pool.held)
        for team, quota in self._quotas.teams.items():
            if quota.limits.budget_usd is not None:
                metrics.budget.labels(team).set(quota.limits.budget_usd)
                metrics.budget_left.labels(team).set_function(quota.dollars_left)
        metrics.before_scrape += (self._export_endpoints, partial(self.workload.export, metrics))

    def _export_endpoints(self) -> None:
        self.metrics.learned_limit.clear()  # so that a model that is forgotten leaves no series
        for name, provider in self.providers.items():
            views = provider.throttle.views()
            paused = provider.throttle.health.paused or holds_a_model_back(views)
            self.metrics.paused.labels(name).set(paused)
            book = self.ways[name].deferrer.book.latest
            out = views_of(book, name, self.settings.providers[name])
            self.metrics.batches.labels(name).set(len(out))
            self.metrics.deferred.labels(name).set(sum(each.requests for each in out))
            for view in views:
                _export(self.metrics, view)


def _export(metrics: Metrics, view: EndpointView) -> None:
    at = (view.provider, view.endpoint)
    metrics.endpoint_up.labels(*at).set(view.problem is None)
    for cause in get_args(EndpointProblem):
        metrics.endpoint_problem.labels(*at, cause).set(view.problem == cause)
    for each in view.limits:
        metrics.learned_limit.labels(*at, each.model, each.kind, each.source).set(each.per_minute)
