"""The Store on Redis or Valkey: one server, a Cluster, or a master found through Sentinel."""

from resay.core.settings import Settings
from resay.core.telemetry.findings import Finding
from resay.store import base
from resay.store.redis import checks
from resay.store.redis.answers import Answers
from resay.store.redis.claims import Claims
from resay.store.redis.connection import RedisConnection
from resay.store.redis.contents import Contents
from resay.store.redis.digests import Digests
from resay.store.redis.journal import Journal
from resay.store.redis.leases import Leases
from resay.store.redis.limits import Limits
from resay.store.redis.purges import Purges
from resay.store.redis.stats import Stats
from resay.store.redis.threads import Threads
from resay.store.redis.tool_calls import ToolCalls


class RedisStore(base.Store):
    def __init__(self, settings: Settings) -> None:
        self._redis = redis = RedisConnection(settings)
        self.address = redis.address
        self.health = redis.health
        self.answers = Answers(redis)
        self.leases = Leases(redis)
        self.claims = Claims(redis)
        self.limits = Limits(redis)
        self.tool_calls = ToolCalls(redis)
        self.stats = Stats(redis)
        self.digests = Digests(redis)
        self.purges = Purges(redis)
        self.journal = Journal(redis)
        self.threads = Threads(redis)
        self.contents = Contents(redis)

    async def check(self, *, rights: bool = False) -> None:
        await self._redis.check()
        if rights and not self.health.problems:
            await self._redis.health.check_rights()

    async def examine(self) -> list[Finding]:
        return await checks.examine(self._redis)

    async def close(self) -> None:
        await self._redis.close()
