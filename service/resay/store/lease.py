"""One request's hold on a lease: taking it, renewing it, and waiting for another holder."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress

from resay.core.errors import CacheDown
from resay.core.memory import Hold
from resay.store.base import Address, Store, Write
from resay.store.entries import Entry, FailedCall, Unreadable, unpack_within


class Lease:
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

    async def outcome_of(self, holder: str, hold: Hold) -> Entry | FailedCall | None:
        """Wait for the holder's outcome. None means that it let go, or died, without one."""
        # Polling works alike on Cluster and Sentinel, and shares round trips with other reads.
        pause = 0.005
        while True:
            await asyncio.sleep(pause := min(pause * 1.3, 0.2))
            held, outcome = await self._leases.poll(self.address, holder, hold)
            if outcome is not None:
                with suppress(Unreadable):
                    return await unpack_within(hold, outcome)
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
