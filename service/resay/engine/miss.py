"""Step 2: take a miss to its result, through its fallbacks and with one call for all its twins."""

import asyncio
import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from resay.backends.store.base import Address, Store
from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, Code, Refused
from resay.core.memory import ByteReservation
from resay.core.settings import BUILT_IN, Fallback, Settings, matches
from resay.core.tasks import Interrupted
from resay.engine import by_input, results
from resay.engine.affinity import holder_of
from resay.engine.cache import AnswerCache, FinishedCall, WriteOutcome, lease_of, places_of
from resay.engine.call import CallOutcome, NotCalled, ProviderCaller
from resay.engine.cancels import Cancellation, Cancellations
from resay.engine.collected import Collected, LookAgain, Parked, Released, line_of
from resay.engine.decide import CacheLookup, Hit, Miss, StoredValue, decide, expired, usable_entry
from resay.engine.lease import Lease, TwinOutcome, Twins
from resay.engine.limits.admission import MoveToLane, Requeue, Unavailable
from resay.engine.limits.quota import OverQuota
from resay.engine.lookup import BucketLook, Lookup
from resay.engine.pending import Deadline, MissTerms, PendingRequest, Requester
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered, Paid, ResultMaker
from resay.engine.ways import Ways
from resay.engine.workload import Workload
from resay.engine.write_behind import LONGEST_OUTAGE_S, WriteBehind
from resay.protocol.apis import APIS
from resay.protocol.messages import Error, FallbackInfo

Resolved = Answered | Requeue | MoveToLane | Parked | Released
_Asked = Answered | NotCalled | Parked
_Paid = CallOutcome | Parked | LookAgain

_CANNOT_ANSWER = (
    *(Code.NO_API_KEY, Code.OUT_OF_QUOTA, Code.RATE_LIMITED, Code.PROVIDER_ERROR),
    *(Code.PROVIDER_UNREACHABLE, Code.PROVIDER_TIMEOUT, Code.STREAM_CUT),
)
_NEARLY_NOW_S = 0.01  # by which a timer may fire early


@dataclass
class MissResolver:
    """Resolves the misses of all providers. Its methods follow one miss, from top to bottom."""

    settings: Settings
    store: Store
    cache: AnswerCache
    lookup: Lookup
    maker: ResultMaker
    write_behind: WriteBehind
    cancellations: Cancellations
    workload: Workload
    pins: Pins
    providers: Mapping[str, ProviderCaller]
    ways: Mapping[str, Ways]
    clock: Clock

    async def resolve(self, plan: Plan, requester: Requester, memory: ByteReservation) -> Resolved:
        """Raises Interrupted if a wait ends early."""
        if requester.blocks_queue and (lane := self.lane_for(plan, requester.priority)):
            return MoveToLane(lane)
        if plan.needs_sample:  # the store was away at its lookup
            plan = await self.lookup.numbered(plan, requester.begin_by)
        if requester.collected:
            return await self._after_batch(plan, requester, requester.collected, memory)

        async def work(cancellation: Cancellation) -> _Asked:
            deadline = Deadline(self.settings.providers[plan.provider].deadline_s)
            terms = MissTerms(plan, requester, memory, cancellation, deadline)
            with self.workload.holding(plan, requester.arrived_at, cancellation):
                outcome = await self._with_fallbacks(terms)
            if isinstance(outcome, Answered):
                outcome.begun_at = cancellation.begun_at
            return outcome

        arrived_at = requester.arrived_at
        match await self.cancellations.unless_cancelled(plan, requester.job, work):
            case None:
                return _cancelled(plan, arrived_at)
            case OverQuota(error):
                return results.refused(
                    plan, Refused(Code.of(error.code), error.message), arrived_at
                )
            case Unavailable(cause):
                if cause and requester.no_wait:
                    return results.failed_fast(plan, cause.error, cause.body, arrived_at)
                # Another request is to probe the provider, since this one may be at fault.
                return Requeue(to_back=True)
            case outcome:
                return outcome

    def lane_for(self, plan: Plan, priority: int) -> int | None:
        """The lane that a miss must join, if any. One that may get a cheaper way joins none."""
        if plan.within_s or plan.api.tier_of(plan.parameters) == "flex":
            return None
        return self.providers[plan.provider].throttle.lane_for(plan.limited_as, plan.team, priority)

    # Fallbacks

    async def _with_fallbacks(self, terms: MissTerms) -> _Asked:
        plan = terms.plan
        fallbacks = fallbacks_for(plan, self.settings)
        if fallbacks and (holder := await holder_of(plan, plan.upstream_body(), self.pins)):
            fallbacks = [each for each in fallbacks if each.provider == holder.provider]
            if fallbacks and holder.provider != plan.provider:
                return (await self._ask(self._standing_in(terms, fallbacks[0], "history")))[0]
        if not fallbacks:
            return (await self._ask(terms))[0]

        first, told = await self._ask(self._with_way_out(terms, fallbacks))
        if told or not (cause := _cause_of(first)):
            return first
        for place, fallback in enumerate(fallbacks, 1):
            if self._left_s(terms) <= 0:
                break
            instead = self._with_way_out(
                self._standing_in(terms, fallback, cause), fallbacks[place:], plan
            )
            outcome, told = await self._ask(instead)
            if isinstance(outcome, Requeue) and self._left_s(terms) <= _NEARLY_NOW_S:
                break
            failed = isinstance(outcome, Answered) and outcome.result.error and not told
            if not (failed or isinstance(outcome, Unavailable)):
                return outcome
        # It gets its own provider's error, or else waits for that provider.
        return first if isinstance(first, Answered) else (await self._ask(terms))[0]

    def _with_way_out(
        self, terms: MissTerms, later: list[Fallback], asked: Plan | None = None
    ) -> MissTerms:
        def any_is_up() -> bool:
            model = (asked or terms.plan).model
            return any(self.providers[each.provider].is_up(each.model or model) for each in later)

        return dataclasses.replace(terms, has_fallback=True, fallback_is_up=any_is_up)

    def _standing_in(self, terms: MissTerms, fallback: Fallback, cause: str) -> MissTerms:
        plan, requester = terms.plan, terms.requester
        message = jsontext.decode(jsontext.without_bom(plan.raw))
        if fallback.model:
            message["body"]["model"] = fallback.model
        keyed = make_keyed_plan(
            jsontext.encode(message), self.settings, fallback.provider, plan.sample
        )
        if (instead := with_checksums(*keyed)).needs_sample:  # the store could not number it
            instead = replace(instead, bypass=plan.bypass, needs_sample=False)
        left_s = self._left_s(terms)
        begin_by = requester.begin_by if left_s == math.inf else self.clock.now() + left_s
        terms.memory.release()
        return dataclasses.replace(
            terms,
            plan=instead,
            # A lane is its own provider's.
            requester=dataclasses.replace(requester, blocks_queue=False, begin_by=begin_by),
            stands_in=FallbackInfo(instead.provider, instead.model, plan.provider, cause),
        )

    def _left_s(self, terms: MissTerms) -> float:
        return terms.deadline.ends_at - self.clock.monotonic()

    # One provider, and one call for all twins

    async def _ask(self, terms: MissTerms) -> tuple[_Asked, bool]:
        """Ask one provider. The flag says that the caller has had events, so none can follow it."""
        request = PendingRequest(terms, self.maker.id_maker)
        try:
            outcome = await self._single_flight(request)
        except Interrupted:
            outcome = Requeue()
        if (
            not isinstance(outcome, Answered)
            and terms.plan.deadline - self.clock.now() <= _NEARLY_NOW_S
        ):
            outcome = results.refused(terms.plan, expired().error, terms.requester.arrived_at)
        if isinstance(outcome, Answered):
            outcome.result.fallback = terms.stands_in
        return outcome, request.stream.told

    async def _single_flight(self, request: PendingRequest) -> _Asked:
        plan, arrived_at = request.plan, request.requester.arrived_at
        twins = self.providers[plan.provider].twins
        outcome: _Asked | None = None
        if plan.end_user:  # a twin of the same end user may have found that answers are personal
            request.is_personal = twins.in_flight(lease_of(plan, personal=True))
        # The lookup has just missed, so take the lease and check the cache in one round trip.
        if self._may_lead_at_once(request, twins):
            outcome = await self._lead(request, twins, vacant=list(places_of(plan).values()))
        # Of twins, only the one that leads asks the bucket.
        look: BucketLook = "full" if plan.policy.mode == "only" else "none"
        while outcome is None:
            if answered := await self._from_cache(request, look):
                return answered
            if held := self.write_behind.held_for(request.lease, plan, arrived_at):
                outcome = await self._share(request, held)
            elif flight := twins.flight(request.lease):
                theirs = await twins.wait(flight, request.patience_with_twin_s(self.clock.now()))
                outcome = await self._share(request, theirs)
            else:
                outcome = await self._lead(request, twins)
        return outcome

    def _may_lead_at_once(self, request: PendingRequest, twins: Twins) -> bool:
        plan, arrived_at = request.plan, request.requester.arrived_at
        if plan.input_keys or twins.in_flight(request.lease):
            return False
        if self.write_behind.held_for(request.lease, plan, arrived_at):
            return False
        return isinstance(decide(plan, CacheLookup(), arrived_at, self.clock.now()), Miss)

    async def _from_cache(self, request: PendingRequest, look: BucketLook) -> Answered | None:
        plan, requester = request.plan, request.requester
        found = await self.lookup.find(
            plan, requester.arrived_at, request.memory, requester.begin_by, bucket=look
        )
        if isinstance(found, Answered):
            return found
        request.is_personal |= found.reason == "other_end_user"
        return None

    async def _lead(
        self, request: PendingRequest, twins: Twins, vacant: Sequence[Address] = ()
    ) -> _Asked | None:
        """Take the lease and call, or wait for the worker that has it. None asks to look again.

        Given the addresses that should be `vacant`, it does neither unless they are.
        """
        lease = Lease(self.store, request.lease, self.settings.lease_s)
        twins.begin(lease.address)
        for_twins = None
        try:
            try:
                if (holder := await lease.take(vacant)) == "":
                    return None
                if holder:
                    coming = lease.outcome_of(holder, request.memory)
                    for_twins = await twins.wait(
                        coming, request.patience_with_twin_s(self.clock.now())
                    )
                    return await self._share(request, for_twins)
            except CacheDown as down:
                request.memory.release()
                if await self.lookup.waited(down, request.requester.begin_by):
                    return None
                request.degraded = True
            # A twin may have just finished, here or on a machine that shares the bucket.
            must_look = request.degraded or not vacant or self.store.bucket
            if must_look and (answered := await self._from_cache(request, "full")):
                return answered
            if request.lease != lease.address:  # that twin's answer is for its own end user
                return None
            request.stream.outcome = request.own_outcome
            if not isinstance(own := await self._call(request), Entry | FailedCall):
                return None if isinstance(own, LookAgain) else own
            written = await self._store(request, lease, own)
            for_twins = written.for_twins
            return await self._give_own(request, own, written)
        finally:
            request.stream.close()
            twins.end(lease.address, for_twins)
            await lease.release()

    async def _share(self, request: PendingRequest, outcome: TwinOutcome) -> Answered | None:
        """Answer with a twin's outcome, if there is one that this request may have."""
        plan, arrived_at = request.plan, request.requester.arrived_at
        hit = decide(plan, CacheLookup(twin=outcome), arrived_at, self.clock.now())
        if hit == Miss("other_end_user"):  # so each end user needs a call, and none need wait
            request.is_personal = True
        if not isinstance(hit, Hit):
            return None
        if isinstance(hit.given, Entry):
            await request.memory.cover(len(hit.given.body))
            await self.write_behind.keep_shared(plan, hit.given)
        return await self.maker.give(plan, hit.given, request.twin_outcome, arrived_at)

    # After a batch

    async def _after_batch(
        self, plan: Plan, requester: Requester, collected: Collected, memory: ByteReservation
    ) -> Answered | Requeue | Released:
        """Of twins, the first stores their line's answer and counts as having paid for it."""
        if (prepaid := collected.answer_for(line := line_of(plan))) is None:
            if collected.is_cancelled(plan, requester.job, requester.arrived_at):
                return _cancelled(plan, requester.arrived_at)
            return collected.without_answer(line)
        deadline = Deadline(self.settings.providers[plan.provider].deadline_s)
        terms = MissTerms(
            plan, requester, memory, self.cancellations.none(), deadline, prepaid=prepaid
        )
        request = PendingRequest(terms, self.maker.id_maker)
        try:
            async with collected.turn(line) as is_first:
                seen = await self.cache.read(plan, memory)
                stored = (each.entry for each in (seen.answer, seen.personal, seen.unfit))
                was_stored = any(each and each.answer_id == prepaid.answer_id for each in stored)
                if is_first and not (was_stored or seen.receipt.entry or seen.joined):
                    if isinstance(own := await self._call(request), Entry | FailedCall):
                        lease = Lease(self.store, request.lease, self.settings.lease_s)
                        return await self._give_own(
                            request, own, await self._store(request, lease, own)
                        )
                elif answered := await self._from_cache(request, "none"):
                    return answered
                elif not plan.input_keys:  # the answer is not fit for the cache
                    entry = await self.ways[plan.provider].workplace.entry_for(request, prepaid)
                    return await self._share(request, entry) or collected.without_answer(line)
        except CacheDown:
            await asyncio.sleep(1)
            return Requeue()
        return collected.without_answer(line)

    # The call

    async def _pay(self, request: PendingRequest) -> _Paid:
        prepaid, request.prepaid = request.prepaid, None
        ways = self.ways[request.plan.provider]
        return await (ways.workplace.entry_for(request, prepaid) if prepaid else ways.pay(request))

    async def _call(self, request: PendingRequest) -> _Paid:
        """Get an answer. For a list of embeddings, ask only for the new inputs, once each."""
        plan, paid, request_id = request.plan, dict[str, Entry](), None
        if not plan.input_keys or plan.bypass:
            return await self._pay(request)
        # What is stored is not held through the call but read again, and some of it may be gone.
        while wanted := _new(plan.input_keys, found := await self._inputs_at_hand(request, paid)):
            del found
            request.memory.release()
            if request.prepaid:  # whose line asked for what was new then
                member, everything = request.prepaid.member, _new(plan.input_keys, {})
                wanted = (member.wanted if member else None) or everything
            request.plan = asked = replace(plan, wanted=wanted)
            try:
                outcome = await self._pay(request)
            finally:
                request.plan = plan
            if not isinstance(outcome, Entry):
                return outcome
            if (entries := by_input.take_apart(asked, outcome)) is None:
                return outcome if len(wanted) == len(plan.input_keys) else _too_few(outcome)
            paid, request_id = paid | entries, outcome.request_id
        saved = by_input.total_of(entry for key, entry in found.items() if key not in paid)
        sizes = by_input.sizes_of(plan, paid)
        agree = len(set(sizes.values()) - {0}) <= 1
        fit = {key: entry for key, entry in paid.items() if agree and sizes[key]}
        request.split = by_input.Split(fit, sum(key not in paid for key in plan.input_keys), saved)
        flaw = "bad_vector" if len(fit) < len(paid) else None
        return replace(by_input.join(plan, found, list(paid)), request_id=request_id, flaw=flaw)

    async def _inputs_at_hand(
        self, request: PendingRequest, paid: dict[str, Entry]
    ) -> dict[str, Entry]:
        """The entries that it has paid for, and the stored ones that it may be given with them."""
        plan, arrived_at, now = request.plan, request.requester.arrived_at, self.clock.now()
        found: dict[str, Entry] = {}
        with suppress(CacheDown):
            rest = (key for key in plan.input_keys if key not in paid)
            found = await by_input.read(self.store.values, plan, rest, request.memory)
        usable = {
            key: entry
            for key, entry in found.items()
            if usable_entry(plan, CacheLookup(answer=StoredValue(entry)), arrived_at, now) is entry
        }
        return by_input.of_one_size(plan, usable | paid) | paid

    # Storing, and the result

    async def _store(
        self, request: PendingRequest, lease: Lease, own: Entry | FailedCall
    ) -> WriteOutcome:
        """Store the outcome of this request's call, before the caller gets its end."""
        plan, requester, patience_s = request.plan, request.requester, 0.0
        call = FinishedCall(
            plan,
            own,
            lease,
            requester.arrived_at,
            request.begun,
            request.stream.told,
            request.split,
        )
        if self.lookup.waits_for_store and isinstance(own, Entry):
            left_s = min(requester.finish_by, plan.deadline) - self.clock.now()
            patience_s = min(LONGEST_OUTAGE_S, left_s)
        try:
            written = await self.write_behind.keep(call, request.memory, patience_s)
        except CacheDown as down:
            request.degraded = True
            if not isinstance(down, CacheCommandError) and self.write_behind.keep_later(call):
                lease.hand_over()
            return WriteOutcome(own, "cache_down")
        request.degraded = written.owed_to_bucket
        return written

    async def _give_own(
        self, request: PendingRequest, own: Entry | FailedCall, written: WriteOutcome
    ) -> Answered:
        give, plan, given = self.maker.give, request.plan, written.given
        arrived_at = request.requester.arrived_at
        streamed = given is own and await request.stream.end(whole=isinstance(own, Entry))
        if isinstance(given, FailedCall):
            return await give(plan, given, request.own_outcome, arrived_at)
        if isinstance(own, FailedCall):  # its own call failed, but another's answer was there
            return await give(plan, given, request.twin_outcome, arrived_at)
        await request.memory.cover(len(given.body))
        paid = Paid(own, written.not_stored, request.split)
        ids = request.ids if given is own else None
        answered = await give(plan, given, request.own_outcome, arrived_at, paid, ids)
        answered.streamed = streamed
        if request.degraded and (missing := self.store.health.problems.get("permission")):
            answered.result.warnings.append(missing)
        return answered


def _cancelled(plan: Plan, arrived_at: float) -> Answered:
    return results.refused(plan, Refused(Code.CANCELLED, "The request was cancelled"), arrived_at)


def fallbacks_for(plan: Plan, settings: Settings) -> list[Fallback]:
    configured = settings.providers[plan.provider].fallbacks
    if not (configured and plan.takes_fallbacks):
        return []
    return [
        each
        for each in configured
        if matches(plan.model, each.for_models)
        and _can_stand_in(each, plan, settings)
        and matches(each.model or plan.model, settings.namespace(plan.namespace).models)
    ]


def _can_stand_in(fallback: Fallback, plan: Plan, settings: Settings) -> bool:
    same_model = fallback.model in (None, plan.model)
    # Two models' vectors cannot be compared, and nor can the answers of one eval.
    if not same_model and (plan.takes_fallbacks == "same_model" or not plan.api.generates):
        return False
    if fallback.provider == plan.provider:
        return not same_model
    if cloud := APIS[plan.api.name].cloud:  # the API is that cloud's own
        return settings.providers[fallback.provider].cloud == cloud
    # Google has an OpenAI-compatible API too, under a path of its own.
    compatible = settings.providers[fallback.provider].base_url.endswith("/openai")
    return compatible or fallback.provider not in BUILT_IN.keys() - {plan.api.default_provider}


def _cause_of(outcome: _Asked) -> str | None:
    """Why a provider could not answer. None if it did, or if the request itself is at fault."""
    if isinstance(outcome, Unavailable):
        if outcome.cause:
            return outcome.cause.fault
        return Code.PROVIDER_TIMEOUT if outcome.hung else "paused"
    if not isinstance(outcome, Answered) or (error := outcome.result.error) is None:
        return None
    if error.code in _CANNOT_ANSWER:
        return error.code
    return "key_refused" if outcome.account_refused else None


def _new(keys: tuple[str, ...], found: dict[str, Entry]) -> tuple[int, ...]:
    """The first position of each input that has no entry."""
    first: dict[str, int] = {}
    for position, key in enumerate(keys):
        first.setdefault(key, position)
    return tuple(position for key, position in first.items() if key not in found)


def _too_few(outcome: Entry) -> FailedCall:
    why = "The provider did not give one embedding for each input that it was sent"
    return FailedCall(Error.of(Code.PROVIDER_ERROR, why), outcome.begun_at)
