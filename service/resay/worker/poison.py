"""Finds the message that keeps killing its worker, without blaming its neighbours.

A crash raises the delivery count of every message that the worker held. So a high count only makes
a suspect. A suspect is handled alone, and a crash while it is alone is its own.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from resay.backends.store.base import Claims
from resay.core.errors import CacheDown, Code, Refused

SUSPECT_FROM = 20  # redeliveries
MAX_STARTS = 3
_STARTS_S = 86400


class IsolationGate:
    """Counts the messages inside one stage, and can keep the next ones out."""

    def __init__(self) -> None:
        self.open = asyncio.Event()
        self.open.set()
        self._inside = 0
        self._empty: asyncio.Event | None = None

    def enter(self) -> None:
        self._inside += 1

    def leave(self) -> None:
        self._inside -= 1
        if self._empty and not self._inside:
            self._empty.set()

    async def shut(self) -> None:
        self.open.clear()
        if self._inside:
            self._empty = asyncio.Event()
            await self._empty.wait()


class PoisonDetector:
    """Counts how often a suspect message has been started alone."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._one_at_a_time = asyncio.Lock()  # across stages, since a crash ends them all

    @asynccontextmanager
    async def alone(self, gate: IsolationGate, message: bytes) -> AsyncIterator[Refused | None]:
        """Clear a stage for a suspect. Gives a refusal if it has had all its starts."""
        fingerprint = hashlib.sha256(message).hexdigest()
        async with self._one_at_a_time:
            try:
                await gate.shut()
                yield await self._verdict(fingerprint)
            finally:
                gate.open.set()
            with suppress(CacheDown):
                await self._claims.forget_starts(fingerprint)

    async def _verdict(self, fingerprint: str) -> Refused | None:
        with suppress(CacheDown):
            if await self._claims.count_start(fingerprint, _STARTS_S) > MAX_STARTS:
                message = f"Workers died {MAX_STARTS} times while handling only this request"
                return Refused(Code.WORKER_CRASHED, message + ". Is it too large for their memory?")
        return None
