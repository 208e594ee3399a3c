"""Builds results, short of their tool call ids. No I/O."""

from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from resay.answering.by_input import Split
from resay.answering.plan import Plan
from resay.backends.store.entries import Entry, FailedCall
from resay.core import jsontext
from resay.core.errors import Code, Refused
from resay.core.jsontext import Json
from resay.protocol import aliases, redaction
from resay.protocol.messages import Error, Outcome, Result, Usage
from resay.protocol.tool_ids import Origin, renewed_id


class Answered(Struct):
    """A result that is ready for its caller."""

    plan: Plan | None  # None for a message that is no request
    result: Result
    arrived_at: float
    paid: Usage | None = None  # what this request's own call cost, if that gave an answer
    verbatim: bytes | None = None  # a body that needs no change, in place of `result.body`
    streamed: bool = False  # whether its events have been relayed already
    entry: Entry | None = None  # the answer as it is stored
    account_refused: bool = False  # whether its error is the provider's refusal of a key
    begun_at: float | None = None  # when its first try began, if it made one
    salvaged_keep_s: float | None = None  # the `keep_result_s` of a message that has no plan
    saved: Usage | None = None  # by the inputs that hit, if it paid for others
    turned_away: bool = False  # whether it was told of a known outage, and so need not be kept

    @property
    def dead_letter(self) -> bool:
        """Whether its request is kept for an operator."""
        error = self.result.error
        kept = error is not None and (self.account_refused or Code.of(error.code).dead_letter)
        return kept and not self.turned_away

    @property
    def keep_s(self) -> float | None:
        return self.plan.keep_result_s if self.plan else self.salvaged_keep_s

    def events(self) -> list[Json]:
        """An answer that is already whole, as a stream."""
        plan, answer = self.plan, self.result.body
        habit = self.entry.habit if self.entry else None
        return plan.api.replay(plan.parameters, answer, habit=habit) if plan and answer else []

    def encoded(self) -> bytes:
        """The result message. A verbatim body is spliced in, and is never decoded."""
        if self.verbatim is None:
            return jsontext.encode(self.result)
        spliced = msgspec.structs.asdict(self.result) | {"body": msgspec.Raw(self.verbatim)}
        return jsontext.encode(spliced)


class Paid(NamedTuple):
    """What a request that made a call brings to its result."""

    entry: Entry
    not_stored: str | None
    split: Split | None = None


def of_entry(plan: Plan, entry: Entry, outcome: Outcome, now: float, paid: Paid | None) -> Result:
    """A result with no body yet. `entry` need not be the one that was paid for."""
    reason = plan.bypass or entry.flaw or (paid.not_stored if paid else None)
    age_s = 0 if paid and paid.entry is entry else round(max(now - entry.stored_at, 0), 3)
    cache = plan.cache_info(outcome, age_s, reason)
    if plan.input_keys:
        cache.inputs = len(plan.input_keys)
        cache.inputs_hit = cache.inputs if not paid else paid.split.inputs_hit if paid.split else 0
    result = Result(plan.id, "ok", cache=cache, usage=entry.usage)
    _address(result, plan)
    result.provider_request_id = paid.entry.request_id if paid else None
    return result


def failed(plan: Plan, failure: FailedCall, outcome: Outcome, arrived_at: float) -> Answered:
    cache = plan.cache_info(outcome, None, plan.bypass or failure.error.code)
    result = Result(
        plan.id, "error", jsontext.decode(failure.body), cache=cache, error=failure.error
    )
    _address(result, plan)
    result.provider_request_id = failure.request_id
    return Answered(plan, result, arrived_at, account_refused=failure.account_refused)


def _address(result: Result, plan: Plan) -> None:
    result.api, result.namespace, result.provider = plan.asked_api, plan.namespace, plan.provider
    result.metadata = plan.metadata


def turned_away(plan: Plan, error: Error, body: bytes, arrived_at: float) -> Answered:
    """The result of a request that does not wait for its provider to accept its account again."""
    failure = FailedCall(error, arrived_at, body)
    answered = failed(plan, failure, "bypass" if plan.bypass else "miss", arrived_at)
    answered.turned_away = True
    return answered


def refused(plan: Plan, refusal: Refused, arrived_at: float) -> Answered:
    failure = FailedCall(Error.of(refusal.code, str(refusal)), arrived_at)
    if refusal.code == Code.CACHE_DOWN:
        return failed(plan, failure, "degraded", arrived_at)
    return failed(plan, failure, "bypass" if plan.bypass or plan.refusal else "miss", arrived_at)


def unplannable(request_id: str, refusal: Refused, arrived_at: float) -> Answered:
    """The result of a message that has no plan."""
    result = Result(request_id, "error", error=Error.of(refusal.code, str(refusal)))
    return Answered(None, result, arrived_at)


def echo_of(plan: Plan) -> bytes:
    """A request's values of the members that its API repeats in the answer."""
    asked = plan.parameters
    if asked.keys().isdisjoint(plan.api.echoed):
        return b""
    given = {name: asked[name] for name in plan.api.echoed if asked.get(name) is not None}
    return jsontext.encode_sorted(given) if given else b""


def as_for_caller(plan: Plan, entry: Entry, origin: Origin) -> Json:
    """A stored answer as this caller is to have it, but for the ids of its calls."""
    answer: Json = jsontext.decode(redaction.unmask(entry.body, entry.masks, plan.raw))
    if plan.aliases:
        answer = aliases.reveal(answer, plan.aliases)
    if echo_of(plan) != entry.echo:
        _show_present_caller(plan, answer, jsontext.decode(entry.echo or b"{}"))
    if plan.api.renews_ids and entry.payer != plan.id:
        plan.api.renew_ids(plan.parameters, answer, partial(renewed_id, origin))
    return answer


def _show_present_caller(plan: Plan, answer: Json, first_caller: Json) -> None:
    for name in plan.api.echoed:
        mine: Any = plan.parameters.get(name)
        if name in answer and mine != first_caller.get(name):
            answer[name] = {} if mine is None and name == "metadata" else mine
