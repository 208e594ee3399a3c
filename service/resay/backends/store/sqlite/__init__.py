"""The Store in a SQLite file, which the processes of one machine can share."""

from pathlib import Path

from resay.backends.store import base
from resay.backends.store.sqlite.answers import SqliteLeases, SqliteValues
from resay.backends.store.sqlite.claims import SqliteClaims, SqliteLimits, SqliteToolCalls
from resay.backends.store.sqlite.contents import SqliteContents
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.lists import (
    SqliteBoards,
    SqliteDigests,
    SqliteJournal,
    SqlitePurges,
)
from resay.backends.store.sqlite.stats import SqliteStats
from resay.backends.store.sqlite.threads import SqliteThreads
from resay.core.errors import ConfigError
from resay.core.telemetry.findings import Finding


class SqliteStore(base.Store):
    """The Store in the cache file."""

    def __init__(self, path: Path) -> None:
        self.health = self._database = database = Database(path)
        self.address = str(database.path)
        self.memory = base.Memory()
        self.values = answers = SqliteValues(database)
        self.leases = SqliteLeases(database, answers)
        self.claims = SqliteClaims(database)
        self.limits = SqliteLimits(database)
        self.tool_calls = SqliteToolCalls(database)
        self.stats = SqliteStats(database)
        self.digests = SqliteDigests(database)
        self.purges = SqlitePurges(database)
        self.boards = SqliteBoards(database)
        self.journal = SqliteJournal(database)
        self.threads = SqliteThreads(database)
        self.contents = SqliteContents(database)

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
