"""Opens the store and the broker that the settings name. No other module chooses a backend.

Each is imported only when it is chosen, since the servers' libraries are slow to load.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from resay.backends.broker.base import Broker
from resay.backends.store.base import Store
from resay.backends.store.bucket import Bucket
from resay.core.errors import ConfigError
from resay.core.settings import Settings


def make_store(settings: Settings) -> Store:
    """Make a store that connects on first use, and again whenever it must. Raises ConfigError."""
    store = make_state_store(settings)
    if settings.bucket_url:
        store.bucket = Bucket(settings.bucket_url, settings.bucket_timeout_s)
    return store


def make_state_store(settings: Settings) -> Store:
    """The same store without its bucket, for a program that reads no answers."""
    if settings.cache_file:
        from resay.backends.store.sqlite import SqliteStore

        return SqliteStore(Path(settings.cache_file))
    from resay.backends.store.redis import RedisStore

    return RedisStore(settings)


def make_session_store(settings: Settings) -> Store:
    if url := settings.sessions_redis_url:
        return make_state_store(replace(settings, redis_url=url, cache_file=None))
    return make_state_store(settings)


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store for a command, which cannot wait. Raises ConfigError if it is down."""
    store = make_store(settings)
    try:
        await store.check()
        if down := store.health.problems.get("down"):
            raise ConfigError(f"{down}. Check RESAY_REDIS_URL, or run `resay up`")
        yield store
    finally:
        await store.close()


def make_broker(settings: Settings, purpose: str, *, unattended: bool = False) -> Broker:
    """`purpose` names its connections. An `unattended` one waits for a right that it lacks."""
    from resay.backends.broker.rabbitmq import RabbitBroker

    return RabbitBroker(settings.amqp_url, purpose, unattended=unattended)


@asynccontextmanager
async def open_broker(settings: Settings, purpose: str) -> AsyncIterator[Broker]:
    broker = make_broker(settings, purpose)
    try:
        yield broker
    finally:
        await broker.close()
