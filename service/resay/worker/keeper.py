"""Stores the outcome of a call. A stored answer stands, and a paid one outlives an outage."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from resay.answering import lookup
from resay.answering.lookup import Found, Stored
from resay.answering.plan import Plan
from resay.errors import CacheCommandError, CacheDown
from resay.memory import Hold
from resay.store.entries import Entry, FailedCall, mark_of, pack
from resay.store.redis import purges
from resay.store.redis.leases import RECEIPT_S, Lease, Place, discard
from resay.tasks import Tasks
from resay.telemetry.logs import Throttled, get_logger
from resay.worker.stage import Shared

log = get_logger(__name__)

LONGEST_OUTAGE_S = 600  # for which an answer is held
_HOLDING_BYTES = 4096  # what holding an answer costs beside its body


class Finished(NamedTuple):
    """A call that has ended."""

    plan: Plan
    outcome: Entry | FailedCall
    lease: Lease
    arrived_at: float
    begun: float  # by time.monotonic
    told: bool  # whether the caller already has some of this outcome


class Kept(NamedTuple):
    given: Entry | FailedCall  # what the caller gets
    not_stored: str | None = None  # why an answer that was fit for the cache is not in it

    @property
    def for_twins(self) -> Entry | FailedCall | None:
        """None has them look in the cache again."""
        return None if self.not_stored in ("already_stored", "purged") else self.given


def what_to_keep(call: Finished, stored: Stored, now: float) -> Kept:
    """Only an answer that the request itself would not take may be replaced."""
    plan, own = call.plan, call.outcome
    miss = lookup.miss_reason(stored.answer, plan, call.arrived_at, now)
    standing = stored.receipt.entry or (None if miss else stored.answer.entry)
    if standing and not (isinstance(own, Entry) and own.answer_id == standing.answer_id):
        return Kept(own if call.told else standing, "already_stored")
    return Kept(own, miss if miss == "unknown_format" else None)


class Keeper:
    def __init__(self, shared: Shared) -> None:
        self.holding = Tasks()
        self._link = shared.answerer.link
        self._budgets = shared.answerer.budgets
        self._metrics = shared.answerer.metrics
        self._held: dict[str, Entry] = {}  # by lease
        self._log = Throttled(log)

    async def keep(self, call: Finished, hold: Hold, patience_s: float) -> Kept:
        """Waits up to `patience_s` for a Redis that is away. Raises CacheDown."""
        give_up_at = time.monotonic() + patience_s
        while True:
            try:
                return await self._write(call, hold)
            except CacheDown as down:
                left_s = give_up_at - time.monotonic()
                if isinstance(down, CacheCommandError) or not await self._until_usable(left_s):
                    raise

    def keep_later(self, call: Finished) -> bool:
        """Hold an answer that its caller is being given, and write it when Redis is back."""
        entry, budget = call.outcome, self._budgets.backlog
        if not isinstance(entry, Entry):
            return False
        if not budget.has_room:
            self._note_lost("too many answers are waiting for Redis")
            return False
        budget.take(size := len(entry.body) + _HOLDING_BYTES)
        self._held.setdefault(call.lease.name, entry)
        self._metrics.held_answers.inc()
        call = call._replace(plan=call.plan.without_text(), told=True)
        self.holding.start(self._keep_held(call, size))
        return True

    def held_for(self, lease: str, plan: Plan, arrived_at: float) -> Entry | None:
        """An answer that is waiting for Redis, and that this request would take from it."""
        entry = self._held.get(lease)
        if entry is None or plan.bypass:  # the lease of a bypassed request is its own
            return entry
        unfit = entry.flaw or lookup.miss_reason(Found(entry), plan, arrived_at, time.time())
        return None if unfit else entry

    async def _keep_held(self, call: Finished, size: int) -> None:
        try:
            with Hold(self._budgets.answers) as hold:
                await self.keep(call, hold, min(LONGEST_OUTAGE_S, call.plan.ttl_s))
        except CacheDown as down:
            self._note_lost(str(down))
        except asyncio.CancelledError:
            self._note_lost("the worker stopped before Redis was back")
            raise
        finally:
            if self._held.get(call.lease.name) is call.outcome:
                del self._held[call.lease.name]
            self._metrics.held_answers.dec()
            self._budgets.backlog.give_back(size)

    def _note_lost(self, cause: str) -> None:
        self._metrics.lost_answers.inc()
        self._log.warning("answer not stored", cause=cause)

    async def _until_usable(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(0.01)
                return await self._link.health.usable.wait()
        return False

    async def _write(self, call: Finished, hold: Hold) -> Kept:
        stored = Stored()  # as it nearly always is
        while True:
            kept = what_to_keep(call, stored, time.time())
            packed, places = pack(kept.given), self._places(call.plan, kept, stored)
            if await call.lease.finish(packed, places, share=kept.for_twins is not None):
                break
            stored = await lookup.read(self._link, call.plan, hold)
        if isinstance(kept.given, FailedCall) or not await self._purged(call):
            return kept
        written = [place.name for place in places if place.seconds]
        await discard(self._link, mark_of(packed), call.lease.handoff, *written)
        return Kept(kept.given, kept.not_stored or "purged")

    async def _purged(self, call: Finished) -> bool:
        name = self._link.names.answer(call.plan.request.namespace, call.plan.key)
        return await purges.purged(self._link, name, call.plan.model, since=call.begun)

    def _places(self, plan: Plan, kept: Kept, stored: Stored) -> list[Place]:
        receipt, answer = lookup.names_of(self._link, plan)
        paid, given = stored.receipt, kept.given
        vacant = paid.entry is None and paid.unreadable != "unknown_format"
        places = [
            Place(receipt, RECEIPT_S if vacant and isinstance(given, Entry) else 0, paid.mark)
        ]
        if not (plan.bypass or paid.entry):
            fit = isinstance(given, Entry) and not (given.flaw or kept.not_stored)
            places.append(Place(answer, plan.ttl_s if fit else 0, stored.answer.mark))
        return places
