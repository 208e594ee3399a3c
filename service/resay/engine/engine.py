"""The parts that a worker and a gateway both have, wired together.

Only those two processes see it. They hand each of their classes the parts that it uses.
"""

import asyncio
from collections.abc import Mapping
from typing import Self, get_args

from resay.backends import make_store
from resay.backends.store.base import StoreProblem
from resay.backends.store.jobs import Cancels, KeptResults
from resay.core.clock import Clock
from resay.core.memory import BytePools
from resay.core.settings import Settings
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine import events
from resay.engine.cache import AnswerCache
from resay.engine.events import Settled
from resay.engine.journal import JournalWriter
from resay.engine.lookup import Answerer, Nearest, Samples
from resay.engine.stats import Flushing, StatsFlusher
from resay.protocol.redaction import KnownSecrets


class Runtime:
    def __init__(
        self, settings: Settings, environ: Mapping[str, str], tracer: Tracer, clock: Clock
    ) -> None:
        self.secrets = KnownSecrets(settings, environ)
        self.metrics = metrics = Metrics()
        self.pools = BytePools.of(settings.max_held_bytes)
        self.store = store = make_store(settings)
        self.cache = AnswerCache(store, clock, metrics.corrupt_entries.inc)
        nearest, on_conflict = Nearest(settings, store.digests), metrics.attempt_conflicts.inc
        self.answerer = Answerer(self.cache, store.claims, nearest, clock, on_conflict)
        self.results = KeptResults(store.values)
        self.cancels = Cancels(store.values)
        self.samples = Samples(settings, store.claims)
        self._writers: dict[str, StatsFlusher | JournalWriter] = {
            "stats": StatsFlusher(settings, store, clock)
        }
        if any(each.journal for each in settings.namespaces.values()):
            self._writers["the journal"] = JournalWriter(settings, store, self.secrets, clock)
        self._flushing: list[Flushing] = []
        self.listeners: list[events.EventListener] = [
            events.Counters(metrics, settings.providers, settings.teams).count,
            events.write_log,
            *([events.noting_in(tracer)] if tracer.on else []),
            *(each.note for each in self._writers.values()),
        ]
        self._export_state(settings)

    def emit(self, event: Settled) -> None:
        for listener in self.listeners:
            listener(event)

    async def __aenter__(self) -> Self:
        """Raises ConfigError."""
        try:
            await self.store.check(rights=True)
        except BaseException:
            await self.store.close()
            raise
        self._flushing = [Flushing(what, each.flush) for what, each in self._writers.items()]
        return self

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.gather(*(each.close() for each in self._flushing))
        await self.store.close()

    def _export_state(self, settings: Settings) -> None:
        metrics, health = self.metrics, self.store.health
        for name, provider in settings.providers.items():
            for fallback in provider.fallbacks:
                metrics.fallbacks.labels(name, fallback.provider)
        metrics.cache_up.set_function(lambda: not health.problems)
        metrics.watch(metrics.cache_problem, get_args(StoreProblem), lambda: health.problems)
        health.on_command_error = metrics.cache_command_errors.inc
        for part, budget in self.pools._asdict().items():
            metrics.held_bytes.labels(part).set_function(budget.held)
