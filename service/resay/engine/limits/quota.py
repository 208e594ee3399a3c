"""Admission for a team or a job: one loop keeps a worker's calls within its budget and limits."""

import asyncio
import bisect
import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from resay.core.errors import Code
from resay.core.settings import OTHERS, Namespace
from resay.core.tasks import Tasks
from resay.core.text import dollars
from resay.engine.limits import ledger as rules
from resay.engine.limits.ledger import Denial, Ledger, Need, Reservation, Settlement, WorkerEntry
from resay.engine.limits.shared import AdmissionLoop, Damaged, SharedState
from resay.protocol.messages import Error, JobTerms

_IDLE_POLL_S = 2
_UNUSED_S = 30  # a quota with no call for this long is read this seldom, for its metric
_WAITING_POLL_S = 0.1  # for the reservations of other workers


@dataclass(frozen=True)
class OverQuota:
    """A budget or a cap refuses a call."""

    error: Error
    of_job: bool = False  # a twin from another job must not be told the same


@dataclass(eq=False)
class _BudgetRequest:
    """A call that waits for its reservation."""

    rank: tuple[float, ...]
    need: Need
    turn: asyncio.Future[Reservation | OverQuota] = field(default_factory=asyncio.Future)


class _Stored(NamedTuple):
    """What the store is known to have had. It is put back if the store loses it."""

    ends_at: float = 0
    spent: float = 0
    counted: float = 0


class Quota:
    """Keeps a worker's calls within one team's budget and limits.

    A worker's reservations last for `lease_s`, and it renews them. Under a budget, no call begins
    while the store is away, since others may be spending too.
    """

    def __init__(
        self, team: str, limits: Namespace, shared: SharedState[Ledger], lease_s: float
    ) -> None:
        self.limits = limits
        self._team = team
        self._shared = shared
        self._lease_s = lease_s
        self._worker = secrets.token_hex(6)
        self._asks: list[_BudgetRequest] = []
        self._held: list[Reservation] = []
        self._outcomes: list[tuple[Settlement, asyncio.Future[None]]] = []
        self._spent = 0.0  # by this worker, ever
        self._stored = _Stored()
        self._untold: set[asyncio.Future[None]] = set()
        self._away_at = -math.inf  # when the store was last found to be away
        self._used_at = -math.inf
        self._loop = AdmissionLoop()

    def dollars_left(self) -> float:
        ledger = self._shared.copy()
        rules.begin_period(ledger, self.limits, self._shared.now())
        return max((self.limits.budget_usd or 0) - ledger.total(self._shared.now()), 0)

    async def reserve(self, need: Need, rank: tuple[float, ...]) -> Reservation | OverQuota:
        """Wait for a reservation or a refusal. The caller must settle a reservation."""

        def abandon(verdict: Reservation | OverQuota | None) -> None:
            with suppress(ValueError):
                self._asks.remove(ask)
            if isinstance(verdict, Reservation):
                self.settle(Settlement(verdict, tried=False))

        bisect.insort(self._asks, ask := _BudgetRequest(rank, need), key=lambda each: each.rank)
        return await self._loop.wait_for(ask.turn, abandon)

    def settle(self, outcome: Settlement) -> asyncio.Future[None]:
        """Record what a call used. Await the future only to know that all workers can see it."""
        self._outcomes.append((outcome, told := asyncio.get_running_loop().create_future()))
        self._untold.add(told)
        told.add_done_callback(self._untold.discard)
        self._loop.wake()
        return told

    async def flush(self) -> None:
        """Wait until every settlement is written, or its reservation would count as spent."""
        if self._untold:
            await asyncio.wait(self._untold)

    async def run(self) -> None:
        await self._loop.run(self._take_turn)

    async def _take_turn(self) -> float | None:
        if self._asks or self._held:
            self._used_at = self._shared.now()
        outcomes, self._outcomes = self._outcomes, []
        for outcome, _ in outcomes:
            self._held.remove(outcome.reservation)
            self._spent += outcome.charge
        step = partial(self._decide, [outcome for outcome, _ in outcomes])
        try:
            ledger, decided = await self._shared.change(step)
            self._carry_out(ledger, decided)
        except Damaged:
            ledger = Ledger()
            self._refuse_all()
        for _, told in outcomes:
            if not told.done():
                told.set_result(None)
        return self._rest_s(ledger)

    def _decide(
        self, outcomes: list[Settlement], ledger: Ledger, now: float
    ) -> tuple[Ledger, dict[_BudgetRequest, Reservation | Denial]]:
        """Decide one turn. This may run several times, so it changes nothing but `ledger`."""
        self._bring_up_to_date(ledger, now)
        if ledger.ends_at == self._stored.ends_at:
            ledger.spent = max(ledger.spent, self._stored.spent)
        was = ledger.workers.get(self._worker) or WorkerEntry(self._stored.counted)
        ledger.spent += self._spent - max(was.counted, self._stored.counted)
        for outcome in outcomes:
            rules.settle(ledger, self.limits, now, outcome)
        others = [entry for name, entry in ledger.workers.items() if name != self._worker]
        # After an outage of the store, the others need a moment to renew their reservations.
        lost_before = now if now - self._away_at > self._lease_s else -math.inf
        waiting = {ask: ask.need for ask in self._asks}
        decided = rules.admit(ledger, self.limits, now, waiting, self._held, others, lost_before)
        held = [*self._held, *(each for each in decided.values() if isinstance(each, Reservation))]
        probing = sorted({each.need.model for each in held if each.is_probe})
        likely, most = sum(each.dollars for each in held), sum(each.most for each in held)
        entry = WorkerEntry(self._spent, likely, most, probing, was.until)
        if entry != was or (held and was.until - now < self._lease_s / 2):
            entry.until = now + self._lease_s
            ledger.workers[self._worker] = entry
        return ledger, decided

    def _bring_up_to_date(self, ledger: Ledger, now: float) -> None:
        rules.begin_period(ledger, self.limits, now)

    def _carry_out(
        self, ledger: Ledger, decided: dict[_BudgetRequest, Reservation | Denial]
    ) -> None:
        if self._shared.is_stored:
            self._stored = _Stored(ledger.ends_at, ledger.spent, self._spent)
        elif self.limits.budget_usd is not None:
            self._away_at = self._shared.now()
            decided = {ask: v for ask, v in decided.items() if not isinstance(v, Reservation)}
        self._asks = [ask for ask in self._asks if ask not in decided]
        for ask, verdict in decided.items():
            if isinstance(verdict, Reservation):
                self._held.append(verdict)
                if ask.turn.done():
                    self.settle(Settlement(verdict, tried=False))
                else:
                    ask.turn.set_result(verdict)
            elif not ask.turn.done():
                ask.turn.set_result(self._refusal(verdict, ledger, ask.need))

    def _refuse_all(self) -> None:
        whose = f"the namespace {self._team}" if self._team else "the job"
        error = Error.of(Code.CACHE_DOWN, rules.damage_text(whose))
        asks, self._asks = self._asks, []
        for ask in asks:
            if not ask.turn.done():
                ask.turn.set_result(OverQuota(error, of_job=not self._team))

    def _refusal(self, denial: Denial, ledger: Ledger, need: Need) -> OverQuota:
        whose = (
            "The unnamed namespaces'" if self._team == OTHERS else f"The namespace {self._team}'s"
        )
        if denial == "unknown_price":
            return OverQuota(Error.of(Code.UNKNOWN_PRICE, _no_price(f"{whose} budget", need)))
        ends, limits = datetime.fromtimestamp(ledger.ends_at, UTC), self.limits
        message = (
            f"{whose} budget of {dollars(limits.budget_usd or 0)} a {limits.budget_period} is "
            f"spent until {ends:%Y-%m-%d %H:%M} UTC. Stored answers are still given"
        )
        wait_s = round(ledger.ends_at - self._shared.now(), 3)
        return OverQuota(replace(Error.of(Code.OVER_BUDGET, message, None, wait_s), retry_at=ends))

    def _rest_s(self, ledger: Ledger) -> float:
        if not self._asks and self._shared.now() - self._used_at > _UNUSED_S:
            return _UNUSED_S
        if not self._asks:
            return min(_IDLE_POLL_S, self._lease_s / 4)
        wait_s = rules.rate_wait_s(ledger, self._shared.now())
        return min(wait_s + 0.001 if wait_s else _WAITING_POLL_S, _WAITING_POLL_S)


class _JobQuota(Quota):
    """A job's cap: a budget that has no period, and whose loop ends when it is idle."""

    def __init__(self, job: JobTerms, shared: SharedState[Ledger], lease_s: float) -> None:
        super().__init__("", Namespace(budget_usd=job.max_cost), shared, lease_s)
        self._job = job

    async def _take_turn(self) -> float | None:
        if self._shared.is_stored and not (self._asks or self._held or self._outcomes):
            return None
        return await super()._take_turn()

    def _bring_up_to_date(self, ledger: Ledger, now: float) -> None:
        ledger.spent = max(ledger.spent, self._job.spent)

    def _refusal(self, denial: Denial, ledger: Ledger, need: Need) -> OverQuota:
        cap = f"The job's cap of {dollars(self._job.max_cost or 0)}"
        if denial == "unknown_price":
            return OverQuota(Error.of(Code.UNKNOWN_PRICE, _no_price(cap, need)), of_job=True)
        return OverQuota(Error.of(Code.OVER_BUDGET, f"{cap} is spent"), of_job=True)


class Quotas:
    """The quotas of the teams that have one, and of the capped jobs that this worker serves."""

    def __init__(
        self,
        teams: Mapping[str, Namespace],
        shared: Callable[[str], SharedState[Ledger]],
        lease_s: float,
    ) -> None:
        self.teams = {
            team: Quota(team, limits, shared(rules.name_of(team)), lease_s)
            for team, limits in teams.items()
            if limits.has_quota
        }
        self._shared = shared
        self._lease_s = lease_s
        self._jobs: dict[JobTerms, Quota] = {}
        self._tasks = Tasks()

    def of_job(self, job: JobTerms | None) -> Quota | None:
        """Give a capped job's quota. Reserve in it at once, since it ends when it is idle."""
        if job is None or job.max_cost is None:
            return None
        if job not in self._jobs:
            shared = self._shared(rules.name_of_job(job.id or job.run))
            self._jobs[job] = _JobQuota(job, shared, self._lease_s)
            self._tasks.start(self._run_job(job))
        return self._jobs[job]

    async def run(self) -> None:
        try:
            await asyncio.gather(*(each.run() for each in self.teams.values()), asyncio.Future())
        finally:
            await self._tasks.cancel()

    async def flush(self) -> None:
        for quota in (*self.teams.values(), *self._jobs.values()):
            await quota.flush()

    async def _run_job(self, job: JobTerms) -> None:
        try:
            await self._jobs[job].run()
        finally:
            del self._jobs[job]


def _no_price(limit: str, need: Need) -> str:
    return (
        f"{limit} cannot be kept, since {need.model} has no known price. Set one under the "
        "provider's `prices`, with 0 for a model that is free"
    )
