"""One call to a provider: wait for admission, try, and try again."""

import asyncio
import functools
import itertools
import random
from collections.abc import Mapping
from typing import NamedTuple

from resay.answering.plan import Plan
from resay.backends.providers import prices as estimates
from resay.backends.providers.failures import FailedTry
from resay.backends.providers.prices import Prices
from resay.backends.store.entries import Entry, FailedCall
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.settings import Provider
from resay.core.tasks import Interrupted, Interruptible
from resay.dispatch import tries as rules
from resay.dispatch.hangs import Hangs, Watch
from resay.dispatch.leaving import Ask, Unavailable
from resay.dispatch.pending import PendingRequest
from resay.dispatch.placement import Placement, Placer
from resay.dispatch.quota import Denied, Quota, Quotas
from resay.dispatch.throttle import Throttle
from resay.dispatch.tries import Tries
from resay.dispatch.trying import Prepared, Trier
from resay.engine.lease import Twins
from resay.limits.ledger import Need, Outcome, Reservation
from resay.limits.schedule import Line
from resay.limits.tickets import Estimate, Ticket, Tokens
from resay.protocol.messages import Error, Usage

# What a request may use, for all that it says, when the most that it can cost is reserved.
_MOST_OUTPUT = 128_000  # tokens
_MOST_SEARCHES = 20


class _Call:
    def __init__(
        self, request: PendingRequest, placement: Placement, tries: Tries, number: int
    ) -> None:
        self.request = request
        self.placement = placement
        self.tries = tries
        self.trying = False  # whether a try is under way
        self.rank = (-request.requester.priority, request.requester.arrived_at, number)
        self.estimate: Estimate = functools.cache(functools.partial(_estimate, request.plan))

    def ask(self) -> Ask:
        request, tries = self.request, self.tries
        line = Line.of(request.plan.limited_as, tries.allowed, request.plan.team)
        return Ask(
            line._replace(home=self.placement.home, failed=tries.failed),
            self.rank,
            tries.allowed,
            self.estimate,
            may_leave=tries.only_limited,
            may_move=not tries.billed,
            in_the_way=request.requester.in_the_way,
            has_way_out=request.terms.has_way_out,
            impatient=request.requester.impatient,
        )


class Admission(NamedTuple):
    throttle: Throttle
    quotas: Quotas
    twins: Twins
    prices: Prices
    hangs: Hangs


class Caller:
    """`missing_keys` says why an endpoint cannot be called at all, for each that cannot."""

    def __init__(
        self,
        provider: Provider,
        missing_keys: Mapping[str, str],
        placer: Placer,
        admission: Admission,
        trier: Trier,
        until_drain: Interruptible,
        clock: Clock,
    ) -> None:
        self._provider = provider
        self._missing_keys = missing_keys
        self._placer = placer
        self._throttle, self._quotas, self._twins, self._prices, self._hangs = admission
        self._trier = trier
        self._until_drain = until_drain
        self._now, self._monotonic = clock
        self._numbers = itertools.count()

    async def call(self, request: PendingRequest) -> Entry | FailedCall:
        """Raises Interrupted if the request cannot go on now, or has expired."""
        placement = await self._placer.place(request.plan)
        allowed = [name for name in placement.preference if name not in self._missing_keys]
        if not allowed:
            why = self._missing_keys[placement.preference[0]]
            return FailedCall(Error.of(Code.NO_API_KEY, why), self._now())
        tries = Tries(allowed, self._provider.max_tries)
        call = _Call(request, placement, tries, next(self._numbers))
        quotas, job = self._quotas, request.requester.job
        if request.plan.team in quotas.teams or (job and job.max_cost is not None):
            return await self._call_within_quotas(call)
        return await self._admit_and_try(call)

    async def _call_within_quotas(self, call: _Call) -> Entry | FailedCall:
        """The quotas come first, so that a request that waits for one holds no slot."""
        request, outcome, reserved = call.request, None, dict[Quota, Reservation]()
        team, job = self._quotas.teams.get(request.plan.team), request.requester.job
        priced = bool(job or (team and team.limits.budget_usd is not None))
        need = await self._need_of(call, priced=priced)
        try:
            if cap := self._quotas.of_job(job):
                async with self._twins.waiting_for_others(request.patience_s(self._now())):
                    reserved[cap] = await cap.reserve(need, call.rank)
            if team:
                async with self._until_drain.wait(request.patience_s(self._now())):
                    reserved[team] = await team.reserve(need, call.rank)
            outcome = await self._admit_and_try(call)
        except Denied as denied:
            outcome = FailedCall(denied.error, self._now())
        finally:
            told = [quota.settle(_settled(each, call, outcome)) for quota, each in reserved.items()]
        await asyncio.gather(*told)
        return outcome

    async def _need_of(self, call: _Call, *, priced: bool) -> Need:
        plan, tokens = call.request.plan, _estimate(call.request.plan, metered=False)
        model, api = f"{plan.provider}'s {plan.limited_as[:200]}", plan.api
        if api.free or not priced:
            return Need(model, sum(tokens), 0 if api.free else None)
        price_of = functools.partial(
            (await self._prices.load()).price_of, self._provider, plan.model
        )
        tier = api.price_context(plan.parameters)
        searches = _MOST_SEARCHES * (api.bypass(plan.parameters) is not None)
        worst = (2 * tokens.input, tokens.output or _MOST_OUTPUT * api.generates)
        likely, most = price_of(tokens, tier, 0), price_of(worst, tier, searches)
        return Need(model, sum(tokens), likely, most or 0)

    async def _admit_and_try(self, call: _Call) -> Entry | FailedCall:
        async with self._until_drain.wait(call.request.patience_s(self._now())):
            ticket = await self._throttle.admit(call.ask())
        return await self._try_until_done(call, ticket)

    async def _try_until_done(self, call: _Call, ticket: Ticket) -> Entry | FailedCall:
        request, prepared = call.request, None
        while True:
            try:
                await request.requester.cancellation.before_try(self._now())
                prepared = prepared or self._begin(request)
                outcome = await self._try(call, prepared, ticket)
                if isinstance(outcome, Entry):
                    return outcome
                again = await self._ready_to_retry(call, ticket, outcome)
            finally:
                self._throttle.release(ticket)
            if not (again and (admitted := await self._admit_again(call))):
                return call.tries.given_up(prepared.begun_at)
            ticket = admitted

    def _begin(self, request: PendingRequest) -> Prepared:
        if not request.requester.waiting:
            raise Interrupted
        request.begun = self._monotonic()
        request.terms.deadline.begin(request.begun)
        return self._trier.prepare(request.plan)

    async def _try(self, call: _Call, prepared: Prepared, ticket: Ticket) -> Entry | FailedTry:
        request, endpoint, again = call.request, ticket.target.name, call.tries.made > 0
        left_s, watch = self._left_s(request), Watch(request.stream)

        def has_elsewhere() -> bool:
            return self._other_is_up(call, ticket) or request.terms.fallback_is_up()

        call.trying, began = True, self._monotonic()
        work = self._trier.try_once(request, prepared, endpoint, left_s, watch, again=again)
        outcome = await self._hangs.oversee(
            work, watch, request.plan, ticket, left_s, has_elsewhere
        )
        call.trying = False
        outcome = outcome or self._trier.left_hanging(endpoint, self._monotonic() - began)
        if isinstance(outcome, FailedTry):
            request.hold.release()
            return rules.judged_by_size(outcome, call.estimate)
        request.requester.cancellation.after_answer()
        report = rules.report_of_answer(
            outcome.entry.usage, outcome.unmetered_tokens, outcome.allowances
        )
        self._throttle.report(ticket, report)
        await self._placer.remember(request.plan, call.placement, endpoint, outcome.entry)
        return outcome.entry

    def _other_is_up(self, call: _Call, ticket: Ticket) -> bool:
        return self._throttle.any_up(ticket.model, call.tries.others_than(ticket.target.name))

    def _left_s(self, request: PendingRequest) -> float:
        ends_at = min(request.begun + self._provider.deadline_s, request.terms.deadline.ends_at)
        return ends_at - self._monotonic()

    async def _ready_to_retry(self, call: _Call, ticket: Ticket, failure: FailedTry) -> bool:
        """It keeps its slot while it backs off, so that an outage begins no more requests."""
        request, repeated = call.request, call.tries.keeps_failing
        report = rules.report_of_failure(failure, self._provider.deadline_s, repeated=repeated)
        to_fallback = failure.left_after_s and not self._other_is_up(call, ticket)
        standing = await self._throttle.report(ticket, report)
        waited_s = self._now() - request.requester.arrived_at
        wait_s = call.tries.after(
            failure,
            ticket.target.name,
            others_get_through=rules.others_get_through(standing, waited_s),
            any_up=functools.partial(self._throttle.any_up, ticket.model),
            left_s=self._left_s(request),
            jitter=random.random(),
        )
        if not failure.relayed:
            request.requester.cancellation.after_failure()
        if to_fallback and request.terms.has_way_out:
            raise Unavailable(None, hung=True)
        if wait_s is None:
            if report.cause and not (standing.among_first_few or failure.relayed):
                raise Unavailable(report.cause)
            return False
        async with self._until_drain.wait(request.plan.deadline - self._now()):
            await asyncio.sleep(wait_s)
        return True

    async def _admit_again(self, call: _Call) -> Ticket | None:
        async with self._until_drain.wait(call.request.plan.deadline - self._now()):
            try:
                async with asyncio.timeout(self._left_s(call.request)):
                    return await self._throttle.admit(call.ask())
            except TimeoutError:
                return None


def _settled(reservation: Reservation, call: _Call, outcome: Entry | FailedCall | None) -> Outcome:
    billed = call.tries.billed + call.trying  # one that was cut short
    if not isinstance(outcome, Entry):
        tried = bool(billed or not call.tries.only_limited)
        return Outcome(reservation, tried, None if billed else 0, billed_tries=billed)
    usage = outcome.usage or Usage()
    tokens = usage.input_tokens + usage.output_tokens or None
    return Outcome(reservation, True, tokens, usage.cost_usd, answered=True, billed_tries=billed)


def _estimate(plan: Plan, *, metered: bool = True) -> Tokens:
    if plan.api.free:
        return Tokens(0, 0)
    body = plan.upstream_body()
    text = estimates.estimate_tokens(plan.api.metered_part(body) if metered else body)
    return Tokens(text, plan.api.output_limit(plan.parameters))
