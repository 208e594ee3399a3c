"""The Store on Redis or Valkey: one server, a Cluster, or a master found through Sentinel."""

from resay.backends.store import base
from resay.backends.store.redis import checks
from resay.backends.store.redis.answers import RedisContents, RedisLeases, RedisValues
from resay.backends.store.redis.claims import RedisClaims, RedisLimits, RedisToolCalls
from resay.backends.store.redis.connection import RedisConnection
from resay.backends.store.redis.lists import RedisBoards, RedisDigests, RedisJournal, RedisPurges
from resay.backends.store.redis.stats import RedisStats
from resay.backends.store.redis.threads import RedisThreads
from resay.core.settings import Settings
from resay.core.telemetry.findings import Finding


class RedisStore(base.Store):
    """The Store in Redis."""

    def __init__(self, settings: Settings) -> None:
        self._redis = redis = RedisConnection(settings)
        self.address = redis.address
        self.health = redis.health
        self.memory = redis.evictor.memory
        self.values = RedisValues(redis)
        self.leases = RedisLeases(redis)
        self.claims = RedisClaims(redis)
        self.limits = RedisLimits(redis)
        self.tool_calls = RedisToolCalls(redis)
        self.stats = RedisStats(redis)
        self.digests = RedisDigests(redis)
        self.purges = RedisPurges(redis)
        self.boards = RedisBoards(redis)
        self.journal = RedisJournal(redis)
        self.threads = RedisThreads(redis)
        self.contents = RedisContents(redis)

    async def check(self, *, rights: bool = False) -> None:
        await self._redis.check()
        if rights and not self.health.problems:
            await self._redis.health.check_rights()

    async def examine(self) -> list[Finding]:
        return await checks.examine(self._redis)

    async def close(self) -> None:
        await self._redis.close()
