"""What a provider's batch reserves under its team's budget and its job's cap."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from resay.backends.store.base import Limits
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.settings import Namespace, Settings
from resay.engine.limits import ledger as rules
from resay.engine.limits.ledger import Ledger
from resay.engine.limits.shared import Damaged, SharedState
from resay.protocol.messages import JobTerms

_OF_A_TEAM = 0.5  # the rest is for its urgent requests, which would wait for hours behind a batch

_T = TypeVar("_T")


class _Limit(NamedTuple):
    """One budget or cap."""

    name: str
    dollars: float
    part: float
    team: Namespace | None
    spent: float = 0  # at least


class BatchBudgets:
    """Takes and settles the reservations of provider batches. Its methods raise CacheDown."""

    def __init__(self, settings: Settings, limits: Limits, clock: Clock) -> None:
        self._settings = settings
        self._limits = limits
        self._clock = clock

    def apply_to(self, team: str, job: JobTerms | None) -> list[_Limit]:
        found = []
        its = self._settings.teams.get(team)
        if its and its.budget_usd is not None:
            found.append(_Limit(rules.name_of(team), its.budget_usd, _OF_A_TEAM, its))
        if job and job.max_cost is not None:
            name = rules.name_of_job(job.id or job.run)
            found.append(_Limit(name, job.max_cost, 1, None, job.spent))
        return found

    async def take(
        self, id: str, team: str, job: JobTerms | None, costs: Sequence[tuple[float, float]]
    ) -> int | None:
        """Do what `ledger.hold` does under each limit that applies, and give the lowest count."""
        limits, count = self.apply_to(team, job), len(costs)
        for limit in (*limits, *limits[:-1]):  # the first again, if the second allowed fewer
            allowed = await self._take_under(limit, id, costs[:count])
            if not allowed:
                await self.settle(id, team, job, 0)
                return allowed
            count = allowed
        return count

    async def _take_under(
        self, limit: _Limit, id: str, costs: Sequence[tuple[float, float]]
    ) -> int | None:
        def take(ledger: Ledger, now: float) -> int | None:
            return rules.hold(ledger, limit.dollars, limit.part, now, id, costs)

        with suppress(Damaged):
            return await self._change(limit, take)
        return None

    async def settle(self, id: str, team: str, job: JobTerms | None, dollars: float | None) -> None:
        """Turn a reservation into spending, once. With no `dollars`, its likely cost is used."""

        def settle(ledger: Ledger, _now: float) -> None:
            if held := ledger.holds.pop(id, None):
                ledger.spent += held.likely if dollars is None else dollars

        for limit in self.apply_to(team, job):
            with suppress(Damaged):
                await self._change(limit, settle)

    async def _change(self, limit: _Limit, step: Callable[[Ledger, float], _T]) -> _T:
        def up_to_date(ledger: Ledger, now: float) -> _T:
            if limit.team:
                rules.begin_period(ledger, limit.team, now)
            ledger.spent = max(ledger.spent, limit.spent)
            return step(ledger, now)

        shared = SharedState(self._limits, limit.name, rules.FORMAT, self._clock)
        reply = await shared.change(up_to_date)
        if not shared.is_stored:
            raise CacheDown("The store is away, so nothing can be reserved or settled")
        return reply
