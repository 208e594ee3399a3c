"""Single-flight within one worker: only the first of its twins deals with the store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from resay.core.tasks import Interruptible
from resay.store.base import Address
from resay.store.entries import Entry, FailedCall

# What twins wait for. None tells them to look again, and to call if they must.
TwinOutcome = Entry | FailedCall | None


class Twins:
    def __init__(self, until_drain: Interruptible) -> None:
        self.waiting = 0  # requests that use no slot, since they wait for others' calls to end
        self.on_change: Callable[[], None] = lambda: None
        self._until_drain = until_drain
        self._flights: dict[Address, asyncio.Future[TwinOutcome]] = {}

    def flight(self, lease: Address) -> Awaitable[TwinOutcome] | None:
        """The outcome to come, if another request of this worker is seeing to it."""
        flight = self._flights.get(lease)
        return None if flight is None else asyncio.shield(flight)

    def in_flight(self, lease: Address) -> bool:
        return lease in self._flights

    def begin(self, lease: Address) -> None:
        self._flights[lease] = asyncio.get_running_loop().create_future()

    def end(self, lease: Address, outcome: TwinOutcome) -> None:
        self._flights.pop(lease).set_result(outcome)

    async def wait(self, outcome: Awaitable[TwinOutcome], patience_s: float) -> TwinOutcome:
        """Raises Interrupted."""
        coming = asyncio.ensure_future(outcome)
        try:
            async with self.waiting_for_others(patience_s):
                return await coming
        finally:
            coming.cancel()

    @asynccontextmanager
    async def waiting_for_others(self, patience_s: float) -> AsyncIterator[None]:
        """Raises Interrupted. The worker takes other requests in this one's place."""
        self._count(+1)
        try:
            async with self._until_drain.wait(patience_s):
                yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self.waiting += change
        self.on_change()
