"""The Redis commands that resay uses, and which of them its user may not run."""

from resay.store.redis.connection import RedisConnection

# Each with arguments of the right number. KEY stands for a key under the prefix.
COMMANDS = (
    *("GET KEY", "GETRANGE KEY 0 0", "STRLEN KEY", "SET KEY v", "INCR KEY", "EXISTS KEY"),
    *("DEL KEY", "UNLINK KEY", "EXPIRE KEY 1", "PEXPIRE KEY 1", "TTL KEY", "PTTL KEY"),
    *("HGET KEY f", "HMGET KEY f", "HGETALL KEY", "HEXISTS KEY f", "HSET KEY f v", "HDEL KEY f"),
    *("HSETNX KEY f v", "HINCRBY KEY f 1", "HINCRBYFLOAT KEY f 1"),
    *("ZADD KEY 1 m", "ZREVRANGE KEY 0 0", "ZRANGEBYSCORE KEY 0 0", "ZREMRANGEBYRANK KEY 0 0"),
    *("SCAN 0", "TIME"),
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


async def missing_commands(link: RedisConnection) -> list[str]:
    missing = await link.script(_MISSING, [link.names.probe()], *COMMANDS)
    return [name.decode() for name in missing]
