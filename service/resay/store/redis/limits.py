"""A provider's rate limits and pause, shared by all workers and timed by Redis's clock."""

from typing import Literal, NamedTuple

from resay.settings import Provider
from resay.store.redis.clock import NOW
from resay.store.redis.connection import RedisConnection

_STATE = f"""{NOW}
local function get(name) return tonumber(redis.call('HGET', KEYS[1], name)) or 0 end
local function set(name, value)
  redis.call('HSET', KEYS[1], name, string.format('%.3f', value))
  local life = math.ceil(math.max(value - now, 0)) + 60000
  if redis.call('PTTL', KEYS[1]) < life then redis.call('PEXPIRE', KEYS[1], life) end
end
local OUTAGE = 8  -- failures in a row
"""

# `requests` and `tokens` are the times until which each allowance is used up. A call may start
# up to a second ahead of them. In an outage, one call at a time tries the provider.
# ARGV: the ms of request allowance and of token allowance that the call uses.
_ADMIT = (
    _STATE
    + """
if get('paused') > now then return {1, math.ceil(get('paused') - now)} end
local outage = get('failures') >= OUTAGE
if outage and get('trial') > now then return {0, 100} end
local ahead = math.max(get('requests'), get('tokens')) - now
if ahead >= 1000 then return {0, math.floor(ahead) - 999} end
if outage then set('trial', now + 5000) end
for index, name in ipairs({'requests', 'tokens'}) do
  if tonumber(ARGV[index]) > 0 then set(name, math.max(get(name), now) + ARGV[index]) end
end
return {0, 0}
"""
)

# ARGV: verdict, the ms to pause for, the ms of token allowance to add or give back.
_REPORT = (
    _STATE
    + """
local pause = tonumber(ARGV[2])
if tonumber(ARGV[3]) ~= 0 then set('tokens', math.max(get('tokens'), now) + ARGV[3]) end
if ARGV[1] == 'working' then
  redis.call('HDEL', KEYS[1], 'failures', 'rounds', 'trial')
elseif ARGV[1] == 'failing' then
  set('failures', get('failures') + 1)
  if get('failures') >= OUTAGE and get('paused') <= now then
    pause = math.max(pause, math.min(1000 * 2 ^ get('rounds'), 10000))
    set('rounds', math.min(get('rounds') + 1, 10))
    set('trial', 0)
  end
end
if pause > 0 and now + pause > get('paused') then set('paused', now + pause) end
return math.max(0, math.ceil(get('paused') - now))
"""
)

Verdict = Literal["working", "failing", "unknown"]


class Admission(NamedTuple):
    paused: bool
    wait_s: float  # 0 means that the call may start, and has been counted


class RateLimiter:
    def __init__(self, link: RedisConnection, name: str, provider: Provider) -> None:
        self._link = link
        self._keys = [link.names.limits(name)]
        requests, tokens = provider.requests_per_minute, provider.tokens_per_minute
        self._request_ms = 60_000 / requests if requests else 0
        self._token_ms = 60_000 / tokens if tokens else 0

    async def admit(self, tokens: int) -> Admission:
        costs = (self._request_ms, tokens * self._token_ms)
        paused, wait_ms = await self._link.script(_ADMIT, self._keys, *costs)
        return Admission(bool(paused), wait_ms / 1000)

    async def report(self, verdict: Verdict, pause_s: float, extra_tokens: int) -> float:
        """Tell all workers how a try went. Gives the seconds for which the provider is paused."""
        amounts = (pause_s * 1000, extra_tokens * self._token_ms)
        return float(await self._link.script(_REPORT, self._keys, verdict, *amounts)) / 1000
