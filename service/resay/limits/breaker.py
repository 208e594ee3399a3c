"""A circuit breaker: after failures in a row, pauses that grow, with one trial call between."""

from msgspec import Struct

_TRIAL_S = 5
_POLL_S = 0.1
_LONGEST_PAUSE_S = 10


class Breaker(Struct, omit_defaults=True):
    opens_at: int  # failures in a row
    failures: int = 0
    failed_at: float = 0
    rounds: int = 0  # pauses in this outage, each twice as long as the last
    paused_until: float = 0
    trial_until: float = 0  # the one call that may probe it has this long
    trial_s: float = _TRIAL_S

    @property
    def is_open(self) -> bool:
        return self.failures >= self.opens_at

    def idle_s(self, now: float) -> float:
        return now - max(self.failed_at, self.paused_until)

    def wait_s(self, now: float) -> float:
        if self.paused_until > now:
            return self.paused_until - now
        return _POLL_S if self.trial_until > now else 0

    def take(self, now: float) -> None:
        if self.is_open:
            self.trial_until = now + self.trial_s

    def fail(self, now: float, asked_s: float = 0, weight: int = 1, took_s: float = 0) -> None:
        """`asked_s` is the wait that the provider asked for. A trial gets as long as this took."""
        self.failures, self.failed_at = self.failures + weight, now
        self.trial_s = max(took_s, _TRIAL_S)
        if self.is_open and self.paused_until <= now:
            asked_s = max(asked_s, min(2**self.rounds, _LONGEST_PAUSE_S))
            self.rounds, self.trial_until = min(self.rounds + 1, 10), 0
        if asked_s:
            self.paused_until = max(self.paused_until, now + asked_s)
