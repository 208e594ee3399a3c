"""The purges of the last day, so that a call that was under way does not undo one.

A purge is recorded before it looks for keys, and a writer asks for purges after it has written.
So either the purge finds the write, or the writer finds the purge and takes the write back. That
needs no two keys in one script, which Cluster would refuse.

Format 1: a sorted set of selections as JSON, scored by Redis's time in milliseconds.
"""

import time
from contextlib import suppress

import msgspec

from resay import jsontext
from resay.errors import CacheCommandError, CacheDown
from resay.store.redis.clock import NOW
from resay.store.redis.connection import RedisConnection
from resay.store.redis.sweep import Selection

_KEPT = 10_000
_LIFE_S = 86400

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

_decode = msgspec.json.Decoder(Selection).decode


async def record(link: RedisConnection, selection: Selection) -> None:
    """A Redis that refuses the record can still be purged, so only an outage is raised."""
    terms = (jsontext.encode(selection), _KEPT, _LIFE_S)
    try:
        await link.script(_RECORD, [link.names.purges()], *terms)
    except CacheDown:
        if "down" in link.health.problems:
            raise


async def purged(link: RedisConnection, name: str, model: str | None, *, since: float) -> bool:
    """Whether a purge has selected a Redis key since that time of `time.monotonic`."""
    parsed, back_ms = link.names.parse(name), (time.monotonic() - since) * 1000
    with suppress(CacheCommandError, *jsontext.UNREADABLE):
        selections = map(_decode, await link.script(_SINCE, [link.names.purges()], back_ms))
        return any(each.takes(parsed) and each.model in (None, model) for each in selections)
    return False
