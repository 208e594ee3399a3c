"""Dispatch: of all the twins that missed, let one call the provider, and answer them all."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress

from resay.answering.answerer import Paid
from resay.answering.plan import make_plan
from resay.broker.rabbitmq.delivery import Delivery
from resay.broker.rabbitmq.window import Window
from resay.errors import CacheCommandError, CacheDown
from resay.memory import Hold
from resay.store.entries import Entry, FailedCall, pack
from resay.store.redis.leases import RECEIPT_S, Lease
from resay.worker.caller import Caller
from resay.worker.intake import try_cache, waited_for_cache
from resay.worker.keeper import LONGEST_OUTAGE_S, Finished, Keeper, Kept
from resay.worker.miss import Miss
from resay.worker.stage import Reply, Shared, Stage
from resay.worker.throttle import Throttle, prefetch
from resay.worker.waiting import LONGEST_DELIVERY_S, Requeue

# The outcome that twins wait for. None tells them to look again, and to call if they must.
Flight = asyncio.Future[Entry | FailedCall | None]


class Dispatch:
    """Serves one provider's queue."""

    def __init__(self, shared: Shared, provider: str, keeper: Keeper) -> None:
        self._shared = shared
        self._answerer = answerer = shared.answerer
        self._names = answerer.link.names
        self._provider = provider
        self._keeper = keeper
        window = Window(prefetch(answerer.settings.providers[provider]), answerer.budgets.misses)
        self.stage = Stage(shared, shared.queues.dispatch(provider), window, self._decide)
        self.throttle = Throttle(shared, provider, self.stage.consumer)
        self.caller = Caller(shared, provider, self.throttle)
        # Of this worker's twins, only the first deals with Redis. The rest wait for it here.
        self._flights: dict[str, Flight] = {}

    async def _decide(self, delivery: Delivery, hold: Hold) -> Reply:
        plan = make_plan(delivery.body, self._answerer.settings, self._provider)
        miss = Miss(self._shared, delivery, plan, hold)
        try:
            return await self._answer(miss)
        except Requeue:
            if plan.time_left_s(time.time()) > 0.01:
                raise
            return Reply(self._answerer.expired(plan, miss.arrived_at))

    async def _answer(self, miss: Miss) -> Reply:
        plan, request = miss.plan, miss.plan.request
        name = self._names.lease(request.namespace, plan.key, request.id if plan.bypass else None)
        while True:
            if reply := await self._from_cache(miss):
                return reply
            if held := self._keeper.held_for(name, plan, miss.arrived_at):
                reply = await self._share(miss, held)
            elif flight := self._flights.get(name):
                reply = await self._share(miss, await self._wait(miss, asyncio.shield(flight)))
            else:
                reply = await self._lead(miss, name)
            if reply:
                return reply

    async def _from_cache(self, miss: Miss) -> Reply | None:
        times = (miss.arrived_at, miss.held_since)
        answered = await try_cache(self._shared, miss.plan, miss.hold, *times)
        return Reply(answered) if answered else None

    async def _lead(self, miss: Miss, name: str) -> Reply | None:
        """Take the lease and call, or wait for the worker that has it."""
        flight = self._flights[name] = asyncio.get_running_loop().create_future()
        lease = Lease(self._answerer.link, name, self._answerer.settings.lease_s)
        for_twins = None
        try:
            try:
                if holder := await lease.take():
                    for_twins = await self._wait(miss, lease.outcome_of(holder, miss.hold))
                    return await self._share(miss, for_twins)
            except CacheDown as down:
                miss.hold.release()
                if await waited_for_cache(self._shared, down, miss.held_since):
                    return None
                miss.degraded = True
            if reply := await self._from_cache(miss):  # a twin may have just finished
                return reply
            own = await self.caller.call(miss)
            kept = await self._keep(miss, lease, own)
            for_twins = kept.for_twins
            return await self._own_reply(miss, own, kept)
        finally:
            del self._flights[name]
            flight.set_result(for_twins)
            await lease.release()

    async def _keep(self, miss: Miss, lease: Lease, own: Entry | FailedCall) -> Kept:
        """Store this request's own outcome, before anything of it is final for the caller."""
        call = Finished(miss.plan, own, lease, miss.arrived_at, miss.begun, miss.told)
        try:
            kept = await self._keeper.keep(call, miss.hold, self._patience_with_redis_s(miss, own))
        except CacheDown as down:
            miss.degraded = True
            if not isinstance(down, CacheCommandError) and self._keeper.keep_later(call):
                lease.hand_over()
            return Kept(own, "cache_down")
        miss.degraded = False
        return kept

    def _patience_with_redis_s(self, miss: Miss, own: Entry | FailedCall) -> float:
        if self._answerer.settings.on_cache_down != "wait" or isinstance(own, FailedCall):
            return 0
        now = time.time()
        delivery_left_s = miss.held_since + LONGEST_DELIVERY_S - now
        return min(LONGEST_OUTAGE_S, delivery_left_s, miss.plan.time_left_s(now))

    async def _own_reply(self, miss: Miss, own: Entry | FailedCall, kept: Kept) -> Reply:
        answerer, plan, given = self._answerer, miss.plan, kept.given
        if isinstance(given, FailedCall):
            return Reply(answerer.call_failed(plan, given, miss.own_outcome, miss.arrived_at))
        if isinstance(own, FailedCall):  # its own call failed, but another's answer was there
            return Reply(await answerer.answered(plan, given, miss.twin_outcome, miss.arrived_at))
        streamed = given is own and await miss.end_stream()
        await miss.hold.cover(len(given.body))
        paid = Paid(own, miss.ids, kept.not_stored)
        answered = await answerer.answered(plan, given, miss.own_outcome, miss.arrived_at, paid)
        if miss.degraded and (refusal := answerer.link.health.problems.get("permission")):
            answered.result.warnings.append(refusal)
        return Reply(answered, streamed)

    async def _wait(
        self, miss: Miss, twin: Awaitable[Entry | FailedCall | None]
    ) -> Entry | FailedCall | None:
        waiting = asyncio.ensure_future(twin)
        try:
            with self.throttle.twin_waiting():
                async with self._shared.until_drain.wait(miss.patience_s()):
                    return await waiting
        finally:
            waiting.cancel()

    async def _share(self, miss: Miss, outcome: Entry | FailedCall | None) -> Reply | None:
        """Answer with a twin's outcome, if there is one that this request may have."""
        plan, link = miss.plan, self._answerer.link
        refreshing = plan.request.cache.mode == "refresh" and not plan.bypass
        if outcome is None or (refreshing and outcome.begun_at < miss.arrived_at):
            return None
        if isinstance(outcome, FailedCall):
            return Reply(
                self._answerer.call_failed(plan, outcome, miss.twin_outcome, miss.arrived_at)
            )
        await miss.hold.cover(len(outcome.body))
        if outcome.flaw or refreshing:  # a redelivery would not take this answer from the cache
            name = self._names.receipt(plan.request.namespace, plan.key, plan.request.id)
            packed = pack(outcome)
            with suppress(CacheDown):
                await link.run(lambda r: r.set(name, packed, ex=RECEIPT_S, nx=True), len(packed))
        return Reply(
            await self._answerer.answered(plan, outcome, miss.twin_outcome, miss.arrived_at)
        )
