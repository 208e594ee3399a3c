"""Values, leases and the listing of keys, in Redis."""

from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from resay.backends.store.base import AWAITED_S, HANDOFF_S, Address, Write
from resay.backends.store.redis.connection import ETAG, RedisConnection, ms
from resay.core.memory import ByteReservation

# KEYS: any of one slot. ARGV: an etag.
_DISCARD = f"""{ETAG}
local count = 0
for _, key in ipairs(KEYS) do
  if etag(key) == ARGV[1] then count = count + redis.call('DEL', key) end
end
return count
"""

_HANDOFF_MS, _AWAITED_MS = ms(HANDOFF_S), ms(AWAITED_S)

# KEYS of these scripts: the lease, its latest holder, and a flag that twins wait for it.
# ARGV begins with the caller's token.

# More KEYS: those that must be vacant. ARGV: lease ms, awaited ms. Gives the holder's token.
_TAKE = """
if #KEYS > 3 and redis.call('EXISTS', unpack(KEYS, 4)) > 0 then return '' end
local holder = redis.call('GET', KEYS[1])
if not holder then
  holder = redis.call('GET', KEYS[2])
  if holder then redis.call('SET', KEYS[1], holder, 'PX', math.ceil(ARGV[2] / 2)) end
  redis.call('DEL', KEYS[2])
end
if holder and holder ~= ARGV[1] then
  redis.call('SET', KEYS[3], '', 'PX', ARGV[3])
  return holder
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
return ARGV[1]
"""

# ARGV: as for _TAKE.
_RENEW = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) == ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
end
"""

# More KEYS: the handoff, then each place. ARGV: the outcome, handoff ms, then for each place the
# etag that is expected there and its ms. Gives 0, and does nothing, if a place holds another.
_FINISH = f"""{ETAG}
for place = 5, #KEYS do
  local found = etag(KEYS[place])
  if found ~= ARGV[2 * place - 6] and found ~= string.sub(ARGV[2], 1, 6) then return 0 end
end
for place = 5, #KEYS do
  local life = ARGV[2 * place - 5]
  if life ~= '0' then redis.call('SET', KEYS[place], ARGV[2], 'PX', life) end
end
if ARGV[3] ~= '0' and redis.call('EXISTS', KEYS[3]) == 1 then
  redis.call('SET', KEYS[4], ARGV[2], 'PX', ARGV[3])
end
if redis.pcall('GET', KEYS[2]) == ARGV[1] then redis.call('DEL', KEYS[2]) end
if redis.pcall('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[3]) end
return 1
"""


class RedisValues:
    """The ValueStore in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._name_of = redis.names.of

    def get_many(
        self, addresses: Sequence[Address], memory: ByteReservation | None = None
    ) -> Coroutine[Any, Any, list[bytes | None]]:
        return self._redis.read(*map(self._name_of, addresses), memory=memory)

    async def put_many(
        self, values: Mapping[Address, bytes], life_s: float, *, replace: bool = True
    ) -> None:
        async def write(client: Redis) -> None:
            pipeline = client.pipeline(transaction=False)
            for address, value in values.items():
                pipeline.set(self._name_of(address), value, px=ms(life_s), nx=not replace)
            await pipeline.execute()

        self._redis.evictor.note_write(size := sum(map(len, values.values())))
        await self._redis.run(write, size)

    async def discard(self, etag: bytes, addresses: Sequence[Address]) -> int:
        return int(await self._redis.script(_DISCARD, list(map(self._name_of, addresses)), etag))


class RedisLeases:
    """The Leases in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._names = redis.names

    async def take(
        self, lease: Address, token: str, life_s: float, vacant: Sequence[Address] = ()
    ) -> str:
        keys = (*self._names.lease_keys(lease), *map(self._names.of, vacant))
        holder: bytes = await self._redis.script(_TAKE, keys, token, ms(life_s), _AWAITED_MS)
        return holder.decode(errors="replace")

    async def renew(self, lease: Address, token: str, life_s: float) -> None:
        keys = self._names.lease_keys(lease)
        await self._redis.script(_RENEW, keys, token, ms(life_s), _AWAITED_MS)

    async def poll(
        self, lease: Address, holder: str, memory: ByteReservation
    ) -> tuple[bool, bytes | None]:
        names = (self._names.of(lease), self._names.handoff(lease, holder))
        token, outcome = await self._redis.read(*names, memory=memory)
        return token is not None and token.decode(errors="replace") == holder, outcome

    async def finish(
        self, lease: Address, token: str, packed: bytes, writes: Sequence[Write], *, share: bool
    ) -> bool:
        names = self._names
        places = (names.of(write.address) for write in writes)
        keys = (*names.lease_keys(lease), names.handoff(lease, token), *places)
        terms = (term for write in writes for term in (write.seen, ms(write.life_s)))
        args = (token, packed, _HANDOFF_MS if share else 0, *terms)
        self._redis.evictor.note_write(len(packed))
        return bool(await self._redis.script(_FINISH, keys, *args, size=len(packed)))

    async def withdraw(self, lease: Address, token: str) -> None:
        await self._redis.run(lambda client: client.delete(self._names.handoff(lease, token)))


class RedisContents:
    """Lists and removes resay's keys."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._names = redis.names

    def name_of(self, address: Address) -> str:
        return self._names.of(address)

    async def scan(self, namespace: str | None) -> AsyncIterator[dict[str, Address]]:
        async for batch in self._redis.scan(self._names.pattern(namespace=namespace)):
            names = (name.decode(errors="replace") for name in batch)
            yield {name: self._names.parse(name) for name in names}

    async def remove(self, names: Sequence[str]) -> int:
        return int(await self._redis.run(lambda client: client.unlink(*names)))
