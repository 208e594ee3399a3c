"""The connection to Redis: bounded waits, gathered commands, and one notion of being down."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import (
    AuthenticationError,
    OutOfMemoryError,
    RedisClusterException,
    RedisError,
)

from resay.errors import CacheDown, ConfigError
from resay.logs import get_logger
from resay.settings import Settings, shown_url
from resay.store.gather import Gatherer
from resay.store.names import Names
from resay.store.urls import open_client
from resay.tasks import Tasks

log = get_logger(__name__)

_CONNECTIONS = 32
_LARGEST_GATHERED = 16 << 10
_SCAN_STEP = 1000
_SCAN_TIMEOUT_S = 60  # one batch may take many steps through keys that do not match
_GRACE_S = 0.25
_PROBE_EVERY_S = 0.25
_SLOWEST_BYTES_PER_S = 10e6
_FAILURES = (RedisError, RedisClusterException, OSError)  # TimeoutError is an OSError

_T = TypeVar("_T")
Values: TypeAlias = list[bytes | None]


class RedisLink:
    """Every command goes through here, and fails only with CacheDown.

    After one failure the rest fail at once, until a probe finds Redis back.
    """

    def __init__(self, settings: Settings) -> None:
        self.names = Names(settings.prefix)
        self.address = shown_url(settings.redis_url)
        self._timeout_s = settings.redis_timeout_s
        self._redis = open_client(settings.redis_url, _CONNECTIONS, self._timeout_s)
        # Waiting for a connection is outside the timeout: a busy pool is not an outage.
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        self._scripts: dict[str, Any] = {}
        self._tasks = Tasks()
        self._reads = Gatherer(self._read_together, self._tasks)
        self._script_calls = Gatherer(self._run_together, self._tasks)
        self._down: str | None = None
        self._full = False

    @property
    def healthy(self) -> bool:
        return not self._down and not self._full

    async def check(self) -> None:
        """Raise ConfigError for wrong credentials. Being down is no reason not to start."""
        try:
            await self.run(lambda redis: redis.ping())
        except CacheDown as error:
            if isinstance(error.__cause__, AuthenticationError):
                problem = f"Redis at {self.address} refuses the user name or password"
                raise ConfigError(f"{problem}. Correct them in RESAY_REDIS_URL") from None

    async def run(self, command: Callable[[Redis], Awaitable[_T]], size: int = 0) -> _T:
        """Run a command in bounded time. `size` is the bytes that it sends, if they are many."""
        async with self._connections:
            if self._down:
                raise CacheDown(self._down)
            try:
                return await _in_time(
                    command(self._redis), self._timeout_s + size / _SLOWEST_BYTES_PER_S
                )
            except OutOfMemoryError as error:
                self._note_full()
                raise CacheDown(f"Redis at {self.address} is full") from error
            except _FAILURES as error:
                raise CacheDown(self._note_down(error)) from error

    async def script(self, lua: str, keys: Sequence[str], *args: Any, size: int = 0) -> Any:
        """Run a script. Small ones that come together share a round trip, except on Cluster."""
        if lua not in self._scripts:
            self._scripts[lua] = self._redis.register_script(lua)
        script = self._scripts[lua]
        if size <= _LARGEST_GATHERED and not isinstance(self._redis, RedisCluster):
            reply = await self._script_calls.ask(("EVALSHA", script.sha, len(keys), *keys, *args))
            if not isinstance(reply, Exception):
                return reply
        # Alone, a script is loaded if Redis lacks it, and an error in it is raised.
        return await self.run(lambda _: script(keys, args), size)

    async def _run_together(self, commands: list[Sequence[Any]]) -> list[Any]:
        def send(redis: Redis) -> Awaitable[list[Any]]:
            pipeline = redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)

        return await self.run(send, len(commands) * _LARGEST_GATHERED)

    async def scan(self, pattern: str) -> AsyncIterator[list[bytes]]:
        """The keys that match, a batch at a time, from every node. A key may come twice."""
        keys = aiter(self._redis.scan_iter(pattern, count=_SCAN_STEP))
        timeout_s = self._timeout_s + _SCAN_TIMEOUT_S
        while True:
            try:
                async with asyncio.timeout(timeout_s):
                    batch = await _take(keys, _SCAN_STEP)
            except _FAILURES as error:
                raise CacheDown(self._note_down(error)) from error
            if not batch:
                return
            yield batch

    def read(self, *names: str) -> Awaitable[Values]:
        """Get some keys. Reads that come together share one round trip."""
        if self._down:
            raise CacheDown(self._down)
        return self._reads.ask(names)

    async def _read_together(self, reads: list[Sequence[str]]) -> list[Values]:
        # Once each: a thousand requests for one large answer must not fetch it a thousand times.
        wanted = list({name for names in reads for name in names})
        found = dict(zip(wanted, await self.run(lambda _: self._mget(wanted)), strict=True))
        return [[found[name] for name in names] for names in reads]

    def _mget(self, names: list[str]) -> Awaitable[Values]:
        if isinstance(self._redis, RedisCluster):
            return cast(Awaitable[Values], self._redis.mget_nonatomic(names))
        return cast(Awaitable[Values], self._redis.execute_command("MGET", *names))  # type: ignore[no-untyped-call]

    def _note_down(self, error: Exception) -> str:
        if not self._down:
            cause = "no reply in time" if isinstance(error, TimeoutError) else type(error).__name__
            self._down = f"Redis at {self.address} cannot be used ({cause})"
            log.warning("cache down", redis=self.address, cause=cause)
            self._tasks.start(self._probe_until_up())
        return self._down

    def _note_full(self) -> None:
        if not self._full:
            self._full = True
            log.warning("cache full", redis=self.address, fix="set an eviction policy")
            self._tasks.start(self._probe_until_room())

    async def _probe_until_up(self) -> None:
        while not await self._probe(tolerate=OutOfMemoryError):
            pass
        self._down = None
        log.info("cache up", redis=self.address)

    async def _probe_until_room(self) -> None:
        while not await self._probe():
            pass
        self._full = False
        log.info("cache has room", redis=self.address)

    async def _probe(self, tolerate: type[Exception] | tuple[()] = ()) -> bool:
        """Try a write: a replica, or a server that cannot save, still answers a ping."""
        await asyncio.sleep(_PROBE_EVERY_S)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._redis.set(self.names.probe(), b"", px=1000)
        except tolerate:
            pass
        except _FAILURES:
            await self._reconnect()
            return False
        return True

    async def _reconnect(self) -> None:
        """Drop the connections, so that a master that has moved is looked up again."""
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._redis.aclose()
        except _FAILURES:
            pass

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._reconnect()


async def _in_time(reply: Awaitable[_T], seconds: float) -> _T:
    """Wait, and then a moment more: the reply may lie unread because this process was busy."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds, lambda: timeout.reschedule(loop.time() + _GRACE_S))
        try:
            return await reply
        finally:
            timer.cancel()


async def _take(items: AsyncIterator[bytes], count: int) -> list[bytes]:
    taken: list[bytes] = []
    while len(taken) < count and (item := await anext(items, None)) is not None:
        taken.append(item)
    return taken
