"""Session state. A thread's own row has its lifetime, and the rows of its values end with that."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from resay.backends.store.base import Address
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.rows import FIELD, Rows

_T = TypeVar("_T")


class SqliteThreads:
    """The Threads in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def write(
        self,
        thread: Address,
        values: Mapping[str, bytes | None],
        life_s: float,
        *,
        replace: bool = True,
    ) -> None:
        def write(rows: Rows) -> None:
            for name, value in values.items():
                if value is None:
                    rows.delete(_field(thread, name))
                else:
                    (rows.put if replace else rows.put_first)(_field(thread, name), value, math.inf)
            rows.put(thread, b"", life_s)

        await self._use(thread, life_s, write)

    async def read(
        self, thread: Address, names: Sequence[str], life_s: float
    ) -> list[bytes | None]:
        return await self._use(
            thread, life_s, lambda rows: [rows.get(_field(thread, name)) for name in names]
        )

    async def names(self, thread: Address, start: str, life_s: float, most: int = -1) -> list[str]:
        return await self._use(
            thread, life_s, lambda rows: rows.details_from(_field(thread, start), most)
        )

    async def drop(self, thread: Address) -> None:
        await self._database.write(
            lambda rows: (rows.delete(thread), rows.delete_group(_field(thread)))
        )

    async def _use(self, thread: Address, life_s: float, work: Callable[[Rows], _T]) -> _T:
        def use(rows: Rows) -> _T:
            if rows.get(thread) is None:
                rows.delete_group(_field(thread))
            else:
                rows.put(thread, b"", life_s)
            return work(rows)

        return await self._database.write(use)


def _field(thread: Address, name: str = "") -> Address:
    return thread._replace(kind=FIELD, detail=name)
