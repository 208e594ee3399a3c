"""The lists in Redis: digests, recent purges, boards and the journal.

Format 1 of the digests: a sorted set of MessagePack records, scored by when each entry was stored.

Format 1 of the journal: a hash of records for each run, with its size under the empty name. A
sorted set lists those hashes by when each was last added to.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
from redis.asyncio import Redis

from resay.backends.store.base import Address, RunSize
from resay.backends.store.records import DIGESTS_KEPT, Digest
from resay.backends.store.redis.connection import NOW, RedisConnection, ms, write_aside

# ARGV: how many to keep, seconds to live, then a score and a record for each digest.
_ADD = """
redis.call('ZADD', KEYS[1], unpack(ARGV, 3))
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[1])
if redis.call('TTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
"""

# ARGV: a selection, how many to keep, seconds to live.
_RECORD = f"""#!lua flags=allow-oom{NOW}
redis.call('ZADD', KEYS[1], string.format('%.3f', now), ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[3])
"""
# ARGV: how many milliseconds to look back.
_SINCE = f"""{NOW}
return redis.call('ZRANGEBYSCORE', KEYS[1], string.format('%.3f', now - ARGV[1]), '+inf')
"""

# A board is a hash. Each value begins with its expiry, in 15 digits of milliseconds.
# ARGV: ms to live, then names and notes.
_POST = f"""#!lua flags=allow-oom{NOW}
local expiry = string.format('%015.0f', now + ARGV[1])
for at = 2, #ARGV, 2 do
  if ARGV[1] == '0' then redis.call('HDEL', KEYS[1], ARGV[at])
  else redis.call('HSET', KEYS[1], ARGV[at], expiry .. ARGV[at + 1]) end
end
redis.call('PEXPIRE', KEYS[1], math.max(ARGV[1], redis.call('PTTL', KEYS[1])))
"""
_READ_BOARD = f"""{NOW}
local found, notes = redis.call('HGETALL', KEYS[1]), {{}}
for at = 1, #found, 2 do
  if tonumber(string.sub(found[at + 1], 1, 15)) > now then
    notes[#notes + 1] = {{found[at], string.sub(found[at + 1], 16)}}
  else redis.pcall('HDEL', KEYS[1], found[at]) end
end
return notes
"""

_STEP = 200

# ARGV: ms to live, then names and records.
_ADD_TO_JOURNAL = """
local added = 0
for n = 2, #ARGV, 2 do
  added = added + redis.call('HSETNX', KEYS[1], ARGV[n], ARGV[n + 1]) * (#ARGV[n] + #ARGV[n + 1])
end
local size = redis.call('HINCRBY', KEYS[1], '', added)
redis.call('PEXPIRE', KEYS[1], ARGV[1], 'NX')
return size
"""
# ARGV: a run's key, ms to live.
_LIST = f"""{NOW}
redis.call('ZADD', KEYS[1], string.format('%.3f', now), ARGV[1])
redis.call('PEXPIRE', KEYS[1], math.max(ARGV[2], redis.call('PTTL', KEYS[1])))
"""
_LACKS = """
local lacking = {}
for _, name in ipairs(ARGV) do
  if redis.call('HEXISTS', KEYS[1], name) == 0 then table.insert(lacking, name) end
end
return lacking
"""


class RedisDigests:
    """The Digests in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def remember(self, namespace: str, digests: Sequence[Digest], life_s: float) -> bool:
        pack = msgspec.msgpack.encode
        scored = [part for each in digests for part in (each.stored_at, pack(each))]
        keys = [self._name(namespace)]
        return await write_aside(self._redis, _ADD, keys, DIGESTS_KEPT, math.ceil(life_s), *scored)

    async def recall(self, namespace: str) -> list[Digest]:
        command = ("ZREVRANGE", self._name(namespace), 0, -1)
        digests = []
        for packed in await self._redis.run(lambda client: client.execute_command(*command)):  # type: ignore[no-untyped-call]
            with suppress(msgspec.DecodeError):
                digests.append(msgspec.msgpack.decode(packed, type=Digest))
        return digests

    def _name(self, namespace: str) -> str:
        return self._redis.names.of(Address("recent", namespace))


class RedisPurges:
    """The Purges in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._keys = [redis.names.purges()]

    async def record(self, selection: bytes, kept: int, life_s: int) -> None:
        await self._redis.script(_RECORD, self._keys, selection, kept, life_s)

    async def within(self, seconds: float) -> list[bytes]:
        return list(await self._redis.script(_SINCE, self._keys, seconds * 1000))


class RedisBoards:
    """The Boards in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def post(self, board: str, notes: Mapping[str, bytes], life_s: float) -> bool:
        keys = [self._redis.names.board(board)]
        terms = chain.from_iterable(notes.items())
        return await write_aside(self._redis, _POST, keys, ms(life_s), *terms)

    async def read(self, board: str) -> dict[str, bytes]:
        notes = await self._redis.script(_READ_BOARD, [self._redis.names.board(board)])
        return {name.decode(): note for name, note in notes}


class RedisJournal:
    """The Journal in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._names = redis.names

    async def add(self, run: Address, records: Mapping[str, bytes], life_s: float) -> int:
        name = self._names.of(run)
        terms = [part for each in records.items() for part in each]
        sent = sum(map(len, terms))
        size = await self._redis.script(_ADD_TO_JOURNAL, [name], ms(life_s), *terms, size=sent)
        await self._redis.script(_LIST, [self._names.runs()], name, ms(life_s))
        return int(size)

    async def lacks(self, run: Address, names: Sequence[str]) -> list[str]:
        return [
            name.decode()
            for step in _in_steps(names)
            for name in await self._redis.script(_LACKS, [self._names.of(run)], *step)
        ]

    async def get(self, run: Address, names: Sequence[str]) -> list[bytes | None]:
        return [
            record
            for step in _in_steps(names)
            for record in await self._command("HMGET", self._names.of(run), *step)
        ]

    async def starting_with(self, run: Address, start: str) -> list[bytes]:
        found, cursor = {}, None
        while cursor != 0:
            terms = (cursor or 0, "MATCH", f"{start}*", "COUNT", _STEP)
            cursor, records = await self._command("HSCAN", self._names.of(run), *terms)
            found.update(records)
        return list(found.values())

    async def runs(self) -> list[RunSize]:
        """List the runs, and drop from the index those that expired or were evicted or purged."""
        index = self._names.runs()
        listed: Any = await self._redis.run(
            lambda client: client.zrange(index, 0, -1, withscores=True)
        )
        times = {name.decode(): float(at) / 1000 for name, at in listed}

        async def read_sizes(client: Redis) -> list[Any]:
            pipeline = client.pipeline(transaction=False)
            for name in times:
                pipeline.hget(name, "")
            return await pipeline.execute()

        sizes = dict(zip(times, await self._redis.run(read_sizes), strict=True))
        if gone := [name for name, size in sizes.items() if size is None]:
            await self._command("ZREM", index, *gone)
        parse = self._names.parse
        return [
            RunSize(parse(name), times[name], int(size)) for name, size in sizes.items() if size
        ]

    async def drop(self, run: Address) -> None:
        await self._command("UNLINK", self._names.of(run))

    async def _command(self, *words: object) -> Any:
        return await self._redis.run(lambda client: client.execute_command(*words))  # type: ignore[no-untyped-call]


def _in_steps(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[start : start + _STEP] for start in range(0, len(names), _STEP)]
