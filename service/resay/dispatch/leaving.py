"""Which of the requests that are held up should stop waiting in this worker. No I/O."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from resay.core.tasks import Interrupted
from resay.limits import tickets
from resay.limits.schedule import Line, lane_of
from resay.limits.state import Cause, State
from resay.limits.tickets import Estimate, Target, Ticket, Wait


class Unavailable(Interrupted):
    """Every endpoint that may have a request is out. `cause` is set if an account is refused."""

    def __init__(self, cause: Cause | None, *, hung: bool = False) -> None:
        self.cause = cause
        self.hung = hung  # whether its own try was given up


class SetAside(Interrupted):
    """A request is to wait in a lane, where it is in the way of no other model's."""

    def __init__(self, lane: int) -> None:
        self.lane = lane


@dataclass(eq=False)
class Ask:
    """A request that waits for admission."""

    line: Line
    rank: tuple[float, ...]
    preference: Sequence[str]
    estimate: Estimate
    may_leave: bool  # false once it has made a try that counts
    may_move: bool  # to a lane. False once it has made a try that may have cost something
    in_the_way: bool  # whether it holds a place that other models' requests need
    has_way_out: bool  # whether a fallback can have it
    impatient: bool
    turn: asyncio.Future[Ticket] = field(default_factory=asyncio.Future)


Held = Mapping[Line, tuple[Wait, Sequence[Ask]]]


class Outlook(NamedTuple):
    """How things stand for a provider as a whole, or for one of its models."""

    out: bool = False  # whether every endpoint is out
    paused: bool = False  # whether none of them is even being tried
    cause: Cause | None = None


def outlook_of(
    state: State, now: float, targets: Sequence[Target], model: str | None = None
) -> Outlook:
    breakers = [tickets.breakers(state, target, model) for target in targets]
    if not (targets and all(any(each.wait_s(now) for each in its) for its in breakers)):
        return Outlook()
    paused = all(any(each.paused_until > now for each in its) for its in breakers)
    causes = (tickets.cause_at(state, target, model) for target in targets)
    return Outlook(True, paused, next(filter(None, causes), None))


def in_an_outage(
    state: State, now: float, held: Held, targets: Mapping[str, Target], *, stopped: bool
) -> Iterator[tuple[Ask, Interrupted]]:
    """`stopped` says that the worker takes no more of this provider's requests."""
    for line, (wait, asks) in held.items():
        if wait.reason != "outage":
            continue
        allowed = [targets[name] for name in sorted(line.allowed)]
        cause = outlook_of(state, now, allowed, line.model).cause
        for ask in asks:
            if ask.has_way_out or (ask.impatient and cause):
                yield ask, Unavailable(cause)
            elif stopped and ask.may_leave:
                yield ask, Interrupted()


def in_the_way(held: Held, leaving: Mapping[Ask, Interrupted]) -> dict[str, list[Ask]]:
    """Each team's that wait for something that other requests need not wait for, in order."""
    waiting = (asks for wait, asks in held.values() if wait.reason != "ceiling")
    found = [ask for asks in waiting for ask in asks if ask.in_the_way and ask.may_move]
    by_team: dict[str, list[Ask]] = {}
    for ask in sorted((ask for ask in found if ask not in leaving), key=lambda ask: ask.rank):
        by_team.setdefault(ask.line.team, []).append(ask)
    return by_team


def set_aside(state: State, now: float, asks: Sequence[Ask], lanes: int) -> dict[Ask, Interrupted]:
    return {ask: SetAside(lane_of(state, now, ask.line, lanes)) for ask in asks}
