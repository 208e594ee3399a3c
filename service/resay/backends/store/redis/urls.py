"""From a URL to a redis-py client: one server, a Cluster, or a master found through Sentinel."""

from typing import Any, cast
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

from resay.core.errors import ConfigError


def open_client(url: str, connections: int, timeout_s: float) -> Redis:
    """No I/O happens yet. A Cluster client is given as a Redis: their commands are the same."""
    # One more try, for a pooled connection that a restart of Redis has closed.
    retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
    common: dict[str, Any] = {"socket_connect_timeout": timeout_s, "socket_timeout": None}
    common["retry"] = retry
    scheme, _, form = urlsplit(url).scheme.partition("+")
    try:
        if not form:
            pool = BlockingConnectionPool.from_url(url, max_connections=connections, **common)
            pool.make_connection()  # type: ignore[no-untyped-call]  # checks the options
            return Redis.from_pool(pool)
        options = common | _options(url) | ({"ssl": True} if scheme == "rediss" else {})
        return _cluster(url, options) if form == "cluster" else _sentinel(url, options, timeout_s)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"RESAY_REDIS_URL has an option that is not valid: {error}") from None


async def close_client(client: Redis) -> None:
    """Drop its connections. redis-py would leave those to the Sentinels open."""
    await client.aclose()
    pool = getattr(client, "connection_pool", None)
    if isinstance(pool, SentinelConnectionPool):
        for sentinel in pool.sentinel_manager.sentinels:
            await sentinel.aclose()


def _options(url: str) -> dict[str, Any]:
    """The credentials and the options, as redis-py would read them for one server."""
    parts = urlsplit(url)
    credentials = parts.netloc.rpartition("@")[0]
    options: dict[str, Any] = dict(parse_url(f"redis://{credentials}@-?{parts.query}"))
    del options["host"]
    return options


def _addresses(url: str, default_port: int) -> list[tuple[str, int]]:
    hosts = [urlsplit(f"//{each}") for each in urlsplit(url).netloc.rpartition("@")[2].split(",")]
    return [(host.hostname or "", host.port or default_port) for host in hosts]


def _cluster(url: str, options: dict[str, Any]) -> Redis:
    nodes = [ClusterNode(*address) for address in _addresses(url, 6379)]
    return cast(Redis, RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options))


def _sentinel(url: str, options: dict[str, Any], timeout_s: float) -> Redis:
    service, _, database = urlsplit(url).path.strip("/").partition("/")
    if not service:
        raise ConfigError("RESAY_REDIS_URL names no master; end it with /<master name>")
    asking = {name: value for name, value in options.items() if name.startswith("ssl")}
    asking |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    # A Sentinel that is away must leave time to ask the next.
    asking |= {"socket_timeout": timeout_s / 4, "socket_connect_timeout": timeout_s / 4}
    asking["retry"] = Retry(NoBackoff(), 0)
    sentinel = Sentinel(_addresses(url, 26379), sentinel_kwargs=asking, **options)
    master = sentinel.master_for(unquote(service), db=options.get("db", int(database or 0)))
    master.connection_pool.make_connection()  # checks the options
    return cast(Redis, master)
