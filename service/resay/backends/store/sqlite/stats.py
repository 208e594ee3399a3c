"""Counts by namespace and model, and by cached tool, each as JSON."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from resay.backends.store.base import Address
from resay.backends.store.records import (
    DAYS_KEPT,
    MAX_ROWS,
    OTHER,
    STATS_IDLE_S,
    Counts,
    Row,
    ToolCounts,
    Totals,
    plus,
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
                _add_rows(table, _MODELS, list(rows.items()), STATS_IDLE_S)
                by_namespace = [((namespace, ""), each) for (namespace, _), each in rows.items()]
                _add_rows(table, _day(_today(table)), by_namespace, DAYS_KEPT * 86400)
            return True

        with suppress(CacheDown):
            return await self._database.write(add)
        return False

    async def totals(self) -> Totals:
        return await self._database.read(
            lambda rows: Totals(rows.get(_SINCE), _counts(rows, _MODELS, Counts))
        )

    async def of_day(self, day: date) -> dict[Row, Counts]:
        return await self._database.read(lambda rows: _counts(rows, _day(day), Counts))

    async def count_tool(self, namespace: str, tool: str, more: ToolCounts) -> None:
        def count(rows: Rows) -> None:
            before = _read(rows, at := _at(_TOOLS, (namespace, tool)), ToolCounts)
            if before.cache_s != more.cache_s:
                before.expiries = before.unchanged = 0
            rows.put(at, jsontext.encode(plus(replace(before, cache_s=0), more)), STATS_IDLE_S)

        await self._database.write(count)

    async def tool_namespaces(self) -> set[str]:
        return {namespace for namespace, _ in await self._tools()}

    async def tool_totals(self, namespace: str) -> dict[str, ToolCounts]:
        return {tool: each for (of, tool), each in (await self._tools()).items() if of == namespace}

    async def reset(self) -> None:
        def reset(rows: Rows) -> None:
            days = (_day(_today(rows) - timedelta(days=back)) for back in range(DAYS_KEPT + 2))
            for group in (_MODELS, _TOOLS, _SINCE, *days):
                rows.delete_group(group)

        await self._database.write(reset)

    async def _tools(self) -> dict[Row, ToolCounts]:
        return await self._database.read(lambda rows: _counts(rows, _TOOLS, ToolCounts))


def _today(rows: Rows) -> date:
    return datetime.fromtimestamp(rows.now, UTC).date()


def _day(day: date) -> Address:
    return Address("stats", "", str(day))


def _add_rows(table: Rows, group: Address, rows: list[tuple[Row, Counts]], life_s: int) -> None:
    new = [row for row in dict(rows) if table.get(_at(group, row)) is None]
    room = max(MAX_ROWS - len(table.group(group)), 0) if new else 0
    too_many = set(new[room:])
    for row, counts in rows:
        at = _at(group, OTHER if row in too_many else row)
        table.put(at, jsontext.encode(plus(_read(table, at, Counts), counts)), life_s)


def _read(rows: Rows, address: Address, kind: type[_C]) -> _C:
    return msgspec.json.decode(rows.get(address) or b"{}", type=kind)


def _at(group: Address, row: Row) -> Address:
    return group._replace(detail=jsontext.encode(row).decode())


def _counts(rows: Rows, group: Address, kind: type[_C]) -> dict[Row, _C]:
    decode = msgspec.json.decode
    return {
        decode(row, type=Row): decode(counts, type=kind)
        for row, counts in rows.group(group).items()
    }
