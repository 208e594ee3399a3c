"""Single-flight: identical requests share one call, across workers and within one."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from resay.backends.store.base import Address, Store, Write
from resay.backends.store.entries import Entry, FailedCall, Unreadable, unpack_within
from resay.core.errors import CacheDown
from resay.core.memory import ByteReservation
from resay.core.tasks import Interruptible

# What twins wait for. None tells them to look again, and to call if they must.
TwinOutcome = Entry | FailedCall | None


class Lease:
    """One request's hold on a key: it takes and renews it, or waits for the twin that has it."""

    def __init__(self, store: Store, address: Address, lease_s: float) -> None:
        self.address = address
        self._leases = store.leases
        self._health = store.health
        # The store may revive a lease for half of its life, which makes `lease_s` in all.
        self._life_s = lease_s * 2 / 3
        self._token = secrets.token_hex(12)
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._taken = False

    async def take(self, vacant: Sequence[Address] = ()) -> str | None:
        """Take the lease and keep renewing it, or give the token of the twin that has it.

        It gives "", and takes nothing, if there is a value where it should be `vacant`.
        """
        holder = await self._leases.take(self.address, self._token, self._life_s, vacant)
        if holder != self._token:
            return holder
        self._taken = True
        self._renewal = asyncio.get_running_loop().call_later(
            self._life_s / 2, self._begin_renewing
        )
        return None

    def _begin_renewing(self) -> None:
        """Most calls end before this, and so never cost a task."""
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        terms = (self.address, self._token, self._life_s)
        while True:
            try:
                await self._leases.renew(*terms)
            except CacheDown:
                await self._health.usable.wait()
                with suppress(CacheDown):
                    await self._leases.renew(*terms)
            await asyncio.sleep(self._life_s / 2)

    async def outcome_of(self, holder: str, memory: ByteReservation) -> Entry | FailedCall | None:
        """Wait for the holder's outcome. None means that it let go, or died, without one."""
        # Polling works alike on Cluster and Sentinel, and shares round trips with other reads.
        pause = 0.005
        while True:
            await asyncio.sleep(pause := min(pause * 1.3, 0.2))
            held, outcome = await self._leases.poll(self.address, holder, memory)
            if outcome is not None:
                with suppress(Unreadable):
                    return await unpack_within(memory, outcome)
            if not held:
                return None

    async def finish(self, packed: bytes, writes: Sequence[Write], *, share: bool) -> bool:
        if self._renewal:
            self._renewal.cancel()
        done = await self._leases.finish(self.address, self._token, packed, writes, share=share)
        if done:
            self._taken = False
        return done

    async def withdraw(self) -> None:
        await self._leases.withdraw(self.address, self._token)

    def hand_over(self) -> None:
        """Make `release` do nothing, because another task will `finish`."""
        self._taken = False

    async def release(self) -> None:
        """Let go, if `finish` has not. If the store is away, the lease runs out by itself."""
        if self._taken:
            with suppress(CacheDown):
                await self.finish(b"", (), share=False)


class Twins:
    """The calls under way in this process, so that only one twin deals with the store."""

    def __init__(self, until_drain: Interruptible) -> None:
        self.waiting = 0  # requests that use no slot, since they wait for others' calls to end
        self.on_change: Callable[[], None] = lambda: None
        self._until_drain = until_drain
        self._flights: dict[Address, asyncio.Future[TwinOutcome]] = {}

    def flight(self, lease: Address) -> Awaitable[TwinOutcome] | None:
        """The outcome to come, if another request in this process is making the call."""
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
        with self.making_room():
            async with self._until_drain.wait(patience_s):
                yield

    @contextmanager
    def making_room(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self.waiting += change
        self.on_change()
