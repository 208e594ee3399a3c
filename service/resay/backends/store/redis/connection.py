"""The connection to Redis, with its pipelines and scripts."""

import asyncio
import functools
import hashlib
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import (
    AuthenticationError,
    DataError,
    NoScriptError,
    OutOfMemoryError,
    ResponseError,
)

from resay.backends.store.redis import health
from resay.backends.store.redis.eviction import Evictor
from resay.backends.store.redis.health import FAILURES, RedisHealth, Watchdog, problem_of
from resay.backends.store.redis.names import Names
from resay.backends.store.redis.urls import open_client
from resay.core.errors import CacheDown, ConfigError
from resay.core.memory import ByteReservation
from resay.core.settings import Settings, shown_url
from resay.core.tasks import Batcher, Tasks

# Sets `now` from Redis's own clock, in milliseconds with a fraction.
NOW = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
"""

# Defines `etag`, which gives what `entries.etag_of` gives for a key's value.
ETAG = """
local function etag(key)
  local start = redis.pcall('GETRANGE', key, 0, 5)
  return type(start) == 'string' and start or '?'
end
"""

# What is read from a key that holds no string. It is in no format that resay knows.
WRONG_TYPE = b"?"

_CONNECTIONS = 32
_SPARE_CONNECTIONS = 4  # for probes and scans
_LARGEST_BATCHED = 32 << 10
_SCAN_STEP = 1000
_SCAN_TIMEOUT_S = 60  # one batch may take many steps through keys that do not match
_READ_STARTS = f"""
local starts = {{}}
for at, key in ipairs(KEYS) do starts[at] = redis.call('GETRANGE', key, 0, {_LARGEST_BATCHED}) end
return starts
"""

_T = TypeVar("_T")
Values: TypeAlias = list[bytes | None]


def ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class RedisConnection:
    """Every command goes through here, and what Redis fails is raised as CacheDown.

    In an outage all commands fail at once, until a probe finds Redis back.
    """

    def __init__(self, settings: Settings) -> None:
        self.names = Names(settings.prefix)
        self.address = shown_url(settings.redis_url)
        self._timeout_s = timeout_s = settings.redis_timeout_s
        self._redis = open_client(settings.redis_url, _CONNECTIONS + _SPARE_CONNECTIONS, timeout_s)
        self._is_cluster = isinstance(self._redis, RedisCluster)
        self.health = RedisHealth(self._redis, self.address, self.names.probe(), timeout_s)
        # Waiting for a connection is outside the timeout: a busy pool is not an outage.
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        self._tasks = Tasks()
        self.evictor = Evictor(self._redis, self.names, timeout_s, self._tasks)
        self._watchdog = Watchdog(timeout_s, self._probe, self._note_silence)
        self._reads = Batcher(self._read_together, self._tasks)
        self._script_calls = Batcher(self._run_together, self._tasks)

    async def check(self) -> None:
        """Raise ConfigError for wrong credentials. Being down is no reason not to start."""
        try:
            await self.run(lambda redis: redis.exists(self.names.probe()))
        except CacheDown as error:
            if isinstance(error.__cause__, AuthenticationError):
                problem = f"Redis at {self.address} refuses the user name or password"
                raise ConfigError(f"{problem}. Correct them in RESAY_REDIS_URL") from None

    async def run(self, command: Callable[[Redis], Awaitable[_T]], size: int = 0) -> _T:
        """Run a command in bounded time. `size` is the bytes that it moves, if they are many."""
        try:
            while True:
                evicted = self.evictor.memory.evicted
                try:
                    async with self._connections:
                        self._require_up()
                        return await self._watchdog.guard(command(self._redis), size)
                except OutOfMemoryError:  # which Redis says before a script has written anything
                    if not await self.evictor.make_room(size, evicted):
                        raise
        except TimeoutError:
            self._require_up()
            # Unlike a command's own error, this is worth another try.
            slow = self.health.note_command_error("took too long over a command")
            raise CacheDown(str(slow)) from None
        except DataError:  # a bug of ours: the command was never sent
            raise
        except FAILURES as error:
            raise await self.health.explain(error) from error

    async def script(self, lua: str, keys: Sequence[str], *args: Any, size: int = 0) -> Any:
        """Run a script. Small ones that come together share a round trip, except on Cluster."""
        rest: tuple[Any, ...] = (len(keys), *keys, *args)
        if size <= _LARGEST_BATCHED and not self._is_cluster:
            reply = await self._script_calls.ask(("EVALSHA", _sha(lua), *rest))
            if not isinstance(reply, Exception):
                return reply
            if not isinstance(reply, NoScriptError | OutOfMemoryError):
                raise await self.health.explain(reply) from reply
        return await self.run(lambda redis: _run_script(redis, lua, rest), size)

    async def _run_together(self, commands: list[Sequence[Any]]) -> list[Any]:
        """A command that fails has its error in place of its reply."""

        def send(redis: Redis) -> Awaitable[list[Any]]:
            pipeline = redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)

        return await self.run(send, len(commands) * _LARGEST_BATCHED)

    async def scan(self, pattern: str) -> AsyncGenerator[list[bytes]]:
        """The keys that match, a batch at a time, from every node. A key may come twice."""
        keys = aiter(self._redis.scan_iter(pattern, count=_SCAN_STEP))
        timeout_s = self._timeout_s + _SCAN_TIMEOUT_S
        while True:
            try:
                async with asyncio.timeout(timeout_s):
                    batch = await _take(keys, _SCAN_STEP)
            except FAILURES as error:
                raise await self.health.explain(error) from error
            if not batch:
                return
            yield batch

    async def read(self, *names: str, memory: ByteReservation | None = None) -> Values:
        """Get some keys, in order. Reads that come together share one round trip.

        That fetches only the start of a large value. It is read alone, once `memory` covers it.
        """
        self._require_up()
        values = await self._reads.ask(names)
        for index, start in enumerate(values):
            if isinstance(start, Exception):
                values[index] = await self._unreadable(start)
            elif len(start) > _LARGEST_BATCHED:
                values[index] = await self._read_large(names[index], memory)
        return [value or None for value in values]

    async def _read_together(self, reads: list[Sequence[str]]) -> list[list[Any]]:
        wanted = list(dict.fromkeys(name for names in reads for name in names))
        found = dict(zip(wanted, await self._read_starts(wanted), strict=True))
        return [[found[name] for name in names] for names in reads]

    async def _read_starts(self, names: list[str]) -> list[Any]:
        """One script costs far less than a command for each key, where Redis allows it."""
        if not (self._is_cluster or "permission" in self.health.problems):
            size = len(names) * _LARGEST_BATCHED
            if starts := await self.run(lambda redis: _read_by_script(redis, names), size):
                return starts
        return await self._run_together([("GETRANGE", name, 0, _LARGEST_BATCHED) for name in names])

    async def _read_large(self, name: str, memory: ByteReservation | None) -> Any:
        size = await self.run(lambda redis: redis.strlen(name))
        if memory:
            await memory.cover(size)
        return await self.run(lambda redis: redis.get(name), size)

    async def _unreadable(self, error: Exception) -> bytes:
        failure = await self.health.explain(error)
        if health.code_of(error) != "WRONGTYPE":
            raise failure from error
        return WRONG_TYPE

    def _require_up(self) -> None:
        if down := self.health.problems.get("down"):
            raise CacheDown(down)

    def _probe(self) -> None:
        async def probe() -> None:
            if await self.health.answers():
                self._watchdog.heard()

        self._tasks.start(probe())

    def _note_silence(self) -> None:
        self.health.note_down("no reply in time")

    async def close(self) -> None:
        await self._tasks.cancel()
        self._watchdog.close()
        await self.health.close()


async def _read_by_script(redis: Redis, names: list[str]) -> list[Any] | None:
    with suppress(ResponseError):  # the plain commands will say what is wrong, and with which key
        return list(await _run_script(redis, _READ_STARTS, (len(names), *names)))
    return None


async def _run_script(redis: Redis, lua: str, rest: tuple[Any, ...]) -> Any:
    try:
        return await redis.evalsha(_sha(lua), *rest)
    except NoScriptError:
        return await redis.eval(lua, *rest)


@functools.cache
def _sha(lua: str) -> str:
    return hashlib.sha1(lua.encode(), usedforsecurity=False).hexdigest()


async def _take(items: AsyncIterator[bytes], count: int) -> list[bytes]:
    taken: list[bytes] = []
    while len(taken) < count and (item := await anext(items, None)) is not None:
        taken.append(item)
    return taken


async def write_aside(redis: RedisConnection, lua: str, keys: Sequence[str], *args: Any) -> bool:
    """Run a script, and say whether it is known to have run.

    A replica is not marked as down: it may still serve hits.
    """

    async def attempt(client: Redis) -> bool:
        try:
            await client.eval(lua, len(keys), *keys, *args)
        except ResponseError as error:
            if problem_of(error) == "down":
                return False
            raise
        return True

    try:
        return await redis.run(attempt)
    except CacheDown:
        return False
