"""What the end of a try teaches: of its endpoint's health, and of its model's limits."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from resay.backends.providers.allowances import Allowance
from resay.engine.limits import tickets
from resay.engine.limits.header_bucket import HeaderBucket
from resay.engine.limits.probed_rate import ProbedRate
from resay.engine.limits.state import (
    AccountError,
    Breaker,
    Pace,
    ProviderState,
    RefusedKey,
    refusal_name,
)
from resay.engine.limits.tickets import Ticket, Tokens

OUTAGE_FROM = 8  # failures in a row
FIRST_FEW = 3  # requests that are given a refused account's error, before the rest wait

# `rejected` is about the request alone, `limited` is a 429, and `refused` is about the account.
# `failing` may be about the model alone, and `unreachable` cannot be.
Verdict = Literal["answered", "rejected", "limited", "refused", "failing", "unreachable", "unknown"]

_SLICE_S = 0.1
_FIRST_SLICE = 8
_PEAK_KEPT_S = 60
_LEAST_GUESS = 20  # calls a second. One that is too high is corrected after a few 429s
_MOST_MODELS = 256
_TAKEN_AFTER_S = 1  # a 429 comes sooner than this


class TryReport(NamedTuple):
    """How a try ended."""

    verdict: Verdict
    used: Tokens | None  # None if it is not known
    allowances: dict[str, Allowance]
    pause_s: float = 0
    cause: AccountError | None = None
    repeated: bool = False  # whether its request has failed so often that it may be at fault
    hung_s: float = 0
    pause_is_rounded: bool = False  # if so, it pauses no other request once calls are paced


class RecentTraffic(NamedTuple):
    """What one worker has seen of a model. It is shared only once there is a limit to learn."""

    calls_per_second: float = 0
    answered_at: float = 0


class TryFeedback(NamedTuple):
    """How things stand for the request whose try has ended."""

    answered_ago_s: float  # since any worker had an answer from its model
    among_first_few: bool  # of those that a refused account has failed


def settle(
    state: ProviderState, now: float, ticket: Ticket, report: TryReport, lately: RecentTraffic
) -> TryFeedback:
    target, endpoint = ticket.target, state.endpoint(ticket.target.name)
    if report.used is not None:
        tickets.use_ceiling(state, now, target, 0, sum(report.used) - ticket.tokens)
    endpoint.breaker = _health_after(endpoint.breaker, now, report._replace(pause_s=0))
    if report.verdict != "unknown":
        endpoint.unreachable = report.verdict == "unreachable"
    refusal = _note_account(state, now, ticket, report)
    pace = state.pace(target.name, ticket.model)
    if not pace and (report.verdict in ("limited", "failing") or report.allowances):
        pace = state.new_pace(target.name, ticket.model, now)
    if pace:
        if not endpoint.unreachable:
            pace.breaker = _health_after(pace.breaker, now, report)
        _learn(pace, now, ticket, report, lately)
    answers = (each.answered_at for each in state.paces.values() if each.model == ticket.model)
    first_few = refusal is not None and refusal.breaker.failures <= FIRST_FEW
    return TryFeedback(now - max([lately.answered_at, *answers]), first_few)


def _health_after(breaker: Breaker | None, now: float, report: TryReport) -> Breaker | None:
    if report.verdict in ("failing", "unreachable"):
        weight = OUTAGE_FROM // 2 if report.hung_s else int(not report.repeated)
        breaker = breaker or Breaker(OUTAGE_FROM)
        breaker.fail(now, report.pause_s, weight, report.hung_s)
    elif breaker and report.verdict != "unknown":
        still = Breaker(OUTAGE_FROM, paused_until=breaker.paused_until)
        return still if still.paused_until > now else None
    return breaker


def _note_account(
    state: ProviderState, now: float, ticket: Ticket, report: TryReport
) -> RefusedKey | None:
    refusals = state.endpoint(ticket.target.name).refusals
    if report.cause:
        model = ticket.model if report.cause.one_model else None
        new = RefusedKey(report.cause, now, Breaker(FIRST_FEW), model=model)
        refusal = refusals.setdefault(refusal_name(ticket.target.key, model), new)
        refusal.cause, refusal.superseded = report.cause, False
        refusal.breaker.fail(now)
        return refusal
    own = tickets.refusals(state, ticket.target, ticket.model)
    for refusal in own:
        refusal.breaker.trial_until = 0
    if report.verdict == "answered":
        # A long call may have begun while the key was still good.
        for name in [name for name, each in refusals.items() if ticket.at >= each.since]:
            if any(refusals[name] is each for each in own):
                del refusals[name]
            elif refusals[name].model in (None, ticket.model):
                refusals[name].superseded = True
    return None


def _learn(
    pace: Pace, now: float, ticket: Ticket, report: TryReport, lately: RecentTraffic
) -> None:
    pace.used_at, pace.answered_at = now, max(pace.answered_at, lately.answered_at)
    was_news = [_note_stated(pace, kind, now, ticket, report) for kind in report.allowances]
    if report.verdict != "limited":
        return
    is_rounded = pace.found is not None and report.pause_is_rounded
    pace.paused_until = max(pace.paused_until, now + (0 if is_rounded else report.pause_s))
    if pace.found:
        pace.found.refuse(now, ticket.at)
    elif not any(was_news):
        pace.found = _first_guess(pace, now, ticket, lately)


def _note_stated(pace: Pace, kind: str, now: float, ticket: Ticket, report: TryReport) -> bool:
    """Gives whether this limit is one that was not known when the call was admitted."""
    stated, charge = report.allowances[kind], ticket.charges.get(kind)
    bucket = pace.stated.get(kind)
    if bucket is None or bucket.per_minute != stated.per_minute:
        bucket, charge = HeaderBucket.of(stated, now), None
        pace.stated[kind] = bucket
    estimate, counted = tickets.reserved(kind, ticket.estimate), report.verdict == "answered"
    told = report.used
    used = (estimate if told is None else tickets.count_of(kind, lambda: told)) if counted else 0
    if stated.remaining is None or kind == "output_tokens":
        bucket.add(now, (charge.amount if charge else 0) - used)
    if stated.remaining is None:
        return charge is None
    bucket.note_room(stated.remaining, estimate * counted, used)
    if charge and ticket.at >= bucket.corrected_at:
        bucket.correct(now, stated.remaining, charge, counted=counted)
    elif not charge or not counted:
        bucket.lower_to(now, stated.remaining + (now - ticket.at) * bucket.per_second)
    return charge is None and stated.remaining < max(estimate, 1)


def _first_guess(pace: Pace, now: float, ticket: Ticket, lately: RecentTraffic) -> ProbedRate:
    rates = [
        bucket.per_second / max(tickets.reserved(kind, ticket.estimate) * bucket.scale, 1)
        for kind, bucket in pace.stated.items()
    ]
    rate = min(rates, default=max(lately.calls_per_second, _LEAST_GUESS))
    return ProbedRate.starting(now, rate, now - ticket.at, guessed=not rates)


class Ramp:
    """Slow start: each tenth of a second may have twice the calls of the busiest in a minute.

    A provider with a low limit then refuses a few calls, and not the whole of a first burst.
    """

    def __init__(self) -> None:
        self._slice_ends = self._peak_at = -math.inf
        self._started = self._peak = 0

    def room(self, now: float) -> int:
        if not 0 < self._slice_ends - now < 2 * _SLICE_S:  # the store's clock can also step back
            if self._started >= self._peak / 2:
                self._peak, self._peak_at = max(self._peak, self._started), self._slice_ends
            if now - self._peak_at > _PEAK_KEPT_S:
                self._peak = 0
            self._slice_ends, self._started = now + _SLICE_S, 0
        return max(2 * self._peak, _FIRST_SLICE) - self._started

    def take(self, calls: int) -> None:
        self._started += calls

    def wait_s(self, now: float) -> float:
        return math.inf if self.room(now) > 0 else self._slice_ends - now


@dataclass
class _Model:
    """One model's recent traffic."""

    calls: float = 0  # it decays to 1/e in a second, and so is about the calls a second
    called_at: float = 0
    answered_at: float = 0
    under_way: dict[int, float] = field(default_factory=dict)  # when each began, oldest first


class Recent:
    """The calls and answers of the models that were used last."""

    def __init__(self) -> None:
        self._models: OrderedDict[str, _Model] = OrderedDict()

    def began(self, ticket: Ticket) -> None:
        seen = self._of(ticket.model)
        seen.calls = seen.calls * math.exp(min(seen.called_at - ticket.at, 0)) + 1
        seen.called_at = seen.under_way[id(ticket)] = ticket.at

    def ended(self, ticket: Ticket, now: float, *, answered: bool) -> None:
        seen = self._of(ticket.model)
        seen.under_way.pop(id(ticket), None)
        if answered:
            seen.answered_at = now

    def lately(self, model: str, now: float) -> RecentTraffic:
        """A call that has been under way for a while is as good as answered."""
        seen = self._of(model)
        oldest = next(iter(seen.under_way.values()), now)
        return RecentTraffic(seen.calls, now if now - oldest > _TAKEN_AFTER_S else seen.answered_at)

    def _of(self, model: str) -> _Model:
        if model not in self._models:
            self._models[model] = _Model()
            if len(self._models) > _MOST_MODELS:
                self._models.popitem(last=False)
        self._models.move_to_end(model)
        return self._models[model]
