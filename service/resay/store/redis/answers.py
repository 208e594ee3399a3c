"""Packed values, each a string key with a lifetime."""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from resay.core.memory import Hold
from resay.store.base import Address
from resay.store.redis.connection import RedisConnection
from resay.store.redis.lua import MARK, ms

# KEYS: any of one slot. ARGV: a mark.
_DISCARD = f"""{MARK}
local count = 0
for _, key in ipairs(KEYS) do
  if mark(key) == ARGV[1] then count = count + redis.call('DEL', key) end
end
return count
"""


class Answers:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._name_of = redis.names.of

    def get_many(
        self, addresses: Sequence[Address], hold: Hold | None = None
    ) -> Coroutine[Any, Any, list[bytes | None]]:
        return self._redis.read(*map(self._name_of, addresses), hold=hold)

    async def put_many(
        self, values: Mapping[Address, bytes], life_s: float, *, replace: bool = True
    ) -> None:
        async def write(client: Redis) -> None:
            pipeline = client.pipeline(transaction=False)
            for address, value in values.items():
                pipeline.set(self._name_of(address), value, px=ms(life_s), nx=not replace)
            await pipeline.execute()

        await self._redis.run(write, sum(map(len, values.values())))

    async def discard(self, mark: bytes, addresses: Sequence[Address]) -> int:
        return int(await self._redis.script(_DISCARD, list(map(self._name_of, addresses)), mark))
