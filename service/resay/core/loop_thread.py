"""An asynchronous resource on a thread of its own.

Any thread and any event loop can then use it, also one that its caller blocks, as a notebook does.
"""

import asyncio
import atexit
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, Generic, TypeVar

from resay.core.tasks import cancel_all

_R = TypeVar("_R")
_T = TypeVar("_T")

_EXIT_S = 5  # after that, the process ends with the resource still open


class _LastingExecutor(ThreadPoolExecutor):
    """An executor that runs work inline once Python is exiting and will start no thread."""

    def submit(self, work: Callable[..., _T], /, *args: Any, **named: Any) -> Future[_T]:
        with suppress(RuntimeError):
            return super().submit(work, *args, **named)
        done: Future[_T] = Future()
        done.set_result(work(*args, **named))
        return done


class LoopThread(Generic[_R]):
    """An asynchronous resource on an event loop and a thread of its own.

    `closed_error` makes what is raised for work that meets its closing.

    If the resource `holds_work` that would be lost, the process does not exit before it is closed.
    """

    def __init__(
        self,
        open: Callable[[], AbstractAsyncContextManager[_R]],
        closed_error: Callable[[], Exception],
        *,
        holds_work: bool = False,
    ) -> None:
        self._exit_s = None if holds_work else _EXIT_S
        self._failure: Exception | None = None
        self._open, self._closed_error = open, closed_error
        self._resource: _R | None = None
        self._working: set[asyncio.Task[Any] | None] = set()
        self._opening, self._opened = asyncio.Lock(), AsyncExitStack()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the collector may call `close` at any point
        self._closing = False
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.left_open: set[AsyncExitStack] = set()  # these are closed before the resource
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_LastingExecutor())
        atexit.register(self._at_exit)
        threading.Thread(target=self._run, name="resay", daemon=True).start()

    @property
    def usable(self) -> bool:
        """A forked process has its parent's sockets, but not the thread."""
        return not self._closing and self._pid == os.getpid()

    def submit(self, work: Callable[[], Awaitable[_T]]) -> Future[_T]:
        with self._lock:
            if not self.usable:
                raise self._closed_error()
            return asyncio.run_coroutine_threadsafe(self._until_closed(work), self._loop)

    async def resource(self) -> _R:
        """Give the resource, opening it on first use. Only submitted work may call this."""
        async with self._opening:
            if self._resource is None:
                self._resource = await self._opened.enter_async_context(self._open())
            return self._resource

    def use(self, work: Callable[[_R], Awaitable[_T]]) -> Future[_T]:
        async def with_resource() -> _T:
            return await work(await self.resource())

        return self.submit(with_resource)

    def close(self, *, interrupted: bool = False) -> Future[None]:
        with self._lock:
            if self.usable:
                self._closing = True
                self._loop.call_soon_threadsafe(self._begin_closing, interrupted)
        return self._closed

    def close_and_wait(self, seconds: float | None = None, *, interrupted: bool = False) -> None:
        """Each Ctrl-C cancels what the resource is then waiting for."""
        if self._pid != os.getpid() or self._closed.done():
            return
        closed = self.close(interrupted=interrupted)
        try:
            wait([closed], seconds)
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # it has just closed
                self._loop.call_soon_threadsafe(lambda: self._closer.cancel())
            self.close_and_wait(seconds)
            raise
        if self._failure:
            raise self._failure

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_forever()
        finally:
            atexit.unregister(self._at_exit)
            self._closed.set_result(None)

    async def _until_closed(self, work: Callable[[], Awaitable[_T]]) -> _T:
        self._working.add(task := asyncio.current_task())
        try:
            return await work()
        except asyncio.CancelledError:
            if self._closing:  # a caller's own task must not seem to have been cancelled
                raise self._closed_error() from None
            raise
        finally:
            self._working.remove(task)

    def _begin_closing(self, interrupted: bool) -> None:
        self._closer = asyncio.create_task(self._close(interrupted))
        self._closer.add_done_callback(lambda _: self._loop.stop())

    async def _close(self, interrupted: bool) -> None:
        try:
            async with self._opened:
                await cancel_all(list(filter(None, self._working)))
                while self.left_open:  # the loop would close their generators in any order
                    await self.left_open.pop().aclose()
                if interrupted:
                    raise asyncio.CancelledError
        except Exception as error:  # a thread's edge: `close_and_wait` raises it
            self._failure = error

    def _at_exit(self) -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self.close_and_wait(self._exit_s, interrupted=isinstance(uncaught, KeyboardInterrupt))


class Reopening(Generic[_R]):
    """A LoopThread that starts when it is needed, also after a close or a fork."""

    def __init__(self, start: Callable[[], LoopThread[_R]]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._thread: LoopThread[_R] | None = None

    def thread(self) -> LoopThread[_R]:
        with self._lock:
            if not (self._thread and self._thread.usable):
                self._thread = self._start()
                # Frameworks drop their clients without closing them.
                weakref.finalize(self, self._thread.close).atexit = False
            return self._thread

    def close(self) -> Future[None]:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread and thread.usable:
            return thread.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def result_of(future: Future[_T]) -> _T:
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C
