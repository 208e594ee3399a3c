"""Notes each result in memory, and writes stats and digests to Redis in the background."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from resay.answering.events import Answered
from resay.answering.parts import checksums
from resay.answering.plan import Plan, plan_with_parts
from resay.settings import Settings
from resay.store.redis import recent
from resay.store.redis.connection import RedisConnection
from resay.store.redis.stats import MAX_ROWS, OTHER, Counts, Row, StatsWriter
from resay.telemetry.logs import get_logger

log = get_logger(__name__)

_WRITE_EVERY_S = 0.5
_LAST_WRITE_S = 3
_SLICE_S = 0.001  # of digesting, before requests have their turn
_LONGEST_MODEL = 100
_MOST_WAITING_BYTES = 8 << 20  # of requests to digest; it also bounds the time that this takes


class _Stored(NamedTuple):
    raw: bytes
    provider: str
    at: float


def count(counts: Counts, event: Answered) -> None:
    counts.requests += 1
    if event.result.error:
        counts.errors += 1
    elif not event.paid:
        counts.hits += 1
    if (usage := event.usage) is None:
        return
    tokens = usage.input_tokens + usage.output_tokens
    counts.unpriced += usage.cost_usd is None
    if event.paid:
        counts.tokens_spent += tokens
        counts.dollars_spent += usage.cost_usd or 0
    else:
        counts.tokens_saved += tokens
        counts.dollars_saved += usage.cost_usd or 0


class StatsFlusher:
    def __init__(self, settings: Settings, link: RedisConnection) -> None:
        self._settings = settings
        self._link = link
        self._writer = StatsWriter(link)
        self._rows: dict[Row, Counts] = {}
        self._stored: list[_Stored] = []
        self._stored_bytes = 0
        self._closing = asyncio.Event()
        self._writing: asyncio.Task[None] | None = None

    def note(self, event: Answered) -> None:
        if (plan := event.plan) is None:
            return
        count(self._counts((plan.request.namespace, plan.model[:_LONGEST_MODEL])), event)
        if event.stored:
            self._keep_for_digest(plan)

    def _counts(self, row: Row) -> Counts:
        if (counts := self._rows.get(row)) is None:
            counts = self._rows.setdefault(row if len(self._rows) < MAX_ROWS else OTHER, Counts())
        return counts

    def _keep_for_digest(self, plan: Plan) -> None:
        size = self._stored_bytes + len(plan.raw)
        if size <= _MOST_WAITING_BYTES and len(self._stored) < recent.KEPT:
            self._stored.append(_Stored(plan.raw, plan.provider, time.time()))
            self._stored_bytes = size

    def start(self) -> None:
        self._writing = asyncio.create_task(self._write_until_closed())

    async def close(self) -> None:
        """Write what is left, unless Redis is too slow."""
        self._closing.set()
        if self._writing:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._writing, _LAST_WRITE_S)

    async def _write_until_closed(self) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_EVERY_S)
            last = self._closing.is_set()
            try:
                await self._write_counts()
                await self._write_digests()
            except Exception:  # a task's edge
                log.exception("cannot write stats")

    async def _write_counts(self) -> None:
        # While Redis is away, new counts go on adding up here.
        if await self._writer.send() and self._rows:
            self._writer.take(self._rows)
            self._rows = {}
            await self._writer.send()

    async def _write_digests(self) -> None:
        stored, self._stored, self._stored_bytes = self._stored, [], 0
        digests: dict[str, list[recent.Digest]] = defaultdict(list)
        life_s, pause_at = self._settings.ttl_s, time.monotonic() + _SLICE_S
        for each in stored:
            # Planned again, so that no request has to carry its keyed JSON while it waits.
            plan, encoded = plan_with_parts(each.raw, self._settings, each.provider)
            parts = checksums(encoded, plan.api.history_member)
            digests[plan.request.namespace].append(recent.Digest(plan.key, each.at, parts))
            life_s = max(life_s, plan.ttl_s)
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_S
        for namespace, added in digests.items():
            await recent.remember(self._link, namespace, added, life_s)
