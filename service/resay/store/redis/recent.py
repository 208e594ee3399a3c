"""The latest entries of each namespace, as digests of their parts, for `resay explain`.

Format 1: a sorted set of MessagePack records, scored by when each entry was stored.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from resay.store.redis.aside import write_aside
from resay.store.redis.connection import RedisConnection

KEPT = 1000  # for each namespace

# ARGV: how many to keep, seconds to live, then a score and a record for each digest.
_ADD = """
redis.call('ZADD', KEYS[1], unpack(ARGV, 3))
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[1])
if redis.call('TTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
"""


class Digest(Struct):
    """It holds the names of members and tools, and no text of the request."""

    key: str
    stored_at: float
    parts: dict[str, int]


async def remember(
    link: RedisConnection, namespace: str, digests: Sequence[Digest], seconds: float
) -> bool:
    """Add up to KEPT digests. False if Redis did not take them."""
    scored = [part for each in digests for part in (each.stored_at, msgspec.msgpack.encode(each))]
    name = link.names.recent(namespace)
    return await write_aside(link, _ADD, [name], KEPT, math.ceil(seconds), *scored)


async def recall(link: RedisConnection, namespace: str) -> list[Digest]:
    """Newest first."""
    name, digests = link.names.recent(namespace), []
    for packed in await link.run(lambda redis: redis.execute_command("ZREVRANGE", name, 0, -1)):  # type: ignore[no-untyped-call]
        with suppress(msgspec.DecodeError):
            digests.append(msgspec.msgpack.decode(packed, type=Digest))
    return digests
