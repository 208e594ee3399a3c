"""The record of one provider's batches, which all processes share, and the rules of their time.

Format 1: MessagePack with named fields. A field that is added needs a default. The lines of a
batch are kept apart, as packed JSON.
"""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from resay.backends.store.base import Limits
from resay.core.errors import CacheCommandError
from resay.core.settings import Provider, Settings
from resay.engine.collected import EndedBatch
from resay.protocol.messages import JobTerms, Tier

KEPT_S = 10 * 86400  # longer than any request may wait
_FIRST_QUIET_S = 2
_LIVE_CALL_S = 3  # a guess, for the time that a backlog needs
_LEAST_TIME = 1.5  # times the reserve. With less, a batch would be cancelled almost at once

State = Literal["gathering", "submitting", "running", "collecting", "deleting"]
_T = TypeVar("_T")


class Group(Struct, frozen=True):
    """What the lines of one batch have in common."""

    base_url: str
    endpoint: str = ""
    api: str = ""
    model: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    team: str = ""
    job: JobTerms | None = None
    urgency: int = 0  # the same for requests that have about as long

    @property
    def quota(self) -> str:
        """The name of its token quota. Providers count enqueued tokens by account and model."""
        return f"{self.endpoint} {self.model}"


class Batch(Struct):
    """One batch at a provider. Its requests wait in the `slot`, which no other batch has."""

    id: str
    slot: int
    group: Group
    begun_at: float
    due_at: float  # when its most urgent request is due
    state: State = "gathering"
    owner: str = ""
    owned_until: float = 0  # by the store's clock
    requests: int = 0  # including those that must wait for a later batch
    lines: int = 0
    tokens: int = 0
    done: int = 0
    submitted_at: float = 0
    provider_id: str | None = None
    not_these: list[str] = field(default_factory=list)  # similar batches that proved not ours
    warming_usd: float = 0
    again: Tier = "flex"  # the cheapest way that is left for a line with no answer
    released: bool = False  # whether its requests could not wait for it any longer

    @property
    def name(self) -> str:
        return f"resay-{self.id}"

    @property
    def is_out(self) -> bool:
        return self.state in ("submitting", "running")

    def as_ended(self) -> EndedBatch:
        return EndedBatch(
            self.id,
            self.group.endpoint,
            self.begun_at,
            self.submitted_at,
            self.warming_usd,
            self.again,
        )


class Book(Struct):
    """The shared record of all of one provider's batches."""

    batches: dict[str, Batch] = field(default_factory=dict)
    slots: int = 0  # how many have ever been used
    no_route_until: float = 0
    quotas: dict[str, tuple[int, float]] = field(default_factory=dict)  # tokens, and until when
    version: int = 1

    def enqueued(self, beside: Batch) -> int:
        others = (each for each in self.batches.values() if each.is_out and each.id != beside.id)
        return sum(each.tokens for each in others if each.group.quota == beside.group.quota)

    def quota(self, group: Group, now: float) -> float:
        tokens, until = self.quotas.get(group.quota, (0, 0))
        return tokens if until > now else float("inf")


def has_time(provider: Provider, left_s: float) -> bool:
    return left_s > provider.batch_reserve_s * _LEAST_TIME


def gathering_times(batch: Batch, book: Book, provider: Provider) -> tuple[float, float]:
    """How long a batch waits for its next line, and how long it gathers in all.

    The more batches its model has at the provider just now, the longer both are.
    """
    others = book.batches.values()
    out = sum(each.is_out and each.group.quota == batch.group.quota for each in others)
    spare_s = batch.due_at - batch.begun_at - provider.batch_reserve_s
    first_s = min(5 * provider.batch_poll_s, _FIRST_QUIET_S)
    quiet_s = min(first_s * 2 ** min(out, 16), spare_s / 8)
    return quiet_s, min(max(10 * provider.batch_poll_s, 10 * first_s, quiet_s), spare_s / 4)


def cancel_at(batch: Batch, book: Book, provider: Provider) -> float:
    """When to cancel a batch, so that its requests can still be sent as live calls.

    That is before the provider's reserve by as long as the backlog needs, but by no more than half
    of the batch's time.
    """
    waiting = sum(each.requests for each in book.batches.values() if each.id != batch.id)
    per_s = min(provider.concurrency / _LIVE_CALL_S, (provider.requests_per_minute or 1e9) / 60)
    latest = batch.due_at - provider.batch_reserve_s
    return latest - min((waiting + batch.requests) / per_s, max(latest - batch.begun_at, 0) / 2)


def live_at(batch: Batch, book: Book, provider: Provider) -> float:
    """When its requests stop waiting for a cancel to take effect. OpenAI's can take ten minutes."""
    return cancel_at(batch, book, provider) + provider.batch_reserve_s * 2 / 3


class BatchView(Struct):
    """A batch, as a user is shown it."""

    provider: str
    model: str
    namespace: str
    job: str | None
    state: State
    requests: int
    done: int
    live_at: datetime  # when it is cancelled, and what is left of it is made live


def views_of(book: Book, name: str, provider: Provider) -> list[BatchView]:
    return [
        BatchView(
            name,
            each.group.model,
            each.group.team,
            each.group.job.id if each.group.job else None,
            each.state,
            each.requests,
            each.done,
            datetime.fromtimestamp(int(cancel_at(each, book, provider)), UTC),
        )
        for each in book.batches.values()
        if each.group.api and not (each.released or each.state == "deleting")
    ]


class SharedBook:
    """Reads the book, and changes it by compare-and-swap. Its methods raise CacheDown."""

    def __init__(self, limits: Limits, provider: str) -> None:
        self.latest = Book()  # as it was last seen
        self._limits = limits
        self._name = f"batches {provider}"
        self._turn = asyncio.Lock()

    async def read(self) -> Book:
        self.latest = self._unpack((await self._limits.read(self._name)).state)
        return self.latest

    async def change(self, step: Callable[[Book, float], _T]) -> _T:
        """Apply `step` to the book and the store's time, and save the result.

        After a conflict `step` runs again, and only its last run counts.
        """
        async with self._turn:
            seen, swapped = await self._limits.read(self._name), False
            while not swapped:
                before = msgspec.msgpack.encode(book := self._unpack(seen.state))
                reply = step(book, seen.now)
                if (packed := msgspec.msgpack.encode(book)) == before:
                    break
                swapped, seen = await self._limits.swap(self._name, seen.version, packed, KEPT_S)
            self.latest = book
            return reply

    def _unpack(self, packed: bytes) -> Book:
        try:
            return msgspec.msgpack.decode(packed, type=Book) if packed else Book()
        except (msgspec.DecodeError, UnicodeError):
            raise CacheCommandError(f"The record `{self._name}` is damaged. Remove it") from None


async def read_batches(settings: Settings, limits: Limits) -> list[BatchView]:
    """Raises CacheDown."""
    return [
        view
        for name, provider in settings.providers.items()
        for view in views_of(await SharedBook(limits, name).read(), name, provider)
    ]
