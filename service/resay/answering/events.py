"""One event for each result. Metrics, logs and traces are all derived from it."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from prometheus_client import Counter

from resay import apis
from resay.answering.plan import Plan
from resay.errors import CODES
from resay.messages import Result, Usage
from resay.settings import Settings
from resay.telemetry.logs import get_logger
from resay.telemetry.metrics import Metrics
from resay.telemetry.traces import Tracer

log = get_logger(__name__)

_OUTCOMES = ("hit", "miss", "shared", "bypass", "degraded", "error")


class Answered(Struct, frozen=True):
    plan: Plan | None  # None for a message that is no request
    result: Result
    paid: Usage | None  # what this request's own call cost, if it made one that gave an answer
    seconds: float

    @property
    def outcome(self) -> str:
        cache = self.result.cache
        return "error" if self.result.error or cache is None else cache.outcome

    @property
    def usage(self) -> Usage | None:
        """What was spent, or else what was saved."""
        return self.paid or self.result.usage

    @property
    def stored(self) -> bool:
        """Whether this request put an answer in the cache."""
        cache = self.result.cache
        return bool(self.paid and self.outcome == "miss" and cache and not cache.reason)


class _Account(NamedTuple):
    input: Counter
    output: Counter
    dollars: Counter


def _account(tokens: Counter, dollars: Counter, provider: str) -> _Account:
    counts = (tokens.labels(provider, kind) for kind in ("input", "output"))
    return _Account(next(counts), next(counts), dollars.labels(provider))


class Recorder:
    def __init__(self, settings: Settings, metrics: Metrics, tracer: Tracer) -> None:
        self.listeners: list[Callable[[Answered], None]] = []  # each must not block
        self._metrics = metrics
        self._tracer = tracer
        # Every series exists from the start, so that a rate sees its first increase.
        providers, m = settings.providers, metrics
        self._requests = {
            (api, provider, outcome): m.requests.labels(api, provider, outcome)
            for api in (*apis.APIS, *apis.DIALECTS)
            for provider in providers
            for outcome in _OUTCOMES
        }
        self._invalid = m.requests.labels("unknown", "unknown", "error")
        self._errors = {code: m.errors.labels(code) for code in CODES}
        self._spent = {name: _account(m.tokens_spent, m.dollars_spent, name) for name in providers}
        self._saved = {name: _account(m.tokens_saved, m.dollars_saved, name) for name in providers}
        self._ids = {form: m.ids.labels(form) for form in ("tagged", "path")}

    def record(self, event: Answered) -> None:
        """Call it once, with the result as it went to the caller."""
        outcome = event.outcome
        self._count(event, outcome)
        level = logging.DEBUG if outcome == "hit" else logging.INFO
        if log.isEnabledFor(level):
            log.log(level, "result", **_facts(event), seconds=round(event.seconds, 4))
        if self._tracer.on:
            facts = {f"resay.{name}": value for name, value in _facts(event).items()}
            self._tracer.note(facts | {"error.type": facts.pop("resay.error")})
        for listener in self.listeners:
            listener(event)

    def _count(self, event: Answered, outcome: str) -> None:
        plan, result = event.plan, event.result
        if result.error:
            self._errors[result.error.code].inc()
        if plan is None:
            self._invalid.inc()
            return
        self._requests[plan.request.api, plan.provider, outcome].inc()
        if outcome == "hit":
            self._metrics.hit_seconds.observe(event.seconds)
        elif event.paid and not result.error and result.cache and result.cache.reason:
            self._metrics.not_stored.labels(result.cache.reason).inc()
        if usage := event.usage:
            account = (self._spent if event.paid else self._saved)[plan.provider]
            account.input.inc(usage.input_tokens)
            account.output.inc(usage.output_tokens)
            account.dollars.inc(usage.cost_usd or 0)
        for made in result.tool_calls:
            self._ids["path" if "/" in made else "tagged"].inc()


def _facts(event: Answered) -> dict[str, str | None]:
    """Codes and names only. An error's message may quote the prompt."""
    plan, result = event.plan, event.result
    return {
        "request_id": result.id,
        "namespace": plan.request.namespace if plan else None,
        "api": plan.request.api if plan else None,
        "provider": plan.provider if plan else None,
        "key": plan.key if plan else None,
        "outcome": event.outcome,
        "reason": result.cache.reason if result.cache else None,
        "error": result.error.code if result.error else None,
    }
