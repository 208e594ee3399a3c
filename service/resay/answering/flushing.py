"""Writes in the background what no request waits for."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from resay.core.telemetry.logs import Logger

log = Logger(__name__)

_EVERY_S = 0.5
_LAST_S = 3


class Flushing:
    """Make it inside a running event loop. `what` is for the log."""

    def __init__(self, what: str, flush: Callable[[], Awaitable[None]]) -> None:
        self._closing = asyncio.Event()
        self._writing = asyncio.create_task(self._until_closed(what, flush))

    async def close(self) -> None:
        """Write what is left, unless the store is too slow."""
        self._closing.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._writing, _LAST_S)

    async def _until_closed(self, what: str, flush: Callable[[], Awaitable[None]]) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _EVERY_S)
            last = self._closing.is_set()
            try:
                await flush()
            except Exception:  # a task's edge
                log.exception(f"cannot write {what}")
