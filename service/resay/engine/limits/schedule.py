"""Which of a worker's waiting requests go next, by team and rank, and to which endpoint.

Every worker has some of each busy team's requests at hand, so what is fair in each is fair in all.
"""

import heapq
import math
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from resay.core.settings import OTHERS
from resay.engine.limits import tickets
from resay.engine.limits.state import Lane, ProviderState
from resay.engine.limits.tickets import EndpointRef, Estimate, Ticket, Wait

_MOST_LEAD = 8  # strides

MOST_LANES = 8  # and one more for each team that the settings name
_WORTH_A_WARM_CACHE_S = 2  # the longest wait for which a conversation stays at its endpoint
_SLACK = 4  # calls in flight by which a preferred endpoint may be ahead of the least busy
_LANE_RENEWAL_S = 20
_LONGEST_MODEL = 100


class Demand(NamedTuple):
    """A team, with the model that it waits for if only that model is held up."""

    team: str
    model: str | None  # None for one that waits for what all models use, such as a free slot


class Shares:
    """Keeps each team's turns in proportion to its share."""

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        self._strides = {team: 1 / weight for team, weight in (weights or {}).items()}
        self._leads: dict[str, float] = {}

    def lead_of(self, team: str) -> float:
        return self._leads.get(team, 0)

    def stride_of(self, team: str) -> float:
        return self._strides.get(team, 1)

    def charge(self, begun: Collection[Demand], waiting: Collection[Demand]) -> None:
        """A call counts only if another team waits for what it took. Idle teams save nothing up."""
        for team, model in begun:
            if any(each.team != team and each.model in (None, model) for each in waiting):
                self._leads[team] = self.lead_of(team) + self.stride_of(team)
        least = min((self.lead_of(each.team) for each in (*begun, *waiting)), default=0)
        self._leads = {
            team: min(lead - least, _MOST_LEAD * self.stride_of(team))
            for team, lead in self._leads.items()
            if lead > least
        }


class WaitQueueKey(NamedTuple):
    """Requests that wait for the same thing. None of them passes another."""

    model: str
    allowed: frozenset[str]  # endpoints
    home: str | None = None  # where the conversation has been so far
    failed: frozenset[str] = frozenset()  # are tried again only if all others are out
    team: str = OTHERS

    @classmethod
    def of(cls, model: str, allowed: Iterable[str], team: str = OTHERS) -> "WaitQueueKey":
        """Make a key. A long model name is shortened, since it goes into the shared state."""
        if len(model) > _LONGEST_MODEL:
            model = f"{model[: _LONGEST_MODEL - 9]}~{zlib.crc32(model.encode()):08x}"
        return cls(model, frozenset(allowed), team=team)

    @property
    def lane_name(self) -> str:
        name = " ".join([*sorted(self.allowed), self.model])
        return name if self.team == OTHERS else f"{self.team!r} {name}"


class Waiter(Protocol):
    """What the schedule needs to know of a waiting request."""

    @property
    def rank(self) -> tuple[float, ...]:
        """The lowest goes first. No two are equal."""

    @property
    def preference(self) -> Sequence[str]:
        """The allowed endpoints, in order."""

    @property
    def estimate(self) -> Estimate: ...


_W = TypeVar("_W", bound=Waiter)


@dataclass
class Room:
    """One worker's own bounds on the tries that it starts."""

    busy: dict[str, int]  # tries under way at each endpoint
    slots: Mapping[str, int]
    unpaced: float = math.inf  # starts that are left for models of which nothing is known
    shares: Shares = field(default_factory=Shares)
    # Of the busy ones, those that have long been silent, by endpoint and model.
    overdue: Sequence[tuple[str, str]] = ()

    def has_slot(self, endpoint: str, model: str) -> bool:
        """One model's overdue tries keep no other model waiting."""
        others = sum(at == endpoint and of != model for at, of in self.overdue)
        return self.busy[endpoint] - others < self.slots[endpoint]


@dataclass
class Schedule(Generic[_W]):
    """The requests that may start now, and those that must wait."""

    granted: list[tuple[_W, Ticket]] = field(default_factory=list)
    # For each line that a limit or an outage holds up: the wait, and who is left in it.
    held: dict[WaitQueueKey, tuple[Wait, Sequence[_W]]] = field(default_factory=dict)


def schedule(
    state: ProviderState,
    now: float,
    lines: Mapping[WaitQueueKey, Sequence[_W]],
    targets: Mapping[str, EndpointRef],
    room: Room,
) -> Schedule[_W]:
    """Grant tickets from lines that are sorted by rank. A line that must wait holds up no other."""
    made: Schedule[_W] = Schedule()
    heads: dict[str, list[tuple[tuple[float, ...], int, WaitQueueKey]]] = {}  # a heap for each team
    for line, waiters in lines.items():
        heapq.heappush(heads.setdefault(line.team, []), (waiters[0].rank, 0, line))
    leads = {team: room.shares.lead_of(team) for team in heads}
    while heads:
        team = min(heads, key=lambda team: (leads[team], heads[team][0][0]))
        _, place, line = heapq.heappop(heads[team])
        waiters = lines[line]
        choice = _choose(state, now, line, waiter := waiters[place], targets, room)
        if isinstance(choice, Wait):
            made.held[line] = (choice, waiters[place:])
        elif choice:
            room.busy[choice.name] += 1
            room.unpaced -= _is_unpaced(state, choice.name, line.model)
            ticket = tickets.take(state, now, choice, line.model, waiter.estimate)
            made.granted.append((waiter, ticket))
            leads[team] += room.shares.stride_of(team)
            if place + 1 < len(waiters):
                heapq.heappush(heads[team], (waiters[place + 1].rank, place + 1, line))
        if not heads[team]:
            del heads[team]
    return made


def _choose(
    state: ProviderState,
    now: float,
    line: WaitQueueKey,
    waiter: Waiter,
    targets: Mapping[str, EndpointRef],
    room: Room,
) -> EndpointRef | Wait | None:
    """Choose an endpoint or a wait. None means that only this worker's bounds are in the way."""
    waits = {
        name: tickets.wait_at(
            state, now, targets[name], line.model, waiter.estimate, again=name in line.failed
        )
        for name in waiter.preference
    }
    candidates = _candidates(line, waits)
    ready = [
        name
        for name in candidates
        if not waits[name]
        and room.has_slot(name, line.model)
        and (room.unpaced >= 1 or not _is_unpaced(state, name, line.model))
    ]
    if ready:
        least = min(room.busy[name] for name in ready)
        return targets[next(name for name in ready if room.busy[name] <= least + _SLACK)]
    stuck = any((name, line.model) in room.overdue for name in candidates)
    wait = min(filter(None, map(waits.get, candidates or waits)), default=None)
    return wait or (Wait(math.inf, "pace") if stuck else None)


def _candidates(line: WaitQueueKey, waits: Mapping[str, Wait | None]) -> list[str]:
    up = [name for name, wait in waits.items() if not (wait and wait.reason == "outage")]
    candidates = [name for name in up if name not in line.failed] or up
    if line.home and line.home in candidates:
        wait = waits[line.home]
        if not wait or wait.seconds <= _WORTH_A_WARM_CACHE_S:
            return [line.home]
    return candidates


def _is_unpaced(state: ProviderState, endpoint: str, model: str) -> bool:
    pace = state.pace(endpoint, model)
    return not (pace and (pace.stated or pace.found))


def lane_of(state: ProviderState, now: float, line: WaitQueueKey, most: int = MOST_LANES) -> int:
    """The lane for a line's backlog. Lines share one only when all are in use."""
    if (lane := state.lanes.get(line.lane_name)) is None:
        taken = {each.number for each in state.lanes.values()}
        if len(taken) >= most:
            return zlib.crc32(line.lane_name.encode()) % most + 1
        free = min(set(range(1, most + 1)) - taken)
        lane = state.lanes[line.lane_name] = Lane(free, now)
        state.lanes_made = max(state.lanes_made, free)
    return lane.number


def keep_lane(state: ProviderState, now: float, line: WaitQueueKey) -> int | None:
    """The lane that a line has already, which it keeps while it is held up."""
    if (lane := state.lanes.get(line.lane_name)) and now - lane.used_at > _LANE_RENEWAL_S:
        lane.used_at = now
    return lane.number if lane else None
