"""What a process has in hand, by team and with its age, for metrics, `stats` and `doctor`.

Format 1 of a report: JSON, on the board `work`. A process that has nothing in hand posts none.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct, field

from resay.backends.store.base import Boards
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.telemetry.metrics import Metrics
from resay.engine.cancels import Cancellation
from resay.engine.plan import Plan

_BOARD = "work"
_REPORT_EVERY_S, _REPORT_LIFE_S = 2, 10


class Load(Struct):
    """One team's misses for one provider."""

    namespace: str
    provider: str
    queued: int = 0  # in RabbitMQ, which only a command asks
    waiting: int = 0  # inside a process: for a slot, a limit, a budget, a twin or another try
    calling: int = 0
    oldest_s: float = 0


class Report(Struct):
    """What one process has in hand, or all of them."""

    loads: list[Load] = field(default_factory=list)
    silent_s: dict[str, float] = field(default_factory=dict)  # by provider, if it has open tries
    version: int = 1


class Silence:
    """For how long a provider has sent nothing, while it had tries to answer."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._open_tries = 0
        self._since = 0.0

    def __enter__(self) -> None:
        if not self._open_tries:
            self.end()
        self._open_tries += 1

    def __exit__(self, *_error: object) -> None:
        self._open_tries -= 1

    def end(self) -> None:
        self._since = self._monotonic()

    @property
    def seconds(self) -> float:
        return self._monotonic() - self._since if self._open_tries else 0


class Workload:
    """Knows the misses inside this process."""

    def __init__(self, boards: Boards, clock: Clock) -> None:
        self.silences: dict[str, Silence] = {}  # by provider
        # Since when each team's queue has had messages and no consumer. A worker says.
        self.unconsumed_since: Mapping[tuple[str, str], float] = {}
        self._boards = boards
        self._now = clock.now
        self._held: dict[object, tuple[str, str, float, Cancellation | None]] = {}
        self._ever_held: set[tuple[str, str]] = set()
        self._name = secrets.token_hex(6)
        self._reported_at, self._has_report = clock.now(), False

    @contextmanager
    def holding(
        self, plan: Plan, arrived_at: float, state: Cancellation | None = None
    ) -> Iterator[None]:
        self._held[token := object()] = (plan.team, plan.provider, arrived_at, state)
        self._ever_held.add((plan.team, plan.provider))
        try:
            yield
        finally:
            del self._held[token]

    def report(self) -> Report:
        now = self._now()
        loads = {at: Load(*at, oldest_s=now - since) for at, since in self.unconsumed_since.items()}
        for team, provider, arrived_at, state in self._held.values():
            load = loads.get(at := (team, provider)) or loads.setdefault(at, Load(*at))
            calling = bool(state and state.calling)
            load.calling, load.waiting = load.calling + calling, load.waiting + (not calling)
            load.oldest_s = max(load.oldest_s, now - arrived_at)
        silent = {name: each.seconds for name, each in self.silences.items() if each.seconds}
        return Report(list(loads.values()), silent)

    async def flush(self) -> None:
        busy = bool(self._held or self.unconsumed_since)
        if busy and self._now() - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at, self._has_report = self._now(), True
            report = jsontext.encode(self.report())
            await self._boards.post(_BOARD, {self._name: report}, _REPORT_LIFE_S)
        elif self._has_report and not busy:
            self._has_report = False
            await self._boards.post(_BOARD, {self._name: b""}, 0)

    def export(self, metrics: Metrics) -> None:
        """A team has series once it has had a miss."""
        report = self.report()
        loads = {(each.namespace, each.provider): each for each in report.loads}
        self._ever_held.update(loads)
        for at in self._ever_held:
            load = loads.get(at) or Load(*at)
            metrics.held.labels(*at, "waiting").set(load.waiting)
            metrics.held.labels(*at, "calling").set(load.calling)
            metrics.oldest.labels(*at).set(load.oldest_s)
        for name in self.silences:
            metrics.silent.labels(name).set(report.silent_s.get(name, 0))


async def read_workload(boards: Boards, queued: Mapping[tuple[str, str], int]) -> Report:
    """The sum over all processes, and what is `queued` by team and provider. Raises CacheDown."""
    loads = {at: Load(*at, queued=count) for at, count in queued.items() if count}
    silent: dict[str, float] = {}
    for note in (await boards.read(_BOARD)).values():
        with suppress(*jsontext.UNREADABLE):
            report = msgspec.json.decode(note, type=Report)
            for each in report.loads:
                total = loads.setdefault(at := (each.namespace, each.provider), Load(*at))
                total.waiting += each.waiting
                total.calling += each.calling
                total.oldest_s = round(max(total.oldest_s, each.oldest_s), 1)
            for name, seconds in report.silent_s.items():  # it is silent only if nobody hears it
                silent[name] = round(min(silent.get(name, seconds), seconds), 1)
    return Report([loads[at] for at in sorted(loads)], silent)
