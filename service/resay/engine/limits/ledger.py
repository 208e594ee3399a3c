"""A team's budget and rate limits, or a job's cost cap. All workers share them.

A call reserves the most that it can cost, and is settled at what it did cost. One is admitted while
spending and reservations together are below the budget, so only the last can pass it. A call whose
end nobody knows counts as spent, at what it was likely to cost. Times are on the store's clock.

Format 1: MessagePack with named fields. A field that is added needs a default.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from resay.core.settings import Namespace
from resay.engine.limits.shared import Damaged, Format
from resay.engine.limits.state import ahead_s, due_after

_MOST_MODELS = 64
_FORGETTING = 0.99  # of a model's dearest call, with each call after it
_WORKER_KEPT_S = 3600
_HOLD_S = 3 * 86400
_ROUNDING = 1e-9  # dollars

_K = TypeVar("_K")


class WorkerEntry(Struct, omit_defaults=True):
    """One worker's spending and reservations."""

    counted: float = 0  # of all that it has ever spent, so that a repeated write adds nothing
    reserved: float = 0  # what its calls are likely to cost
    most: float = 0  # what they can cost
    probing: list[str] = field(default_factory=list)  # models whose first call it is making
    until: float = 0  # its reservations count as spent from then, unless it renews them


class Hold(Struct):
    """What is reserved for one batch at a provider."""

    likely: float
    most: float
    until: float  # it counts as spent from then


class Ledger(Struct, omit_defaults=True):
    """What a team or a job has spent and reserved."""

    ends_at: float = 0  # of the day or the month
    spent: float = 0
    workers: dict[str, WorkerEntry] = field(default_factory=dict)
    dearest: dict[str, float | None] = field(default_factory=dict)  # None if it had no price
    # GCRA: the theoretical arrival time of each limit.
    requests_due: float = 0
    tokens_due: float = 0
    holds: dict[str, Hold] = field(default_factory=dict)  # by the batch's id

    def total(self, now: float) -> float:
        """What is spent, with the calls of workers that have gone silent."""
        return self.spent + sum(
            each.reserved for each in self.workers.values() if each.until <= now
        )


class Need(NamedTuple):
    """What a call is expected to use."""

    model: str  # with its provider
    tokens: int
    price: float | None  # of those tokens, if it is known
    most: float = 0  # the price at worst


class Reservation(NamedTuple):
    """The part of a budget that is held for one call."""

    need: Need
    dollars: float  # what it is likely to cost
    is_probe: bool  # whether it is its model's first call, which goes alone

    @property
    def most(self) -> float:
        return max(self.dollars, self.need.most)


class Settlement(NamedTuple):
    """What a call turned out to use."""

    reservation: Reservation
    tried: bool
    tokens: int | None = None  # None if it is not known, here and for the dollars
    dollars: float | None = None
    answered: bool = False
    billed_tries: int = 0  # that gave no answer, and may have been paid for

    @property
    def charge(self) -> float:
        """What is not known is taken to be what was reserved."""
        reserved = self.reservation.dollars
        answer = reserved if self.dollars is None else self.dollars
        return answer * self.answered + reserved * self.billed_tries


Denial = Literal["over_budget", "unknown_price"]


def name_of(team: str) -> str:
    """Name a team's ledger in the store. The space keeps it apart from any provider's name."""
    return f"quota {team}"


def name_of_job(job_id: str) -> str:
    return f"job {job_id}"


def damage_text(whose: str) -> str:
    return f"The stored record of what {whose} has spent is damaged. Restore it, or remove it"


def period_end(period: str, now: float) -> float:
    today = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        return (today + timedelta(days=1)).timestamp()
    return (today.replace(day=1) + timedelta(days=32)).replace(day=1).timestamp()


def begin_period(ledger: Ledger, rules: Namespace, now: float) -> None:
    if ledger.ends_at != (ends_at := period_end(rules.budget_period, now)):
        # A change of `budget_period` keeps what was spent.
        if now >= ledger.ends_at:
            ledger.spent = 0
            for each in ledger.workers.values():
                each.reserved *= each.until > ledger.ends_at
        ledger.ends_at = ends_at


def settle(ledger: Ledger, rules: Namespace, now: float, outcome: Settlement) -> None:
    """Record a call's tokens and its model's price. Its worker adds the dollars, as one sum."""
    need = outcome.reservation.need
    if not outcome.tried:
        _use_rate(ledger, rules, now, -1, -_reserved_tokens(rules, need))
    elif outcome.tokens is not None:
        _use_rate(ledger, rules, now, 0, outcome.tokens - _reserved_tokens(rules, need))
    if outcome.answered and rules.budget_usd is not None:
        before = ledger.dearest.pop(need.model, None)
        cost = need.price if outcome.dollars is None else outcome.dollars
        ledger.dearest[need.model] = (
            before if cost is None else max(cost, (before or 0) * _FORGETTING)
        )
        ledger.dearest = dict(list(ledger.dearest.items())[-_MOST_MODELS:])


def admit(
    ledger: Ledger,
    rules: Namespace,
    now: float,
    waiting: Mapping[_K, Need],
    held: Sequence[Reservation],
    others: Sequence[WorkerEntry],
    lost_before: float,
) -> dict[_K, Reservation | Denial]:
    """Reserve for the waiting calls in order, or deny them. Those left out go on waiting.

    `held` are this worker's reservations.
    The `others` whose reservations ended by `lost_before` are taken to have died.
    """
    live = [each for each in others if each.until > lost_before]
    lost = sum(each.reserved for each in others if each.until <= lost_before)
    reserved = sum(max(each.reserved, each.most) for each in live) + sum(e.most for e in held)
    reserved += sum(each.most for each in ledger.holds.values())
    probing = {model for each in live for model in each.probing}
    probing |= {each.need.model for each in held if each.is_probe}
    decided: dict[_K, Reservation | Denial] = {}
    for who, need in waiting.items():
        if denial := _denial(ledger, rules, need, lost):
            decided[who] = denial
        elif rate_wait_s(ledger, now) or not _has_room(ledger, rules, lost + reserved):
            break
        elif not ((made := _reservation(ledger, rules, need)).is_probe and need.model in probing):
            decided[who] = made
            reserved += made.most
            if made.is_probe:
                probing.add(need.model)
            _use_rate(ledger, rules, now, 1, _reserved_tokens(rules, need))
    return decided


def hold(
    ledger: Ledger,
    budget: float,
    part: float,
    now: float,
    id: str,
    costs: Sequence[tuple[float, float]],
) -> int | None:
    """Reserve for the first lines of a batch, from a `part` of the room, and give their number.

    It is 0 while others have reserved all the room, and None if the budget is spent.
    """
    ledger.holds.pop(id, None)
    if (room := budget - ledger.total(now) - _ROUNDING) <= 0:
        return None
    room -= sum(max(e.reserved, e.most) for e in ledger.workers.values() if e.until > now)
    room -= sum(each.most for each in ledger.holds.values())
    made, count = Hold(0, 0, now + _HOLD_S), 0
    while count < len(costs) and made.most < room * part:
        likely, most = costs[count]
        made.likely += likely
        made.most += most
        count += 1
    if count:
        ledger.holds[id] = made
    return count


def rate_wait_s(ledger: Ledger, now: float) -> float:
    return max(ahead_s(now, ledger.requests_due, ledger.tokens_due), 0)


def _denial(ledger: Ledger, rules: Namespace, need: Need, lost: float) -> Denial | None:
    if rules.budget_usd is None:
        return None
    if not _has_room(ledger, rules, lost):
        return "over_budget"
    unpriced = need.price is None and ledger.dearest.get(need.model, 0) is None
    return "unknown_price" if unpriced else None


def _has_room(ledger: Ledger, rules: Namespace, reserved: float) -> bool:
    return rules.budget_usd is None or ledger.spent + reserved < rules.budget_usd - _ROUNDING


def _reservation(ledger: Ledger, rules: Namespace, need: Need) -> Reservation:
    if rules.budget_usd is None:
        return Reservation(need, 0, is_probe=False)
    dearest = ledger.dearest.get(need.model)
    return Reservation(need, max(need.price or 0, dearest or 0), is_probe=dearest is None)


def _reserved_tokens(rules: Namespace, need: Need) -> int:
    return min(need.tokens, rules.tokens_per_minute or 0)


def _use_rate(ledger: Ledger, rules: Namespace, now: float, requests: int, tokens: int) -> None:
    ledger.requests_due = due_after(ledger.requests_due, now, requests, rules.requests_per_minute)
    ledger.tokens_due = due_after(ledger.tokens_due, now, tokens, rules.tokens_per_minute)


def unpack(packed: bytes, now: float) -> Ledger:
    """Decode a ledger, or raise Damaged: an empty one would give a team its whole budget again."""
    try:
        ledger = msgspec.msgpack.decode(packed, type=Ledger) if packed else Ledger()
    except (msgspec.DecodeError, UnicodeError):
        raise Damaged from None
    recent = now - _WORKER_KEPT_S
    ledger.spent = ledger.total(recent)
    ledger.workers = {name: each for name, each in ledger.workers.items() if each.until > recent}
    for id in [id for id, each in ledger.holds.items() if each.until <= now]:
        ledger.spent += ledger.holds.pop(id).likely
    return ledger


FORMAT = Format(msgspec.msgpack.encode, unpack, 40 * 86400)
