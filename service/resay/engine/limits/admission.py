"""Admission: one loop for each provider decides when a try may start, and at which endpoint."""

import asyncio
import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from resay.backends.providers.auth import Keyring
from resay.core.telemetry.logs import Logger
from resay.engine.limits import tickets
from resay.engine.limits.learning import Ramp, Recent, TryFeedback, TryReport, settle
from resay.engine.limits.schedule import (
    MOST_LANES,
    Demand,
    Room,
    Schedule,
    Shares,
    WaitQueueKey,
    keep_lane,
    lane_of,
    schedule,
)
from resay.engine.limits.shared import AdmissionLoop, SharedState
from resay.engine.limits.state import AccountError, ProviderState
from resay.engine.limits.tickets import EndpointRef, Estimate, Ticket, Wait
from resay.engine.limits.views import EndpointView, views_of

log = Logger(__name__)

_IDLE_POLL_S = 1  # for other workers' news, and for key files
_LONGEST_POLL_S = 0.5  # a settled estimate may free tokens sooner than was foretold
_SHORTEST_POLL_S = 0.003

_Reported = tuple[Ticket, TryReport, asyncio.Future[TryFeedback]]


@dataclass(frozen=True)
class Requeue:
    """A request cannot go on now, and is to be taken up again later, here or elsewhere."""

    to_back: bool = False  # whether it is to count as newly arrived


@dataclass(frozen=True)
class MoveToLane:
    """A request is to wait in a lane, where it blocks no other model's requests."""

    lane: int


@dataclass(frozen=True)
class Unavailable:
    """Every endpoint that could take a request is out, or the request's own try hung."""

    cause: AccountError | None = None  # if the provider refuses the account
    hung: bool = False


NotAdmitted = Requeue | MoveToLane | Unavailable


@dataclass(eq=False)
class AdmissionRequest:
    """A request that waits for admission."""

    line: WaitQueueKey
    rank: tuple[float, ...]
    preference: Sequence[str]
    estimate: Estimate
    may_leave: bool  # false once it has made a try that counts
    may_move: bool  # to a lane. False once it has made a try that may have cost something
    blocks_queue: bool  # whether it holds a place that other models' requests need
    has_fallback: bool  # whether a fallback can have it
    no_wait: bool
    turn: asyncio.Future[Ticket | NotAdmitted] = field(default_factory=asyncio.Future)


Held = Mapping[WaitQueueKey, tuple[Wait, Sequence[AdmissionRequest]]]


class ProviderHealth(NamedTuple):
    """How things stand for a provider as a whole, or for one of its models."""

    out: bool = False  # whether every endpoint is out
    paused: bool = False  # whether none of them is even being tried
    cause: AccountError | None = None


def health_of(
    state: ProviderState, now: float, targets: Sequence[EndpointRef], model: str | None = None
) -> ProviderHealth:
    breakers = [tickets.breakers(state, target, model) for target in targets]
    if not (targets and all(any(each.wait_s(now) for each in its) for its in breakers)):
        return ProviderHealth()
    paused = all(any(each.paused_until > now for each in its) for its in breakers)
    causes = (tickets.cause_at(state, target, model) for target in targets)
    return ProviderHealth(True, paused, next(filter(None, causes), None))


def in_an_outage(
    state: ProviderState,
    now: float,
    held: Held,
    targets: Mapping[str, EndpointRef],
    *,
    stopped: bool,
) -> Iterator[tuple[AdmissionRequest, NotAdmitted]]:
    """Give each request that should stop waiting for an outage to end, with its verdict.

    `stopped` says that the worker takes no more of this provider's requests.
    """
    for line, (wait, asks) in held.items():
        if wait.reason != "outage":
            continue
        allowed = [targets[name] for name in sorted(line.allowed)]
        cause = health_of(state, now, allowed, line.model).cause
        for ask in asks:
            if ask.has_fallback or (ask.no_wait and cause):
                yield ask, Unavailable(cause)
            elif stopped and ask.may_leave:
                yield ask, Requeue()


def blocking_by_team(
    held: Held, leaving: Mapping[AdmissionRequest, NotAdmitted]
) -> dict[str, list[AdmissionRequest]]:
    """By team and in order, the delayed requests that occupy places which other models need."""
    waiting = (asks for wait, asks in held.values() if wait.reason != "ceiling")
    found = [ask for asks in waiting for ask in asks if ask.blocks_queue and ask.may_move]
    by_team: dict[str, list[AdmissionRequest]] = {}
    for ask in sorted((ask for ask in found if ask not in leaving), key=lambda ask: ask.rank):
        by_team.setdefault(ask.line.team, []).append(ask)
    return by_team


class _Turn(NamedTuple):
    """What one pass over the shared state has decided."""

    state: ProviderState
    now: float
    feedback: list[TryFeedback]
    made: Schedule[AdmissionRequest]
    unpaced_starts: int
    leaving: dict[AdmissionRequest, NotAdmitted]
    crowded: dict[WaitQueueKey, tuple[int, float]]  # each such line's lane, and the best rank in it
    health: ProviderHealth


class Throttle:
    """Admits the tries for one provider, by the state that all workers share."""

    def __init__(
        self,
        name: str,
        keyring: Keyring,
        shared: SharedState[ProviderState],
        weights: Mapping[str, float],
    ) -> None:
        self.health = ProviderHealth()
        self.lanes_made = 0
        self.fallbacks_paused: Callable[[], bool] = lambda: True
        self.on_change: Callable[[], None] = lambda: None  # of `health` or `lanes_made`
        self.concurrency = sum(each.settings.concurrency for each in keyring.usable) or 1
        self.targets: dict[str, EndpointRef] = {}
        self._name = name
        self._keyring = keyring
        self._shared = shared
        self._slots = {each.name: each.settings.concurrency for each in keyring.usable}
        self._busy = dict.fromkeys(self._slots, 0)
        self._overdue: dict[int, tuple[str, str]] = {}
        self._lines: dict[WaitQueueKey, list[AdmissionRequest]] = {}
        self._reports: list[_Reported] = []
        self._crowded: dict[WaitQueueKey, tuple[int, float]] = {}
        self._ramp, self._recent = Ramp(), Recent()
        self._shares = Shares(weights)
        self._most_lanes = MOST_LANES + len(weights) - 1
        self._has_teams = len(weights) > 1
        self._loop = AdmissionLoop()
        self.wake = self._loop.wake
        self._keys_read_at = -math.inf
        self._read_keys()

    @property
    def stopped(self) -> bool:
        """Whether nothing can be done for its requests, which should stay in their queues."""
        return self.health.paused and self.fallbacks_paused()

    async def admit(self, ask: AdmissionRequest) -> Ticket | NotAdmitted:
        """Wait until a try may start, or is refused. A ticket holds a slot until `release`."""

        def abandon(verdict: Ticket | NotAdmitted | None) -> None:
            self._remove(ask)
            if isinstance(verdict, Ticket):
                self.release(verdict)

        bisect.insort(self._lines.setdefault(ask.line, []), ask, key=lambda each: each.rank)
        return await self._loop.wait_for(ask.turn, abandon)

    def report(self, ticket: Ticket, report: TryReport) -> asyncio.Future[TryFeedback]:
        """Tell all workers how a try went. The reply need not be awaited."""
        answered = report.verdict == "answered"
        self._recent.ended(ticket, self._shared.now(), answered=answered)
        self._reports.append((ticket, report, reply := asyncio.get_running_loop().create_future()))
        self.wake()
        return reply

    def release(self, ticket: Ticket) -> None:
        self._recent.ended(ticket, self._shared.now(), answered=False)
        self._busy[ticket.target.name] -= 1
        self._overdue.pop(id(ticket), None)
        self.wake()

    def note_overdue(self, ticket: Ticket) -> None:
        if id(ticket) not in self._overdue:
            self._overdue[id(ticket)] = (ticket.target.name, ticket.model)
            self.wake()

    def any_up(self, model: str, endpoints: Iterable[str]) -> bool:
        targets = [self.targets[name] for name in endpoints]
        state, now = self._shared.copy(), self._shared.now()
        model = WaitQueueKey.of(model, ()).model
        return bool(targets) and not health_of(state, now, targets, model).out

    def lane_for(self, model: str, team: str, priority: int) -> int | None:
        """The lane to which a new request would be set aside, if that is known already."""
        if not self._crowded:
            return None
        lane, best = self._crowded.get(WaitQueueKey.of(model, self.targets, team), (None, 0))
        return lane if -priority >= best else None

    def views(self) -> list[EndpointView]:
        return views_of(self._shared.copy(), self._shared.now(), self._name, self.targets)

    async def run(self) -> None:
        await self._loop.run(self._take_turn)

    async def _take_turn(self) -> float:
        self._read_keys()
        reports, self._reports = self._reports, []
        turn = await self._shared.change(partial(self._decide, reports))
        self._carry_out(reports, turn)
        return self._rest_s(turn)

    def _read_keys(self) -> None:
        if abs((now := self._shared.now()) - self._keys_read_at) < _IDLE_POLL_S / 2:
            return
        self._keys_read_at = now
        self._keyring.reload()
        for name, _, settings in self._keyring.usable:
            limits = (settings.requests_per_minute, settings.tokens_per_minute)
            self.targets[name] = EndpointRef(name, self._keyring.secrets[name].fingerprint, *limits)

    def _decide(self, reports: list[_Reported], state: ProviderState, now: float) -> _Turn:
        """Decide one turn. This may run several times, so it changes nothing but `state`."""
        state.lanes_made = max(state.lanes_made, self.lanes_made)
        feedback = [
            settle(state, now, ticket, report, self._recent.lately(ticket.model, now))
            for ticket, report, _ in reports
        ]
        allowed = self._ramp.room(now)
        overdue = list(self._overdue.values())
        room = Room(dict(self._busy), self._slots, allowed, self._shares, overdue)
        made = schedule(state, now, self._lines, self.targets, room)
        health = health_of(state, now, list(self.targets.values()))
        gone, crowded = self._make_room(state, now, made.held, health)
        return _Turn(state, now, feedback, made, int(allowed - room.unpaced), gone, crowded, health)

    def _make_room(
        self, state: ProviderState, now: float, held: Held, health: ProviderHealth
    ) -> tuple[dict[AdmissionRequest, NotAdmitted], dict[WaitQueueKey, tuple[int, float]]]:
        if not held:
            return {}, {}
        shut = health.out and self.fallbacks_paused()
        stopped = shut and health.paused
        gone = dict(in_an_outage(state, now, held, self.targets, stopped=stopped))
        waiting = {} if shut else blocking_by_team(held, gone)
        # A worker holds twice its concurrency, so these leave enough places to fill every slot.
        may_stay = self.concurrency // 2
        for of_team in waiting.values():
            for ask in of_team[may_stay:]:
                gone[ask] = MoveToLane(lane_of(state, now, ask.line, self._most_lanes))
        crowded = {
            line: (lane, asks[0].rank[0])
            for line, (wait, asks) in held.items()
            if (lane := keep_lane(state, now, line))
            and wait.reason == "pace"
            and len(waiting.get(line.team, ())) >= may_stay
        }
        return gone, crowded

    def _carry_out(self, reports: list[_Reported], turn: _Turn) -> None:
        self._crowded = turn.crowded
        self._ramp.take(turn.unpaced_starts)
        self._note(turn.health, turn.state.lanes_made)
        for (_, _, reply), feedback in zip(reports, turn.feedback, strict=True):
            if not reply.done():
                reply.set_result(feedback)
        for ask, ticket in turn.made.granted:
            if self._remove(ask):
                self._busy[ticket.target.name] += 1
                self._recent.began(ticket)
                ask.turn.set_result(ticket)
        for ask, why in turn.leaving.items():
            if self._remove(ask):
                ask.turn.set_result(why)
        if self._has_teams and turn.made.granted:
            self._charge_shares(turn.made)

    def _charge_shares(self, made: Schedule[AdmissionRequest]) -> None:
        own = {line for line, (wait, _) in made.held.items() if wait.reason != "ceiling"}
        waiting = {Demand(line.team, line.model if line in own else None) for line in self._lines}
        self._shares.charge([Demand(a.line.team, a.line.model) for a, _ in made.granted], waiting)

    def _remove(self, ask: AdmissionRequest) -> bool:
        """Take a request out of its line, and say whether it was still waiting."""
        with suppress(KeyError, ValueError):
            self._lines[ask.line].remove(ask)
            if not self._lines[ask.line]:
                del self._lines[ask.line]
        return not ask.turn.done()

    def _note(self, health: ProviderHealth, lanes_made: int) -> None:
        if health.paused and not self.health.paused:
            cause = health.cause.fault if health.cause else "failing"
            log.warning("provider paused", provider=self._name, cause=cause)
        if (health, lanes_made) != (self.health, self.lanes_made):
            self.health, self.lanes_made = health, max(lanes_made, self.lanes_made)
            self.on_change()

    def _rest_s(self, turn: _Turn) -> float:
        if not (self._lines or turn.health.out):
            return _IDLE_POLL_S
        waits = [wait.seconds for wait, _ in turn.made.held.values()]
        for target in self.targets.values():
            waits += filter(
                None, (b.wait_s(turn.now) for b in tickets.breakers(turn.state, target))
            )
        soonest = min([*waits, self._ramp.wait_s(turn.now), _LONGEST_POLL_S])
        return max(soonest - (self._shared.now() - turn.now), _SHORTEST_POLL_S)
