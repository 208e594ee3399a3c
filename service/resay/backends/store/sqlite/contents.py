"""Finding and removing rows. A list of digests and a run's journal each count as one."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from resay.backends.store.base import Address
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.lists import drop_run
from resay.backends.store.sqlite.rows import Rows
from resay.core import jsontext

_STEP = 1000
_GROUPS: dict[str, Callable[[Rows, Address], int]] = {
    "recent": Rows.delete_group,
    "journal": drop_run,
}
_INNER = ("probe", "runs")  # kinds that no user has stored
_ORDER = "namespace, kind, key, detail"
_NEXT = f"SELECT {_ORDER}, expires_at FROM items WHERE ({_ORDER}) > (?, ?, ?, ?) ORDER BY {_ORDER}"

_Place = tuple[str, ...]


class SqliteContents:
    """Lists and removes the cache file's rows."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def name_of(self, address: Address) -> str:
        return jsontext.encode(address).decode()

    async def scan(self, namespace: str | None) -> AsyncIterator[dict[str, Address]]:
        after: _Place | None = (namespace or "", "", "", "")
        while after and namespace in (None, after[0]):
            found, after = await self._database.read(partial(_step, after))
            yield {self.name_of(each): each for each in found}

    async def remove(self, names: Sequence[str]) -> int:
        def remove(rows: Rows) -> int:
            addresses = [Address(*jsontext.decode(name)) for name in names]
            rows.execute("PRAGMA secure_delete = ON")  # what is purged must not stay in the file
            removed = [_GROUPS.get(each.kind, Rows.delete)(rows, each) for each in addresses]
            rows.execute("PRAGMA secure_delete = FAST")
            return sum(map(bool, removed))

        count = await self._database.write(remove)
        await self._database.sweep()
        return count


def _step(after: _Place, rows: Rows) -> tuple[list[Address], _Place | None]:
    """Some addresses, and the place after which to go on."""
    found = rows.execute(f"{_NEXT} LIMIT {_STEP}", after).fetchall()
    addresses = [
        Address(kind, namespace, key, "" if kind in _GROUPS else detail)
        for namespace, kind, key, detail, expires_at in found
        if expires_at > rows.now and kind not in _INNER
    ]
    return addresses, found[-1][:4] if len(found) == _STEP else None
