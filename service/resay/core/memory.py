"""Bounds, in bytes, on the requests and answers that a process holds."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

SMALL = 64 << 10  # up to this size, a hold never waits and is not counted


class NoRoom(Exception):
    """A hold has waited as long as it may."""


class Budget:
    """Bytes that are shared out. One hold at a time may pass the limit, so that any size fits."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.used = 0  # without the overdraft
        self.on_room: set[Callable[[], None]] = set()  # each is called when bytes come back
        self._overdraft: Hold | None = None
        self._waiting: deque[tuple[Hold, int, asyncio.Future[None]]] = deque()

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
            hold, wanted, turn = self._waiting[0]
            if not turn.done():
                if not self._grant(hold, wanted):
                    break
                turn.set_result(None)
            self._waiting.popleft()
        for listener in list(self.on_room):
            listener()

    async def grow(self, hold: "Hold", size: int, patience_s: float | None) -> None:
        if not self._grant(hold, size):
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((hold, size, turn))
            try:
                async with asyncio.timeout(patience_s):
                    await turn
            except TimeoutError:
                raise NoRoom("resay holds all that max_held_bytes allows") from None

    def release(self, hold: "Hold") -> None:
        counted, hold.size = hold.size, 0
        if hold is self._overdraft:
            counted, self._overdraft = 0, None
        self.give_back(counted)

    def _grant(self, hold: "Hold", size: int) -> bool:
        if hold is not self._overdraft:
            if self.used + size - hold.size <= self.limit:
                self.used += size - hold.size
            elif self._overdraft is None:
                self.used -= hold.size
                self._overdraft = hold
            else:
                return False
        hold.size = size
        return True


def unlimited() -> Budget:
    return Budget(float("inf"))


class Hold:
    """One request's part of a budget. It is given back when its `with` block ends."""

    __slots__ = ("_budget", "_patience_s", "size")

    def __init__(self, budget: Budget | None = None, patience_s: float | None = None) -> None:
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


class Budgets(NamedTuple):
    """The parts of `max_held_bytes`. They are separate so that a hit never waits for a miss."""

    arriving: Budget  # requests that are being read and looked up
    misses: Budget  # requests that wait for a provider
    answers: Budget  # from Redis or from a provider, on their way to the caller
    backlog: Budget  # what a slow peer has yet to take: answers for Redis, events for a reader

    @classmethod
    def of(cls, total: int) -> Self:
        return cls(*(Budget(total * eighths // 8) for eighths in (1, 5, 1, 1)))
