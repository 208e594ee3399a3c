"""How a request that waits is made to stop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


class Interrupted(Exception):
    """A wait has ended early. A worker then leaves the request to be taken up again."""


class Interruptible:
    """Waits that end in Interrupted when their time is up, or when this is closed."""

    def __init__(self) -> None:
        self.closed = False
        self._waits: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def wait(self, seconds: float | None = None) -> AsyncIterator[None]:
        if self.closed or (seconds is not None and seconds <= 0):
            raise Interrupted
        timeout = asyncio.timeout(seconds)
        self._waits.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            raise Interrupted from None
        finally:
            self._waits.discard(timeout)

    def close(self) -> None:
        self.closed = True
        for timeout in self._waits:
            if not timeout.expired():
                timeout.reschedule(0)


@dataclass
class Stopping:
    """How far a user has got with stopping a program, and how to tell them what follows."""

    say: Callable[[str], None]
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # nothing new is to begin
    now: asyncio.Event = field(default_factory=asyncio.Event)  # calls in flight are dropped too
