"""The Store on Redis or Valkey: one server, a Cluster, or a master found through Sentinel."""

from resay.backends.store import base
from resay.backends.store.redis import checks
from resay.backends.store.redis.answers import Answers, Contents, Leases
from resay.backends.store.redis.claims import Claims, Limits, ToolCalls
from resay.backends.store.redis.connection import RedisConnection
from resay.backends.store.redis.lists import Digests, Journal, Purges
from resay.backends.store.redis.stats import Stats
from resay.backends.store.redis.threads import Threads
from resay.core.settings import Settings
from resay.core.telemetry.findings import Finding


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
