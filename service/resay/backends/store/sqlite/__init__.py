"""The Store in a SQLite file, which the processes of one machine can share."""

from pathlib import Path

from resay.backends.store import base
from resay.backends.store.sqlite.answers import Answers, Leases
from resay.backends.store.sqlite.claims import Claims, Limits, ToolCalls
from resay.backends.store.sqlite.contents import Contents
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.lists import Digests, Journal, Purges
from resay.backends.store.sqlite.stats import Stats
from resay.backends.store.sqlite.threads import Threads
from resay.core.errors import ConfigError
from resay.core.telemetry.findings import Finding


class SqliteStore(base.Store):
    def __init__(self, path: Path) -> None:
        self.health = self._database = database = Database(path)
        self.address = str(database.path)
        self.answers = answers = Answers(database)
        self.leases = Leases(database, answers)
        self.claims = Claims(database)
        self.limits = Limits(database)
        self.tool_calls = ToolCalls(database)
        self.stats = Stats(database)
        self.digests = Digests(database)
        self.purges = Purges(database)
        self.journal = Journal(database)
        self.threads = Threads(database)
        self.contents = Contents(database)

    async def check(self, *, rights: bool = False) -> None:
        await self._database.check()

    async def examine(self) -> list[Finding]:
        try:
            await self.check()
        except ConfigError as error:
            return [Finding.of("fail", "cache file", str(error))]
        size = self._database.path.stat().st_size / 1e6
        return [Finding("ok", "cache file", f"{self.address} takes writes, and has {size:,.1f} MB")]

    async def close(self) -> None:
        await self._database.close()
