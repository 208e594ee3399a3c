"""Session state. Format 1: a hash of a thread's values, and a sorted set of their names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from resay.backends.store.base import Address
from resay.backends.store.redis.connection import RedisConnection, ms

# KEYS of these scripts: the hash and the sorted set. ARGV begins with their lifetime, or 0.
_SLIDE = """
for _, key in ipairs(KEYS) do
  if ARGV[1] == '0' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ARGV[1]) end
end
"""

# ARGV: HSET or HSETNX, then names and values. An empty value removes its name.
_WRITE = f"""
for at = 3, #ARGV, 2 do
  if ARGV[at + 1] == '' then
    redis.call('HDEL', KEYS[1], ARGV[at])
    redis.call('ZREM', KEYS[2], ARGV[at])
  else
    redis.call(ARGV[2], KEYS[1], ARGV[at], ARGV[at + 1])
    redis.call('ZADD', KEYS[2], 0, ARGV[at])
  end
end
{_SLIDE}"""

# ARGV: names.
_READ = f"""{_SLIDE}
local values = {{}}
for at = 2, #ARGV do values[at - 1] = redis.call('HGET', KEYS[1], ARGV[at]) or '' end
return values
"""

# ARGV: how the names start, and how many. No UTF-8 holds the byte 255.
_NAMES = f"""{_SLIDE}
local start = '[' .. ARGV[2]
return redis.call('ZREVRANGEBYLEX', KEYS[2], start .. '\\255', start, 'LIMIT', 0, ARGV[3])
"""


class RedisThreads:
    """The Threads in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._names = redis.names

    async def write(
        self,
        thread: Address,
        values: Mapping[str, bytes | None],
        life_s: float,
        *,
        replace: bool = True,
    ) -> None:
        pairs = [each for name, value in values.items() for each in (name, value or b"")]
        await self._run(_WRITE, thread, life_s, "HSET" if replace else "HSETNX", *pairs)

    async def read(
        self, thread: Address, names: Sequence[str], life_s: float
    ) -> list[bytes | None]:
        return [value or None for value in await self._run(_READ, thread, life_s, *names)]

    async def names(self, thread: Address, start: str, life_s: float, most: int = -1) -> list[str]:
        return [name.decode() for name in await self._run(_NAMES, thread, life_s, start, str(most))]

    async def drop(self, thread: Address) -> None:
        await self._redis.run(lambda client: client.unlink(*self._names.thread_keys(thread)))

    async def _run(self, lua: str, thread: Address, life_s: float, *args: str | bytes) -> Any:
        keys, size = self._names.thread_keys(thread), sum(map(len, args))
        life_ms = 0 if life_s == math.inf else ms(life_s)
        return await self._redis.script(lua, keys, life_ms, *args, size=size)
