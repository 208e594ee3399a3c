"""The shared state as an operator is shown it, in metrics, `resay stats` and `resay doctor`."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from resay.backends.providers.failures import AccountFault
from resay.backends.store.base import Limits
from resay.core.errors import CacheCommandError
from resay.core.settings import Settings, endpoints_of
from resay.engine.limits import ledger
from resay.engine.limits.shared import Damaged
from resay.engine.limits.state import EndpointState, Pace, ProviderState, unpack

EndpointProblem = Literal["failing", AccountFault]


class LimitView(Struct):
    """One learned limit."""

    model: str
    kind: str
    per_minute: int
    source: Literal["headers", "429s"]

    def __str__(self) -> str:
        about = "about " if self.source == "429s" else ""
        return f"{self.model}: {about}{self.per_minute:,} {self.kind.replace('_', ' ')} a minute"


class EndpointView(Struct):
    """One endpoint's health and limits."""

    provider: str
    endpoint: str
    problem: EndpointProblem | None  # why it is left out, if it is
    detail: str | None  # the provider's latest words, if it has refused the account
    limits: list[LimitView]
    paused_models: dict[str, float]  # the seconds that are left of each wait
    models_left_out: dict[str, EndpointProblem]


def views_of(
    state: ProviderState, now: float, provider: str, names: Iterable[str]
) -> list[EndpointView]:
    views = []
    for name in names:
        paces = [pace for _, pace in sorted(state.paces.items()) if pace.endpoint == name]
        limits = [limit for pace in paces for limit in _limits(pace)]
        ends = {
            p.model: max(p.paused_until, p.breaker.paused_until if p.breaker else 0) for p in paces
        }
        paused = {model: round(end - now, 1) for model, end in ends.items() if end > now}
        endpoint = state.endpoint(name)
        left_out = _left_out(endpoint, paces)
        views.append(EndpointView(provider, name, *_health(endpoint), limits, paused, left_out))
    return views


def _left_out(endpoint: EndpointState, paces: list[Pace]) -> dict[str, EndpointProblem]:
    found: dict[str, EndpointProblem] = {
        p.model: "failing" for p in paces if p.breaker and p.breaker.is_open
    }
    for each in endpoint.refusals.values():
        if each.model is not None and each.breaker.is_open and not each.superseded:
            found[each.model] = each.cause.fault
    return found


def _health(endpoint: EndpointState) -> tuple[EndpointProblem | None, str | None]:
    refusals = [each for each in endpoint.refusals.values() if not (each.superseded or each.model)]
    latest = max(refusals, key=lambda each: each.breaker.failed_at, default=None)
    detail = latest.cause.error.message if latest else None
    if latest and latest.breaker.is_open:
        return latest.cause.fault, detail
    return "failing" if endpoint.breaker and endpoint.breaker.is_open else None, detail


def _limits(pace: Pace) -> Iterator[LimitView]:
    for kind, bucket in pace.stated.items():
        yield LimitView(pace.model, kind, round(bucket.per_minute), "headers")
    if pace.found:
        yield LimitView(pace.model, "requests", round(pace.found.per_second * 60), "429s")


class BudgetView(Struct):
    """One team's budget in the present period."""

    namespace: str
    period: str
    budget_usd: float
    spent_usd: float
    left_usd: float
    ends_at: datetime


async def read_budgets(settings: Settings, limits: Limits) -> list[BudgetView]:
    """Raises CacheDown."""
    views = []
    for team, rules in settings.teams.items():
        if (budget := rules.budget_usd) is not None:
            seen = await limits.read(ledger.name_of(team))
            try:
                ledger.begin_period(its := ledger.unpack(seen.state, seen.now), rules, seen.now)
            except Damaged:
                raise CacheCommandError(ledger.damage_text(f"the namespace {team}")) from None
            spent, ends_at = its.total(seen.now), datetime.fromtimestamp(its.ends_at, UTC)
            left = max(budget - spent, 0)
            views.append(BudgetView(team, rules.budget_period, budget, spent, left, ends_at))
    return views


async def read_endpoints(settings: Settings, limits: Limits) -> list[EndpointView]:
    """Raises CacheDown."""
    views = []
    for name, provider in settings.providers.items():
        seen = await limits.read(name)
        endpoints = [each.name for each in endpoints_of(provider)]
        views += views_of(unpack(seen.state, seen.now), seen.now, name, endpoints)
    return views


def holds_a_model_back(views: Iterable[EndpointView]) -> bool:
    """Whether some model must wait at every endpoint that is not out altogether."""
    held = [({*view.paused_models, *view.models_left_out}, view.problem) for view in views]
    waits = [models for models, problem in held if models or not problem]
    return bool(waits and set.intersection(*waits))
