"""Tells a Redis that has gone silent from a command that is slow, and from a busy process."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

_TICKS = 8  # in one timeout
_PROBE_AT = 2
_SLOWEST_BYTES_PER_S = 1e6

_T = TypeVar("_T")


class Watchdog:
    """Redis is silent when commands wait and it has answered none, nor a probe, for the timeout.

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
