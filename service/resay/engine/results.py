"""Builds results, with resay's own ids on their tool calls."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from resay.backends.store.base import Claims
from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.jobs import KeptResult, KeptResults
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheDown, Code, Refused
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.telemetry.logs import Logger
from resay.engine.by_input import Split
from resay.engine.plan import Plan
from resay.protocol import aliases, end_users, redaction
from resay.protocol.apis.base import Call
from resay.protocol.messages import (
    Chunk,
    Error,
    Outcome,
    Result,
    ToolCall,
    Usage,
    salvage_body,
    salvage_envelope,
    salvage_id,
)
from resay.protocol.tool_ids import MAX_PATH_BYTES, Origin, path_id, renewed_id, tagged_id

log = Logger(__name__)

_CLAIM_S = 30 * 86400
_TAGGED_INSTEAD = "Tool calls got tagged ids, not path ids: "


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
    failed_fast: bool = False  # whether it was told of a known outage, and so need not be kept
    from_bucket: bool = False
    salvaged_users: tuple[str, ...] = ()

    @property
    def dead_letter(self) -> bool:
        """Whether its request is kept for an operator."""
        error = self.result.error
        kept = error is not None and (self.account_refused or Code.of(error.code).dead_letter)
        return kept and not self.failed_fast

    @property
    def keep_s(self) -> float | None:
        return self.plan.keep_result_s if self.plan else self.salvaged_keep_s

    @property
    def users(self) -> tuple[str, ...]:
        return self.plan.users if self.plan else self.salvaged_users

    def events(self) -> list[Json]:
        """An answer that is already whole, as a stream."""
        plan, answer = self.plan, self.result.body
        habit = self.entry.habit if self.entry else None
        return plan.api.replay(plan.parameters, answer, habit=habit) if plan and answer else []

    def unsent_stream(self) -> Chunk | None:
        """All the events as one chunk, for a stream that was not relayed live."""
        result = self.result
        if not (self.plan and self.plan.streams) or self.streamed or result.error:
            return None
        # Not the answer's id: these events are cut otherwise than a first, live stream of it.
        chunk = Chunk(
            id=result.id, answer=secrets.token_hex(12), seq=0, events=self.events(), last=True
        )
        chunk.cache, chunk.fallback = result.cache, result.fallback
        chunk.provider_request_id = result.provider_request_id
        return chunk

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


def failed_fast(plan: Plan, error: Error, body: bytes, arrived_at: float) -> Answered:
    """The result of a request that does not wait for its provider to accept its account again."""
    failure = FailedCall(error, arrived_at, body)
    answered = failed(plan, failure, "bypass" if plan.bypass else "miss", arrived_at)
    answered.failed_fast = True
    return answered


def refused(plan: Plan, refusal: Refused, arrived_at: float) -> Answered:
    failure = FailedCall(Error.of(refusal.code, str(refusal)), arrived_at)
    if refusal.code == Code.CACHE_DOWN:
        return failed(plan, failure, "degraded", arrived_at)
    return failed(plan, failure, "bypass" if plan.bypass or plan.refusal else "miss", arrived_at)


def rejected(
    message: bytes, refusal: Refused, settings: Settings, now: float, fallback_id: str = ""
) -> Answered:
    """The result of a message that has no plan, with what can be recovered of its envelope."""
    request_id = (salvage_id(message) or fallback_id).encode(errors="replace").decode()
    result = Result(request_id, "error", error=Error.of(refusal.code, str(refusal)))
    envelope, result.metadata = salvage_envelope(message) or (None, None)
    if not (envelope and envelope.keep_result_s and request_id):
        return Answered(None, result, now)
    result.namespace = envelope.namespace
    keep_s = min(envelope.keep_result_s, settings.namespace(envelope.namespace).max_ttl_s)
    users = end_users.named_in(salvage_body(message))
    return Answered(None, result, now, salvaged_keep_s=keep_s, salvaged_users=users)


def internal_error(error: Exception) -> Refused:
    """A bug must cost one request, and no more. Call it where the error is caught."""
    log.exception("internal error")
    why = f"resay failed on this request ({type(error).__name__}); see its log"
    return Refused(Code.INTERNAL, why)


def echo_of(plan: Plan) -> bytes:
    """A request's values of the fields that its API repeats in the answer."""
    asked = plan.parameters
    if asked.keys().isdisjoint(plan.api.echoed):
        return b""
    given = {name: asked[name] for name in plan.api.echoed if asked.get(name) is not None}
    return jsontext.encode_sorted(given) if given else b""


def as_for_caller(plan: Plan, entry: Entry, origin: Origin) -> Json:
    """Rewrite a stored answer for this caller, except for the ids of its tool calls."""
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


class IdMaker:
    """Makes an answer's tool call ids. A stream and its result share one, so that they agree."""

    def __init__(
        self, plan: Plan, answer_id: str, claims: Claims, on_conflict: Callable[[], None]
    ) -> None:
        self.origin = Origin(plan.namespace, plan.id, answer_id)
        self.warnings: list[str] = []
        self._plan = plan
        self._claims = claims
        self._on_conflict = on_conflict
        self._has_attempt: bool | None = None

    async def assign(self, calls: Sequence[Call], *, whole: bool) -> list[str]:
        """Write each call's id in its place. `whole` says that these are all the answer's calls."""
        made = []
        for index, call in enumerate(calls):
            given = call.provider_id
            path = None if given else await self._path(call, index if whole else call.position)
            tagged = tagged_id(self.origin, call.choice, call.position, given)
            if len(tagged) > self._plan.api.longest_id:  # the provider will get a stand-in
                tagged = tagged_id(self.origin, call.choice, call.position, "")
            made.append(path or tagged)
            call.holder[call.field] = made[-1]
        return made

    async def _path(self, call: Call, index: int) -> str | None:
        run = self._plan.run
        if run is None or run.turn is None or run.attempt is None:
            return None
        if (path := path_id(run.id, run.turn, run.attempt, call.name, index)) is None:
            self._warn(f"the tool has no name, or the path would be over {MAX_PATH_BYTES} bytes")
            return None
        if self._has_attempt is None:
            self._has_attempt = await self._claim()
        return path if self._has_attempt else None

    async def _claim(self) -> bool:
        plan, run = self._plan, self._plan.run
        assert run is not None
        if plan.streams and plan.api.several_choices(plan.parameters):
            self._warn("a stream of several choices does not know its calls' indexes in time")
            return False
        ours = jsontext.encode((plan.id, self.origin.answer_id))
        try:
            if await self._claims.claim_attempt(plan.namespace, run, ours, _CLAIM_S) == ours:
                return True
        except CacheDown:
            self._warn("Redis is away, so the attempt could not be claimed")
            return False
        self._on_conflict()
        self._warn(
            f"attempt {run.attempt} of this run and turn belongs to another answer. "
            "Raise run.attempt by one for each model call"
        )
        return False

    def _warn(self, why: str) -> None:
        if _TAGGED_INSTEAD + why not in self.warnings:
            self.warnings.append(_TAGGED_INSTEAD + why)


async def save_result(answered: Answered, results: KeptResults) -> bool:
    """Keep a result if its request asks for that. If that fails, the result gets a warning."""
    plan, result = answered.plan, answered.result
    if not (answered.keep_s and result.namespace):
        return False
    key, model = (plan.key, plan.model) if plan else (None, None)
    kept = KeptResult(key, model, Raw(answered.encoded()), answered.users)
    is_error = result.error is not None
    try:
        await results.put(result.namespace, result.id, kept, answered.keep_s, is_error=is_error)
    except CacheDown as down:
        result.warnings.append(f"This result was not kept: {down}")
        return False
    return True


class ResultMaker:
    """Turns a stored outcome into the result for one request, with ids of its own."""

    def __init__(self, claims: Claims, on_conflict: Callable[[], None], clock: Clock) -> None:
        self._claims = claims
        self._on_conflict = on_conflict
        self._now = clock.now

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
        """`ids` has made the ids of this answer's live stream."""
        if isinstance(given, FailedCall):
            return failed(plan, given, outcome, arrived_at)
        result = of_entry(plan, given, outcome, self._now(), paid)
        cost = (paid.entry.usage or Usage()) if paid else None
        if not _needs_rewriting(plan, given):
            saved = paid.split.saved if paid and paid.split else None
            return Answered(plan, result, arrived_at, cost, given.body, entry=given, saved=saved)
        ids = ids or self.id_maker(plan, given.answer_id)
        body = as_for_caller(plan, given, ids.origin)
        if given.has_calls:
            await _put_in_our_ids(plan, body, ids, result)
        result.body = plan.dialect.answer(body) if plan.dialect else body
        return Answered(plan, result, arrived_at, cost, entry=given)


def _needs_rewriting(plan: Plan, entry: Entry) -> bool:
    if entry.masks:
        return True
    if entry.has_calls or plan.dialect or plan.streams or plan.aliases or plan.api.renews_ids:
        return True
    return echo_of(plan) != entry.echo


async def _put_in_our_ids(plan: Plan, body: Json, ids: IdMaker, result: Result) -> None:
    calls = plan.api.calls(body)
    made = await ids.assign(calls, whole=True)
    result.warnings = ids.warnings
    result.tool_calls = {
        made[index]: ToolCall(call.name, call.arguments, index) for index, call in enumerate(calls)
    }
