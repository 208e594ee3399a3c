"""A copy of a provider's own token bucket, which the headers of its replies keep true.

A fixed pace would make a program wait that fits inside the provider's burst. So calls go at once
while the bucket has room, and at the rate of its refill after that.
"""

from typing import NamedTuple, Self

from msgspec import Struct

from resay.backends.providers.allowances import Allowance

_RESERVE_S = 0.035  # of refill that is left in the bucket, for calls that arrive out of order
_UNTOLD_BURST_S = 0.75


class BucketCharge(NamedTuple):
    """What one call took from a bucket."""

    amount: float
    level: float  # after it


class HeaderBucket(Struct, omit_defaults=True):
    """A token bucket that mirrors one of the provider's."""

    per_minute: float
    capacity: float  # as far as it has been seen
    level: float
    at: float  # when it had that level
    corrected_at: float
    scale: float = 1  # what the provider counts for each unit that resay estimates
    charged: float = 0  # since it was last corrected

    @classmethod
    def of(cls, stated: Allowance, now: float) -> Self:
        if stated.remaining is None:
            return cls(stated.per_minute, stated.per_minute / 60 * _UNTOLD_BURST_S, 0, now, now)
        return cls(stated.per_minute, stated.remaining, stated.remaining, now, now)

    @property
    def per_second(self) -> float:
        return self.per_minute / 60

    def wait_s(self, now: float, estimate: float) -> float:
        needed = min(estimate * self.scale, self.capacity)
        needed += min(_RESERVE_S * self.per_second, (self.capacity - needed) / 2)
        return max(needed - self._level(now), 0) / self.per_second

    def take(self, now: float, estimate: float) -> BucketCharge:
        self.add(now, -(amount := min(estimate * self.scale, self.per_minute)))
        self.charged += amount
        return BucketCharge(amount, self.level)

    def add(self, now: float, amount: float) -> None:
        """A minute's limit is never owed more than a minute, however much one call has used."""
        level = max(self._level(now) + amount, -self.per_minute)
        self.level, self.at = min(level, self.capacity), now

    def note_room(self, remaining: float, estimate: float, used: float) -> None:
        """Most buckets hold a whole minute. Some hold only a second or so."""
        whole = remaining + estimate > self.per_minute / 2
        seen = self.per_minute if whole else min(remaining + used, self.per_minute)
        self.capacity = max(self.capacity, seen)

    def correct(self, now: float, remaining: float, charge: BucketCharge, *, counted: bool) -> None:
        """Compare the provider's level after a call with the one foretold for it.

        Only a call that was admitted since the last correction may be given, or one error would
        be corrected many times. `counted` is false for a call that the provider refused.
        """
        error = remaining - charge.level
        self.add(now, error)
        if counted:
            basis = self.charged + self.per_second  # the second damps the rounding of small counts
            self.scale = min(
                max(self.scale * min(max(1 - error / basis, 0.25), 2) ** 0.5, 0.01), 20
            )
        self.corrected_at, self.charged = now, 0

    def lower_to(self, now: float, level: float) -> None:
        self.level, self.at = min(self._level(now), level), now

    def _level(self, now: float) -> float:
        return min(self.level + max(now - self.at, 0) * self.per_second, self.capacity)
