"""The answers of a batch that has ended, on their way to the requests that wait for them."""

import asyncio
import hashlib
import sqlite3
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct

from resay.backends.providers.batches import Answer
from resay.backends.store.base import Address
from resay.backends.store.jobs import cancel_of_run
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.engine.plan import Plan
from resay.protocol.messages import JobTerms, Tier

Cancels = Mapping[Address, float]  # the time of each


@dataclass(frozen=True)
class Parked:
    """A request's message is now in a slot, where it waits for a batch."""


@dataclass(frozen=True)
class LookAgain:
    """A request is to let go of its lease and look in the cache again, before it pays."""


@dataclass(frozen=True)
class Released:
    """A batch has no answer for a request, which is to be taken up afresh."""

    batch: str
    cheapest: Tier


class Member(Struct, array_like=True):
    """The request for which one line was sent."""

    namespace: str
    id: str
    run: str | None
    echo: bytes
    wanted: tuple[int, ...] | None


class EndedBatch(NamedTuple):
    """What its requests need to know of a batch."""

    id: str
    endpoint: str
    begun_at: float
    submitted_at: float
    warming_usd: float
    again: Tier


class Prepaid(NamedTuple):
    """One line's answer."""

    answer_id: str
    body: Json
    request_id: str | None
    member: Member | None
    batch: EndedBatch
    warming_usd: float  # one answer of a batch bears all of that


def line_of(plan: Plan) -> str:
    """The same for twins, so that they share a line."""
    alone = plan.id if plan.bypass or plan.refreshes else ""
    named = jsontext.encode((plan.namespace, plan.key, plan.end_user, alone))
    return hashlib.sha256(named).hexdigest()[:32]


class Collected:
    """Holds a batch's answers in a temporary file. Close it."""

    def __init__(self, batch: EndedBatch, members: Mapping[str, Member], cancels: Cancels) -> None:
        self.bad_lines: Collection[str] = ()
        self._batch = batch
        self._members = members
        self._cancels = cancels
        self._turns: dict[str, asyncio.Event] = {}
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE answers (line TEXT PRIMARY KEY, request_id, taken, body)")

    def close(self) -> None:
        self._file.close()

    def add(self, answer: Answer) -> None:
        row = (answer.line, answer.request_id, jsontext.encode(answer.body))
        self._file.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, 0, ?)", row)

    def answer_for(self, line: str) -> Prepaid | None:
        select = "SELECT rowid, request_id, body FROM answers WHERE line = ?"
        if (row := self._file.execute(select, (line,)).fetchone()) is None:
            return None
        batch, body = self._batch, jsontext.decode(row[2])
        warming_usd = batch.warming_usd * (row[0] == 1)
        return Prepaid(
            batch.id + line[:12], body, row[1], self._members.get(line), batch, warming_usd
        )

    @asynccontextmanager
    async def turn(self, line: str) -> AsyncIterator[bool]:
        """Twins have theirs in turn. It is True for the one that is to store the answer."""
        while other := self._turns.get(line):
            await other.wait()
        self._turns[line] = asyncio.Event()
        try:
            select = "SELECT taken FROM answers WHERE line = ?"
            [taken] = self._file.execute(select, (line,)).fetchone()
            yield not taken
            self._file.execute("UPDATE answers SET taken = 1 WHERE line = ?", (line,))
        finally:
            self._turns.pop(line).set()

    def is_cancelled(self, plan: Plan, job: JobTerms | None, arrived_at: float) -> bool:
        """By its job's id. The job may have been started again since."""
        named = cancel_of_run(plan.namespace, job.id) if job and job.id else None
        return named is not None and self._cancels.get(named, 0) >= arrived_at

    def without_answer(self, line: str) -> Released:
        """One that had to wait for a later turn may go into another batch."""
        batch = self._batch
        was_left_out = self._members and line not in self._members and batch.again != "standard"
        cheapest: Tier = (
            "flex" if line in self.bad_lines else "batch" if was_left_out else batch.again
        )
        return Released(batch.id, cheapest)


class Parking(Protocol):
    """Where the messages of deferred requests wait: in RabbitMQ, or in the cache file."""

    async def slots(self, provider: str) -> int:
        """How many there are, as far as can be known without the book."""

    async def holds_any(self, provider: str, slot: int) -> bool: ...

    async def make_ready(self, provider: str, slot: int) -> bool:
        """Whether a slot can take the requests of a new batch."""

    async def release(self, provider: str, slot: int, collected: Collected) -> None:
        """Give each of its requests to the engine with these answers, until none is left."""
