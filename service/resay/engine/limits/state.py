"""One provider's limits and circuit breakers, which all workers share. Times are the store's.

Format 1: MessagePack with named fields. A field that is added needs a default.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct, field

from resay.backends.providers.failures import AccountFault
from resay.engine.limits.header_bucket import HeaderBucket
from resay.engine.limits.probed_rate import ProbedRate
from resay.engine.limits.shared import Format
from resay.protocol.messages import Error

_BURST_S = 1

_TRIAL_S = 5
_POLL_S = 0.1
_LONGEST_PAUSE_S = 10

LIFE_S = 3600
MOST_PACES = 64
_MOST_REFUSALS = 12
_FAULTS_KEPT_S = 240
_LANES_KEPT_S = 60


def due_after(due: float, now: float, amount: int, per_minute: int | None) -> float:
    """A negative amount gives back what was reserved and not used."""
    return max(due, now) + amount * 60 / per_minute if amount and per_minute else due


def ahead_s(now: float, *dues: float) -> float:
    """How far the busiest limit is past its burst. It is negative while all have room."""
    return max(dues) - now - _BURST_S


class Breaker(Struct, omit_defaults=True):
    """A circuit breaker: after failures in a row, pauses that grow, with one trial between."""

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


class AccountError(Struct, frozen=True):
    """What a provider said when it refused an account."""

    fault: AccountFault
    error: Error
    body: bytes  # JSON
    one_model: bool = False


class RefusedKey(Struct, omit_defaults=True):
    """A key that its endpoint has refused.

    One is kept for each key, since workers do not all get a new one at the same time.
    """

    cause: AccountError
    since: float
    breaker: Breaker
    superseded: bool = False  # whether another key has been answered since
    model: str | None = None  # if it is only that one's


class EndpointState(Struct, omit_defaults=True):
    """The health of one endpoint, and the use of its configured limits."""

    breaker: Breaker | None = None  # of all its models together
    unreachable: bool = False  # only then does that hold calls back, as no model is to blame
    refusals: dict[str, RefusedKey] = field(default_factory=dict)  # by `refusal_name`
    # GCRA: the theoretical arrival time of each configured limit.
    requests_due: float = 0
    tokens_due: float = 0


class Pace(Struct, omit_defaults=True):
    """What has been learned of one model at one endpoint."""

    endpoint: str
    model: str
    used_at: float
    answered_at: float = 0
    paused_until: float = 0
    stated: dict[str, HeaderBucket] = field(default_factory=dict)
    found: ProbedRate | None = None
    breaker: Breaker | None = None


class Lane(Struct):
    """The lane that a backlog has been given."""

    number: int
    used_at: float


class ProviderState(Struct, omit_defaults=True):
    """All that the workers know of one provider."""

    endpoints: dict[str, EndpointState] = field(default_factory=dict)
    paces: dict[str, Pace] = field(default_factory=dict)
    lanes: dict[str, Lane] = field(default_factory=dict)  # by what their requests wait for
    lanes_made: int = 0

    def endpoint(self, name: str) -> EndpointState:
        return self.endpoints.get(name) or self.endpoints.setdefault(name, EndpointState())

    def pace(self, endpoint: str, model: str) -> Pace | None:
        return self.paces.get(f"{endpoint} {model}")

    def new_pace(self, endpoint: str, model: str, now: float) -> Pace:
        if len(self.paces) >= MOST_PACES:
            del self.paces[min(self.paces, key=lambda name: self.paces[name].used_at)]
        return self.paces.setdefault(f"{endpoint} {model}", Pace(endpoint, model, now))


def refusal_name(key: str, model: str | None = None) -> str:
    """`key` is a fingerprint."""
    return key if model is None else f"{key} {model}"


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(ProviderState).decode


def pack(state: ProviderState) -> bytes:
    state.endpoints = {name: each for name, each in state.endpoints.items() if each != _UNUSED}
    return b"" if state == _EMPTY else _encode(state)


def unpack(packed: bytes, now: float) -> ProviderState:
    """Decode a state, without what is too old to matter. A damaged one is learned again."""
    if packed:
        with suppress(msgspec.DecodeError, UnicodeError):
            return _without_the_old(_decode(packed), now)
    return ProviderState()


def _without_the_old(state: ProviderState, now: float) -> ProviderState:
    state.lanes = {
        name: lane for name, lane in state.lanes.items() if now - lane.used_at < _LANES_KEPT_S
    }
    state.paces = {name: pace for name, pace in state.paces.items() if now - pace.used_at < LIFE_S}
    for pace in state.paces.values():
        if pace.found and pace.found.is_unneeded(now):
            pace.found = None
        if pace.breaker and pace.breaker.idle_s(now) > _FAULTS_KEPT_S:
            pace.breaker = None
    for endpoint in state.endpoints.values():
        if endpoint.breaker and endpoint.breaker.idle_s(now) > _FAULTS_KEPT_S:
            endpoint.breaker, endpoint.unreachable = None, False
        endpoint.refusals = {
            key: refusal
            for key, refusal in list(endpoint.refusals.items())[-_MOST_REFUSALS:]
            if refusal.breaker.idle_s(now) <= _FAULTS_KEPT_S
        }
    return state


_EMPTY, _UNUSED = ProviderState(), EndpointState()
FORMAT = Format(pack, unpack, LIFE_S)
