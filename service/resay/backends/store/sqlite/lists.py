"""The lists that keep only their latest items: digests, purges and the journal."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from resay.backends.store.base import Address, RunSize
from resay.backends.store.records import DIGESTS_KEPT, Digest
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.rows import Rows
from resay.core import jsontext
from resay.core.errors import CacheDown

_PURGES, _RUNS = Address("purges", ""), Address("runs", "")


def _sortable(time: float) -> str:
    return f"{time:020.6f}"


class SqliteDigests:
    """The Digests in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def remember(self, namespace: str, digests: Sequence[Digest], life_s: float) -> bool:
        def remember(rows: Rows) -> bool:
            recent = Address("recent", namespace)
            for each in digests:
                at = recent._replace(detail=f"{_sortable(each.stored_at)} {each.key}")
                rows.put(at, msgspec.msgpack.encode(each), life_s)
            rows.delete_group(recent, keep_last=DIGESTS_KEPT)
            return True

        with suppress(CacheDown):
            return await self._database.write(remember)
        return False

    async def recall(self, namespace: str) -> list[Digest]:
        found = await self._database.read(lambda rows: rows.group(Address("recent", namespace)))
        return [msgspec.msgpack.decode(each, type=Digest) for each in reversed(found.values())]


class SqlitePurges:
    """The Purges in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(self, selection: bytes, kept: int, life_s: int) -> None:
        def record(rows: Rows) -> None:
            rows.put(_PURGES._replace(detail=_sortable(rows.now)), selection, life_s)
            rows.delete_group(_PURGES, keep_last=kept)

        await self._database.write(record)

    async def within(self, seconds: float) -> list[bytes]:
        def since(rows: Rows) -> list[bytes]:
            select = "SELECT value FROM items WHERE kind = ? AND namespace = ? AND key = ?"
            terms = (*_PURGES[:3], _sortable(max(rows.now - seconds, 0)))
            return [value for (value,) in rows.execute(f"{select} AND detail >= ?", terms)]

        return await self._database.read(since)


class SqliteBoards:
    """The Boards in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def post(self, board: str, notes: Mapping[str, bytes], life_s: float) -> bool:
        def post(rows: Rows) -> bool:
            for name, note in notes.items():
                rows.put(Address("board", "", board, name), note, life_s)
            return True

        with suppress(CacheDown):
            return await self._database.write(post)
        return False

    async def read(self, board: str) -> dict[str, bytes]:
        return await self._database.read(lambda rows: rows.group(Address("board", "", board)))


class SqliteJournal:
    """A run is a group of rows. The one with no detail has the run's size and expiry."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, run: Address, records: Mapping[str, bytes], life_s: float) -> int:
        def add(rows: Rows) -> int:
            left_s = rows.life_s(run) or life_s
            size = rows.get(run) or 0
            for name, record in records.items():
                if rows.put_new(Address(*run[:3], name), record, left_s):
                    size += len(name) + len(record)
            rows.put(run, size, left_s)
            rows.put(_in_index(run), rows.now, left_s)
            return int(size)

        return await self._database.write(add)

    async def lacks(self, run: Address, names: Sequence[str]) -> list[str]:
        stored = await self._database.read(lambda rows: rows.details_among(run, names))
        return [name for name in names if name not in stored]

    async def get(self, run: Address, names: Sequence[str]) -> list[bytes | None]:
        return await self._database.read(
            lambda rows: [rows.get(run._replace(detail=name)) for name in names]
        )

    async def starting_with(self, run: Address, start: str) -> list[bytes]:
        select = (
            "SELECT value FROM items WHERE kind = ? AND namespace = ? AND key = ? "
            "AND detail >= ? AND detail < ? AND expires_at > ?"
        )
        terms = (*run[:3], start, start + "\x7f")
        return await self._database.read(
            lambda rows: [value for (value,) in rows.execute(select, (*terms, rows.now))]
        )

    async def runs(self) -> list[RunSize]:
        def runs(rows: Rows) -> list[RunSize]:
            times = {Address(*jsontext.decode(run)): at for run, at in rows.group(_RUNS).items()}
            return [RunSize(run, at, rows.get(run)) for run, at in times.items()]

        return await self._database.read(runs)

    async def drop(self, run: Address) -> None:
        await self._database.write(lambda rows: drop_run(rows, run))


def drop_run(rows: Rows, run: Address) -> int:
    rows.delete(_in_index(run))
    return rows.delete_group(run)


def _in_index(run: Address) -> Address:
    return _RUNS._replace(detail=jsontext.encode(run).decode())
