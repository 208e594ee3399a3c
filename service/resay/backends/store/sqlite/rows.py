"""The table, as one transaction sees it. A row that has expired is not there."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from resay.backends.store.base import Address
from resay.backends.store.entries import ETAG_BYTES

_AT = "kind = ? AND namespace = ? AND key = ? AND detail = ?"
_UNDER = "kind = ? AND namespace = ? AND key = ?"
_INTO = "INTO items (kind, namespace, key, detail, expires_at, value) VALUES (?, ?, ?, ?, ?, ?)"
_PUT_NEW = (
    f"INSERT {_INTO} ON CONFLICT (namespace, kind, key, detail) "
    "DO UPDATE SET expires_at = excluded.expires_at, value = excluded.value WHERE expires_at <= ?"
)
FIELD = "field"  # the kind of a row that lives as long as the `session` with its key
_SWEEP_ROWS = 200
_SHRINK_PAGES = 2000


class Rows:
    """The rows that share a kind, a namespace and a key are a group, ordered by their detail."""

    def __init__(self, connection: sqlite3.Connection, now: float) -> None:
        self.now = now
        self.execute = connection.execute

    def get(self, address: Address) -> Any:
        return self._one("value", address)

    def get_unless_over(self, address: Address, size: int) -> bytes | int | None:
        """The value, or its length if that is over `size`."""
        found: bytes | int | None = self._one(
            f"CASE WHEN length(value) > {size} THEN length(value) ELSE value END", address
        )
        return found

    def etag(self, address: Address) -> bytes:
        return self._one(f"substr(value, 1, {ETAG_BYTES})", address) or b""

    def life_s(self, address: Address) -> float:
        return float((self._one("expires_at", address) or self.now) - self.now)

    def put(self, address: Address, value: bytes | str | float, life_s: float) -> None:
        self.execute(f"REPLACE {_INTO}", (*address, self.now + life_s, value))

    def put_new(self, address: Address, value: bytes, life_s: float) -> bool:
        """Store a value unless there is one, and say whether it was stored."""
        terms = (*address, self.now + life_s, value, self.now)
        return self.execute(_PUT_NEW, terms).rowcount == 1

    def put_first(self, address: Address, value: bytes, life_s: float) -> bytes:
        """Store a value unless there is one, and give the one that is stored."""
        if (first := self.get(address)) is not None:
            return bytes(first)
        self.put(address, value, life_s)
        return value

    def delete(self, address: Address) -> int:
        return self.execute(f"DELETE FROM items WHERE {_AT}", address).rowcount

    def delete_if(self, address: Address, value: str) -> int:
        delete = f"DELETE FROM items WHERE {_AT} AND value = ? AND expires_at > ?"
        return self.execute(delete, (*address, value, self.now)).rowcount

    def details_among(self, of: Address, details: Sequence[str]) -> set[str]:
        """Those of them that a group has."""
        select = f"SELECT detail FROM items WHERE {_UNDER} AND expires_at > ?"
        among = "AND detail IN (SELECT value FROM json_each(?))"
        found = self.execute(f"{select} {among}", (*of[:3], self.now, json.dumps(details)))
        return {detail for (detail,) in found}

    def group(self, of: Address) -> dict[str, Any]:
        """The values by their detail."""
        select = f"SELECT detail, value FROM items WHERE {_UNDER} AND expires_at > ?"
        return dict(self.execute(f"{select} ORDER BY detail", (*of[:3], self.now)))

    def details_from(self, start: Address, most: int) -> list[str]:
        """The details of a group that start as this one, from the last to the first."""
        select = (
            f"SELECT detail FROM items WHERE {_UNDER} AND detail >= ?4 AND detail < ?4 || x'ff'"
        )
        found = self.execute(f"{select} ORDER BY detail DESC LIMIT ?5", (*start, most))
        return [detail for (detail,) in found]

    def take_first(self, of: Address) -> Any:
        """Remove the first row of a group, and give its value."""
        select = f"SELECT detail, value FROM items WHERE {_UNDER} AND expires_at > ?"
        row = self.execute(f"{select} ORDER BY detail LIMIT 1", (*of[:3], self.now)).fetchone()
        if row:
            self.delete(of._replace(detail=row[0]))
        return row and row[1]

    def delete_group(self, of: Address, *, keep_last: int = 0) -> int:
        select = f"SELECT rowid FROM items WHERE {_UNDER} ORDER BY detail DESC LIMIT -1 OFFSET ?"
        terms = (*of[:3], keep_last)
        return self.execute(f"DELETE FROM items WHERE rowid IN ({select})", terms).rowcount

    def sweep(self) -> bool:
        """Remove some expired rows, and give their room back. Says whether more may be left."""
        select = "SELECT kind, namespace, key, detail FROM items WHERE expires_at <= ? LIMIT ?"
        expired = [Address(*row) for row in self.execute(select, (self.now, _SWEEP_ROWS))]
        for address in expired:
            self.delete(address)
            if address.kind == "session":
                self.delete_group(address._replace(kind=FIELD))
        [free] = self.execute("PRAGMA freelist_count").fetchone()
        for _ in range(min(free, _SHRINK_PAGES)):  # Python stops this statement after one page
            self.execute("PRAGMA incremental_vacuum(1)").close()
        return len(expired) == _SWEEP_ROWS or free > _SHRINK_PAGES

    def _one(self, column: str, address: Address) -> Any:
        select = f"SELECT {column} FROM items WHERE {_AT} AND expires_at > ?"
        row = self.execute(select, (*address, self.now)).fetchone()
        return row and row[0]
