"""For a list that is cached by input: calls the provider for the inputs that are new, once each."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from resay.backends.store.base import Address, ValueStore
from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, Code
from resay.core.memory import ByteReservation
from resay.core.settings import BUILT_IN, Fallback, Settings, matches
from resay.core.tasks import Interrupted
from resay.engine import by_input, results
from resay.engine.affinity import holder_of
from resay.engine.cache import FinishedCall, WriteOutcome, lease_of, places_of
from resay.engine.call import Caller
from resay.engine.decide import CacheLookup, Hit, Miss, StoredValue, decide, expired, usable_entry
from resay.engine.lease import Lease, TwinOutcome, Twins
from resay.engine.limits.admission import Throttle, Unavailable
from resay.engine.lookup import Answerer, OutagePolicy
from resay.engine.pending import Deadline, PendingRequest, Requester, Terms
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered, Paid
from resay.engine.write_behind import LONGEST_OUTAGE_S, WriteBehind
from resay.protocol.messages import Chunk, Error, FallbackInfo

_CANNOT_ANSWER = (
    *(Code.NO_API_KEY, Code.OUT_OF_QUOTA, Code.RATE_LIMITED, Code.PROVIDER_ERROR),
    *(Code.PROVIDER_UNREACHABLE, Code.PROVIDER_TIMEOUT, Code.STREAM_CUT),
)


class NewInputsCaller:
    def __init__(self, caller: Caller, values: ValueStore, clock: Clock) -> None:
        self._caller = caller
        self._values = values
        self._now = clock.now

    async def call(self, request: PendingRequest) -> Entry | FailedCall:
        """As `Caller.call`, to which it leaves any other request."""
        plan, paid, request_id = request.plan, dict[str, Entry](), None
        if not plan.input_keys or plan.bypass:
            return await self._caller.call(request)
        # What is stored is not held through the call but read again, and some of it may be gone.
        while wanted := _new(plan.input_keys, found := await self._usable(request, paid)):
            del found
            request.memory.release()
            request.plan = asked = replace(plan, wanted=wanted)
            try:
                outcome = await self._caller.call(request)
            finally:
                request.plan = plan
            if isinstance(outcome, FailedCall):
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

    async def _usable(self, request: PendingRequest, paid: dict[str, Entry]) -> dict[str, Entry]:
        """What it has paid for, and the stored entries that go with that."""
        return by_input.of_one_size(request.plan, await self._stored(request, paid) | paid) | paid

    async def _stored(self, request: PendingRequest, paid: dict[str, Entry]) -> dict[str, Entry]:
        """Those that this request may be given."""
        plan, times = request.plan, (request.requester.arrived_at, self._now())
        with suppress(CacheDown):
            rest = (key for key in plan.input_keys if key not in paid)
            found = await by_input.read(self._values, plan, rest, request.memory)
            return {
                key: entry
                for key, entry in found.items()
                if usable_entry(plan, CacheLookup(answer=StoredValue(entry)), *times) is entry
            }
        return {}


def _new(keys: tuple[str, ...], found: dict[str, Entry]) -> tuple[int, ...]:
    """The first position of each input that has no entry."""
    first: dict[str, int] = {}
    for position, key in enumerate(keys):
        first.setdefault(key, position)
    return tuple(position for key, position in first.items() if key not in found)


def _too_few(outcome: Entry) -> FailedCall:
    why = "The provider did not give one embedding for each input that it was sent"
    return FailedCall(Error.of(Code.PROVIDER_ERROR, why), outcome.begun_at)


class Dispatcher:
    """Takes one provider's misses to their results."""

    def __init__(
        self,
        answerer: Answerer,
        outages: OutagePolicy,
        twins: Twins,
        new_lease: Callable[[Address], Lease],
        caller: NewInputsCaller,
        keeper: WriteBehind,
        clock: Clock,
    ) -> None:
        self._answerer = answerer
        self._outages = outages
        self._twins = twins
        self._new_lease = new_lease
        self._caller = caller
        self._keeper = keeper
        self._now = clock.now

    async def answer(
        self, plan: Plan, requester: Requester, terms: Terms, memory: ByteReservation
    ) -> Answered:
        """Raises Interrupted if the request is to be taken up again later, here or elsewhere."""
        try:
            return await self._answer(
                PendingRequest(plan, requester, terms, memory, self._answerer.id_maker)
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
        return isinstance(decide(plan, CacheLookup(), arrived_at, self._now()), Miss)

    async def _from_cache(self, request: PendingRequest) -> Answered | None:
        times = (request.requester.arrived_at, request.requester.begin_by)
        return await self._outages.try_cache(request.plan, request.memory, *times)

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
                    for_twins = await self._wait(request, lease.outcome_of(holder, request.memory))
                    return await self._share(request, for_twins)
            except CacheDown as down:
                request.memory.release()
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

    async def _keep(
        self, request: PendingRequest, lease: Lease, own: Entry | FailedCall
    ) -> WriteOutcome:
        """Store this request's own outcome, before anything of it is final for the caller."""
        times = (request.requester.arrived_at, request.begun)
        call = FinishedCall(request.plan, own, lease, *times, request.stream.told, request.split)
        try:
            kept = await self._keeper.keep(
                call, request.memory, self._patience_to_keep_s(request, own)
            )
        except CacheDown as down:
            request.degraded = True
            if not isinstance(down, CacheCommandError) and self._keeper.keep_later(call):
                lease.hand_over()
            return WriteOutcome(own, "cache_down")
        request.degraded = False
        return kept

    def _patience_to_keep_s(self, request: PendingRequest, own: Entry | FailedCall) -> float:
        if not self._outages.waits or isinstance(own, FailedCall):
            return 0
        left_s = min(request.requester.finish_by, request.plan.deadline) - self._now()
        return min(LONGEST_OUTAGE_S, left_s)

    async def _give_own(
        self, request: PendingRequest, own: Entry | FailedCall, kept: WriteOutcome
    ) -> Answered:
        give, plan, given = self._answerer.give, request.plan, kept.given
        arrived_at = request.requester.arrived_at
        streamed = given is own and await request.stream.end(whole=isinstance(own, Entry))
        if isinstance(given, FailedCall):
            return await give(plan, given, request.own_outcome, arrived_at)
        if isinstance(own, FailedCall):  # its own call failed, but another's answer was there
            return await give(plan, given, request.twin_outcome, arrived_at)
        await request.memory.cover(len(given.body))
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
        hit = decide(plan, CacheLookup(twin=outcome), arrived_at, self._now())
        if hit == Miss("other_end_user"):  # so each end user needs a call, and none need wait
            request.lease = lease_of(plan, personal=True)
        if not isinstance(hit, Hit):
            return None
        if isinstance(hit.given, Entry):
            await request.memory.cover(len(hit.given.body))
            await self._keeper.keep_shared(plan, hit.given)
        return await self._answerer.give(plan, hit.given, request.twin_outcome, arrived_at)


class Chain:
    def __init__(
        self,
        settings: Settings,
        dispatchers: Mapping[str, Dispatcher],
        throttles: Mapping[str, Throttle],
        pins: Pins,
        clock: Clock,
    ) -> None:
        self._throttles = throttles
        self._settings = settings
        self._dispatchers = dispatchers
        self._pins = pins
        self._now, self._monotonic = clock

    async def answer(self, plan: Plan, requester: Requester, memory: ByteReservation) -> Answered:
        """Raises Interrupted."""
        provider, first = self._settings.providers[plan.provider], self._dispatchers[plan.provider]
        patient = Terms(Deadline(provider.deadline_s))
        if not (fallbacks := fallbacks_for(plan, provider.fallbacks, self._settings)):
            return await first.answer(plan, requester, patient, memory)
        watched = _Watched(requester)
        if holder := await holder_of(plan, plan.upstream_body(), self._pins):
            fallbacks = [each for each in fallbacks if each.provider == holder.provider]
            if fallbacks and holder.provider != plan.provider:
                return await self._ask(fallbacks[0], plan, watched, patient, memory, "history")
        hasty = Terms(patient.deadline, bool(fallbacks), partial(self._any_up, fallbacks, plan))
        failed = None
        try:
            failed = await first.answer(plan, watched, hasty, memory)
            if watched.told or not (cause := _cause_of(failed)):
                return failed
        except Unavailable as out:
            if not fallbacks:
                raise
            cause = (
                out.cause.fault if out.cause else Code.PROVIDER_TIMEOUT if out.hung else "paused"
            )
        instead = await self._first_to_answer(fallbacks, plan, watched, hasty, memory, cause)
        return instead or failed or await first.answer(plan, requester, patient, memory)

    def _any_up(self, fallbacks: list[Fallback], plan: Plan) -> bool:
        asked = ((self._throttles[each.provider], each.model or plan.model) for each in fallbacks)
        return any(throttle.any_up(model, throttle.targets) for throttle, model in asked)

    async def _first_to_answer(
        self,
        fallbacks: list[Fallback],
        plan: Plan,
        watched: "_Watched",
        terms: Terms,
        memory: ByteReservation,
        cause: str,
    ) -> Answered | None:
        for place, fallback in enumerate(fallbacks, 1):
            terms = terms._replace(fallback_is_up=partial(self._any_up, fallbacks[place:], plan))
            if (left_s := terms.deadline.ends_at - self._monotonic()) <= 0:
                break
            if left_s < math.inf:  # it has begun
                watched.begin_by = self._now() + left_s
            try:
                answered = await self._ask(fallback, plan, watched, terms, memory, cause)
            except Unavailable:
                continue
            except Interrupted:
                if terms.deadline.ends_at - self._monotonic() > 0.01:
                    raise
                break
            if watched.told or not answered.result.error:
                return answered
        return None

    async def _ask(
        self,
        fallback: Fallback,
        plan: Plan,
        watched: "_Watched",
        terms: Terms,
        memory: ByteReservation,
        cause: str,
    ) -> Answered:
        message = jsontext.decode(jsontext.without_bom(plan.raw))
        if fallback.model:
            message["body"]["model"] = fallback.model
        terms_of_plan = (self._settings, fallback.provider, plan.sample)
        instead = with_checksums(*make_keyed_plan(jsontext.encode(message), *terms_of_plan))
        if instead.needs_sample:  # as the first provider's plan, which the store could not number
            instead = replace(instead, bypass=plan.bypass, needs_sample=False)
        del message
        info = FallbackInfo(instead.provider, instead.model, plan.provider, cause)
        watched.fallback, watched.blocks_queue = info, False  # a lane is its own provider's
        memory.release()
        answered = await self._dispatchers[instead.provider].answer(instead, watched, terms, memory)
        answered.result.fallback = info
        return answered


def fallbacks_for(
    plan: Plan, configured: tuple[Fallback, ...], settings: Settings
) -> list[Fallback]:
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
    # Google has an OpenAI-compatible API too, under a path of its own.
    compatible = settings.providers[fallback.provider].base_url.endswith("/openai")
    return compatible or fallback.provider not in BUILT_IN.keys() - {plan.api.default_provider}


def _cause_of(answered: Answered) -> str | None:
    """Why its provider could not answer, unless it did, or the request itself is at fault."""
    if (error := answered.result.error) is None:
        return None
    if error.code in _CANNOT_ANSWER:
        return error.code
    return "key_refused" if answered.account_refused else None


class _Watched:
    """A requester, and whether it has had events, which another answer would contradict."""

    def __init__(self, requester: Requester) -> None:
        self.told = False
        self.fallback: FallbackInfo | None = None
        self.priority, self.arrived_at = requester.priority, requester.arrived_at
        self.begin_by, self.finish_by = requester.begin_by, requester.finish_by
        self.no_wait, self.blocks_queue = requester.no_wait, requester.blocks_queue
        self.hears_chunks = requester.hears_chunks
        self.wants_keep_alives = requester.wants_keep_alives
        self.credentials, self.cancellation = requester.credentials, requester.cancellation
        self.job = requester.job
        self._requester = requester

    @property
    def waiting(self) -> bool:
        return self._requester.waiting

    async def send_chunk(self, chunk: Chunk) -> bool:
        self.told = self.told or (self.hears_chunks and bool(chunk.events))
        if chunk.seq == 0:
            chunk.fallback = self.fallback
        return await self._requester.send_chunk(chunk)
