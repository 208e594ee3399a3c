"""Knows whether Redis is usable, and what each of its errors means."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from redis import exceptions
from redis.asyncio import Redis
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from resay.backends.store.base import StoreProblem
from resay.backends.store.redis.urls import close_client
from resay.core.errors import CacheCommandError, CacheDown
from resay.core.tasks import Tasks
from resay.core.telemetry.logs import Logger, Throttled

FAILURES = (RedisError, RedisClusterException, OSError)

# Redis is there, but can serve nobody: it is a replica, cannot save, or is stuck in a script.
_OUTAGE_REPLIES = (exceptions.ReadOnlyError, exceptions.ClusterDownError, exceptions.TryAgainError)
_OUTAGE_CODES = ("MISCONF", "BUSY", "NOREPLICAS")
_NOT_ALLOWED = re.compile("ACL failure|no permissions|user executing the script|unknown command")
_COMMAND = re.compile(r"(?:run the|unknown command) '([\w|]+)'")

_TICKS = 8  # in one timeout
_PROBE_AT = 2
_SLOWEST_BYTES_PER_S = 1e6

_T = TypeVar("_T")

log = Logger(__name__)

_PROBE_EVERY_S = 0.25
_EVENTS: dict[StoreProblem, tuple[str, str]] = {
    "down": ("cache down", "cache up"),
    "full": ("cache full", "cache has room"),
    "permission": ("cache refuses", "cache allows"),
}
# The commands without which no answer can be stored.
_TRY_RIGHTS = """
redis.call('GETRANGE', KEYS[1], 0, redis.call('EXISTS', KEYS[1]) + redis.call('STRLEN', KEYS[1]))
redis.call('SET', KEYS[1], redis.call('GET', KEYS[1]) or '', 'PX', 1000)
redis.call('DEL', KEYS[1])
"""


def problem_of(error: Exception) -> StoreProblem | None:
    """What is wrong with Redis as a whole, or None if only one command is at fault."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return "full"
    if isinstance(error, _OUTAGE_REPLIES) or code_of(error) in _OUTAGE_CODES:
        return "down"
    if isinstance(error, ResponseError):
        refused = isinstance(error, exceptions.NoPermissionError) or _NOT_ALLOWED.search(str(error))
        return "permission" if refused else None
    return "down"


def code_of(error: Exception) -> str:
    """An error's text is never shown: it may quote a command's arguments, and so an answer."""
    code = getattr(error, "status_code", None) if type(error) is ResponseError else None
    return code or type(error).__name__


def refusal_text(error: Exception) -> str:
    command = found[1].upper() if (found := _COMMAND.search(str(error))) else None
    if command in ("EVAL", "EVALSHA"):
        return "refuses scripts. Allow EVAL and EVALSHA for the user in RESAY_REDIS_URL"
    what = f"the command {command}" if command else "a command or a key"
    return f"refuses {what}. Allow it for the user in RESAY_REDIS_URL"


class Watchdog:
    """Ends the commands that wait when Redis has gone silent.

    It is silent when commands wait and it has answered none, nor a probe, for the timeout.
    Time is counted in ticks of the event loop. A late tick counts for little, since replies may
    lie unread while the process is busy.
    """

    def __init__(
        self, timeout_s: float, probe: Callable[[], None], on_silence: Callable[[], None]
    ) -> None:
        self._tick_s = timeout_s / _TICKS
        self._probe = probe
        self._on_silence = on_silence
        self._waiting: dict[asyncio.Timeout, float] = {}  # with the tick at which each gives up
        self._now = self._heard_at = 0.0
        self._probed = False
        self._timer: asyncio.TimerHandle | None = None

    async def guard(self, reply: Awaitable[_T], size: int) -> _T:
        """Raises TimeoutError if Redis goes silent, or if this alone takes far too long."""
        async with asyncio.timeout(None) as timeout:
            if self._timer is None:
                self.heard()
                self._wind()
            allowed = 2 * _TICKS + size / _SLOWEST_BYTES_PER_S / self._tick_s
            self._waiting[timeout] = self._now + allowed
            try:
                answered = await reply
            finally:
                self._waiting.pop(timeout, None)
        self.heard()
        return answered

    def heard(self) -> None:
        self._heard_at, self._probed = self._now, False

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _wind(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._tick_s, self._tick, loop.time() + 2 * self._tick_s)

    def _tick(self, late_from: float) -> None:
        self._timer = None
        if not self._waiting:
            return
        self._now += 1 if asyncio.get_running_loop().time() < late_from else 0.25
        silent_for = self._now - self._heard_at
        if silent_for > _TICKS:
            self._on_silence()
        elif silent_for >= _PROBE_AT and not self._probed:
            self._probed = True
            self._probe()
        for timeout, last_tick in list(self._waiting.items()):
            if silent_for > _TICKS or self._now > last_tick:
                del self._waiting[timeout]
                timeout.reschedule(0)
        self._wind()


class RedisHealth:
    """The Health of Redis, which probes it while it is down."""

    def __init__(self, redis: Redis, address: str, probe_key: str, timeout_s: float) -> None:
        self.problems: dict[StoreProblem, str] = {}  # each with its words for an operator
        self.usable = asyncio.Event()  # set while there is none
        self.usable.set()
        self.on_command_error: Callable[[], None] = lambda: None
        self._redis = redis
        self._address = address
        self._probe_key = probe_key
        self._timeout_s = timeout_s
        self._tasks = Tasks()
        self._repeated = Throttled(log)

    async def explain(self, error: Exception) -> CacheDown:
        """Note a command's failure, and give the error to raise for it."""
        match problem_of(error):
            case "down":
                return CacheDown(self.note_down(code_of(error)))
            case "full":
                words = "is full, and has no answers left to evict. Give it more memory"
                return CacheDown(self._note("full", words, self._has_room))
            case "permission":
                if refusal := await self.check_rights():
                    return CacheDown(refusal)
                return self.note_command_error(refusal_text(error))
        return self.note_command_error(f"failed a command ({code_of(error)})")

    def note_down(self, cause: str) -> str:
        return self._note("down", f"cannot be used ({cause})", self._is_up)

    def note_command_error(self, words: str) -> CacheCommandError:
        self.on_command_error()
        self._repeated.warning("cache command failed", cause=(text := self._about(words)))
        return CacheCommandError(text)

    async def check_rights(self) -> str | None:
        """Why Redis does not let answers be stored, if it does not."""
        if "permission" not in self.problems and (error := await self._refusal()):
            self._note("permission", refusal_text(error), self._has_rights)
        return self.problems.get("permission")

    async def answers(self) -> bool:
        """Whether Redis gives any reply, even an error."""
        error = await self._failure_of(self._redis.exists(self._probe_key))
        return error is None or problem_of(error) != "down"

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._disconnect()

    def _about(self, words: str) -> str:
        return f"Redis at {self._address} {words}"

    def _note(
        self, problem: StoreProblem, words: str, is_over: Callable[[], Awaitable[bool]]
    ) -> str:
        if problem not in self.problems:
            self.problems[problem] = self._about(words)
            self.usable.clear()
            log.warning(_EVENTS[problem][0], cause=self.problems[problem])
            self._tasks.start(self._watch(problem, is_over))
        return self.problems[problem]

    async def _watch(self, problem: StoreProblem, is_over: Callable[[], Awaitable[bool]]) -> None:
        await asyncio.sleep(_PROBE_EVERY_S)
        while not await is_over():
            await asyncio.sleep(_PROBE_EVERY_S)
        del self.problems[problem]
        log.info(_EVENTS[problem][1], redis=self._address)
        if not self.problems:
            self.usable.set()

    async def _is_up(self) -> bool:
        error = await self._try_write()
        if down := error is not None and problem_of(error) == "down":
            await self._disconnect()  # so that a master that has moved is looked up again
        return not down

    async def _has_room(self) -> bool:
        return await self._try_write() is None

    async def _has_rights(self) -> bool:
        return await self._refusal() is None

    async def _try_write(self) -> Exception | None:
        """Probe with a write, since a replica or a server that cannot save still answers a ping."""
        return await self._failure_of(self._redis.set(self._probe_key, b"", px=1000))

    async def _refusal(self) -> Exception | None:
        key = f"{self._probe_key}:rights"
        for command in (("EVALSHA", "0" * 40), ("EVAL", _TRY_RIGHTS)):
            error = await self._failure_of(self._redis.execute_command(*command, 1, key))  # type: ignore[no-untyped-call]
            if error and problem_of(error) == "permission":
                return error
        return None

    async def _failure_of(self, reply: Awaitable[object]) -> Exception | None:
        try:
            async with asyncio.timeout(self._timeout_s):
                await reply
        except FAILURES as error:
            return error
        return None

    async def _disconnect(self) -> None:
        with suppress(*FAILURES):
            async with asyncio.timeout(self._timeout_s):
                await close_client(self._redis)
