"""Counts by namespace and model, and by cached tool, summed over all processes.

Format 1: one hash, with `since` and a field `<namespace>:<model>:<count>` for each count, and a
hash for each namespace with a field `<tool>:<count>` for each member of ToolCounts. Each day has a
hash like the first, with empty models. A reason for not storing is the count `not_stored.<reason>`.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any
from urllib.parse import unquote

import msgspec

from resay.backends.store.records import (
    DAYS_KEPT,
    MAX_ROWS,
    STATS_IDLE_S,
    Counts,
    Row,
    ToolCounts,
    Totals,
)
from resay.backends.store.redis.connection import RedisConnection, write_aside
from resay.backends.store.redis.names import escape
from resay.core import jsontext

# KEYS: stats, writer, today. ARGV: the write's number, rows as JSON, most rows, now, and the
# seconds for which the stats and a day live.
_ADD = """
local function add(key, row, counts)
  if redis.call('HEXISTS', key, row .. ':requests') == 0
    and redis.call('HINCRBY', key, 'rows', 1) > tonumber(ARGV[3]) then row = ':' end
  for name, amount in pairs(counts) do
    redis.call('HINCRBYFLOAT', key, row .. ':' .. name, amount)
  end
end
if redis.call('GET', KEYS[2]) == ARGV[1] then return end
redis.call('SET', KEYS[2], ARGV[1], 'EX', 86400)
redis.call('HSETNX', KEYS[1], 'since', ARGV[4])
for row, counts in pairs(cjson.decode(ARGV[2])) do
  add(KEYS[1], row, counts)
  add(KEYS[3], string.match(row, '^[^:]*:'), counts)
end
redis.call('EXPIRE', KEYS[1], ARGV[5])
redis.call('EXPIRE', KEYS[3], ARGV[6])
"""

# KEYS: stats. ARGV: how the tool's fields start, its cache_s, amounts as JSON, seconds to live.
_COUNT_TOOL = """
local tool = ARGV[1]
if tonumber(redis.call('HGET', KEYS[1], tool .. 'cache_s') or 0) ~= tonumber(ARGV[2]) then
  redis.call('HSET', KEYS[1], tool .. 'cache_s', ARGV[2])
  redis.call('HDEL', KEYS[1], tool .. 'expiries', tool .. 'unchanged')
end
for name, amount in pairs(cjson.decode(ARGV[3])) do
  redis.call('HINCRBYFLOAT', KEYS[1], tool .. name, amount)
end
redis.call('EXPIRE', KEYS[1], ARGV[4])
"""


class RedisStats:
    """The Stats in Redis."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._names = redis.names

    async def add(self, writer: str, number: int, rows: Mapping[Row, Counts]) -> bool:
        names, today = self._names, datetime.now(UTC).date()
        keys = (names.stats(), names.stats_writer(writer), names.stats_of_day(today))
        amounts = {":".join(map(escape, row)): _amounts(counts) for row, counts in rows.items()}
        args = (
            number,
            jsontext.encode(amounts),
            MAX_ROWS,
            time.time(),
            STATS_IDLE_S,
            DAYS_KEPT * 86400,
        )
        return await write_aside(self._redis, _ADD, keys, *args)

    async def totals(self) -> Totals:
        fields = await self._read_hash(self._names.stats())
        return Totals(fields.get("since"), _rows_in(fields))

    async def of_day(self, day: date) -> dict[Row, Counts]:
        return _rows_in(await self._read_hash(self._names.stats_of_day(day)))

    async def count_tool(self, namespace: str, tool: str, more: ToolCounts) -> None:
        amounts = jsontext.encode(_amounts(msgspec.structs.replace(more, cache_s=0)))
        args = (f"{escape(tool)}:", more.cache_s, amounts, STATS_IDLE_S)
        await self._redis.script(_COUNT_TOOL, [self._names.tool_stats(namespace)], *args)

    async def tool_namespaces(self) -> set[str]:
        batches = self._redis.scan(self._names.pattern("toolstats"))
        names = [name.decode() async for batch in batches for name in batch]
        return {self._names.parse(name).namespace for name in names}

    async def tool_totals(self, namespace: str) -> dict[str, ToolCounts]:
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        for field, amount in (await self._read_hash(self._names.tool_stats(namespace))).items():
            tool, _, count = field.rpartition(":")
            rows[unquote(tool)][count] = amount
        return msgspec.convert(rows, dict[str, ToolCounts], strict=False)

    async def reset(self) -> None:
        days = (datetime.now(UTC).date() - timedelta(days=back) for back in range(DAYS_KEPT + 2))
        names = [self._names.stats(), *map(self._names.stats_of_day, days)]
        names += map(self._names.tool_stats, await self.tool_namespaces())
        await self._redis.run(lambda client: client.unlink(*names))

    async def _read_hash(self, name: str) -> dict[str, float]:
        fields = await self._redis.run(lambda client: client.execute_command("HGETALL", name))  # type: ignore[no-untyped-call]
        return {field.decode(): float(amount) for field, amount in fields.items()}


def _amounts(counts: Counts | ToolCounts) -> dict[str, str]:
    amounts = msgspec.structs.asdict(counts)
    amounts |= {f"not_stored.{escape(why)}": n for why, n in amounts.pop("not_stored", {}).items()}
    return {name: repr(value) for name, value in amounts.items() if value}


def _rows_in(fields: dict[str, float]) -> dict[Row, Counts]:
    rows: dict[Row, dict[str, Any]] = defaultdict(lambda: {"not_stored": {}})
    for field, amount in fields.items():
        if field.count(":") == 2:
            namespace, model, name = map(unquote, field.split(":"))
            group, _, why = name.partition(".")
            if why:
                rows[namespace, model][group][why] = amount
            else:
                rows[namespace, model][name] = amount
    return msgspec.convert(rows, dict[Row, Counts], strict=False)
