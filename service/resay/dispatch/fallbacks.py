"""Takes a miss to its provider, and to that one's fallbacks if it cannot answer."""

import math
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from resay.answering.plan import Plan, plan_with_parts, with_checksums
from resay.answering.results import Answered
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.memory import Hold
from resay.core.settings import BUILT_IN, Fallback, Settings, matches
from resay.core.tasks import Interrupted
from resay.dispatch.dispatcher import Dispatcher
from resay.dispatch.leaving import Unavailable
from resay.dispatch.placement import holder_of
from resay.dispatch.requester import Deadline, Requester, Terms
from resay.dispatch.throttle import Throttle
from resay.protocol.messages import Chunk, FallbackInfo

_CANNOT_ANSWER = (
    *(Code.NO_API_KEY, Code.OUT_OF_QUOTA, Code.RATE_LIMITED, Code.PROVIDER_ERROR),
    *(Code.PROVIDER_UNREACHABLE, Code.PROVIDER_TIMEOUT, Code.STREAM_CUT),
)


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

    async def answer(self, plan: Plan, requester: Requester, hold: Hold) -> Answered:
        """Raises Interrupted."""
        provider, first = self._settings.providers[plan.provider], self._dispatchers[plan.provider]
        patient = Terms(Deadline(provider.deadline_s))
        if not (fallbacks := fallbacks_for(plan, provider.fallbacks, self._settings)):
            return await first.answer(plan, requester, patient, hold)
        watched = _Watched(requester)
        if holder := await holder_of(plan, plan.upstream_body(), self._pins):
            fallbacks = [each for each in fallbacks if each.provider == holder.provider]
            if fallbacks and holder.provider != plan.provider:
                return await self._ask(fallbacks[0], plan, watched, patient, hold, "history")
        hasty = Terms(patient.deadline, bool(fallbacks), partial(self._any_up, fallbacks, plan))
        failed = None
        try:
            failed = await first.answer(plan, watched, hasty, hold)
            if watched.told or not (cause := _cause_of(failed)):
                return failed
        except Unavailable as out:
            if not fallbacks:
                raise
            cause = (
                out.cause.fault if out.cause else Code.PROVIDER_TIMEOUT if out.hung else "paused"
            )
        instead = await self._first_to_answer(fallbacks, plan, watched, hasty, hold, cause)
        return instead or failed or await first.answer(plan, requester, patient, hold)

    def _any_up(self, fallbacks: list[Fallback], plan: Plan) -> bool:
        asked = ((self._throttles[each.provider], each.model or plan.model) for each in fallbacks)
        return any(throttle.any_up(model, throttle.targets) for throttle, model in asked)

    async def _first_to_answer(
        self,
        fallbacks: list[Fallback],
        plan: Plan,
        watched: "_Watched",
        terms: Terms,
        hold: Hold,
        cause: str,
    ) -> Answered | None:
        for place, fallback in enumerate(fallbacks, 1):
            terms = terms._replace(fallback_is_up=partial(self._any_up, fallbacks[place:], plan))
            if (left_s := terms.deadline.ends_at - self._monotonic()) <= 0:
                break
            if left_s < math.inf:  # it has begun
                watched.begin_by = self._now() + left_s
            try:
                answered = await self._ask(fallback, plan, watched, terms, hold, cause)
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
        hold: Hold,
        cause: str,
    ) -> Answered:
        message = jsontext.decode(jsontext.without_bom(plan.raw))
        if fallback.model:
            message["body"]["model"] = fallback.model
        terms_of_plan = (self._settings, fallback.provider, plan.sample)
        instead = with_checksums(*plan_with_parts(jsontext.encode(message), *terms_of_plan))
        if instead.needs_sample:  # as the first provider's plan, which the store could not number
            instead = replace(instead, bypass=plan.bypass, needs_sample=False)
        del message
        info = FallbackInfo(instead.provider, instead.model, plan.provider, cause)
        watched.fallback, watched.in_the_way = info, False  # a lane is its own provider's
        hold.release()
        answered = await self._dispatchers[instead.provider].answer(instead, watched, terms, hold)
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
        self.impatient, self.in_the_way = requester.impatient, requester.in_the_way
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
