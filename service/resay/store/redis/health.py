"""What is wrong with Redis, if anything, and the probes that find it right again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from redis.asyncio import Redis

from resay.core.errors import CacheCommandError, CacheDown
from resay.core.tasks import Tasks
from resay.core.telemetry.logs import Logger, Throttled
from resay.store.base import Problem
from resay.store.redis import faults
from resay.store.redis.faults import FAILURES
from resay.store.redis.urls import close_client

log = Logger(__name__)

_PROBE_EVERY_S = 0.25
_EVENTS: dict[Problem, tuple[str, str]] = {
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


class Health:
    def __init__(self, redis: Redis, address: str, probe_key: str, timeout_s: float) -> None:
        self.problems: dict[Problem, str] = {}  # each with its words for an operator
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
        match faults.problem_of(error):
            case "down":
                return CacheDown(self.note_down(faults.code_of(error)))
            case "full":
                words = "is full. Give it more memory, or an eviction policy"
                return CacheDown(self._note("full", words, self._has_room))
            case "permission":
                if refusal := await self.check_rights():
                    return CacheDown(refusal)
                return self.note_command_error(faults.refusal_text(error))
        return self.note_command_error(f"failed a command ({faults.code_of(error)})")

    def note_down(self, cause: str) -> str:
        return self._note("down", f"cannot be used ({cause})", self._is_up)

    def note_command_error(self, words: str) -> CacheCommandError:
        self.on_command_error()
        self._repeated.warning("cache command failed", cause=(text := self._about(words)))
        return CacheCommandError(text)

    async def check_rights(self) -> str | None:
        """Why Redis does not let answers be stored, if it does not."""
        if "permission" not in self.problems and (error := await self._refusal()):
            self._note("permission", faults.refusal_text(error), self._has_rights)
        return self.problems.get("permission")

    async def answers(self) -> bool:
        """Whether Redis gives any reply, even an error."""
        error = await self._failure_of(self._redis.exists(self._probe_key))
        return error is None or faults.problem_of(error) != "down"

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._disconnect()

    def _about(self, words: str) -> str:
        return f"Redis at {self._address} {words}"

    def _note(self, problem: Problem, words: str, is_over: Callable[[], Awaitable[bool]]) -> str:
        if problem not in self.problems:
            self.problems[problem] = self._about(words)
            self.usable.clear()
            log.warning(_EVENTS[problem][0], cause=self.problems[problem])
            self._tasks.start(self._watch(problem, is_over))
        return self.problems[problem]

    async def _watch(self, problem: Problem, is_over: Callable[[], Awaitable[bool]]) -> None:
        await asyncio.sleep(_PROBE_EVERY_S)
        while not await is_over():
            await asyncio.sleep(_PROBE_EVERY_S)
        del self.problems[problem]
        log.info(_EVENTS[problem][1], redis=self._address)
        if not self.problems:
            self.usable.set()

    async def _is_up(self) -> bool:
        error = await self._try_write()
        if down := error is not None and faults.problem_of(error) == "down":
            await self._disconnect()  # so that a master that has moved is looked up again
        return not down

    async def _has_room(self) -> bool:
        return await self._try_write() is None

    async def _has_rights(self) -> bool:
        return await self._refusal() is None

    async def _try_write(self) -> Exception | None:
        """A replica, or a server that cannot save, still answers a ping."""
        return await self._failure_of(self._redis.set(self._probe_key, b"", px=1000))

    async def _refusal(self) -> Exception | None:
        key = f"{self._probe_key}:rights"
        for command in (("EVALSHA", "0" * 40), ("EVAL", _TRY_RIGHTS)):
            error = await self._failure_of(self._redis.execute_command(*command, 1, key))  # type: ignore[no-untyped-call]
            if error and faults.problem_of(error) == "permission":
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
