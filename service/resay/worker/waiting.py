"""How a request waits inside a worker, and how it is made to stop waiting."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# After this long a request that has not begun goes back to its queue. With a provider's
# deadline_s, that keeps every delivery inside RabbitMQ's consumer timeout of 30 minutes.
LONGEST_HOLD_S = 600
LONGEST_DELIVERY_S = 1740


class Requeue(Exception):
    """This worker will not go on with a request now. It goes back to its queue."""


class Interruptible:
    """Waits that end in Requeue when their time is up, or when this is closed."""

    def __init__(self) -> None:
        self.closed = False
        self._waits: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def wait(self, seconds: float) -> AsyncIterator[None]:
        if self.closed or seconds <= 0:
            raise Requeue
        timeout = asyncio.timeout(seconds)
        self._waits.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            raise Requeue from None
        finally:
            self._waits.discard(timeout)

    def close(self) -> None:
        self.closed = True
        for timeout in self._waits:
            if not timeout.expired():
                timeout.reschedule(0)

    def open(self) -> None:
        self.closed = False


class PrioritySemaphore:
    """A semaphore that lets the highest priority in first."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    async def acquire(self, priority: int) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-priority, next(self._arrivals), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # it was given the slot in the same instant
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            turn = heapq.heappop(self._waiting)[2]
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1
