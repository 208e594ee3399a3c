"""The lease that lets one of several twins call the provider, and hand its outcome to the rest."""

import asyncio
import math
import secrets
from contextlib import suppress
from typing import NamedTuple

from resay.errors import CacheDown
from resay.store.entries import Corrupt, Entry, Failure, pack, unpack
from resay.store.link import RedisLink

RECEIPT_S = 3600
_HANDOFF_MS = 60_000
_AWAITED_MS = 1_800_000

# KEYS: lease, awaited. ARGV: token, lease ms, awaited ms. Gives the holder's token.
_TAKE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then
  redis.call('SET', KEYS[2], '', 'PX', ARGV[3])
  return holder
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]
"""

# KEYS: lease. ARGV: token, lease ms. A lease that ran out while Redis was away is taken again.
_RENEW = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) == ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
end
"""

# KEYS: lease, awaited, handoff, then each place to keep the outcome.
# ARGV: token, outcome or '', handoff ms, then the ms for each place.
_FINISH = """
for place = 4, #KEYS do redis.call('SET', KEYS[place], ARGV[2], 'PX', ARGV[place]) end
if ARGV[2] ~= '' and redis.call('EXISTS', KEYS[2]) == 1 then
  redis.call('SET', KEYS[3], ARGV[2], 'PX', ARGV[3])
end
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[2]) end
"""


class Place(NamedTuple):
    """A Redis key under which to keep an answer, and for how long."""

    name: str
    seconds: float


class Lease:
    def __init__(self, link: RedisLink, name: str, seconds: float) -> None:
        self._link = link
        self._name = name
        self._milliseconds = int(seconds * 1000)
        self._token = secrets.token_hex(12)
        self._keys = (name, link.names.awaited(name))
        self._renewal: asyncio.Task[None] | None = None

    async def take(self) -> str | None:
        """Take the lease and keep renewing it, or give the token of the twin that has it."""
        lives = (self._milliseconds, _AWAITED_MS)
        reply: bytes = await self._link.script(_TAKE, self._keys, self._token, *lives)
        holder = reply.decode(errors="replace")
        if holder != self._token:
            return holder
        self._renewal = asyncio.create_task(self._renew())
        return None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._milliseconds / 3000)
            with suppress(CacheDown):
                await self._link.script(_RENEW, [self._name], self._token, self._milliseconds)

    async def outcome_of(self, holder: str) -> Entry | Failure | None:
        """Wait for the holder's outcome. None means that it let go, or died, without one."""
        # Polling works alike on Cluster and Sentinel, and shares round trips with other reads.
        handoff, pause = self._link.names.handoff(self._name, holder), 0.005
        while True:
            await asyncio.sleep(pause := min(pause * 1.3, 0.2))
            lease, outcome = await self._link.read(self._name, handoff)
            if outcome is not None:
                with suppress(Corrupt):
                    return unpack(outcome)
            if lease is None or lease.decode(errors="replace") != holder:
                return None

    async def finish(self, outcome: Entry | Failure | None, *places: Place) -> None:
        """Store an outcome, hand it to the twins that wait, and let go, all in one step."""
        self._stop_renewing()
        packed = pack(outcome) if outcome else b""
        handoff = self._link.names.handoff(self._name, self._token)
        keys = (*self._keys, handoff, *(place.name for place in places))
        lives = (math.ceil(place.seconds * 1000) for place in places)
        await self._link.script(
            _FINISH, keys, self._token, packed, _HANDOFF_MS, *lives, size=len(packed)
        )

    async def release(self) -> None:
        """Let go, if `finish` has not. If Redis is away, the lease runs out by itself."""
        if self._renewal:
            with suppress(CacheDown):
                await self.finish(None)

    def _stop_renewing(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None
