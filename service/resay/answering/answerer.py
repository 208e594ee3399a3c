"""Answers a request from the cache if it can, and turns any stored outcome into a result."""

from collections.abc import Callable
from typing import assert_never

from resay.answering import results
from resay.answering.cache import AnswerCache
from resay.answering.decide import Hit, Miss, Refusal, decide
from resay.answering.ids import IdMaker
from resay.answering.nearest import Nearest
from resay.answering.plan import Plan
from resay.answering.results import Answered, Paid
from resay.backends.store.base import Claims
from resay.backends.store.entries import Entry, FailedCall
from resay.core.clock import Clock
from resay.core.errors import Refused
from resay.core.jsontext import Json
from resay.core.memory import Hold
from resay.protocol.messages import Outcome, Result, ToolCall, Usage


class Answerer:
    """The worker and the gateway both use it. `arrived_at` is when resay first saw a request."""

    def __init__(
        self,
        cache: AnswerCache,
        claims: Claims,
        nearest: Nearest,
        clock: Clock,
        on_conflict: Callable[[], None],
    ) -> None:
        self._cache = cache
        self._claims = claims
        self._nearest = nearest
        self._clock = clock
        self._on_conflict = on_conflict

    async def try_cache(
        self, plan: Plan, arrived_at: float, hold: Hold, *, new_id: bool = False
    ) -> Answered | None:
        """The result of a request that needs no call, or None if it needs one. Raises CacheDown.

        `new_id` says that its id has just been made, so that it can have no receipt.
        """
        seen = await self._cache.read(plan, hold, with_receipt=not new_id)
        if seen.any_unreadable:
            await self._cache.remove_corrupt(plan, seen)
        match decide(plan, seen, arrived_at, self._clock.now()):
            case Hit() as hit:
                outcome: Outcome = "bypass" if plan.bypass else "hit"
                return await self.give(plan, hit.given, outcome, arrived_at)
            case Refusal("absent", error):
                told = Refused(error.code, f"{error}{await self._nearest.words_for(plan)}")
                return results.refused(plan, told, arrived_at)
            case Refusal(_, error):
                return results.refused(plan, error, arrived_at)
            case Miss():
                hold.release()
                return None
            case other:
                assert_never(other)

    def id_maker(self, plan: Plan, answer_id: str) -> IdMaker:
        return IdMaker(plan, answer_id, self._claims, self._on_conflict)

    async def give(
        self,
        plan: Plan,
        given: Entry | FailedCall,
        outcome: Outcome,
        arrived_at: float,
        paid: Paid | None = None,
        ids: IdMaker | None = None,
    ) -> Answered:
        """A result with ids of its own. `ids` has made those of this answer's live stream."""
        if isinstance(given, FailedCall):
            return results.failed(plan, given, outcome, arrived_at)
        result = results.of_entry(plan, given, outcome, self._clock.now(), paid)
        cost = (paid.entry.usage or Usage()) if paid else None
        if not _needs_rewriting(plan, given):
            saved = paid.split.saved if paid and paid.split else None
            return Answered(plan, result, arrived_at, cost, given.body, entry=given, saved=saved)
        ids = ids or self.id_maker(plan, given.answer_id)
        body = results.as_for_caller(plan, given, ids.origin)
        if given.has_calls:
            await _put_in_our_ids(plan, body, ids, result)
        result.body = plan.dialect.answer(body) if plan.dialect else body
        return Answered(plan, result, arrived_at, cost, entry=given)


def _needs_rewriting(plan: Plan, entry: Entry) -> bool:
    if entry.masks:
        return True
    if entry.has_calls or plan.dialect or plan.streams or plan.aliases or plan.api.renews_ids:
        return True
    return results.echo_of(plan) != entry.echo


async def _put_in_our_ids(plan: Plan, body: Json, ids: IdMaker, result: Result) -> None:
    calls = plan.api.calls(body)
    made = await ids.assign(calls, whole=True)
    result.warnings = ids.warnings
    result.tool_calls = {
        made[index]: ToolCall(call.name, call.arguments, index) for index, call in enumerate(calls)
    }
