"""The atomic updates in Redis: claims, shared limits and tool calls.

Format 1 of a request's repeats in a run: a hash with each request's sample under `=` and its id,
and the `count` of samples given out. Those that were freed are in a sorted set beside it.
"""

from resay.backends.store.base import Address, Snapshot, Turn
from resay.backends.store.redis.connection import NOW, RedisConnection, ms
from resay.protocol.messages import RunRef

_CLAIM = """
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'EX', ARGV[2])
return redis.call('GET', KEYS[1])
"""
# KEYS: the hash and the freed samples. ARGV: the request's field, ms to live.
# With the first line, a Redis that is full refuses it although it begins by removing.
_TAKE_SAMPLE = """#!lua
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

_HELD = f"""{NOW}
now = string.format('%.3f', now)
local held = redis.call('GET', KEYS[1]) or ''
local version = redis.sha1hex(held)
"""
_READ = _HELD + "return {held, version, now}"

# ARGV: the version, ms to live, the state.
_SWAP = (
    _HELD
    + """
if version ~= ARGV[1] then return {held, version, now} end
redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[2])
return {1, redis.sha1hex(ARGV[3]), now}
"""
)

# A lease ends by the time in it, and its key lives on. That is how a call whose runner died is
# told from one that was never begun.
_HOLD = f"""{NOW}
now = math.floor(now)
local function hold()
  redis.call('HSET', KEYS[2], 'token', ARGV[1], 'until', string.format('%d', now + ARGV[2]))
  redis.call('PEXPIRE', KEYS[2], ARGV[2] + ARGV[3])
end
"""

# KEYS: outcome, runner. ARGV: token, lease ms, keep ms. Gives the outcome, or a Turn's number.
_TAKE = f"""{_HOLD}
local outcome = redis.call('GET', KEYS[1])
if outcome then return outcome end
local token, ends, turn = unpack(redis.call('HMGET', KEYS[2], 'token', 'until', 'turn'))
if token == ARGV[1] then return tonumber(turn) end
if token and tonumber(ends) > now then return 0 end
turn = token and 2 or 1
redis.call('HSET', KEYS[2], 'turn', turn)
hold()
return turn
"""
_RENEW = f"""#!lua flags=allow-oom{_HOLD}
if redis.call('HGET', KEYS[2], 'token') == ARGV[1] then hold() end
"""

# KEYS: outcome, runner. ARGV: outcome, keep ms. Gives the outcome that was first.
# A Redis that is full takes it all the same, or the tool would run again.
_RECORD = """#!lua flags=allow-oom
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
redis.call('DEL', KEYS[2])
return redis.call('GET', KEYS[1])
"""


class RedisClaims:
    """The Claims in Redis."""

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


class RedisLimits:
    """The Limits in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def read(self, name: str) -> Snapshot:
        held, version, now_ms = await self._redis.script(_READ, [self._redis.names.limits(name)])
        return Snapshot(held, version, float(now_ms) / 1000)

    async def swap(
        self, name: str, version: bytes, state: bytes, life_s: float
    ) -> tuple[bool, Snapshot]:
        keys = [self._redis.names.limits(name)]
        held, version, now_ms = await self._redis.script(_SWAP, keys, version, ms(life_s), state)
        return held == 1, Snapshot(state if held == 1 else held, version, float(now_ms) / 1000)


class RedisToolCalls:
    """The ToolCalls in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def take(
        self, call: Address, token: str, lease_s: float, keep_s: float
    ) -> bytes | Turn | None:
        reply = await self._redis.script(_TAKE, self._keys(call), token, ms(lease_s), ms(keep_s))
        return reply if isinstance(reply, bytes) else Turn(reply) if reply else None

    async def renew(self, call: Address, token: str, lease_s: float, keep_s: float) -> None:
        await self._redis.script(_RENEW, self._keys(call), token, ms(lease_s), ms(keep_s))

    async def record(self, call: Address, outcome: bytes, keep_s: float) -> bytes:
        keys, size = self._keys(call), len(outcome)
        return bytes(await self._redis.script(_RECORD, keys, outcome, ms(keep_s), size=size))

    def _keys(self, call: Address) -> tuple[str, str]:
        return self._redis.names.of(call), self._redis.names.tool_runner(call)
