"""Finds a provider's rate from its 429s alone, and keeps probing for more.

Time is cut into rounds of about a second of calling. While a provider refuses calls, those that it
takes show its limit, so the next round goes a little faster than those did. Each round with no 429
speeds up by more than the last. A call counts as taken until it is refused, so slow answers do not
slow the search.

A provider that is short of capacity refuses a share of calls at any rate, and slowing down would
then never end. So when less is taken round after round, the rate climbs for as long as more is.
"""

from typing import Self

from msgspec import Struct

_ROUND_S = 1
_ENOUGH_REFUSED, _SHORTEST_ROUND_S = 8, 0.2  # to end a round early
_IDLE_GAP_S = 0.1  # of a longer gap between calls, only this counts as calling
_ABOVE = 1.02
_STEP = 0.5  # calls a second
_FIRST_GROWTH = 0.02
_CLIMB, _WORTH_CLIMBING = 1.6, 1.25
_FALLS_BEFORE_CLIMB = 3
_REAL_WAIT_S = 0.2  # a 429 that asks for more is about a limit, and is not chance
_SLOWEST = 0.5
_BURST_S = 0.05
_TRUSTED_ROUNDS = 30
_KEPT_S = 60


class ProbedRate(Struct, omit_defaults=True):
    """A rate of calls that is found from 429s."""

    per_second: float
    due: float  # GCRA's theoretical arrival time
    needed_at: float  # when it last held a call back, or one was refused
    cut_at: float  # the 429s of calls from before this have been acted on
    sent_at: float
    climbing: bool
    clean_rounds: int = 0
    falls: int = 0  # rounds in a row in which less was taken
    last_taken: float = 0  # calls a second
    best_taken: float = 0  # lately. A window that is used up refuses all, and then takes this again
    # The present round.
    sent: int = 0
    refused: int = 0
    busy_s: float = 0

    @classmethod
    def starting(cls, now: float, per_second: float, *, guessed: bool) -> Self:
        """A `guessed` rate may be far too low, so it begins by climbing."""
        per_second = max(per_second, _SLOWEST)
        return cls(per_second, now + 1 / per_second, now, now, now, guessed)

    def is_unneeded(self, now: float) -> bool:
        return now - self.needed_at > _KEPT_S

    def wait_s(self, now: float) -> float:
        return max(self.due - _BURST_S - now, 0)

    def take(self, now: float, stated_per_second: float) -> None:
        """`stated_per_second` is passed only after a long time without a 429."""
        self.busy_s += min(max(now - self.sent_at, 0), 1 / self.per_second + _IDLE_GAP_S)
        if self.busy_s >= _ROUND_S:
            self._end_round(now)
        if self.clean_rounds < _TRUSTED_ROUNDS:
            self.per_second = min(self.per_second, stated_per_second)
        if self.due > now:
            self.needed_at = now
        self.due = max(self.due, now) + 1 / self.per_second
        self.sent, self.sent_at = self.sent + 1, now

    def refuse(self, now: float, admitted_at: float, asked_s: float) -> None:
        self.needed_at = now
        if admitted_at < self.cut_at:
            return
        self.refused += 1
        if asked_s > _REAL_WAIT_S:
            self.climbing, self.falls = False, 0
        if self.refused >= _ENOUGH_REFUSED and self.busy_s >= _SHORTEST_ROUND_S:
            self._end_round(now)

    def _end_round(self, now: float) -> None:
        before, taken = self.per_second, max(self.sent - self.refused, 0) / self.busy_s
        wanted = self._after_refusals(taken) if self.refused else self._after_none()
        self.per_second, self.last_taken = max(wanted, _SLOWEST), taken
        if self.refused < self.sent * 0.4:
            self.best_taken = max(min(taken, before), self.best_taken * 0.8)
        if self.per_second < 0.8 * before:
            self.cut_at = now
        self.sent, self.refused, self.busy_s = 0, 0, 0

    def _after_none(self) -> float:
        rate, rounds = self.per_second, self.clean_rounds
        self.clean_rounds, self.falls = rounds + 1, 0
        if self.sent / self.busy_s < rate / 2:  # something else holds calls back
            return rate
        growth = 1 if self.climbing else min(_FIRST_GROWTH * 2.0 ** min(rounds, 10), 1)
        return max(rate * (1 + growth) + min(_STEP, rate / 4), min(self.best_taken, 4 * rate))

    def _after_refusals(self, taken: float) -> float:
        rate, many_taken = self.per_second, self.sent - self.refused >= max(self.sent * 0.4, 3)
        fell = taken < 0.97 * self.last_taken
        rose = taken > _WORTH_CLIMBING * self.last_taken
        self.clean_rounds, self.falls = 0, self.falls + 1 if fell else 0
        wanted = rose if self.climbing else self.falls >= _FALLS_BEFORE_CLIMB
        self.climbing = wanted and many_taken
        if self.climbing:
            self.falls = 0
            return _CLIMB * min(rate, self.sent / self.busy_s)
        return max(min(taken, rate) * _ABOVE + min(_STEP, rate / 4), rate / 2)
