"""Answers a request from Redis if it can, and builds every result."""

import time
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import msgspec

from resay import jsontext
from resay.answering import lookup
from resay.answering.events import Answered, Recorder
from resay.answering.ids import IdMaker
from resay.answering.plan import Plan
from resay.answering.stats_flusher import StatsFlusher
from resay.errors import CacheDown, Refused
from resay.jsontext import Json
from resay.memory import Budgets, Hold
from resay.messages import CacheInfo, Error, Outcome, Result, ToolCall, Usage
from resay.settings import Settings
from resay.store.entries import Entry, FailedCall
from resay.store.redis.connection import RedisConnection
from resay.store.redis.faults import Problem
from resay.store.redis.leases import discard
from resay.telemetry.metrics import Metrics
from resay.telemetry.traces import Tracer


class Paid(NamedTuple):
    """What a request that made a call brings to its result."""

    entry: Entry
    ids: IdMaker
    not_stored: str | None


class Answerer:
    """Shared by worker and gateway. `arrived_at` is when resay first saw a request."""

    def __init__(self, settings: Settings, tracer: Tracer) -> None:
        self.settings = settings
        self.tracer = tracer
        self.metrics = Metrics()
        self.budgets = Budgets.of(settings.max_held_bytes)
        self.link = RedisConnection(settings)
        self.recorder = Recorder(settings, self.metrics, tracer)
        self._stats = StatsFlusher(settings, self.link)
        self.recorder.listeners.append(self._stats.note)
        health = self.link.health
        self.metrics.cache_up.set_function(lambda: self.link.healthy)
        self.metrics.watch(self.metrics.cache_problem, get_args(Problem), lambda: health.problems)
        health.on_command_error = self.metrics.cache_command_errors.inc
        for part, budget in self.budgets._asdict().items():
            self.metrics.held_bytes.labels(part).set_function(budget.held)

    async def start(self) -> None:
        await self.link.check()
        if self.link.healthy:
            await self.link.health.check_rights()
        self._stats.start()

    async def close(self) -> None:
        await self._stats.close()
        await self.link.close()

    async def try_cache(
        self, plan: Plan, arrived_at: float, hold: Hold, *, new_id: bool = False
    ) -> Answered | None:
        """The result of a request that needs no call, or None if it needs one. Raises CacheDown.

        `new_id` says that its id has just been made, so that it can have no receipt.
        """
        if plan.refusal:
            return self.refused(plan, plan.refusal, arrived_at)
        stored = await lookup.read(self.link, plan, hold, with_receipt=not new_id)
        if stored.receipt.unreadable or stored.answer.unreadable:
            await self._remove_corrupt(plan, stored)
        if receipt := stored.receipt.entry:
            outcome: Outcome = "bypass" if plan.bypass else "hit"
            return await self.answered(plan, receipt, outcome, arrived_at)
        now = time.time()
        if plan.time_left_s(now) <= 0:
            return self.expired(plan, arrived_at)
        miss = lookup.miss_reason(stored.answer, plan, arrived_at, now)
        if stored.answer.entry and not miss:
            return await self.answered(plan, stored.answer.entry, "hit", arrived_at)
        hold.release()
        if plan.request.cache.mode == "only":
            message = (
                f"No stored answer fits ({miss}), and cache mode `only` never calls the provider"
            )
            return self.refused(plan, Refused("not_cached", message), arrived_at)
        return None

    async def _remove_corrupt(self, plan: Plan, stored: lookup.Stored) -> None:
        """Removed, so that it is counted once and not at each look on the way to the provider."""
        names = lookup.names_of(self.link, plan)
        for name, found in zip(names, (stored.receipt, stored.answer), strict=True):
            if found.unreadable == "corrupt":
                with suppress(CacheDown):
                    self.metrics.corrupt_entries.inc(await discard(self.link, found.mark, name))

    def id_maker(self, plan: Plan, answer_id: str) -> IdMaker:
        return IdMaker(plan, answer_id, self.link, self.metrics)

    async def answered(
        self,
        plan: Plan,
        entry: Entry,
        outcome: Outcome,
        arrived_at: float,
        paid: Paid | None = None,
    ) -> Answered:
        """A result with ids of its own. `entry` need not be the one that was paid for."""
        own = paid if paid and paid.entry is entry else None
        reason = plan.bypass or entry.flaw or (paid.not_stored if paid else None)
        age_s = 0 if own else round(max(time.time() - entry.stored_at, 0), 3)
        cache = CacheInfo(outcome, plan.key, age_s, reason)
        result = Result(plan.request.id, "ok", msgspec.Raw(entry.body), {}, cache, entry.usage)
        echo = echo_of(plan)
        if entry.has_calls or echo != entry.echo or plan.dialect or plan.streams:
            body = jsontext.decode(entry.body)
            if entry.has_calls:
                ids = own.ids if own else self.id_maker(plan, entry.answer_id)
                result.tool_calls = await _with_our_ids(plan, body, ids)
                result.warnings = ids.warnings
            if echo != entry.echo:
                _show_present_caller(plan, body, jsontext.decode(entry.echo or b"{}"))
            result.body = plan.dialect.answer(body) if plan.dialect else body
        return _event(plan, result, arrived_at, (paid.entry.usage or Usage()) if paid else None)

    def call_failed(
        self, plan: Plan, failure: FailedCall, outcome: Outcome, arrived_at: float
    ) -> Answered:
        cache = CacheInfo(outcome, plan.key, None, plan.bypass or failure.error.code)
        body = jsontext.decode(failure.body)
        result = Result(plan.request.id, "error", body, cache=cache, error=failure.error)
        return _event(plan, result, arrived_at)

    def refused(self, plan: Plan, refusal: Refused, arrived_at: float) -> Answered:
        failure = FailedCall(Error.of(refusal.code, str(refusal)), arrived_at)
        outcome: Outcome = "bypass" if plan.bypass or plan.refusal else "miss"
        return self.call_failed(
            plan, failure, "degraded" if refusal.code == "cache_down" else outcome, arrived_at
        )

    def expired(self, plan: Plan, arrived_at: float) -> Answered:
        refusal = Refused("expired", "The request's deadline passed before it could be answered")
        return self.refused(plan, refusal, arrived_at)

    def unplannable(self, request_id: str, refusal: Refused) -> Answered:
        """The result of a message that has no plan."""
        result = Result(request_id, "error", error=Error.of(refusal.code, str(refusal)))
        return _event(None, result, time.time())


def _event(
    plan: Plan | None, result: Result, arrived_at: float, paid: Usage | None = None
) -> Answered:
    if plan:
        result.api, result.namespace = plan.request.api, plan.request.namespace
    return Answered(plan, result, paid, max(time.time() - arrived_at, 0))


def echo_of(plan: Plan) -> bytes:
    """A request's values of the members that its API repeats in the answer."""
    body = plan.request.body
    if body.keys().isdisjoint(plan.api.echoed):
        return b""
    given = {name: body[name] for name in plan.api.echoed if body.get(name) is not None}
    return jsontext.encode_sorted(given) if given else b""


def _show_present_caller(plan: Plan, answer: Json, first_caller: Json) -> None:
    for name in plan.api.echoed:
        mine: Any = plan.request.body.get(name)
        if name in answer and mine != first_caller.get(name):
            answer[name] = {} if mine is None and name == "metadata" else mine


async def _with_our_ids(plan: Plan, body: Json, ids: IdMaker) -> dict[str, ToolCall]:
    calls = plan.api.calls(body)
    made = await ids.assign(calls, whole=True)
    return {
        made[index]: ToolCall(call.name, call.arguments, index) for index, call in enumerate(calls)
    }
