"""Finds, reads and removes keys in small steps, so that Redis goes on serving."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from msgspec import Struct

from resay.store.entries import Entry, Unreadable, unpack
from resay.store.redis.connection import RedisConnection
from resay.store.redis.names import Parsed

ANSWERS = ("answer", "receipt")
# Leases and attempt claims are never removed: they keep calls single and ids unique.
EVERYTHING = (*ANSWERS, "tool", "outcome", "recent")

_READ_STEP = 50  # answers can be large


class Selection(Struct, frozen=True, omit_defaults=True):
    """What matches all that is given."""

    namespace: str | None = None
    keys: frozenset[str] = frozenset()
    model: str | None = None
    tool: str | None = None
    digest: str | None = None  # of one call of that tool

    @property
    def kinds(self) -> Sequence[str]:
        if self.tool is not None:
            return ("tool",)
        return ANSWERS if self.keys or self.model is not None else EVERYTHING

    def takes(self, name: Parsed) -> bool:
        """As far as its name can tell."""
        return (
            name.kind in self.kinds
            and self.namespace in (None, name.namespace)
            and (not self.keys or name.key in self.keys)
            and self.tool in (None, name.tool[0])
            and self.digest in (None, name.tool[1])
        )


async def find(link: RedisConnection, selection: Selection) -> AsyncIterator[str]:
    """The names of the Redis keys that are selected. One may come twice."""
    async for batch in link.scan(link.names.pattern(namespace=selection.namespace)):
        found = (name.decode(errors="replace") for name in batch)
        names = [name for name in found if selection.takes(link.names.parse(name))]
        if selection.model is not None:
            names = [
                name
                async for name, value in read_values(link, names)
                if (entry := as_entry(value)) and entry.model == selection.model
            ]
        for name in names:
            yield name


async def read_values(
    link: RedisConnection, names: Sequence[str]
) -> AsyncIterator[tuple[str, bytes]]:
    """The keys that still exist, with their values."""
    for start in range(0, len(names), _READ_STEP):
        step = names[start : start + _READ_STEP]
        for name, value in zip(step, await link.read(*step), strict=True):
            if value is not None:
                yield name, value


def as_entry(value: bytes) -> Entry | None:
    with suppress(Unreadable):
        if isinstance(entry := unpack(value), Entry):
            return entry
    return None


async def remove(link: RedisConnection, names: Sequence[str]) -> int:
    return int(await link.run(lambda redis: redis.unlink(*names)))
