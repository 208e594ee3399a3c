"""The one outcome of each tool call, and the turn to run it. docs/tools.md has the format."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import Enum
from typing import Any, Literal

import msgspec
from msgspec import Struct

from resay import jsontext
from resay.errors import CacheCommandError, CacheDown, ResayError
from resay.store.redis.clock import NOW
from resay.store.redis.connection import RedisConnection

_PATIENCE = 3  # leases: how long to hold an outcome for a Redis that is away

# A lease ends by the time in it, and its key lives on. That is how a call whose runner died is
# told from one that was never begun.
_HOLD = f"""{NOW}
now = math.floor(now)
local function hold()
  redis.call('HSET', KEYS[2], 'token', ARGV[1], 'until', string.format('%d', now + ARGV[2]))
  redis.call('PEXPIRE', KEYS[2], ARGV[2] + ARGV[3])
end
"""

# KEYS: outcome, runner. ARGV: token, lease ms, keep ms. Gives the outcome, or a Claim's number.
_TAKE = f"""{_HOLD}
local outcome = redis.call('GET', KEYS[1])
if outcome then return outcome end
local token, ends, turn = unpack(redis.call('HMGET', KEYS[2], 'token', 'until', 'turn'))
if token == ARGV[1] then return tonumber(turn) end
if token and tonumber(ends) > now then return 0 end
turn = token and 2 or 1
redis.call('HSET', KEYS[2], 'turn', turn)
hold()
return turn
"""
_RENEW = f"""{_HOLD}
if redis.call('HGET', KEYS[2], 'token') == ARGV[1] then hold() end
"""

# KEYS: outcome, runner. ARGV: outcome, keep ms. Gives the outcome that was first.
_RECORD = """
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
redis.call('DEL', KEYS[2])
return redis.call('GET', KEYS[1])
"""


class ToolOutcome(Struct, frozen=True):
    """What came of a tool call. `content` is what the model reads."""

    name: str
    arguments: Any
    content: str
    is_error: bool = False
    cached: bool = False
    seconds: float = 0  # how long the tool took when it ran
    version: Literal[1] = 1


class Claim(Enum):
    FIRST = 1
    AFTER_A_DEATH = 2  # another runner began the call, and never recorded an outcome


_decode = msgspec.json.Decoder(ToolOutcome).decode


class CallRecord:
    """One tool call's place in Redis. Its methods raise CacheDown."""

    def __init__(
        self,
        link: RedisConnection,
        namespace: str,
        tool_call_id: str,
        lease_s: float,
        keep_s: float,
    ) -> None:
        self._link = link
        self._keys = (
            link.names.tool_outcome(namespace, tool_call_id),
            link.names.tool_runner(namespace, tool_call_id),
        )
        self._lease_s = lease_s
        self._keep_ms = math.ceil(keep_s * 1000)
        self._hold = (secrets.token_hex(12), math.ceil(lease_s * 1000), self._keep_ms)

    async def read(self) -> ToolOutcome | None:
        (raw,) = await self._link.read(self._keys[0])
        return None if raw is None else self._unpack(raw)

    async def wait(self) -> ToolOutcome:
        pause = 0.005
        while (outcome := await self.read()) is None:
            await asyncio.sleep(pause := _longer(pause))
        return outcome

    async def take(self) -> ToolOutcome | Claim:
        """The outcome, or the turn to make it. Waits while another runner is at work."""
        pause = 0.005
        while (reply := await self._link.script(_TAKE, self._keys, *self._hold)) == 0:
            await asyncio.sleep(pause := _longer(pause))
        return self._unpack(reply) if isinstance(reply, bytes) else Claim(reply)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep the turn. Leaving without `record` is the same as dying."""
        renewal = asyncio.create_task(self._renew())
        try:
            yield
        finally:
            renewal.cancel()

    async def record(self, outcome: ToolOutcome) -> ToolOutcome:
        """Store an outcome unless there is one, and give the one that is stored."""
        packed = jsontext.encode(outcome)
        give_up_at = time.monotonic() + _PATIENCE * self._lease_s
        while True:
            try:
                first = await self._link.script(
                    _RECORD, self._keys, packed, self._keep_ms, size=len(packed)
                )
            except CacheDown as down:  # the tool has had its effect, so this is worth waiting for
                if isinstance(down, CacheCommandError) or time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(0.1)
            else:
                return self._unpack(first)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._lease_s / 3)
            with suppress(CacheDown):
                await self._link.script(_RENEW, self._keys, *self._hold)

    def _unpack(self, raw: bytes) -> ToolOutcome:
        try:
            return _decode(raw)
        except jsontext.UNREADABLE:
            raise ResayError(
                f"The Redis key {self._keys[0]} holds no tool outcome of version 1. "
                "Upgrade resay, or delete the key to let the call run again"
            ) from None


def _longer(pause: float) -> float:
    return min(pause * 1.3, 0.2)
