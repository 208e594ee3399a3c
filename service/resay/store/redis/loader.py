"""Writes the items of an export file to Redis, a bounded step at a time."""

import math

from redis.asyncio import Redis

from resay.errors import CacheDown
from resay.store.archive import Answer, Item, Parts, ToolResult
from resay.store.entries import pack
from resay.store.redis import recent
from resay.store.redis.connection import RedisConnection

_STEP_ITEMS = 200
_STEP_BYTES = 4 << 20


class Loader:
    def __init__(self, link: RedisConnection, namespace: str, ttl_s: float) -> None:
        self._link = link
        self._namespace = namespace
        self._ttl_s = ttl_s
        self._values: dict[str, bytes] = {}
        self._digests: list[recent.Digest] = []
        self._size = 0

    async def add(self, item: Item) -> None:
        names = self._link.names
        match item:
            case Answer():
                self._set(names.answer(self._namespace, item.key), pack(item.entry()))
            case ToolResult():
                self._set(names.cached_tool(self._namespace, item.tool, item.digest), item.value)
            case Parts():
                self._digests.append(recent.Digest(item.key, item.stored_at, item.parts))
        if len(self._values) + len(self._digests) >= _STEP_ITEMS or self._size >= _STEP_BYTES:
            await self.flush()

    def _set(self, name: str, value: bytes) -> None:
        self._values[name] = value
        self._size += len(value)

    async def flush(self) -> None:
        link, digests = self._link, self._digests
        await link.run(self._write_values, self._size)
        if digests and not await recent.remember(link, self._namespace, digests, self._ttl_s):
            raise CacheDown(f"Redis at {link.address} did not take all of the file")
        self._values, self._digests, self._size = {}, [], 0

    async def _write_values(self, redis: Redis) -> None:
        pipeline = redis.pipeline(transaction=False)
        for name, value in self._values.items():
            pipeline.set(name, value, px=math.ceil(self._ttl_s * 1000))
        await pipeline.execute()
