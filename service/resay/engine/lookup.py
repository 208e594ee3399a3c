"""Step 1: number a request's sample, read the cache, and decide whether it needs a call."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from resay.backends.store.base import Address, Digests, Store
from resay.backends.store.bucket import QUICK_S
from resay.backends.store.records import Digest
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, Refused
from resay.core.memory import ByteReservation
from resay.core.settings import Settings
from resay.core.tasks import Interruptible
from resay.engine import results
from resay.engine.cache import AnswerCache
from resay.engine.decide import CacheLookup, Hit, Miss, Rejected, decide
from resay.engine.explain.nearest import nearest_entry
from resay.engine.plan import Plan, make_keyed_plan, make_plan
from resay.engine.results import Answered, ResultMaker
from resay.protocol import checksums
from resay.protocol.messages import Outcome

_POLL_S = 0.2  # for a store that is away
_MOST_NAMED = 8
_LONGEST_RUN_S = 90 * 86400  # or a cache file would keep every run's counters for ever

# How long a lookup waits for the bucket after a miss in the store. At intake, hits may be queued
# behind it, so it is `quick`. The `full` one comes just before the call.
BucketLook = Literal["quick", "full", "none"]


@dataclass(frozen=True)
class Missed:
    """A request that the cache has no answer for."""

    plan: Plan  # with its sample
    looked: bool = True  # False if a tier was away, and the caller could not wait for it
    reason: str = "absent"


class Lookup:
    """Answers what needs no call, and applies `on_cache_down` while a tier is away.

    `arrived_at` is when resay first saw a request. `wait_until` is when to stop waiting for the
    store. A gateway gives None: what happens without the store is then for the workers to say.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        cache: AnswerCache,
        maker: ResultMaker,
        until_drain: Interruptible,
        clock: Clock,
    ) -> None:
        self.waits_for_store = settings.on_cache_down == "wait"
        self._settings = settings
        self._claims, self._bucket = store.claims, store.bucket
        self._nearest = Nearest(settings, store.digests)
        self._cache = cache
        self._maker = maker
        self._until_drain = until_drain
        self._now = clock.now

    async def find(
        self,
        plan: Plan,
        arrived_at: float,
        memory: ByteReservation,
        wait_until: float | None,
        *,
        new_id: bool = False,
        bucket: BucketLook = "quick",
    ) -> Answered | Missed:
        """Raises Interrupted. `new_id` says that the request can have no receipt yet."""
        if plan.needs_sample and (plan := await self.numbered(plan, wait_until)).needs_sample:
            return Missed(plan, looked=False)
        while True:
            try:
                seen = await self._cache.read(plan, memory, with_receipt=not new_id)
                break
            except CacheDown as down:
                memory.release()
                if wait_until is None:
                    return Missed(plan, looked=False)
                if not (self._now() < plan.deadline and await self.waited(down, wait_until)):
                    seen = CacheLookup(outage=str(down))
                    break
        if seen.any_unreadable:
            await self._cache.remove_corrupt(plan, seen)
        decision, from_bucket = decide(plan, seen, arrived_at, self._now()), False
        if (
            not isinstance(decision, Hit)
            and bucket != "none"
            and self._cache.may_be_in_bucket(plan)
        ):
            if bucket == "full" and wait_until is not None:
                both: CacheLookup | None = await self._read_bucket(plan, memory, wait_until)
            else:
                both = await self._read_bucket_if_quick(plan, memory)
            if both is None:
                return Missed(plan, looked=False)
            seen = replace(both, outage=both.outage or seen.outage)
            decision, from_bucket = decide(plan, seen, arrived_at, self._now()), True
        match decision:
            case Hit(given):
                outcome: Outcome = "bypass" if plan.bypass else "hit"
                answered = await self._maker.give(plan, given, outcome, arrived_at)
                answered.from_bucket = from_bucket
                return answered
            case Rejected("absent", error):
                told = Refused(error.code, f"{error}{await self._nearest.words_for(plan)}")
                return results.refused(plan, told, arrived_at)
            case Rejected(_, error):
                return results.refused(plan, error, arrived_at)
            case Miss(reason):
                memory.release()
                return Missed(plan, reason=reason)

    async def _read_bucket_if_quick(
        self, plan: Plan, memory: ByteReservation
    ) -> CacheLookup | None:
        assert self._bucket
        if "slow" not in self._bucket.problems:
            try:
                with suppress(CacheDown):
                    async with asyncio.timeout(QUICK_S):
                        return await self._cache.read_both(plan, memory)
            except TimeoutError:
                self._bucket.note_slow()
        memory.release()
        return None

    async def _read_bucket(
        self, plan: Plan, memory: ByteReservation, wait_until: float
    ) -> CacheLookup:
        while True:
            try:
                return await self._cache.read_both(plan, memory)
            except CacheDown as down:
                memory.release()
                if not (self._now() < plan.deadline and await self.waited(down, wait_until)):
                    return CacheLookup(outage=str(down))

    async def numbered(self, plan: Plan, wait_until: float | None) -> Plan:
        """Give a repeat inside a run the next sample. Raises Interrupted."""
        life_s = min(max(plan.ttl_s, self._settings.ttl_s), _LONGEST_RUN_S)
        while True:
            try:
                sample = await self._claims.take_sample(_repeats_of(plan), plan.id, life_s)
                break
            except CacheDown as down:
                if wait_until is None:
                    return plan
                if not (self._now() < plan.deadline and await self.waited(down, wait_until)):
                    # With no number it might be given another repeat's answer.
                    return replace(plan, bypass="cache_down", needs_sample=False)
        if sample == 0:
            return replace(plan, sample=0, needs_sample=False)
        return make_plan(plan.raw, self._settings, plan.provider, sample)

    async def free_sample(self, unnumbered: Plan) -> None:
        """Leave the sample of a request whose caller gets no answer to that caller's retry."""
        if unnumbered.needs_sample:
            with suppress(CacheDown):
                await self._claims.free_sample(_repeats_of(unnumbered), unnumbered.id)

    async def waited(self, down: CacheDown, wait_until: float) -> bool:
        """Wait a moment for the store, unless requests go on without it. Raises Interrupted."""
        if not self.waits_for_store or isinstance(down, CacheCommandError):
            return False
        async with self._until_drain.wait(wait_until - self._now()):
            await asyncio.sleep(_POLL_S)
        return True


def _repeats_of(plan: Plan) -> Address:
    assert plan.run is not None
    return Address("repeats", plan.namespace, plan.key, plan.run.id)


class Nearest:
    """Tells a request that may not be called how it differs from the nearest recent entry."""

    def __init__(self, settings: Settings, digests: Digests) -> None:
        self._settings = settings
        self._digests = digests
        self._reading: dict[str, asyncio.Task[list[Digest]]] = {}

    async def words_for(self, plan: Plan) -> str:
        """A sentence that names parts and quotes no text, or nothing. It raises nothing."""
        keyed = make_keyed_plan(plan.raw, self._settings, plan.provider, plan.sample)[1]
        asked = checksums.checksums_of(keyed, plan.api.history_field)
        if (found := nearest_entry(asked, await self._recall(plan.namespace))) is None:
            return ""
        if found[0].key == plan.key:
            return ". Its answer was stored, but has expired or was evicted or purged"
        changes = [f"{each.part} ({each.how})" for each in found[1]]
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return f". It differs from the nearest entry in {', '.join(changes[:_MOST_NAMED])}{more}"

    async def _recall(self, namespace: str) -> list[Digest]:
        """Requests that miss together share one read."""
        if namespace not in self._reading:
            self._reading[namespace] = asyncio.create_task(self._read(namespace))
        return await asyncio.shield(self._reading[namespace])

    async def _read(self, namespace: str) -> list[Digest]:
        try:
            with suppress(CacheDown):
                return await self._digests.recall(namespace)
            return []
        finally:
            del self._reading[namespace]
