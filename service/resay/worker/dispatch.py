"""Dispatch: of all the twins that missed, let one call the provider, and answer them all."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress

from resay.answering.plan import make_plan
from resay.broker.delivery import Delivery
from resay.errors import CacheDown
from resay.store.entries import Entry, Failure, pack
from resay.store.leases import RECEIPT_S, Lease, Place
from resay.worker.caller import Caller
from resay.worker.intake import waited_for_cache, without_provider
from resay.worker.job import Job
from resay.worker.stage import Reply, Shared, Stage
from resay.worker.throttle import Throttle, prefetch
from resay.worker.waiting import HandBack

# The outcome that twins wait for. None tells them to look again, and to call if they must.
Flight = asyncio.Future[Entry | Failure | None]


class Dispatch:
    """Serves one provider's queue."""

    def __init__(self, shared: Shared, provider: str) -> None:
        self._shared = shared
        self._answerer = shared.answerer
        self._names = shared.answerer.link.names
        self._provider = provider
        window = prefetch(shared.answerer.settings.providers[provider])
        self.stage = Stage(shared, shared.queues.dispatch(provider), window, self._decide)
        self.throttle = Throttle(shared, provider, self.stage.consumer)
        self.caller = Caller(shared, provider, self.throttle)
        # Of this worker's twins, only the first deals with Redis. The rest wait for it here.
        self._flights: dict[str, Flight] = {}

    async def _decide(self, delivery: Delivery) -> Reply:
        plan = make_plan(delivery.body, self._answerer.settings, self._provider)
        job = Job(self._shared, delivery, plan)
        try:
            return await self._answer(job)
        except HandBack:
            if plan.time_left_s(time.time()) > 0.01:
                raise
            return Reply(plan, self._answerer.expired(plan, job.arrived_at))

    async def _answer(self, job: Job) -> Reply:
        plan, request = job.plan, job.plan.request
        name = self._names.lease(request.namespace, plan.key, request.id if plan.bypass else None)
        while True:
            if reply := await self._from_cache(job):
                return reply
            if flight := self._flights.get(name):
                reply = await self._share(job, await self._wait(job, asyncio.shield(flight)))
            else:
                reply = await self._lead(job, name)
            if reply:
                return reply

    async def _from_cache(self, job: Job) -> Reply | None:
        result = await without_provider(self._shared, job.plan, job.arrived_at, job.held_since)
        return Reply(job.plan, result) if result else None

    async def _lead(self, job: Job, name: str) -> Reply | None:
        """Take the lease and call, or wait for the worker that has it."""
        flight = self._flights[name] = asyncio.get_running_loop().create_future()
        lease = Lease(self._answerer.link, name, self._answerer.settings.lease_s)
        outcome = None
        try:
            try:
                if holder := await lease.take():
                    outcome = await self._wait(job, lease.outcome_of(holder))
                    return await self._share(job, outcome)
            except CacheDown:
                if await waited_for_cache(self._shared, job.held_since):
                    return None
                job.degraded = True
            if reply := await self._from_cache(job):  # a twin may have just finished
                return reply
            outcome = await self.caller.call(job)
            return await self._keep(job, lease, outcome)
        finally:
            del self._flights[name]
            flight.set_result(outcome)
            await lease.release()

    async def _keep(self, job: Job, lease: Lease, outcome: Entry | Failure) -> Reply:
        """Store this request's own outcome, before anything of it is final for the caller."""
        plan, places = job.plan, []
        if isinstance(outcome, Entry):
            places.append(self._receipt(job))
            if not (plan.bypass or outcome.flaw):
                places.append(
                    Place(self._names.answer(plan.request.namespace, plan.key), plan.ttl_s)
                )
        try:
            await lease.finish(outcome, *places)
            job.degraded = False
        except CacheDown:
            job.degraded = True
        if isinstance(outcome, Failure):
            return Reply(
                plan, self._answerer.failed(plan, outcome, job.own_outcome, job.arrived_at)
            )
        streamed = await job.end_stream()
        result = await self._answerer.answered(
            plan, outcome, job.own_outcome, job.arrived_at, paid_with=job.ids
        )
        return Reply(plan, result, streamed)

    async def _wait(
        self, job: Job, twin: Awaitable[Entry | Failure | None]
    ) -> Entry | Failure | None:
        waiting = asyncio.ensure_future(twin)
        try:
            with self.throttle.twin_waiting():
                async with self._shared.until_drain.wait(job.patience_s()):
                    return await waiting
        finally:
            waiting.cancel()

    async def _share(self, job: Job, outcome: Entry | Failure | None) -> Reply | None:
        """Answer with a twin's outcome, if there is one that this request may have."""
        plan, link = job.plan, self._answerer.link
        refreshing = plan.request.cache.mode == "refresh" and not plan.bypass
        if outcome is None or (refreshing and outcome.begun_at < job.arrived_at):
            return None
        label = job.own_outcome if plan.bypass else "shared"
        if isinstance(outcome, Failure):
            return Reply(plan, self._answerer.failed(plan, outcome, label, job.arrived_at))
        if outcome.flaw or refreshing:  # a redelivery would not take this answer from the cache
            name, packed = self._receipt(job).name, pack(outcome)
            with suppress(CacheDown):
                await link.run(lambda redis: redis.set(name, packed, ex=RECEIPT_S), len(packed))
        return Reply(plan, await self._answerer.answered(plan, outcome, label, job.arrived_at))

    def _receipt(self, job: Job) -> Place:
        request = job.plan.request
        return Place(self._names.receipt(request.namespace, job.plan.key, request.id), RECEIPT_S)
