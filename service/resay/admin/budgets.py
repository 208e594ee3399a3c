"""Reads what is left of each team's budget."""

from datetime import UTC, datetime

from msgspec import Struct

from resay.backends.store.base import Limits
from resay.core.settings import Settings
from resay.limits import ledger


class BudgetView(Struct):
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
            ledger.begin_period(its := ledger.unpack(seen.state, seen.now), rules, seen.now)
            spent, ends_at = its.total(seen.now), datetime.fromtimestamp(its.ends_at, UTC)
            left = max(budget - spent, 0)
            views.append(BudgetView(team, rules.budget_period, budget, spent, left, ends_at))
    return views
