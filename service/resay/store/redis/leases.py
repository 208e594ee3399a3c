"""The lease that lets one of several twins call the provider, and hand its outcome to the rest."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from resay.errors import CacheDown
from resay.memory import Hold
from resay.store.entries import Entry, FailedCall, Unreadable, unpack_within
from resay.store.redis.connection import RedisConnection

RECEIPT_S = 3600
_HANDOFF_MS = 60_000
_AWAITED_MS = 1_800_000

# KEYS of these scripts: the lease, its latest holder, and a mark that twins wait for it.
# ARGV begins with the caller's token.

# A lease that ran out may be a live holder's, who could not renew it while Redis was away. So the
# first twin to find it so revives it for the last third of its time.
# ARGV: lease ms, awaited ms. Gives the holder's token.
_TAKE = """
local holder = redis.call('GET', KEYS[1])
if not holder then
  holder = redis.call('GET', KEYS[2])
  if holder then redis.call('SET', KEYS[1], holder, 'PX', math.ceil(ARGV[2] / 2)) end
  redis.call('DEL', KEYS[2])
end
if holder and holder ~= ARGV[1] then
  redis.call('SET', KEYS[3], '', 'PX', ARGV[3])
  return holder
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
return ARGV[1]
"""

# ARGV: as for _TAKE. A lease that ran out while Redis was away is taken again.
_RENEW = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) == ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
end
"""

_MARK = """
local function mark(key)
  local start = redis.pcall('GETRANGE', key, 0, 5)
  return type(start) == 'string' and start or '?'
end
"""

# More KEYS: the handoff, then each place. ARGV: the outcome, handoff ms, then for each place the
# mark that is expected there and its ms. Gives 0, and does nothing, if a place holds another.
_FINISH = f"""{_MARK}
for place = 5, #KEYS do
  local found = mark(KEYS[place])
  if found ~= ARGV[2 * place - 6] and found ~= string.sub(ARGV[2], 1, 6) then return 0 end
end
for place = 5, #KEYS do
  local life = ARGV[2 * place - 5]
  if life ~= '0' then redis.call('SET', KEYS[place], ARGV[2], 'PX', life) end
end
if ARGV[3] ~= '0' and redis.call('EXISTS', KEYS[3]) == 1 then
  redis.call('SET', KEYS[4], ARGV[2], 'PX', ARGV[3])
end
if redis.pcall('GET', KEYS[2]) == ARGV[1] then redis.call('DEL', KEYS[2]) end
if redis.pcall('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[3]) end
return 1
"""

# KEYS: any of one slot. ARGV: a mark.
_DISCARD = f"""{_MARK}
local count = 0
for _, key in ipairs(KEYS) do
  if mark(key) == ARGV[1] then count = count + redis.call('DEL', key) end
end
return count
"""


class Place(NamedTuple):
    """A Redis key under which to keep an answer, if it still holds what was seen there."""

    name: str
    seconds: float  # 0 only checks it
    seen: bytes = b""  # that value's mark


async def discard(link: RedisConnection, mark: bytes, *names: str) -> int:
    """Remove the keys that still hold the value with this mark, and say how many did."""
    return int(await link.script(_DISCARD, names, mark))


class Lease:
    def __init__(self, link: RedisConnection, name: str, seconds: float) -> None:
        self.name = name
        self._link = link
        self._third_s = seconds / 3
        self._token = secrets.token_hex(12)
        self.handoff = link.names.handoff(name, self._token)
        self._keys = (name, link.names.holder(name), link.names.awaited(name))
        self._terms = (self._token, math.ceil(2000 * self._third_s), _AWAITED_MS)
        self._renewal: asyncio.Task[None] | None = None
        self._taken = False

    async def take(self) -> str | None:
        """Take the lease and keep renewing it, or give the token of the twin that has it."""
        reply: bytes = await self._link.script(_TAKE, self._keys, *self._terms)
        holder = reply.decode(errors="replace")
        if holder != self._token:
            return holder
        self._taken, self._renewal = True, asyncio.create_task(self._renew())
        return None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._third_s)
            try:
                await self._link.script(_RENEW, self._keys, *self._terms)
            except CacheDown:
                await self._link.health.usable.wait()
                with suppress(CacheDown):
                    await self._link.script(_RENEW, self._keys, *self._terms)

    async def outcome_of(self, holder: str, hold: Hold) -> Entry | FailedCall | None:
        """Wait for the holder's outcome. None means that it let go, or died, without one."""
        # Polling works alike on Cluster and Sentinel, and shares round trips with other reads.
        handoff, pause = self._link.names.handoff(self.name, holder), 0.005
        while True:
            await asyncio.sleep(pause := min(pause * 1.3, 0.2))
            lease, outcome = await self._link.read(self.name, handoff, hold=hold)
            if outcome is not None:
                with suppress(Unreadable):
                    return await unpack_within(hold, outcome)
            if lease is None or lease.decode(errors="replace") != holder:
                return None

    async def finish(self, packed: bytes, places: Sequence[Place], *, share: bool) -> bool:
        """Store an outcome, `share` it with the twins that wait, and let go, all in one step.

        It does none of that, and gives False, if a place holds what has not been seen.
        """
        if self._renewal:
            self._renewal.cancel()
        keys = (*self._keys, self.handoff, *(place.name for place in places))
        terms = (term for place in places for term in (place.seen, math.ceil(place.seconds * 1000)))
        args = (self._token, packed, _HANDOFF_MS if share else 0, *terms)
        if done := bool(await self._link.script(_FINISH, keys, *args, size=len(packed))):
            self._taken = False
        return done

    def hand_over(self) -> None:
        """Make `release` do nothing: another task will `finish`."""
        self._taken = False

    async def release(self) -> None:
        """Let go, if `finish` has not. If Redis is away, the lease runs out by itself."""
        if self._taken:
            with suppress(CacheDown):
                await self.finish(b"", (), share=False)
