"""Runs each transaction on the cache file, and knows what is wrong with that file.

A transaction takes microseconds, so it runs on the event loop. While another process has the
lock, it is tried again after a pause, and the loop goes on.
"""

import asyncio
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from resay.backends.store.base import Address, StoreProblem
from resay.backends.store.sqlite import file
from resay.backends.store.sqlite.rows import Rows
from resay.core.errors import CacheCommandError, CacheDown, ConfigError
from resay.core.tasks import Batcher, Tasks
from resay.core.telemetry.logs import Logger

log = Logger(__name__)

_T = TypeVar("_T")

_LOCK_WAIT_S = 5
_PROBE_EVERY_S = 0.5
_SWEEP_EVERY_S = 60
_PROBLEMS: dict[int, StoreProblem] = {
    sqlite3.SQLITE_BUSY: "down",
    sqlite3.SQLITE_CANTOPEN: "down",
    sqlite3.SQLITE_FULL: "full",
    sqlite3.SQLITE_IOERR: "full",
    sqlite3.SQLITE_READONLY: "permission",
}

# A connection that crosses a fork can damage the file, so all are closed before one.
_in_use = threading.RLock()
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


def _before_fork() -> None:
    _in_use.acquire()
    for database in list(_databases):
        database.disconnect()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_in_use.release,
    after_in_child=_in_use.release,
)


class Database:
    """The connection to the cache file. It is also the store's Health."""

    def __init__(self, path: Path) -> None:
        self.problems: dict[StoreProblem, str] = {}
        self.usable = asyncio.Event()
        self.usable.set()
        self.on_command_error: Callable[[], None] = lambda: None
        self.path = path.expanduser().absolute()
        self._connection: sqlite3.Connection | None = None
        self._tasks = Tasks()
        self._writes = Batcher(self._write_together, self._tasks)
        self._just_wrote = False  # in this turn of the event loop
        self._crowded = False  # whether the last shared commit had several writes
        self._sweep_at = 0.0
        _databases.add(self)

    async def read(self, work: Callable[[Rows], _T]) -> _T:
        return await self._run(work, "BEGIN")

    async def write(self, work: Callable[[Rows], _T]) -> _T:
        """Writes that come close together share a commit, which is most of their cost."""
        done: object
        if not (self._just_wrote or self._crowded):
            self._just_wrote = True
            asyncio.get_running_loop().call_soon(setattr, self, "_just_wrote", False)
            done = await self._run(work, "BEGIN IMMEDIATE")
        elif isinstance(done := await self._writes.ask(work), Exception):
            raise done
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_EVERY_S
            self._tasks.start(self.sweep())
        return cast(_T, done)

    async def _write_together(self, works: list[Callable[[Rows], object]]) -> list[object]:
        """Gives what each one returns or raises. One that is at fault fails alone."""
        self._crowded = len(works) > 1
        try:
            return await self._run(lambda rows: [work(rows) for work in works], "BEGIN IMMEDIATE")
        except Exception as error:  # a task's edge
            if type(error) is CacheDown:
                raise
            if len(works) == 1:
                return [error]
        return [done for work in works for done in await self._write_together([work])]

    async def check(self) -> None:
        """Raises ConfigError, since nobody is going to start a file as they would a server."""
        try:
            await self.write(_probe)
        except CacheDown as down:
            raise ConfigError(str(down)) from None

    async def sweep(self) -> None:
        with suppress(CacheDown):
            while await self._run(Rows.sweep, "BEGIN IMMEDIATE"):
                await asyncio.sleep(0.01)

    def disconnect(self) -> None:
        with _in_use:
            if self._connection:
                self._connection.close()
                self._connection = None

    async def close(self) -> None:
        await self._tasks.cancel()
        self.disconnect()

    async def _run(self, work: Callable[[Rows], _T], begin: str) -> _T:
        waited_s = pause_s = 0.0
        while True:
            try:
                return self._transaction(work, begin)
            except sqlite3.Error as error:
                locked = file.code_of(error) == sqlite3.SQLITE_BUSY
                if not locked or waited_s > _LOCK_WAIT_S or "down" in self.problems:
                    raise self._explain(error) from None
            waited_s += (pause_s := min(pause_s * 1.5 + 0.001, 0.02) * random.uniform(0.5, 1))
            await asyncio.sleep(pause_s)

    def _transaction(self, work: Callable[[Rows], _T], begin: str) -> _T:
        with _in_use:
            if self._connection is None:
                self._connection = file.open_file(self.path)
            with self._connection as connection:  # which commits, or rolls back
                connection.execute(begin)
                return work(Rows(connection, time.time()))

    def _explain(self, error: sqlite3.Error) -> CacheDown:
        words = file.explain(self.path, error)
        if (problem := _PROBLEMS.get(file.code_of(error))) is None:
            self.on_command_error()
            return CacheCommandError(words)
        if not self.problems:
            log.warning("cache down", cause=words)
            self.usable.clear()
            self._tasks.start(self._watch())
        self.problems[problem] = words
        return CacheDown(words)

    async def _watch(self) -> None:
        while self.problems:
            await asyncio.sleep(_PROBE_EVERY_S)
            with suppress(sqlite3.Error, ConfigError):
                self._transaction(_probe, "BEGIN IMMEDIATE")
                self.problems.clear()
        log.info("cache up")
        self.usable.set()


def _probe(rows: Rows) -> None:
    rows.put(Address("probe", ""), b"", 1)
