"""Single-flight: of all the twins that missed, let one call the provider, and answer them all."""

from collections.abc import Awaitable, Callable, Sequence

from resay.answering import results
from resay.answering.answerer import Answerer
from resay.answering.cache import Finished, Kept, lease_of, places_of
from resay.answering.decide import Hit, Miss, Seen, decide, expired
from resay.answering.plan import Plan
from resay.answering.results import Answered, Paid
from resay.backends.store.base import Address
from resay.backends.store.entries import Entry, FailedCall
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown
from resay.core.memory import Hold
from resay.core.tasks import Interrupted
from resay.dispatch.keeper import LONGEST_OUTAGE_S, Keeper
from resay.dispatch.new_inputs import NewInputsCaller
from resay.dispatch.outages import OutagePolicy
from resay.dispatch.pending import PendingRequest
from resay.dispatch.requester import Requester, Terms
from resay.engine.lease import Lease, TwinOutcome, Twins


class Dispatcher:
    """Takes one provider's misses to their results."""

    def __init__(
        self,
        answerer: Answerer,
        outages: OutagePolicy,
        twins: Twins,
        new_lease: Callable[[Address], Lease],
        caller: NewInputsCaller,
        keeper: Keeper,
        clock: Clock,
    ) -> None:
        self._answerer = answerer
        self._outages = outages
        self._twins = twins
        self._new_lease = new_lease
        self._caller = caller
        self._keeper = keeper
        self._now = clock.now

    async def answer(self, plan: Plan, requester: Requester, terms: Terms, hold: Hold) -> Answered:
        """Raises Interrupted if the request is to be taken up again later, here or elsewhere."""
        try:
            return await self._answer(
                PendingRequest(plan, requester, terms, hold, self._answerer.id_maker)
            )
        except Interrupted:
            if plan.deadline - self._now() > 0.01:
                raise
            return results.refused(plan, expired().error, requester.arrived_at)

    async def _answer(self, request: PendingRequest) -> Answered:
        # It has just missed, so the lease is tried first, in one step with a look at the cache.
        if self._may_lead_at_once(request):
            vacant = list(places_of(request.plan).values())
            if answered := await self._lead(request, self._new_lease(request.lease), vacant):
                return answered
        while True:
            plan, lease = request.plan, request.lease
            if answered := await self._from_cache(request):
                return answered
            if held := self._keeper.held_for(lease, plan, request.requester.arrived_at):
                answered = await self._share(request, held)
            elif flight := self._twins.flight(lease):
                answered = await self._share(request, await self._wait(request, flight))
            else:
                answered = await self._lead(request, self._new_lease(lease))
            if answered:
                return answered

    def _may_lead_at_once(self, request: PendingRequest) -> bool:
        plan, arrived_at = request.plan, request.requester.arrived_at
        if plan.input_keys or self._twins.in_flight(request.lease):
            return False
        if self._keeper.held_for(request.lease, plan, arrived_at):
            return False
        return isinstance(decide(plan, Seen(), arrived_at, self._now()), Miss)

    async def _from_cache(self, request: PendingRequest) -> Answered | None:
        times = (request.requester.arrived_at, request.requester.begin_by)
        return await self._outages.try_cache(request.plan, request.hold, *times)

    async def _lead(
        self, request: PendingRequest, lease: Lease, vacant: Sequence[Address] = ()
    ) -> Answered | None:
        """Take the lease and call, or wait for the worker that has it.

        Given the addresses that should be `vacant`, it does neither unless they are.
        """
        self._twins.begin(lease.address)
        for_twins = None
        try:
            try:
                if (holder := await lease.take(vacant)) == "":
                    return None
                if holder:
                    for_twins = await self._wait(request, lease.outcome_of(holder, request.hold))
                    return await self._share(request, for_twins)
            except CacheDown as down:
                request.hold.release()
                if await self._outages.waited(down, request.requester.begin_by):
                    return None
                request.degraded = True
            # A twin may have just finished.
            if (request.degraded or not vacant) and (answered := await self._from_cache(request)):
                return answered
            request.stream.outcome = request.own_outcome
            own = await self._caller.call(request)
            kept = await self._keep(request, lease, own)
            for_twins = kept.for_twins
            return await self._give_own(request, own, kept)
        finally:
            request.stream.close()
            self._twins.end(lease.address, for_twins)
            await lease.release()

    async def _keep(self, request: PendingRequest, lease: Lease, own: Entry | FailedCall) -> Kept:
        """Store this request's own outcome, before anything of it is final for the caller."""
        times = (request.requester.arrived_at, request.begun)
        call = Finished(request.plan, own, lease, *times, request.stream.told, request.split)
        try:
            kept = await self._keeper.keep(
                call, request.hold, self._patience_to_keep_s(request, own)
            )
        except CacheDown as down:
            request.degraded = True
            if not isinstance(down, CacheCommandError) and self._keeper.keep_later(call):
                lease.hand_over()
            return Kept(own, "cache_down")
        request.degraded = False
        return kept

    def _patience_to_keep_s(self, request: PendingRequest, own: Entry | FailedCall) -> float:
        if not self._outages.waits or isinstance(own, FailedCall):
            return 0
        left_s = min(request.requester.finish_by, request.plan.deadline) - self._now()
        return min(LONGEST_OUTAGE_S, left_s)

    async def _give_own(
        self, request: PendingRequest, own: Entry | FailedCall, kept: Kept
    ) -> Answered:
        give, plan, given = self._answerer.give, request.plan, kept.given
        arrived_at = request.requester.arrived_at
        streamed = given is own and await request.stream.end(whole=isinstance(own, Entry))
        if isinstance(given, FailedCall):
            return await give(plan, given, request.own_outcome, arrived_at)
        if isinstance(own, FailedCall):  # its own call failed, but another's answer was there
            return await give(plan, given, request.twin_outcome, arrived_at)
        await request.hold.cover(len(given.body))
        paid, ids = Paid(own, kept.not_stored, request.split), request.ids if given is own else None
        answered = await give(plan, given, request.own_outcome, arrived_at, paid, ids)
        answered.streamed = streamed
        if request.degraded and (missing := self._outages.missing_right):
            answered.result.warnings.append(missing)
        return answered

    async def _wait(self, request: PendingRequest, twin: Awaitable[TwinOutcome]) -> TwinOutcome:
        return await self._twins.wait(twin, request.patience_s(self._now()))

    async def _share(self, request: PendingRequest, outcome: TwinOutcome) -> Answered | None:
        """Answer with a twin's outcome, if there is one that this request may have."""
        plan, arrived_at = request.plan, request.requester.arrived_at
        hit = decide(plan, Seen(twin=outcome), arrived_at, self._now())
        if hit == Miss("other_end_user"):  # so each end user needs a call, and none need wait
            request.lease = lease_of(plan, personal=True)
        if not isinstance(hit, Hit):
            return None
        if isinstance(hit.given, Entry):
            await request.hold.cover(len(hit.given.body))
            await self._keeper.keep_shared(plan, hit.given)
        return await self._answerer.give(plan, hit.given, request.twin_outcome, arrived_at)
