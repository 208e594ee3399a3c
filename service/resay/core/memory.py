"""Bounds, in bytes, on the requests and answers that a process holds."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

SMALL = 64 << 10  # up to this size, a reservation never waits and is not counted


class NoRoom(Exception):
    """A reservation has waited for memory as long as it may."""


class BytePool:
    """A budget of memory. One reservation at a time may pass its limit, so that any size fits."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.used = 0  # without the overdraft
        self.on_room: set[Callable[[], None]] = set()  # each is called when bytes come back
        self._overdraft: ByteReservation | None = None
        self._waiting: deque[tuple[ByteReservation, int, asyncio.Future[None]]] = deque()

    @property
    def has_room(self) -> bool:
        return self.used < self.limit

    def held(self) -> int:
        return self.used + (self._overdraft.size if self._overdraft else 0)

    def take(self, size: int) -> None:
        """Count bytes that are here already. Ask `has_room` before letting them in."""
        self.used += size

    def give_back(self, size: int) -> None:
        self.used -= size
        while self._waiting:
            memory, wanted, turn = self._waiting[0]
            if not turn.done():
                if not self._grant(memory, wanted):
                    break
                turn.set_result(None)
            self._waiting.popleft()
        for listener in list(self.on_room):
            listener()

    async def grow(self, memory: "ByteReservation", size: int, patience_s: float | None) -> None:
        if not self._grant(memory, size):
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((memory, size, turn))
            try:
                async with asyncio.timeout(patience_s):
                    await turn
            except TimeoutError:
                raise NoRoom("resay holds all that max_held_bytes allows") from None

    def release(self, memory: "ByteReservation") -> None:
        counted, memory.size = memory.size, 0
        if memory is self._overdraft:
            counted, self._overdraft = 0, None
        self.give_back(counted)

    def _grant(self, memory: "ByteReservation", size: int) -> bool:
        if memory is not self._overdraft:
            if self.used + size - memory.size <= self.limit:
                self.used += size - memory.size
            elif self._overdraft is None:
                self.used -= memory.size
                self._overdraft = memory
            else:
                return False
        memory.size = size
        return True


def unlimited() -> BytePool:
    return BytePool(float("inf"))


class ByteReservation:
    """One request's part of a BytePool. It is given back when its `with` block ends."""

    __slots__ = ("_budget", "_patience_s", "size")

    def __init__(self, budget: BytePool | None = None, patience_s: float | None = None) -> None:
        """Without a budget it never waits."""
        self.size = 0
        self._budget = budget
        self._patience_s = patience_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.release()

    async def cover(self, size: int) -> None:
        """Wait until it is at least this large. Raises NoRoom."""
        if size > SMALL and size > self.size and self._budget:
            await self._budget.grow(self, size, self._patience_s)

    def release(self) -> None:
        if self.size and self._budget:
            self._budget.release(self)


class BytePools(NamedTuple):
    """The parts of `max_held_bytes`. They are separate so that a hit never waits for a miss."""

    arriving: BytePool  # requests that are being read and looked up
    misses: BytePool  # requests that wait for a provider
    answers: BytePool  # from Redis or from a provider, on their way to the caller
    backlog: BytePool  # what a slow peer has yet to take: answers for Redis, events for a reader

    @classmethod
    def of(cls, total: int) -> Self:
        return cls(*(BytePool(total * eighths // 8) for eighths in (1, 5, 1, 1)))
