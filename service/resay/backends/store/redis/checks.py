"""What `resay doctor` checks of Redis: that it answers, its memory, and its user's rights."""

from contextlib import suppress

from resay.backends.store.redis.connection import RedisConnection
from resay.backends.store.redis.eviction import MARK
from resay.core.errors import CacheCommandError, CacheDown, ConfigError
from resay.core.jsontext import Json
from resay.core.telemetry.findings import Finding

# The commands that resay uses, each with its arguments. KEY stands for a key under the prefix.
COMMANDS = (
    *("GET KEY", "GETRANGE KEY 0 0", "STRLEN KEY", "SET KEY v", "INCR KEY", "EXISTS KEY"),
    *("DEL KEY", "UNLINK KEY", "EXPIRE KEY 1", "PEXPIRE KEY 1", "TTL KEY", "PTTL KEY"),
    *("HGET KEY f", "HMGET KEY f", "HGETALL KEY", "HEXISTS KEY f", "HSET KEY f v", "HDEL KEY f"),
    *("HSETNX KEY f v", "HINCRBY KEY f 1", "HINCRBYFLOAT KEY f 1"),
    *("ZADD KEY 1 m", "ZREVRANGE KEY 0 0", "ZRANGEBYSCORE KEY 0 0", "ZREMRANGEBYRANK KEY 0 0"),
    *("ZREM KEY m", "ZREVRANGEBYLEX KEY + -", "ZPOPMIN KEY", "ZRANGE KEY 0 0", "HSCAN KEY 0"),
    *("PERSIST KEY", "OBJECT IDLETIME KEY", "SCAN 0", "TIME"),
)

# KEYS: any of ours. ARGV: commands. It runs none of them.
_MISSING = """
local missing = {}
for _, command in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(command, '%S+') do
    words[#words + 1] = word == 'KEY' and KEYS[1] or word
  end
  if not redis.acl_check_cmd(unpack(words)) then missing[#missing + 1] = words[1] end
end
return missing
"""


async def examine(redis: RedisConnection) -> list[Finding]:
    try:
        await redis.check()
        if down := redis.health.problems.get("down"):
            raise CacheDown(down)
        return [*await _state(redis), *await _rights(redis)]
    except (CacheDown, ConfigError) as error:
        return [Finding("fail", "Redis", str(error), "Check RESAY_REDIS_URL.")]


async def _state(redis: RedisConnection) -> list[Finding]:
    try:
        info: Json = await redis.run(lambda client: client.info())
    except CacheDown:
        if "down" in redis.health.problems:
            raise
        found = "INFO is not allowed, so it is not known whether state may be evicted"
        unknown = Finding("warn", "Redis memory", found, "Allow INFO.")
        return [Finding("ok", "Redis", f"at {redis.address}"), unknown]
    return [_judge_role(info, redis.address), _judge_memory(info)]


async def _rights(redis: RedisConnection) -> list[Finding]:
    if refusal := await redis.health.check_rights():
        return [Finding.of("fail", "Redis permissions", refusal)]
    with suppress(CacheCommandError):  # some hosted servers cannot say
        if missing := await redis.script(_MISSING, [redis.names.probe()], *COMMANDS):
            found = f"the user may not run {b', '.join(missing).decode()}"
            fix = "Allow them, or eviction, limits, stats, tools, sessions or purges will not work."
            return [Finding("fail", "Redis permissions", found, fix)]
    return []


def _judge_role(info: Json, address: str) -> Finding:
    found = f"version {info.get('valkey_version') or info.get('redis_version')} at {address}"
    if info.get("role") == "slave" and not info.get("cluster_enabled"):
        fix = "Point RESAY_REDIS_URL at its master."
        return Finding("fail", "Redis", f"{found} is a replica", fix)
    return Finding("ok", "Redis", found)


def _judge_memory(info: Json) -> Finding:
    used, limit = info.get("used_memory", 0), info.get("maxmemory", 0)
    policy = info.get("maxmemory_policy")
    found = f"{used / 1e6:,.0f} MB used of {f'{limit / 1e6:,.0f} MB' if limit else 'no limit'}"
    found += f", policy {policy}"
    if not limit:
        fix = "Set maxmemory, with maxmemory-policy noeviction, or the cache can fill the machine."
        return Finding("warn", "Redis memory", found, fix)
    if policy != "noeviction":
        found += ", which may evict sessions, tool outcomes, cancels and budgets"
        fix = "Set maxmemory-policy noeviction. resay then makes room by evicting only answers."
        return Finding("fail", "Redis memory", found, fix)
    if used > limit * (1 + MARK) / 2:
        fix = "Unless workers are about to evict answers, state has filled it. Raise maxmemory."
        return Finding("fail", "Redis memory", found, fix)
    return Finding("ok", "Redis memory", found)
