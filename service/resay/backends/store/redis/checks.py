"""What `resay doctor` checks of Redis: that it answers, its memory, and its user's rights."""

from collections.abc import Iterator
from contextlib import suppress

from resay.backends.store.redis.connection import RedisConnection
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
    *("ZREM KEY m", "ZREVRANGEBYLEX KEY + -", "SCAN 0", "TIME"),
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
        found = f"at {redis.address}; it does not allow INFO, so its memory was not checked"
        return [Finding("ok", "Redis", found)]
    return list(_judge(info, redis.address))


async def _rights(redis: RedisConnection) -> list[Finding]:
    if refusal := await redis.health.check_rights():
        return [Finding.of("fail", "Redis permissions", refusal)]
    with suppress(CacheCommandError):  # some hosted servers cannot say
        if missing := await redis.script(_MISSING, [redis.names.probe()], *COMMANDS):
            found = f"the user may not run {b', '.join(missing).decode()}"
            fix = "Allow them, or rate limits, stats, tools, sessions or purges will not work."
            return [Finding("fail", "Redis permissions", found, fix)]
    return []


def _judge(info: Json, address: str) -> Iterator[Finding]:
    found = f"version {info.get('valkey_version') or info.get('redis_version')} at {address}"
    if info.get("role") == "slave" and not info.get("cluster_enabled"):
        yield Finding(
            "fail", "Redis", f"{found} is a replica", "Point RESAY_REDIS_URL at its master."
        )
    else:
        yield Finding("ok", "Redis", found)
    used, limit = info.get("used_memory", 0), info.get("maxmemory", 0)
    policy = info.get("maxmemory_policy")
    found = f"{used / 1e6:,.0f} MB used of {f'{limit / 1e6:,.0f} MB' if limit else 'no limit'}"
    found += f", policy {policy}"
    if not limit:
        fix = "Set maxmemory, and maxmemory-policy allkeys-lru, or the cache can fill the machine."
        yield Finding("warn", "Redis memory", found, fix)
    elif policy == "noeviction":
        fix = "Set maxmemory-policy allkeys-lru: when this Redis is full it stores no answer."
        yield Finding("fail" if used > 0.95 * limit else "warn", "Redis memory", found, fix)
    else:
        yield Finding("ok", "Redis memory", found)
