"""Counts by namespace and model, and by cached tool, each as JSON."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import astuple, replace

from resay.backends.store.base import Address
from resay.backends.store.records import (
    MAX_ROWS,
    OTHER,
    STATS_IDLE_S,
    Counts,
    Row,
    ToolCounts,
    Totals,
)
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.rows import Rows
from resay.core import jsontext
from resay.core.errors import CacheDown

_C = TypeVar("_C", Counts, ToolCounts)

_MODELS, _TOOLS, _SINCE = (Address("stats", "", key) for key in ("models", "tools", "since"))


class SqliteStats:
    """The Stats in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, writer: str, number: int, rows: Mapping[Row, Counts]) -> bool:
        def add(table: Rows) -> bool:
            if table.get(last := Address("stats", "", "writers", writer)) != number:
                table.put(last, number, 86400)
                table.put(_SINCE, table.get(_SINCE) or table.now, STATS_IDLE_S)
                _add_rows(table, rows)
            return True

        with suppress(CacheDown):
            return await self._database.write(add)
        return False

    async def totals(self) -> Totals:
        return await self._database.read(
            lambda rows: Totals(rows.get(_SINCE), _counts(rows, _MODELS, Counts))
        )

    async def count_tool(self, namespace: str, tool: str, more: ToolCounts) -> None:
        def count(rows: Rows) -> None:
            before = _read(rows, at := _at(_TOOLS, (namespace, tool)), ToolCounts)
            if before.cache_s != more.cache_s:
                before.expiries = before.unchanged = 0
            _put_sum(rows, at, replace(before, cache_s=0), more)

        await self._database.write(count)

    async def tool_namespaces(self) -> set[str]:
        return {namespace for namespace, _ in await self._tools()}

    async def tool_totals(self, namespace: str) -> dict[str, ToolCounts]:
        return {tool: each for (of, tool), each in (await self._tools()).items() if of == namespace}

    async def reset(self) -> None:
        await self._database.write(
            lambda rows: list(map(rows.delete_group, (_MODELS, _TOOLS, _SINCE)))
        )

    async def _tools(self) -> dict[Row, ToolCounts]:
        return await self._database.read(lambda rows: _counts(rows, _TOOLS, ToolCounts))


def _add_rows(table: Rows, rows: Mapping[Row, Counts]) -> None:
    new = [row for row in rows if table.get(_at(_MODELS, row)) is None]
    room = max(MAX_ROWS - len(table.group(_MODELS)), 0) if new else 0
    too_many = set(new[room:])
    for row, counts in rows.items():
        at = _at(_MODELS, OTHER if row in too_many else row)
        _put_sum(table, at, _read(table, at, Counts), counts)


def _read(rows: Rows, address: Address, kind: type[_C]) -> _C:
    return msgspec.json.decode(rows.get(address) or b"{}", type=kind)


def _put_sum(rows: Rows, address: Address, before: _C, more: _C) -> None:
    total = type(more)(*map(sum, zip(astuple(before), astuple(more), strict=True)))
    rows.put(address, jsontext.encode(total), STATS_IDLE_S)


def _at(group: Address, row: Row) -> Address:
    return group._replace(detail=jsontext.encode(row).decode())


def _counts(rows: Rows, group: Address, kind: type[_C]) -> dict[Row, _C]:
    decode = msgspec.json.decode
    return {
        decode(row, type=Row): decode(counts, type=kind)
        for row, counts in rows.group(group).items()
    }
