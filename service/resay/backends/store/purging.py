"""What a purge selects, and how a call that was under way is kept from undoing one.

A purge is recorded before it looks for values, and a writer asks for purges after it has written.
So either the purge finds the write, or the writer finds the purge and takes the write back. That
needs no transaction over two keys, which Redis Cluster would refuse.

Format 1: each selection as JSON.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from resay.backends.store.base import Address, Store
from resay.backends.store.bucket import Bucket
from resay.backends.store.entries import Entry, as_entry
from resay.backends.store.jobs import KeptResult, as_kept_result
from resay.backends.store.journal import JournalStep, steps_of
from resay.core import jsontext
from resay.core.errors import CacheCommandError, CacheDown
from resay.protocol import end_users

ANSWERS = ("answer", "unfit", "receipt", "vector", "listed", "journal", "result")
# Leases, claims, pins and cancels are never removed: work that is under way depends on them.
# Sessions are no cache, and stay too.
EVERYTHING = (*ANSWERS, "tool", "ran", "outcome", "recent")

_NOT_BY_KEY = ("journal", "result", "vector")  # their values say which keys they concern
_KEPT = 10_000
_LIFE_S = 3 * 86400  # a provider's batch can take two days
_READ_STEP = 50  # answers can be large

_Read = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Subject(NamedTuple):
    """What a purge must know of a request, to tell whether it selects what is left of it."""

    key: str | None
    model: str | None
    users: Sequence[str]


class Selection(Struct, frozen=True, omit_defaults=True):
    """The values that match all that is given."""

    namespace: str | None = None
    keys: frozenset[str] = frozenset()
    model: str | None = None
    tool: str | None = None
    fingerprint: str | None = field(default=None, name="digest")  # of one call of that tool
    user: str | None = None  # an end user's fingerprint

    @property
    def goes_by_contents(self) -> bool:
        return bool(self.keys) or self.model is not None or self.user is not None

    @property
    def kinds(self) -> Sequence[str]:
        if self.tool is not None:
            return ("tool",)
        return ANSWERS if self.goes_by_contents else EVERYTHING

    def takes(self, address: Address) -> bool:
        """Whether a value matches, as far as its address can tell."""
        return (
            address.kind in self.kinds
            and self.namespace in (None, address.namespace)
            and (not self.keys or address.key in self.keys or address.kind in _NOT_BY_KEY)
            and self.tool in (None, address.key)
            and self.fingerprint in (None, address.detail)
        )

    def takes_copy(self, namespace: str, copy: Subject | JournalStep | KeptResult) -> bool:
        return (
            self.takes(Address("answer", namespace, copy.key or ""))
            and self.model in (None, copy.model)
            and self.user in (None, *copy.users)
        )

    def takes_entry(self, address: Address, entry: Entry) -> bool:
        """A list's key selects the vectors that the list paid for."""
        by_list = address.kind == "vector" and entry.payer in self.keys
        echoed = jsontext.as_object(jsontext.decode(entry.echo)) if entry.echo else {}
        users = (*entry.users, *end_users.named_in(echoed))
        subject = Subject(entry.payer if by_list else address.key, entry.model, users)
        return self.takes_copy(address.namespace, subject)


_decode = msgspec.json.Decoder(Selection).decode


async def record(store: Store, selection: Selection) -> None:
    """A store that refuses the record can still be purged, so only an outage is raised."""
    try:
        await store.purges.record(jsontext.encode(selection), _KEPT, _LIFE_S)
    except CacheDown:
        if "down" in store.health.problems:
            raise


async def within(store: Store, seconds: float) -> list[Selection]:
    """What has been purged in the last so many seconds."""
    with suppress(CacheCommandError, *jsontext.UNREADABLE):
        return list(map(_decode, await store.purges.within(seconds)))
    return []


async def find(store: Store, selection: Selection) -> AsyncIterator[dict[str, Address]]:
    """Batches of the selected addresses, by name. One may come twice."""
    async for batch in store.contents.scan(selection.namespace):
        found = {name: address for name, address in batch.items() if selection.takes(address)}
        if selection.goes_by_contents:
            taken = {each async for each in _narrowed(store, selection, list(found.values()))}
            found = {name: address for name, address in found.items() if address in taken}
        if found:
            yield found


async def find_in_bucket(bucket: Bucket, selection: Selection) -> AsyncIterator[list[Address]]:
    """Batches of the selected addresses, with those that have expired."""

    async def read(addresses: Sequence[Address]) -> list[bytes | None]:
        return [each.value for each in await bucket.get_many(addresses)]

    async for batch in bucket.scan(selection.namespace):
        found = list(filter(selection.takes, batch))
        yield [each async for each in _entries(read, selection, found)]


async def find_expired(
    bucket: Bucket, namespace: str | None, now: float
) -> AsyncIterator[list[Address]]:
    """Batches of the objects that can never hit again, since they have expired or are damaged."""
    async for batch in bucket.scan(namespace):
        for step in _steps(list(batch)):
            found = zip(step, await bucket.get_many(step), strict=True)
            yield [at for at, its in found if its.expires_at <= now and not its.is_later_format]


async def _narrowed(
    store: Store, selection: Selection, addresses: list[Address]
) -> AsyncIterator[Address]:
    """The addresses whose values match. Steps share their text, so a run goes as a whole."""
    for run in (each for each in addresses if each.kind == "journal"):
        steps = await steps_of(store.journal, run)
        if any(selection.takes_copy(run.namespace, step) for step in steps):
            yield run
    read = store.values.get_many
    async for address, value in read_values(read, [a for a in addresses if a.kind == "result"]):
        if (kept := as_kept_result(value)) and selection.takes_copy(address.namespace, kept):
            yield address
    entries = [each for each in addresses if each.kind not in ("journal", "result")]
    async for address in _entries(read, selection, entries):
        yield address


async def _entries(
    read: _Read, selection: Selection, addresses: list[Address]
) -> AsyncIterator[Address]:
    """The entries that match. One is read only if its address is not enough to decide."""
    unsure = []
    for address in addresses:
        by_payer = selection.keys and address.kind == "vector"
        if by_payer or selection.model is not None or selection.user is not None:
            unsure.append(address)
        else:
            yield address
    async for address, value in read_values(read, unsure):
        if (entry := as_entry(value)) and selection.takes_entry(address, entry):
            yield address


async def read_values(
    read: _Read, addresses: Sequence[Address]
) -> AsyncIterator[tuple[Address, bytes]]:
    """The addresses that still hold a value, with their values."""
    for step in _steps(addresses):
        for address, value in zip(step, await read(step), strict=True):
            if value is not None:
                yield address, value


def _steps(addresses: Sequence[Address]) -> list[Sequence[Address]]:
    return [addresses[start : start + _READ_STEP] for start in range(0, len(addresses), _READ_STEP)]
