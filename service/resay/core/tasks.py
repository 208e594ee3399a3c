"""Helpers for asyncio: tasks that have an owner, waits that can be ended, and batching."""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

_CANCEL_AGAIN_S = 1


# A request reaches the store a few turns of the event loop after its bytes arrive.
_TURNS = 4

_Question = TypeVar("_Question")
_Reply = TypeVar("_Reply")


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel tasks and wait for them to end, whatever they raise.

    One cancel is not enough: Python 3.11's `wait_for`, which aiormq uses, drops one that comes
    together with its result.
    """
    running = set(tasks)
    ended = asyncio.gather(*running, return_exceptions=True)
    interrupted = None
    while not ended.done():
        for task in running:
            task.cancel()
        try:
            await asyncio.wait([ended], timeout=_CANCEL_AGAIN_S)
        except asyncio.CancelledError as error:  # leaving now would leave them running
            interrupted = error
    if interrupted:
        raise interrupted


class Tasks:
    """A set of running tasks. Unlike in a TaskGroup, one that fails leaves the others alone."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, _Reply]) -> asyncio.Task[_Reply]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def run(self, work: Coroutine[Any, Any, _Reply]) -> _Reply:
        """Start it and wait for it. It goes on if the wait is cancelled."""
        return await asyncio.shield(self.start(work))

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        while self._running:
            await cancel_all(self._running)
            await asyncio.sleep(0)  # for the callbacks that forget them


async def until_first(*work: Coroutine[Any, Any, object]) -> None:
    """Run until any one ends, cancel the rest, and raise what that one raised."""
    running = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(running)
    for task in done:
        task.result()


class Interrupted(Exception):
    """A wait has ended early. A worker then leaves the request to be taken up again."""


class Interruptible:
    """Waits that end in Interrupted when their time is up, or when this is closed."""

    def __init__(self) -> None:
        self.closed = False
        self._waits: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def wait(self, seconds: float | None = None) -> AsyncIterator[None]:
        if self.closed or (seconds is not None and seconds <= 0):
            raise Interrupted
        timeout = asyncio.timeout(None if seconds == math.inf else seconds)
        self._waits.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            raise Interrupted from None
        finally:
            self._waits.discard(timeout)

    def close(self) -> None:
        self.closed = True
        for timeout in self._waits:
            if not timeout.expired():
                timeout.reschedule(0)


@dataclass
class Stopping:
    """How far a user has got with stopping a program, and how to tell them what follows."""

    say: Callable[[str], None]
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # nothing new is to begin
    now: asyncio.Event = field(default_factory=asyncio.Event)  # calls in flight are dropped too


class Batcher(Generic[_Question, _Reply]):
    """Gathers the questions of a few turns of the event loop into one round trip.

    `send` takes all the questions, and gives their replies in the same order.
    """

    def __init__(
        self, send: Callable[[list[_Question]], Awaitable[Sequence[_Reply]]], tasks: Tasks
    ) -> None:
        self._send = send
        self._tasks = tasks
        self._waiting: dict[asyncio.Future[_Reply], _Question] = {}

    def ask(self, question: _Question) -> Awaitable[_Reply]:
        if not self._waiting:
            self._tasks.start(self._round_trip())
        future: asyncio.Future[_Reply] = asyncio.get_running_loop().create_future()
        self._waiting[future] = question
        return future

    async def _round_trip(self) -> None:
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        waiting = {future: asked for future, asked in self._waiting.items() if not future.done()}
        self._waiting = {}
        if not waiting:
            return
        try:
            replies = await self._send(list(waiting.values()))
        except Exception as error:  # a task's edge: those who asked must not be left waiting
            for future in waiting:
                if not future.done():
                    future.set_exception(copy.copy(error))  # each raise adds to a traceback
            return
        for future, reply in zip(waiting, replies, strict=True):
            if not future.done():
                future.set_result(reply)
