"""The outputs of cacheable tools, and how often they were of use."""

import math
import time
from typing import Literal

import msgspec
from msgspec import Struct

from resay import jsontext
from resay.store.redis import purges
from resay.store.redis.connection import RedisConnection
from resay.store.redis.names import escape
from resay.store.redis.sweep import Selection

_STATS_IDLE_S = 90 * 86400

# KEYS: stats. ARGV: the field to count, the field of saved seconds, those seconds, lifetime.
_COUNT = """
redis.call('HINCRBY', KEYS[1], ARGV[1], 1)
redis.call('HINCRBYFLOAT', KEYS[1], ARGV[2], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
"""


class CachedOutput(Struct, frozen=True):
    content: str
    seconds: float
    stored_at: float
    version: Literal[1] = 1


_decode = msgspec.json.Decoder(CachedOutput).decode


class ToolCache:
    """One tool's entries in one namespace. Its methods raise CacheDown."""

    def __init__(self, link: RedisConnection, namespace: str, tool: str) -> None:
        self._link = link
        self._namespace = namespace
        self._tool = tool

    async def get(self, digest: str, max_age_s: float) -> CachedOutput | None:
        """The age is checked too, since an entry may be from when the tool had a longer life."""
        (raw,) = await self._link.read(self._name(digest))
        try:
            found = _decode(raw) if raw else None
        except jsontext.UNREADABLE:
            return None
        return found if found and time.time() - found.stored_at <= max_age_s else None

    async def put(self, digest: str, content: str, seconds: float, life_s: float) -> None:
        """Keep the output of a tool that has just run for `seconds`."""
        begun = time.monotonic() - seconds
        packed = jsontext.encode(CachedOutput(content, seconds, time.time()))
        name, life_ms = self._name(digest), math.ceil(life_s * 1000)
        await self._link.run(lambda redis: redis.set(name, packed, px=life_ms), len(packed))
        if await purges.purged(self._link, name, None, since=begun):
            await self._unlink([name.encode()])

    async def count(self, hit: CachedOutput | None) -> None:
        tool = escape(self._tool)
        counted, saved_s = ("hits", hit.seconds) if hit else ("misses", 0)
        stats = self._link.names.tool_stats(self._namespace)
        fields = (f"{tool}:{counted}", f"{tool}:saved_s")
        await self._link.script(_COUNT, [stats], *fields, f"{saved_s:.6f}", _STATS_IDLE_S)

    async def forget(self, digest: str) -> int:
        await purges.record(self._link, Selection(self._namespace, tool=self._tool, digest=digest))
        return await self._unlink([self._name(digest).encode()])

    async def forget_all(self) -> int:
        await purges.record(self._link, Selection(self._namespace, tool=self._tool))
        return sum([await self._unlink(names) async for names in self._link.scan(self._name("*"))])

    async def _unlink(self, names: list[bytes]) -> int:
        return int(await self._link.run(lambda redis: redis.unlink(*names)))

    def _name(self, digest: str) -> str:
        return self._link.names.cached_tool(self._namespace, self._tool, digest)
