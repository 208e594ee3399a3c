"""Workers that drain a backlog through resay's admission, on a clock that only counts."""

import heapq
import itertools
import random
from typing import NamedTuple

from resay.backends.providers.allowances import stated_in
from resay.backends.providers.failures import FailedTry
from resay.core.errors import Code
from resay.engine.limits.learning import Ramp, Recent, TryReport, settle
from resay.engine.limits.schedule import Room, WaitQueueKey, schedule
from resay.engine.limits.state import pack, unpack
from resay.engine.limits.tickets import EndpointRef, Tokens
from resay.engine.retries import report_of_failure

START = 1.8e9
LINE, TARGETS = WaitQueueKey("m", frozenset("1")), {"1": EndpointRef("1")}


class Waiter(NamedTuple):
    rank: tuple
    estimate: object
    preference: tuple = ("1",)


class Reply(NamedTuple):
    refused: bool = False
    headers: dict = {}  # noqa: RUF012
    retry_after_s: float = 0


class Worker:
    def __init__(self):
        self.ramp, self.recent, self.busy, self.wake_at = Ramp(), Recent(), 0, None


class Simulation:
    """`provider(now)` gives a Reply. Its times begin at 0. A 429 takes about `lag_s` to return."""

    def __init__(
        self,
        provider,
        *,
        estimate=(100, 0),
        used=(100, 20),
        answer_s=0.3,
        slots=64,
        lag_s=0.02,
        seed=1,
    ):
        self.refused, self.taken_at, self._lag_s = 0, [], lag_s
        self._provider, self._answer_s, self._slots = provider, answer_s, {"1": slots}
        self._estimate, self._used = Tokens(*estimate), Tokens(*used)
        self._events, self._numbers, self._random = [], itertools.count(), random.Random(seed)
        self._packed, self._now, self._left = b"", START, 0

    def run(self, requests):
        self._left = requests
        for worker in (Worker(), Worker()):
            self._after(0, self._turn, worker)
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self._now + seconds, next(self._numbers), action, arguments))

    def _turn(self, worker, *ended):
        now, state = self._now, unpack(self._packed, self._now)
        if ended:
            settle(state, now, *ended, worker.recent.lately("m", now))
        waiters = [Waiter((n,), lambda: self._estimate) for n in range(min(self._left, 16))]
        room = Room({"1": worker.busy}, self._slots, before := worker.ramp.room(now))
        made = schedule(state, now, {LINE: waiters} if waiters else {}, TARGETS, room)
        worker.ramp.take(before - room.unpaced)
        self._packed, worker.busy = pack(state), room.busy["1"]
        for _, ticket in made.granted:
            self._left -= 1
            worker.recent.began(ticket)
            self._after(self._random.uniform(0.005, 0.03), self._arrive, worker, ticket)
        waits = [wait.seconds for wait, _ in made.held.values()]
        wait_s = 0 if len(made.granted) == 16 else min([*waits, worker.ramp.wait_s(now), 0.5])
        if self._left:
            worker.wake_at = wake_at = next(self._numbers)
            self._after(wait_s + 0.002, self._wake, worker, wake_at)

    def _wake(self, worker, wake_at):
        if worker.wake_at == wake_at:
            self._turn(worker)

    def _arrive(self, worker, ticket):
        reply = self._provider(self._now - START)
        if not reply.refused:
            self.taken_at.append(self._now - START)
        takes_s = (self._lag_s if reply.refused else self._answer_s) * self._random.uniform(
            0.5, 1.5
        )
        self._after(takes_s, self._end, worker, ticket, reply)

    def _end(self, worker, ticket, reply):
        worker.busy -= 1
        self.refused += reply.refused
        self._left += reply.refused
        worker.recent.ended(ticket, self._now, answered=not reply.refused)
        report = TryReport("answered", self._used, stated := stated_in(reply.headers))
        if reply.refused:
            told = {"retry_after_s": reply.retry_after_s, "allowances": stated}
            failure = FailedTry(Code.RATE_LIMITED, "", "free", **told)
            report = report_of_failure(failure, 600, repeated=False)
        self._turn(worker, ticket, report)
