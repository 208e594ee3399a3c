"""Sees to it that the outcome of a call is stored, even through an outage."""

import asyncio
from contextlib import suppress

from resay.backends.store.base import Address, Health
from resay.backends.store.entries import Entry
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown
from resay.core.memory import BytePools, ByteReservation
from resay.core.tasks import Tasks
from resay.core.telemetry.logs import Logger, Throttled
from resay.core.telemetry.metrics import Metrics
from resay.engine.cache import AnswerCache, FinishedCall, WriteOutcome
from resay.engine.decide import NOTHING, CacheLookup, Hit, StoredValue, decide
from resay.engine.plan import Plan

log = Logger(__name__)

LONGEST_OUTAGE_S = 600  # for which an answer is held
_BUCKET_POLL_S = 1
_HOLDING_BYTES = 4096  # what holding an answer costs beside its body


class WriteBehind:
    """Stores a call's outcome, and holds it in memory while the store or the bucket is away."""

    def __init__(
        self, cache: AnswerCache, health: Health, pools: BytePools, metrics: Metrics, clock: Clock
    ) -> None:
        self.holding = Tasks()
        self._cache = cache
        self._health = health
        self._pools = pools
        self._metrics = metrics
        self._now, self._monotonic = clock
        self._held: dict[Address, Entry] = {}  # by lease
        self._log = Throttled(log)

    async def keep(
        self, call: FinishedCall, memory: ByteReservation, patience_s: float
    ) -> WriteOutcome:
        """Waits up to `patience_s` for a store that is away. Raises CacheDown."""
        give_up_at = self._monotonic() + patience_s
        while True:
            try:
                written = await self._cache.write(call, memory)
                if written.owed_to_bucket:
                    self._owe_to_bucket(call)
                return written
            except CacheDown as down:
                left_s = give_up_at - self._monotonic()
                if isinstance(down, CacheCommandError) or not await self._until_usable(left_s):
                    raise

    def keep_later(self, call: FinishedCall) -> bool:
        """Hold an answer that its caller is being given, and write it when the store is back."""
        entry, budget = call.outcome, self._pools.backlog
        if not isinstance(entry, Entry):
            return False
        if not budget.has_room:
            self._note_lost("too many answers are waiting for Redis")
            return False
        budget.take(size := len(entry.body) + _HOLDING_BYTES)
        self._held.setdefault(call.lease.address, entry)
        self._metrics.held_answers.inc()
        call = call._replace(plan=call.plan.without_text(), told=True)
        self.holding.start(self._keep_held(call, size))
        return True

    async def keep_shared(self, plan: Plan, entry: Entry) -> None:
        """Give a twin a receipt, if its redelivery would not take this answer from the cache."""
        if entry.flaw or plan.refreshes:
            with suppress(CacheDown):
                await self._cache.write_receipt(plan, entry)

    def held_for(self, lease: Address, plan: Plan, arrived_at: float) -> Entry | None:
        """An answer that is waiting for the store, and that this request would take from it."""
        entry = self._held.get(lease)
        if entry is None or plan.bypass:  # the lease of a bypassed request is its own
            return entry
        seen = CacheLookup(answer=NOTHING if entry.flaw else StoredValue(entry))
        return entry if isinstance(decide(plan, seen, arrived_at, self._now()), Hit) else None

    async def _keep_held(self, call: FinishedCall, size: int) -> None:
        try:
            with ByteReservation(self._pools.answers) as memory:
                await self.keep(call, memory, min(LONGEST_OUTAGE_S, call.plan.ttl_s))
        except CacheDown as down:
            self._note_lost(str(down))
        except asyncio.CancelledError:
            self._note_lost("the worker stopped before Redis was back")
            raise
        finally:
            if self._held.get(call.lease.address) is call.outcome:
                del self._held[call.lease.address]
            self._metrics.held_answers.dec()
            self._pools.backlog.give_back(size)

    def _owe_to_bucket(self, call: FinishedCall) -> None:
        if not isinstance(entry := call.outcome, Entry):
            return
        if not self._pools.backlog.has_room:
            self._note_not_in_bucket("too many answers are waiting for it")
            return
        self._pools.backlog.take(size := len(entry.body) + _HOLDING_BYTES)
        self._metrics.held_answers.inc()
        call = call._replace(plan=call.plan.without_text(), told=True)
        self.holding.start(self._write_to_bucket_later(call, size))

    async def _write_to_bucket_later(self, call: FinishedCall, size: int) -> None:
        give_up_at = self._monotonic() + LONGEST_OUTAGE_S
        try:
            while True:
                await asyncio.sleep(_BUCKET_POLL_S)
                try:
                    with ByteReservation(self._pools.answers) as memory:
                        await self._cache.write_to_bucket(call, memory)
                    return None
                except CacheDown as down:
                    if isinstance(down, CacheCommandError) or self._monotonic() > give_up_at:
                        return self._note_not_in_bucket(str(down))
        except asyncio.CancelledError:
            self._note_not_in_bucket("the process stopped before it was back")
            raise
        finally:
            self._metrics.held_answers.dec()
            self._pools.backlog.give_back(size)

    def _note_not_in_bucket(self, cause: str) -> None:
        self._metrics.bucket_lost.inc()
        self._log.warning("answer not in the bucket", cause=cause)

    def _note_lost(self, cause: str) -> None:
        self._metrics.lost_answers.inc()
        self._log.warning("answer not stored", cause=cause)

    async def _until_usable(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(0.01)
                return await self._health.usable.wait()
        return False
