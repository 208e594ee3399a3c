"""Writes the journal of the namespaces that keep one, and holds it to its bounds."""

import asyncio
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from resay.backends.store import journal, packing, purging
from resay.backends.store.base import Address, RunSize, Store
from resay.backends.store.journal import JournalAnswer, JournalScope, JournalStep, Pieces
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.settings import Settings, shown_url
from resay.core.telemetry.logs import Logger, Throttled
from resay.engine.events import Settled
from resay.engine.plan import Plan
from resay.protocol.redaction import KnownSecrets, redact, without_secret_fields

log = Logger(__name__)

MOST_RUNS = 1000
MOST_BYTES = 256 << 20
_RUN_TEXT_BYTES = 64 << 20  # past this, a run's steps are kept without their text
_RUN_BYTES = 96 << 20
_WAITING_BYTES = 32 << 20
_WAITING_STEPS = 20_000
_TRIM_EVERY_S = 5
_SLICE_S = 0.001  # of cutting requests into pieces, before others have their turn

_Noted = tuple[JournalStep, Settled | None]  # with its event, if there is room for its text


class JournalWriter:
    """Gathers steps in memory, and writes them to the journal in the background."""

    def __init__(self, settings: Settings, store: Store, known: KnownSecrets, clock: Clock) -> None:
        self._known = known
        self._settings = settings
        self._store = store
        self._monotonic = clock.monotonic
        self._waiting: dict[Address, list[_Noted]] = defaultdict(list)
        self._waiting_bytes = self._waiting_steps = 0
        self._flushed_at, self._trimmed_at = clock.monotonic(), -math.inf
        self._sizes: dict[Address, int] = {}
        self._log = Throttled(log)

    def note(self, event: Settled) -> None:
        if not ((plan := event.plan) and self._settings.namespace(plan.namespace).journal):
            return
        if self._waiting_steps >= _WAITING_STEPS:
            self._log.warning("journal incomplete", cause="too many steps are waiting")
            return
        step, size = (
            step_of(plan, event),
            len(plan.raw) + len(event.entry.body if event.entry else b""),
        )
        has_room = self._waiting_bytes + size <= _WAITING_BYTES and step.reason != "purged"
        self._waiting[run_of(plan, event.arrived_at)].append((step, event if has_room else None))
        self._waiting_bytes += size * has_room
        self._waiting_steps += 1

    async def flush(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        since, self._flushed_at = self._flushed_at, self._monotonic()
        self._waiting_bytes = self._waiting_steps = 0
        try:
            for run, noted in waiting.items():
                await self._write(run, noted, since)
            if waiting and self._monotonic() - self._trimmed_at > _TRIM_EVERY_S:
                await self._trim()
        except CacheDown as down:
            self._log.warning("journal incomplete", cause=str(down))

    async def _write(self, run: Address, noted: list[_Noted], since: float) -> None:
        if (size := self._sizes.get(run, 0)) > _RUN_BYTES:
            return
        purges = await purging.within(self._store, self._monotonic() - since)
        noted = [
            each for each in noted if not any(p.takes_copy(run.namespace, each[0]) for p in purges)
        ]
        if not noted:
            return
        pieces = await self._cut(noted) if size <= _RUN_TEXT_BYTES else {}
        new = await self._store.journal.lacks(run, list(pieces))
        own = {each for _, event in noted if event for each in event.credentials()}
        secrets = (*self._known.tokens, *own)
        records = {name: packing.pack(redact(pieces[name], secrets)) for name in new}
        records |= journal.record_of([step for step, _ in noted])
        life_s = journal.life_s(self._settings.namespace(run.namespace))
        self._sizes[run] = await self._store.journal.add(run, records, life_s)

    async def _cut(self, noted: Sequence[_Noted]) -> dict[str, bytes]:
        """Give each step the names of its pieces, and return those."""
        pieces, pause_at = Pieces(), self._monotonic() + _SLICE_S
        for step, event in noted:
            if event and (plan := event.plan):
                scope, body = (
                    scope_of(plan, self._settings),
                    without_secret_fields(plan.upstream_body()),
                )
                step.request = pieces.outline(scope, body, plan.api.history_field)
                step.got = pieces.add(_got(plan, event))
            if self._monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = self._monotonic() + _SLICE_S
        return pieces.by_name

    async def _trim(self) -> None:
        self._trimmed_at, runs = self._monotonic(), await self._store.journal.runs()
        self._sizes = {each.run: each.size for each in runs}
        # The journal is not evicted, and must leave room for the state.
        for run in past_the_bounds(runs, min(MOST_BYTES, self._store.memory.limit / 4)):
            await self._store.journal.drop(run)


def past_the_bounds(runs: Sequence[RunSize], most_bytes: float) -> Iterator[Address]:
    total = 0
    for count, each in enumerate(sorted(runs, key=lambda each: -each.last_at), 1):
        total += each.size
        if count > MOST_RUNS or total > most_bytes:
            yield each.run


def run_of(plan: Plan, arrived_at: float) -> Address:
    """Requests that name no run are listed by the hour."""
    hour = f"no-run-{datetime.fromtimestamp(arrived_at, UTC):%Y%m%d-%H}"
    return journal.run_at(plan.namespace, plan.run.id if plan.run else hour)


def step_of(plan: Plan, event: Settled) -> JournalStep:
    cache, error = event.result.cache, event.result.error
    return JournalStep(
        plan.id,
        plan.key,
        plan.model[:200],
        event.arrived_at,
        event.seconds,
        event.outcome,
        paid=event.paid,
        reason=cache.reason if cache else None,
        error=error.code if error else None,
        usage=event.usage,
        sample=plan.keyed_sample,
        ignored=plan.ignored,
        users=plan.users,
    )


def scope_of(plan: Plan, settings: Settings) -> JournalScope:
    provider, rules = settings.providers[plan.provider], settings.namespace(plan.namespace)
    extras = (provider.base_url.partition("?")[2], provider.query, provider.headers)
    return JournalScope(
        plan.api.name,
        settings.name_in_key(plan.provider, plan.api.default_provider),
        shown_url(provider.base_url),
        provider.account,
        provider_checksum=zlib.crc32(jsontext.encode_sorted(extras)) if any(extras) else 0,
        headers=plan.headers,
        ignore_fields=rules.ignore_fields,
        ignore_text=rules.ignore_text,
    )


def _got(plan: Plan, event: Settled) -> JournalAnswer:
    if event.entry is None:
        return JournalAnswer(event.result.error.message if event.result.error else "")
    answer = jsontext.decode(event.entry.body)
    calls = [(call.name, call.arguments) for call in plan.api.calls(answer)]
    return JournalAnswer(plan.api.text(answer), calls)
