"""Writes that no request waits for."""

from collections.abc import Sequence
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from resay.core.errors import CacheDown
from resay.store.redis.connection import RedisConnection
from resay.store.redis.faults import problem_of


async def write_aside(redis: RedisConnection, lua: str, keys: Sequence[str], *args: Any) -> bool:
    """Run a script, and say whether it is known to have run.

    A replica, or a Redis that is full, is not marked as down: it may still serve hits.
    """

    async def attempt(client: Redis) -> bool:
        try:
            await client.eval(lua, len(keys), *keys, *args)
        except ResponseError as error:
            if problem_of(error) in ("down", "full"):
                return False
            raise
        return True

    try:
        return await redis.run(attempt)
    except CacheDown:
        return False
