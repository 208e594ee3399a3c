"""Small records that workers agree on: who has an attempt, and how often a message was started."""

from resay import jsontext
from resay.messages import RunRef
from resay.store.redis.connection import RedisConnection
from resay.tool_ids import Origin

_CLAIM_S = 30 * 86400
_STARTS_S = 86400

_CLAIM = """
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'EX', ARGV[2])
return redis.call('GET', KEYS[1])
"""
_COUNT = """
local count = redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], ARGV[1])
return count
"""


async def claim_attempt(link: RedisConnection, run: RunRef, origin: Origin) -> bool:
    """Whether this request and answer were the first to use the attempt."""
    claimant = jsontext.encode((origin.request_id, origin.answer_id))
    name = link.names.attempt(origin.namespace, run)
    return bool(await link.script(_CLAIM, [name], claimant, _CLAIM_S) == claimant)


async def count_start(link: RedisConnection, digest: str) -> int:
    return int(await link.script(_COUNT, [link.names.starts(digest)], _STARTS_S))


async def forget_starts(link: RedisConnection, digest: str) -> None:
    await link.run(lambda redis: redis.delete(link.names.starts(digest)))
