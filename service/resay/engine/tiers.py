"""Reads a request's answers from the bucket, and copies them to the store for the next request."""

from collections.abc import Sequence
from contextlib import suppress

from resay.backends.store import bucket, purging
from resay.backends.store.base import Address, Store
from resay.backends.store.entries import as_entry
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.memory import ByteReservation
from resay.engine.plan import Plan


class BothTiers:
    """Stands in for the store's values, for one request that the store alone could not answer."""

    def __init__(self, store: Store, clock: Clock, plan: Plan) -> None:
        assert store.bucket
        self._store, self._bucket = store, store.bucket
        self._clock = clock
        self._takes_any_age = plan.max_age_s is None
        self._begun = clock.monotonic()
        self._new: dict[Address, bucket.BucketObject] = {}  # what the store lacks

    async def get_many(
        self, addresses: Sequence[Address], memory: ByteReservation | None = None
    ) -> list[bytes | None]:
        """The newer of the two values at each address. Only the bucket can raise CacheDown."""
        found: dict[Address, bytes | None] = dict.fromkeys(addresses)
        with suppress(CacheDown):
            found.update(
                zip(addresses, await self._store.values.get_many(addresses, memory), strict=True)
            )
        wanted = [
            at
            for at in found
            if at.kind in bucket.KINDS and not (found[at] and self._takes_any_age)
        ]
        for at, far in zip(wanted, await self._bucket.get_many(wanted, memory), strict=True):
            if far.value and far.expires_at > self._clock.now():
                if (near := found[at]) is None:
                    self._new[at] = far
                if near is None or _stored_at(far.value) > _stored_at(near):
                    found[at] = far.value
        return [found[at] for at in addresses]

    async def copy_to_store(self) -> None:
        """For what is left of their lifetime, and never in another's place. It raises nothing."""
        store, values = self._store, {at: each.value or b"" for at, each in self._new.items()}
        life_s = min((each.expires_at for each in self._new.values()), default=0)
        if (life_s := life_s - self._clock.now()) <= 0:
            return
        with suppress(CacheDown):
            await store.values.put_many(values, life_s, replace=False)
            # Any purge will do: what it did not select is still in the bucket.
            if await purging.within(store, self._clock.monotonic() - self._begun):
                await store.contents.remove(list(map(store.contents.name_of, values)))


def _stored_at(value: bytes) -> float:
    return entry.stored_at if (entry := as_entry(value)) else 0
