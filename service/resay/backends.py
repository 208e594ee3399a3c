"""Opens the store that the settings name, for commands that work on it directly."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from resay.errors import ConfigError
from resay.settings import Settings
from resay.store.redis.connection import RedisConnection


@asynccontextmanager
async def open_cache(settings: Settings) -> AsyncIterator[RedisConnection]:
    """Raises ConfigError if Redis is not there."""
    link = RedisConnection(settings)
    try:
        await link.check()
        if down := link.health.problems.get("down"):
            raise ConfigError(f"{down}. Check RESAY_REDIS_URL, or run `resay up`")
        yield link
    finally:
        await link.close()
