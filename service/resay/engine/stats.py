"""Notes each result in memory, and writes stats and digests to the store when it is flushed."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from resay.backends.store.base import Stats, Store
from resay.backends.store.records import DIGESTS_KEPT, MAX_ROWS, OTHER, Counts, Digest, Row
from resay.core.clock import Clock
from resay.core.settings import Settings
from resay.core.telemetry.logs import Logger
from resay.engine.events import Settled
from resay.engine.plan import Plan

_LONGEST_MODEL = 100

log = Logger(__name__)

_EVERY_S = 0.5
_LAST_S = 3


class StatsWriter:
    """Adds counts exactly once, even if it has to repeat a write that timed out."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._token = secrets.token_hex(8)
        self._number = 0
        self._unconfirmed: dict[Row, Counts] = {}

    def take(self, rows: dict[Row, Counts]) -> None:
        """Make these the next write. Call it only after `send` has given True."""
        self._number += 1
        self._unconfirmed = rows

    async def send(self) -> bool:
        """Whether all that was taken is now in the store."""
        if self._unconfirmed and await self._stats.add(
            self._token, self._number, self._unconfirmed
        ):
            self._unconfirmed = {}
        return not self._unconfirmed


class StatsFlusher:
    """Gathers counts and digests in memory until they are flushed."""

    def __init__(self, settings: Settings, store: Store, clock: Clock) -> None:
        self._now = clock.now
        self._life_s = self._ttl_s = settings.ttl_s
        self._digests = store.digests
        self._writer = StatsWriter(store.stats)
        self._rows: dict[Row, Counts] = {}
        self._stored: dict[str, list[Digest]] = defaultdict(list)  # by namespace
        self._waiting = 0

    def note(self, event: Settled) -> None:
        if (plan := event.plan) is None:
            return
        counts = self._counts((plan.namespace, plan.model[:_LONGEST_MODEL]))
        failed = event.result.error is not None
        counts.add(event.usage, paid=event.paid, failed=failed, also_saved=event.also_saved)
        counts.bucket_hits += event.from_bucket
        if why := event.not_stored:
            counts.not_stored[why] = counts.not_stored.get(why, 0) + 1
        if event.stored and plan.checksums:
            self._keep_digest(plan, plan.checksums)

    def note_spent(self, namespace: str, model: str, dollars: float) -> None:
        """Count dollars that were spent on answers that no request got."""
        self._counts((namespace, model[:_LONGEST_MODEL])).dollars_spent += dollars

    def _counts(self, row: Row) -> Counts:
        if (counts := self._rows.get(row)) is None:
            counts = self._rows.setdefault(row if len(self._rows) < MAX_ROWS else OTHER, Counts())
        return counts

    def _keep_digest(self, plan: Plan, checksums: dict[str, int]) -> None:
        if self._waiting < DIGESTS_KEPT:
            self._waiting += 1
            self._stored[plan.namespace].append(Digest(plan.key, self._now(), checksums))
            self._life_s = max(self._life_s, plan.ttl_s)

    async def flush(self) -> None:
        await self._write_counts()
        await self._write_digests()

    async def _write_counts(self) -> None:
        # While the store is away, new counts go on adding up here.
        if await self._writer.send() and self._rows:
            self._writer.take(self._rows)
            self._rows = {}
            await self._writer.send()

    async def _write_digests(self) -> None:
        stored, life_s = self._stored, self._life_s
        self._stored, self._waiting, self._life_s = defaultdict(list), 0, self._ttl_s
        for namespace, added in stored.items():
            await self._digests.remember(namespace, added, life_s)


class Flushing:
    """Calls a writer's flush now and then, and once more when it closes.

    Make it inside a running event loop. `what` is for the log.
    """

    def __init__(self, what: str, flush: Callable[[], Awaitable[None]]) -> None:
        self._closing = asyncio.Event()
        self._writing = asyncio.create_task(self._until_closed(what, flush))

    async def close(self) -> None:
        """Write what is left, unless the store is too slow."""
        self._closing.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._writing, _LAST_S)

    async def _until_closed(self, what: str, flush: Callable[[], Awaitable[None]]) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _EVERY_S)
            last = self._closing.is_set()
            try:
                await flush()
            except Exception:  # a task's edge
                log.exception(f"cannot write {what}")
