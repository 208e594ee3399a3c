"""The one event of each request. Metrics, logs, traces and stats are all derived from it."""

import itertools
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple, Self

from msgspec import Struct
from prometheus_client import Counter

from resay.backends.store.entries import Entry
from resay.core.errors import RESULT_CODES
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine.plan import Plan
from resay.engine.results import Answered
from resay.protocol import apis, redaction
from resay.protocol.messages import Result, Usage

log = Logger(__name__)

_OUTCOMES = ("hit", "miss", "shared", "bypass", "degraded", "error")


class Settled(Struct, frozen=True):
    """A request has had its result."""

    plan: Plan | None  # None for a message that is no request
    result: Result  # as it went to the caller, except that it may have no body
    outcome: str  # that of the cache, or "error"
    paid: bool  # whether this request's own call gave an answer
    usage: Usage | None  # what was spent if it was paid for, and else what was saved
    arrived_at: float
    seconds: float
    entry: Entry | None  # the answer that it was given
    # From when it was published, if it was: to its first try, if it made one, and to its result.
    queued_s: float | None
    total_s: float | None
    also_saved: Usage | None  # by the inputs that hit, if it paid for others
    from_bucket: bool

    @classmethod
    def of(cls, answered: Answered, ready_at: float, published_at: float | None = None) -> Self:
        result, paid, cache = answered.result, answered.paid, answered.result.cache
        outcome = "error" if result.error or cache is None else cache.outcome
        seconds = max(ready_at - answered.arrived_at, 0)
        queued_s = total_s = None
        if published_at is not None:
            total_s = max(ready_at - published_at, 0)
            if answered.begun_at is not None:
                queued_s = max(answered.begun_at - published_at, 0)
        return cls(
            plan=answered.plan,
            result=result,
            outcome=outcome,
            paid=paid is not None,
            usage=paid or result.usage,
            arrived_at=answered.arrived_at,
            seconds=seconds,
            entry=None if result.error else answered.entry,
            queued_s=queued_s,
            total_s=total_s,
            also_saved=answered.saved,
            from_bucket=answered.from_bucket,
        )

    @property
    def spent(self) -> Usage | None:
        return self.usage if self.paid else None

    @property
    def saved(self) -> Usage | None:
        return self.also_saved if self.paid else self.usage

    def credentials(self) -> list[bytes]:
        """Those in its request's fields, and those that the worker that answered it knew of."""
        if self.plan is None:
            return []
        masked = redaction.behind(self.entry.masks, self.plan.raw) if self.entry else {}
        return [*redaction.in_fields(self.plan.parameters), *masked.values()]

    @property
    def not_stored(self) -> str | None:
        """Why the answer that it paid for is not in the cache, if it is not."""
        cache = self.result.cache
        return cache.reason if self.paid and cache and not self.result.error else None

    @property
    def stored(self) -> bool:
        """Whether this request put an answer in the cache."""
        cache = self.result.cache
        return bool(self.paid and self.outcome == "miss" and cache and not cache.reason)


EventListener = Callable[[Settled], None]  # it must not block


class _Account(NamedTuple):
    """One provider's counters of tokens and dollars."""

    input: Counter
    output: Counter
    dollars: Counter

    def add(self, usage: Usage) -> None:
        self.input.inc(usage.input_tokens)
        self.output.inc(usage.output_tokens)
        self.dollars.inc(usage.cost_usd or 0)


def _account(tokens: Counter, dollars: Counter, provider: str) -> _Account:
    input, output = tokens.labels(provider, "input"), tokens.labels(provider, "output")
    return _Account(input, output, dollars.labels(provider))


class TeamCounters:
    """The metrics of one team."""

    def __init__(self, metrics: Metrics, team: str) -> None:
        self._requests = {each: metrics.team_requests.labels(team, each) for each in _OUTCOMES}
        self._spent = metrics.team_dollars_spent.labels(team)
        self._saved = metrics.team_dollars_saved.labels(team)
        self._queued = metrics.queue_seconds.labels(team)
        self._total = metrics.result_seconds.labels(team)

    def count(self, event: Settled) -> None:
        self._requests[event.outcome].inc()
        if (spent := event.spent) and spent.cost_usd:
            self._spent.inc(spent.cost_usd)
        if (saved := event.saved) and saved.cost_usd:
            self._saved.inc(saved.cost_usd)
        if event.queued_s is not None:
            self._queued.observe(event.queued_s)
        if event.total_s is not None:
            self._total.observe(event.total_s)


class Counters:
    """Counts each result in the metrics."""

    def __init__(
        self, metrics: Metrics, providers: Collection[str], teams: Collection[str]
    ) -> None:
        self._metrics = m = metrics
        self._requests: dict[tuple[str, str, str], Counter] = {}
        self._teams = {team: TeamCounters(m, team) for team in teams}
        self._invalid = m.requests.labels("unknown", "unknown", "error")
        self._errors = {code.value: m.errors.labels(code) for code in RESULT_CODES}
        self._spent: dict[str, _Account] = {}
        self._saved: dict[str, _Account] = {}
        self._ids = {form: m.ids.labels(form) for form in ("tagged", "path")}
        for name in providers:
            self.add_provider(name)

    def add_provider(self, name: str) -> None:
        """Every series exists from the start, so that a rate sees its first increase."""
        m = self._metrics
        for api, outcome in itertools.product((*apis.APIS, *apis.FORMS, *apis.DIALECTS), _OUTCOMES):
            self._requests[api, name, outcome] = m.requests.labels(api, name, outcome)
        for counter in (m.saved_by_waiting, m.saved_by_prompts, m.spent_on_prompts):
            counter.labels(name)
        self._spent[name] = _account(m.tokens_spent, m.dollars_spent, name)
        self._saved[name] = _account(m.tokens_saved, m.dollars_saved, name)

    def count(self, event: Settled) -> None:
        plan, result, outcome = event.plan, event.result, event.outcome
        if result.error:
            self._errors[result.error.code].inc()
        if plan is None:
            self._invalid.inc()
            return
        self._requests[plan.asked_api, plan.provider, outcome].inc()
        self._teams[plan.team].count(event)
        if result.fallback:
            self._metrics.fallbacks.labels(result.fallback.instead_of, plan.provider).inc()
        if event.from_bucket:
            self._metrics.bucket_hits.inc()
        elif outcome == "hit":
            self._metrics.hit_seconds.observe(event.seconds)
        elif why := event.not_stored:
            self._metrics.not_stored.labels(why).inc()
            self._metrics.team_not_stored.labels(plan.team, why).inc()
        if spent := event.spent:
            self._spent[plan.provider].add(spent)
            self._count_discounts(plan.provider, spent)
        if saved := event.saved:
            self._saved[plan.provider].add(saved)
        for made in result.tool_calls:
            self._ids["path" if "/" in made else "tagged"].inc()

    def _count_discounts(self, provider: str, spent: Usage) -> None:
        m = self._metrics
        for counter, dollars in (
            (m.saved_by_waiting, spent.saved_by_waiting_usd),
            (m.saved_by_prompts, spent.saved_by_prompt_cache_usd),
            (m.spent_on_prompts, -spent.saved_by_prompt_cache_usd),
        ):
            if dollars > 0:
                counter.labels(provider).inc(dollars)


def write_log(event: Settled) -> None:
    level = logging.DEBUG if event.outcome == "hit" else logging.INFO
    if log.is_enabled_for(level):
        log.log(level, "result", **_facts(event), seconds=round(event.seconds, 4))


def noting_in(tracer: Tracer) -> EventListener:
    def note(event: Settled) -> None:
        facts = {f"resay.{name}": value for name, value in _facts(event).items()}
        tracer.note(facts | {"error.type": facts.pop("resay.error")})

    return note


def _facts(event: Settled) -> dict[str, str | None]:
    """Codes and names only. An error's message may quote the prompt."""
    plan, result = event.plan, event.result
    return {
        "request_id": result.id,
        "namespace": plan.namespace if plan else None,
        "api": plan.asked_api if plan else None,
        "provider": plan.provider if plan else None,
        "key": plan.key if plan else None,
        "outcome": event.outcome,
        "reason": result.cache.reason if result.cache else None,
        "error": result.error.code if result.error else None,
    }
