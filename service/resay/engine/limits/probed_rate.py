"""Finds a provider's rate from its 429s alone, and keeps probing for more.

At a 429 the provider's allowance is empty. So the calls that it took between two 429s, over the
time between them, are its rate, whether it has a bucket or windows. The next span goes a little
faster than that, and each second with no 429 speeds up by more than the last. A call counts as
taken until it is refused, so slow answers do not slow the search. A 429 takes time to come back,
so the latest calls of a span are expected to fare as the earlier ones did.

A window that is used up refuses every call, which says nothing of the rate. Single calls then
probe for its end. A provider that is short of capacity refuses a share of calls at any rate. That
share is measured in spans that ask for no more than was just taken, and is allowed for.
"""

from typing import Self

from msgspec import Struct

# Speeding up. A round is a stretch with no 429, which has at least this time and these calls.
_ROUND_S, _ROUND_CALLS = 1, 7
_FIRST_GROWTH = 0.017  # after one round, and twice as much after each further one
_ABOVE = 1.005  # a new span's rate, over the rate that was taken in the last
_TRUSTED_ROUNDS = 30  # after so many, a limit that a header has stated may be passed
# Climbing from a first guess, which has short rounds and large steps.
_CLIMBING_S, _CLIMBING_CALLS = 0.2, 8
_CLIMB = 1.7
_WORTH_CLIMBING = 1.1  # it goes on while the rate that is taken rises by this factor
_DOUBTED_ROUNDS = 3  # after a steep cut, the rate grows as if it had been clean for so many
_FAR = 0.3  # a share of 429s that ends a span early
# A wall is a window that is used up. So many 429s, and so large a share of a span, mean one.
_WALL_CALLS, _WALL_SHARE = 7, 0.75
_AFTER_WALL = 1.15  # the rate for the next window, over the best that was taken
_FIRST_PROBE_S, _LAST_PROBE_S = 0.1, 1
# Refusals by chance. Two spans with this much more than the known share start a test.
_SUSPECT = 0.04
_MOST_CHANCE = 0.45  # a larger share is taken for a limit
_UNSURE = 0.04  # by which a measured share may be too low
_LUCK = 1.5  # the standard deviations by which 429s may exceed that share
_TESTING = 0.85  # a test's rate, over the rate that was just taken
_STEEPEST_CUT = 0.85  # after a span that tells little
_STEEPEST_GROWTH = 1.2  # under chance, where 429s tell of the limit later
_TEST_CALLS = 40
_PLENTY = 16  # 429s, which are enough to judge by
_SETTLING_S = 0.25  # the start of a test, in which the allowance may still be empty
_SPARED = 3  # further suspect spans that are needed after a test has found nothing
# Pacing.
_MOST_LAG_S = 2
_SLOWEST = 0.1  # calls a second
_BURST_S = 0.05
_IDLE_GAP_S = 0.1  # of a longer gap between calls, only this counts as calling
_KEPT_S = 60  # a rate that has held no call back for so long is forgotten


class ProbedRate(Struct, omit_defaults=True):
    """A rate of calls that is found from 429s."""

    per_second: float
    due: float  # GCRA's theoretical arrival time
    needed_at: float  # when it last held a call back, or one was refused
    cut_at: float  # when the present span began
    sent_at: float
    climbing: bool
    clean_rounds: int = 0
    last_taken: float = 0  # calls a second
    best_taken: float = 0  # lately
    chance: float = 0  # the share of calls that is refused at any rate
    suspect: float = 0  # recent spans with more than that
    testing: bool = False  # whether this span measures `chance`
    probe_s: float = 0  # between single calls, while all are refused
    steep_cut_to: float = 0  # the rate that was taken when it was last cut by half or more
    lag_s: float = 0  # from admitting a call to hearing that it is refused, on average
    # The present span.
    sent: int = 0
    refused: int = 0
    busy_s: float = 0
    quiet_s: float = 0  # of calling, since the last 429 or step up

    @classmethod
    def starting(cls, now: float, per_second: float, lag_s: float, *, guessed: bool) -> Self:
        """A `guessed` rate may be far too low, so it begins by climbing."""
        per_second = max(per_second, _SLOWEST)
        return cls(
            per_second, now + 1 / per_second, now, now, now, guessed, lag_s=min(lag_s, _MOST_LAG_S)
        )

    def is_unneeded(self, now: float) -> bool:
        return now - self.needed_at > _KEPT_S

    def wait_s(self, now: float) -> float:
        return max(self.due - min(_BURST_S, 0.005 * self.per_second) - now, 0)

    def take(self, now: float, stated_per_second: float) -> None:
        """`stated_per_second` is passed only after a long time without a 429."""
        gap_s, turn_s = max(now - self.sent_at, 0), 1 / self.per_second
        self.busy_s += min(gap_s, max(turn_s, self.probe_s) + _IDLE_GAP_S)
        self.quiet_s += min(gap_s, turn_s) * (gap_s < 2 * turn_s + _IDLE_GAP_S)
        if self.probe_s and self.needed_at < self.sent_at:  # the last probe was not refused
            self.busy_s, self.probe_s = max(self.busy_s - self.probe_s, turn_s), 0
        if self.testing and self._heard_s >= max(_ROUND_S, _TEST_CALLS * turn_s) + _SETTLING_S:
            self._end_test()
        elif not self.testing and self.quiet_s >= self._round_s() + self.lag_s:
            self._speed_up(now)
        if self.clean_rounds < _TRUSTED_ROUNDS:
            self.per_second = min(self.per_second, stated_per_second)
        late_s = _IDLE_GAP_S if turn_s > _IDLE_GAP_S else 0  # a slow rate has no burst to wake in
        if self.due > now - late_s and not self.probe_s:
            self.needed_at = now
        self.due = max(self.due, now) + max(1 / self.per_second, self.probe_s)
        self.sent, self.sent_at = self.sent + 1, now

    def refuse(self, now: float, admitted_at: float) -> None:
        is_news = self.needed_at < admitted_at  # no other 429 has come since it was sent
        self.needed_at = now
        self.lag_s += (min(now - admitted_at, _MOST_LAG_S) - self.lag_s) / 4
        if admitted_at < self.cut_at + _SETTLING_S * self.testing:
            return
        self.refused += 1
        self.sent = max(self.sent, self.refused)  # a worker may not yet have known of this rate
        heard = self._heard(self.sent_at - admitted_at)
        by_chance = (self.chance + _UNSURE * (self.chance > _SUSPECT)) * heard
        is_limit = self.refused > by_chance + _LUCK * by_chance**0.5 and not self.testing
        if is_limit and (self.chance <= _SUSPECT or heard > _TEST_CALLS):
            self.quiet_s = 0
        if self.probe_s:
            if is_news:
                self.probe_s = max(min(self.probe_s * 2, _LAST_PROBE_S), 2 * self.lag_s)
        elif is_limit and self._span_tells(heard):
            self._end_span(now, self.refused / heard)
            self.due = min(self.due, now + 0.15 / self.per_second)  # that call took no turn
        elif self.refused >= max(min(_WALL_CALLS, self.per_second + 1), _WALL_SHARE * heard):
            self._meet_wall(now)

    def _meet_wall(self, now: float) -> None:
        if self.refused > _PLENTY:  # that is no window's end, but a rate that is far too high
            self.per_second = max(self.per_second / 2, _SLOWEST)
        elif self.best_taken > _ROUND_CALLS:  # what the next window is not asked for is lost
            self.per_second = max(self.per_second, _AFTER_WALL * self.best_taken)
        self.climbing = self.testing = False
        self.probe_s = max(_FIRST_PROBE_S, 2 * self.lag_s)
        self.due = now + self.probe_s

    def _heard(self, unheard_s: float) -> float:
        """The calls of the span, less those of its last `unheard_s`."""
        rate = min(self.per_second, self.sent / max(self.busy_s, _BURST_S))  # workers may be slower
        return max(self.sent - max(unheard_s, 0) * rate, self.refused, 1)

    @property
    def _heard_s(self) -> float:
        """The part of the span whose 429s have come back."""
        return max(self.busy_s - self.lag_s, 0)

    def _span_tells(self, heard: float) -> bool:
        least_s = self._round_s() if self.climbing else _ROUND_S
        is_far_over = self.refused >= max(_PLENTY / 2, (self.chance + _FAR) * heard)
        is_far_over &= self.per_second > (1 + _FAR) * self.best_taken or self.refused > 2 * _PLENTY
        one_was_taken = heard >= self.refused + 1
        return one_was_taken and self._heard_s >= (_CLIMBING_S if is_far_over else least_s)

    def _round_s(self) -> float:
        if self.climbing:
            return max(_CLIMBING_S, _CLIMBING_CALLS / self.per_second)
        return max(_ROUND_S, _ROUND_CALLS / self.per_second)

    def _speed_up(self, now: float) -> None:
        growth = _FIRST_GROWTH * 2.0 ** min(self.clean_rounds, 10)
        self.per_second *= (
            _CLIMB
            if self.climbing
            else min(1 + growth, _STEEPEST_GROWTH if self.chance > _SUSPECT else 2)
        )
        self.clean_rounds, self.quiet_s = self.clean_rounds + 1, 0
        if self.climbing or self.chance:
            self._begin_span(now)

    def _end_span(self, now: float, share: float) -> None:
        """`share` is the part of its calls that is refused."""
        taken, before = self.sent * (1 - share) / self.busy_s, self.per_second
        rose = taken > _WORTH_CLIMBING * self.last_taken
        is_suspect = self.chance + _SUSPECT < share < _WALL_SHARE and self._heard_s < 2 * _ROUND_S
        self.climbing &= self.refused < _WALL_CALLS or (rose and share < _MOST_CHANCE)
        was_modest = self.sent / self.busy_s * (1 - self.chance) < (1 + _FAR) * self.last_taken
        is_suspect &= was_modest and not (self.climbing or rose)
        self.suspect = self.suspect + 1 if is_suspect else self.suspect - (self.suspect > 0) / 2
        if self.chance > _SUSPECT:  # one span may just have been unlucky
            taken = max(taken, _STEEPEST_CUT * self.best_taken)
        elif before < _ROUND_CALLS:  # a small bucket may have overflowed
            taken = max(taken, before * _STEEPEST_CUT ** max(self.refused - 1, 1))
        allowed = taken / (1 - self.chance)
        if self.climbing:
            self.per_second = _CLIMB * min(self.per_second, self.sent / self.busy_s)
        elif self.suspect >= 2:
            self.per_second, self.testing, self.suspect = taken * _TESTING, True, 0
        else:
            self.per_second = allowed * (_ABOVE if allowed > _ROUND_CALLS else 1)
        self.clean_rounds = 0
        if self.per_second < before / 2 and not self.testing:
            self._doubt_cut(taken)
        self.per_second, self.last_taken = max(self.per_second, _SLOWEST), taken
        is_steady = share < _MOST_CHANCE and not self.climbing
        self.best_taken = max(taken if is_steady else 0, self.best_taken * 0.95)
        self.chance *= 0.99 * (self.chance > 0.01)
        self._begin_span(now)

    def _doubt_cut(self, taken: float) -> None:
        """A steep cut may come from a short, unlucky span. Climb again, until two cuts agree."""
        if not self.steep_cut_to / 3 < taken < _CLIMB * self.steep_cut_to:
            # Under a very low limit, a climb would cost more 429s than it gains calls.
            self.climbing = max(self.last_taken, self.sent - self.refused) > _ROUND_CALLS
            self.clean_rounds = _DOUBTED_ROUNDS
        self.steep_cut_to = taken

    def _end_test(self) -> None:
        """The span goes on, so that it includes what the provider has saved up meanwhile."""
        share = self.refused / self._heard(self.lag_s + _SETTLING_S)
        # If chance is news, its 429s may have taken the rate far below the limit.
        self.climbing = self.chance <= _SUSPECT < share < _MOST_CHANCE
        if share < _MOST_CHANCE:
            agrees = share > self.chance / 2 > 0  # or else the last test may have met the limit
            self.chance = (self.chance + share) / 2 if agrees else share
        self.suspect = 0 if share > _SUSPECT else -_SPARED
        taken = max(self.best_taken * (share > _SUSPECT), self.last_taken)
        self.per_second = max(taken / (1 - self.chance) * _ABOVE, _SLOWEST)
        self.testing, self.quiet_s, self.clean_rounds = False, 0, 1

    def _begin_span(self, now: float) -> None:
        self.cut_at, self.sent, self.refused = now, 0, 0
        self.busy_s = self.quiet_s = 0
