"""Each tool call's one outcome, and the claim to run it. docs/how-to/tools.md has the format."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from resay.backends.store.base import Address, Store, Turn
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, ResayError

_FIRST_PAUSE_S = 0.005
_PATIENCE = 3  # for the length of so many leases, keep trying to store an outcome


class ToolOutcome(Struct, frozen=True):
    """What came of a tool call. `content` is what the model reads."""

    name: str
    arguments: Any
    content: str
    is_error: bool = False
    cached: bool = False
    seconds: float = 0  # how long the tool took when it ran
    version: Literal[1] = 1


_decode = msgspec.json.Decoder(ToolOutcome).decode


class CallRecord:
    """One tool call's idempotency record. Its methods raise CacheDown."""

    def __init__(
        self, store: Store, clock: Clock, call: Address, lease_s: float, keep_s: float
    ) -> None:
        self._store = store
        self._clock = clock
        self._call = call
        self._lease_s = lease_s
        self._keep_s = keep_s
        self._token = secrets.token_hex(12)  # tells this runner's lease from any other's

    async def read(self) -> ToolOutcome | None:
        (raw,) = await self._store.values.get_many([self._call])
        return None if raw is None else self._unpack(raw)

    async def wait(self) -> ToolOutcome:
        pause = _FIRST_PAUSE_S
        while (outcome := await self.read()) is None:
            await asyncio.sleep(pause := _longer(pause))
        return outcome

    async def take(self) -> ToolOutcome | Turn:
        """The outcome, or the turn to make it. Waits while another runner is at work."""
        calls, pause = self._store.tool_calls, _FIRST_PAUSE_S
        while (
            found := await calls.take(self._call, self._token, self._lease_s, self._keep_s)
        ) is None:
            await asyncio.sleep(pause := _longer(pause))
        return found if isinstance(found, Turn) else self._unpack(found)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep renewing the lease. To other runners, leaving without `record` is a crash."""
        renewal = asyncio.create_task(self._renew())
        try:
            yield
        finally:
            renewal.cancel()

    async def record(self, outcome: ToolOutcome) -> ToolOutcome:
        """Store an outcome unless there is one, and give the one that is stored."""
        packed, monotonic = jsontext.encode(outcome), self._clock.monotonic
        give_up_at = monotonic() + _PATIENCE * self._lease_s
        while True:
            try:
                first = await self._store.tool_calls.record(self._call, packed, self._keep_s)
            except CacheDown as down:  # the tool has had its effect, so this is worth waiting for
                if isinstance(down, CacheCommandError) or monotonic() > give_up_at:
                    raise
                await asyncio.sleep(0.1)
            else:
                return self._unpack(first)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._lease_s / 3)
            with suppress(CacheDown):
                await self._store.tool_calls.renew(
                    self._call, self._token, self._lease_s, self._keep_s
                )

    def _unpack(self, raw: bytes) -> ToolOutcome:
        try:
            return _decode(raw)
        except jsontext.UNREADABLE:
            name = self._store.contents.name_of(self._call)
            raise ResayError(
                f"The stored key {name} holds no tool outcome of version 1. "
                "Upgrade resay, or delete the key to let the call run again"
            ) from None


def _longer(pause: float) -> float:
    return min(pause * 1.3, 0.2)
