"""Applies a pure step to the state in the store, with optimistic concurrency."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from resay.backends.store.base import Limits, Snapshot
from resay.core.clock import Clock
from resay.core.errors import CacheDown

_FRESH_S = 0.1  # a step that changes nothing is not checked against the store for this long

_S = TypeVar("_S")
_T = TypeVar("_T")


class Damaged(Exception):
    """A stored state cannot be decoded."""


class Format(NamedTuple, Generic[_S]):
    """How one kind of shared state is stored."""

    pack: Callable[[_S], bytes]
    unpack: Callable[[bytes, float], _S]
    life_s: float


class SharedState(Generic[_S]):
    """A state that all workers share. While the store is away, each goes on with its own copy."""

    def __init__(self, store: Limits, name: str, form: Format[_S], clock: Clock) -> None:
        self._store = store
        self._name = name
        self._form = form
        self._monotonic = clock.monotonic
        self._packed, self._version = b"", b""
        self._seen_at = -math.inf
        self._offset = clock.now() - clock.monotonic()  # until the store has said its time

    @property
    def is_stored(self) -> bool:
        """Whether its copy is one that the store has had."""
        return bool(self._version)

    def now(self) -> float:
        return self._monotonic() + self._offset

    def copy(self) -> _S:
        """The state as it was last seen."""
        return self._form.unpack(self._packed, self.now())

    async def change(self, step: Callable[[_S, float], _T]) -> _T:
        """Apply `step` to the state and store the result. Calls must not overlap.

        `step` may be run several times, and only the last run counts.
        Raises Damaged, and then asks the store again at the next change.
        """
        packed, reply = self._run(step)
        try:
            stale = self._monotonic() - self._seen_at > _FRESH_S
            if stale and (packed == self._packed or not self._version):
                self._note(await self._store.read(self._name))
                packed, reply = self._run(step)
            while packed != self._packed and not await self._swap(packed):
                packed, reply = self._run(step)
        except CacheDown:
            self._packed, self._version = packed, b""
        except Damaged:
            self._packed, self._version, self._seen_at = b"", b"", -math.inf
            raise
        return reply

    def _run(self, step: Callable[[_S, float], _T]) -> tuple[bytes, _T]:
        reply = step(state := self._form.unpack(self._packed, now := self.now()), now)
        return self._form.pack(state), reply

    async def _swap(self, packed: bytes) -> bool:
        swapped, seen = await self._store.swap(self._name, self._version, packed, self._form.life_s)
        self._note(seen)
        return swapped

    def _note(self, seen: Snapshot) -> None:
        self._packed, self._version, self._seen_at = seen.state, seen.version, self._monotonic()
        self._offset = seen.now - self._seen_at


class AdmissionLoop:
    """Runs turns one at a time: when it is woken, or when the last turn's rest is over.

    One turn, and so one round trip to the store, serves all the requests that came meanwhile.
    """

    def __init__(self) -> None:
        self._due = asyncio.Event()

    def wake(self) -> None:
        self._due.set()

    async def run(self, turn: Callable[[], Awaitable[float | None]]) -> None:
        """`turn` gives the seconds to rest, or None to end the loop."""
        while True:
            self._due.clear()
            if (rest_s := await turn()) is None:
                return
            timer = asyncio.get_running_loop().call_later(rest_s, self.wake)
            try:
                await self._due.wait()
            finally:
                timer.cancel()

    async def wait_for(
        self, verdict: asyncio.Future[_T], abandon: Callable[[_T | None], None]
    ) -> _T:
        """If the wait is cancelled, `abandon` is given any verdict that came in that instant."""
        self.wake()
        try:
            return await verdict
        except asyncio.CancelledError:
            abandon(None if verdict.cancelled() else verdict.result())
            raise
