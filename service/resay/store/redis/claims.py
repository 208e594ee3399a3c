"""Who has a run's attempt or a sample, and how often a suspected poison message was started.

Format 1 of a request's repeats in a run: a hash with each request's sample under `=` and its id,
and the `count` of samples given out. Those that were freed are in a sorted set beside it.
"""

from resay.protocol.messages import RunRef
from resay.store.base import Address
from resay.store.redis.connection import RedisConnection
from resay.store.redis.lua import ms

_CLAIM = """
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'EX', ARGV[2])
return redis.call('GET', KEYS[1])
"""
# KEYS: the hash and the freed samples. ARGV: the request's field, ms to live.
_TAKE_SAMPLE = """
local sample = redis.call('HGET', KEYS[1], ARGV[1])
if not sample then
  if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('DEL', KEYS[2]) end
  sample = redis.call('ZPOPMIN', KEYS[2])[1] or redis.call('HINCRBY', KEYS[1], 'count', 1) - 1
  redis.call('HSET', KEYS[1], ARGV[1], sample)
end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return tonumber(sample)
"""
_FREE_SAMPLE = """
local sample = redis.call('HGET', KEYS[1], ARGV[1])
if sample then
  redis.call('ZADD', KEYS[2], sample, sample)
  redis.call('PEXPIRE', KEYS[2], redis.call('PTTL', KEYS[1]))
  redis.call('HDEL', KEYS[1], ARGV[1])
end
"""
_COUNT = """
local count = redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], ARGV[1])
return count
"""


class Claims:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def claim_attempt(
        self, namespace: str, run: RunRef, claimant: bytes, life_s: int
    ) -> bytes:
        name = self._redis.names.attempt(namespace, run)
        return bytes(await self._redis.script(_CLAIM, [name], claimant, life_s))

    async def take_sample(self, repeats: Address, request_id: str, life_s: float) -> int:
        keys = self._sample_keys(repeats)
        return int(await self._redis.script(_TAKE_SAMPLE, keys, f"={request_id}", ms(life_s)))

    async def free_sample(self, repeats: Address, request_id: str) -> None:
        await self._redis.script(_FREE_SAMPLE, self._sample_keys(repeats), f"={request_id}")

    def _sample_keys(self, repeats: Address) -> tuple[str, str]:
        return self._redis.names.of(repeats), self._redis.names.freed_samples(repeats)

    async def count_start(self, fingerprint: str, life_s: int) -> int:
        name = self._redis.names.starts(fingerprint)
        return int(await self._redis.script(_COUNT, [name], life_s))

    async def forget_starts(self, fingerprint: str) -> None:
        await self._redis.run(lambda client: client.delete(self._redis.names.starts(fingerprint)))
