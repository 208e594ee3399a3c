"""What a purge selects, and how a call that was under way is kept from undoing one.

A purge is recorded before it looks for values, and a writer asks for purges after it has written.
So either the purge finds the write, or the writer finds the purge and takes the write back. That
needs no transaction over two keys, which Redis Cluster would refuse.

Format 1: each selection as JSON.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from resay.backends.store.base import Address, Store
from resay.backends.store.entries import Entry, as_entry
from resay.backends.store.jobs import KeptResult, as_kept_result
from resay.backends.store.journal import JournalStep, steps_of
from resay.core import jsontext
from resay.core.errors import CacheCommandError, CacheDown

ANSWERS = ("answer", "unfit", "receipt", "vector", "listed", "journal", "result")
# Leases, claims, pins and cancels are never removed: work that is under way depends on them.
# Sessions are no cache, and stay too.
EVERYTHING = (*ANSWERS, "tool", "ran", "outcome", "recent")

_NOT_BY_KEY = ("journal", "result", "vector")  # their values say which keys they concern
_KEPT = 10_000
_LIFE_S = 86400
_READ_STEP = 50  # answers can be large


class Selection(Struct, frozen=True, omit_defaults=True):
    """The values that match all that is given."""

    namespace: str | None = None
    keys: frozenset[str] = frozenset()
    model: str | None = None
    tool: str | None = None
    fingerprint: str | None = field(default=None, name="digest")  # of one call of that tool

    @property
    def kinds(self) -> Sequence[str]:
        if self.tool is not None:
            return ("tool",)
        return ANSWERS if self.keys or self.model is not None else EVERYTHING

    def takes(self, address: Address) -> bool:
        """Whether a value matches, as far as its address can tell."""
        return (
            address.kind in self.kinds
            and self.namespace in (None, address.namespace)
            and (not self.keys or address.key in self.keys or address.kind in _NOT_BY_KEY)
            and self.tool in (None, address.key)
            and self.fingerprint in (None, address.detail)
        )

    def takes_copy(self, namespace: str, copy: JournalStep | KeptResult) -> bool:
        answer = Address("answer", namespace, copy.key or "")
        return self.takes(answer) and self.model in (None, copy.model)

    def takes_vector(self, key: str, entry: Entry) -> bool:
        """A list's key selects the vectors that the list paid for."""
        by_key = not self.keys or not self.keys.isdisjoint((key, entry.payer))
        return by_key and self.model in (None, entry.model)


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


async def purged(store: Store, address: Address, model: str | None, *, within_s: float) -> bool:
    selections = await within(store, within_s)
    return any(each.takes(address) and each.model in (None, model) for each in selections)


async def find(store: Store, selection: Selection) -> AsyncIterator[dict[str, Address]]:
    """Batches of the selected addresses, by name. One may come twice."""
    async for batch in store.contents.scan(selection.namespace):
        found = {name: address for name, address in batch.items() if selection.takes(address)}
        if selection.keys or selection.model is not None:
            taken = {each async for each in _narrowed(store, selection, list(found.values()))}
            found = {name: address for name, address in found.items() if address in taken}
        if found:
            yield found


async def _narrowed(
    store: Store, selection: Selection, addresses: list[Address]
) -> AsyncIterator[Address]:
    """Those that match by what they hold. Steps share their text, so a run goes as a whole."""
    for run in (each for each in addresses if each.kind == "journal"):
        steps = await steps_of(store.journal, run)
        if any(selection.takes_copy(run.namespace, step) for step in steps):
            yield run
    async for address, value in read_values(store, [a for a in addresses if a.kind == "result"]):
        if (kept := as_kept_result(value)) and selection.takes_copy(address.namespace, kept):
            yield address
    async for address, value in read_values(store, [a for a in addresses if a.kind == "vector"]):
        if (entry := as_entry(value)) and selection.takes_vector(address.key, entry):
            yield address
    entries = [each for each in addresses if each.kind not in _NOT_BY_KEY]
    if selection.model is None:
        for address in entries:
            yield address
        return
    async for address, value in read_values(store, entries):
        if (entry := as_entry(value)) and entry.model == selection.model:
            yield address


async def read_values(
    store: Store, addresses: Sequence[Address]
) -> AsyncIterator[tuple[Address, bytes]]:
    """The addresses that still hold a value, with their values."""
    for start in range(0, len(addresses), _READ_STEP):
        step = addresses[start : start + _READ_STEP]
        for address, value in zip(step, await store.values.get_many(step), strict=True):
            if value is not None:
                yield address, value
