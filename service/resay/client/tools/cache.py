"""The outputs of cacheable tools, their lifetimes, and how often they were of use.

Format 1: CachedOutput, LastRun and Lifetime, each as JSON.
"""

import zlib
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from resay.backends.store import purging
from resay.backends.store.base import Address, Store
from resay.backends.store.purging import Selection
from resay.backends.store.records import ToolCounts
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.settings.schema import MAX_TTL_S

_S = TypeVar("_S", bound=Struct)

_REMEMBERED_LIVES = 10  # for so many lifetimes, a miss is known to be an expiry


class CachedOutput(Struct, frozen=True):
    """A tool's output, as the cache has it."""

    content: str
    seconds: float
    stored_at: float
    version: Literal[1] = 1


class LastRun(Struct, frozen=True):
    """A checksum of a tool's latest output.

    It is kept after the output expires, to tell whether the next output is the same.
    """

    at: float
    checksum: int
    version: Literal[1] = 1


class Lifetime(Struct, frozen=True):
    """A cached tool's lifetime, as set with `Toolbox.set_cache_s`.

    It applies only while the lifetime that the code declares is still `instead_of`.
    """

    cache_s: float
    instead_of: float
    version: Literal[1] = 1


class ToolLookup(NamedTuple):
    """What the cache has for one call of a tool."""

    life_s: float
    hit: CachedOutput | None
    expired: LastRun | None  # the run whose output would have been a hit with a longer life


def _decoded(raw: bytes | None, kind: type[_S]) -> _S | None:
    with suppress(*jsontext.UNREADABLE):
        return msgspec.json.decode(raw or b"", type=kind)
    return None


class ToolCache:
    """One tool's entries in one namespace. Its methods raise CacheDown."""

    def __init__(self, store: Store, clock: Clock, namespace: str, tool: str) -> None:
        self._store = store
        self._clock = clock
        self._namespace = namespace
        self._tool = tool
        self._lifetime = Address("lifetime", namespace, tool)

    async def look_up(self, fingerprint: str, declared_s: float) -> ToolLookup:
        """The age is checked too, since an entry may be from when the tool had a longer life."""
        places = (self._lifetime, self._address(fingerprint), self._address(fingerprint, "ran"))
        lifetime, output, ran = await self._store.values.get_many(places)
        changed = _decoded(lifetime, Lifetime)
        life_s = changed.cache_s if changed and changed.instead_of == declared_s else declared_s
        oldest = self._clock.now() - life_s
        if (found := _decoded(output, CachedOutput)) and found.stored_at >= oldest:
            return ToolLookup(life_s, found, None)
        last = _decoded(ran, LastRun)
        return ToolLookup(life_s, None, last if last and last.at < oldest else None)

    async def put(self, fingerprint: str, content: str, seconds: float, life_s: float) -> None:
        """Keep the output of a tool that has just run for `seconds`."""
        clock, address, values = self._clock, self._address(fingerprint), self._store.values
        begun, now = clock.monotonic() - seconds, clock.now()
        await values.put_many(
            {address: jsontext.encode(CachedOutput(content, seconds, now))}, life_s
        )
        purges = await purging.within(self._store, clock.monotonic() - begun)
        if any(each.takes(address) for each in purges):
            await self._remove(address)
            return
        ran = jsontext.encode(LastRun(now, zlib.crc32(content.encode())))
        await values.put_many({self._address(fingerprint, "ran"): ran}, life_s * _REMEMBERED_LIVES)

    async def count(self, lookup: ToolLookup, content: str | None = None) -> None:
        """`content` is what the tool gave, if it ran and did not fail."""
        life_s, hit, expired = lookup
        more = ToolCounts(1, 0, hit.seconds, life_s) if hit else ToolCounts(0, 1, 0, life_s)
        if expired and content is not None:
            more.expiries, more.unchanged = 1, int(zlib.crc32(content.encode()) == expired.checksum)
        await self._store.stats.count_tool(self._namespace, self._tool, more)

    async def set_lifetime(self, cache_s: float, declared_s: float) -> None:
        changed = {self._lifetime: jsontext.encode(Lifetime(cache_s, declared_s))}
        await self._store.values.put_many(changed, MAX_TTL_S)

    async def forget(self, fingerprint: str) -> int:
        selection = Selection(self._namespace, tool=self._tool, fingerprint=fingerprint)
        await purging.record(self._store, selection)
        return await self._remove(self._address(fingerprint))

    async def forget_all(self) -> int:
        store, selection = self._store, Selection(self._namespace, tool=self._tool)
        await purging.record(store, selection)
        batches = purging.find(store, selection)
        return sum([await store.contents.remove(list(batch)) async for batch in batches])

    async def _remove(self, address: Address) -> int:
        contents = self._store.contents
        return await contents.remove([contents.name_of(address)])

    def _address(self, fingerprint: str, kind: str = "tool") -> Address:
        return Address(kind, self._namespace, self._tool, fingerprint)
