"""Counts by namespace and model, summed over all workers and gateways.

Format 1: one hash, with `since` and a field `<namespace>:<model>:<count>` for each count.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from resay import jsontext
from resay.store.redis.aside import write_aside
from resay.store.redis.connection import RedisConnection
from resay.store.redis.names import escape

MAX_ROWS = 1000
_IDLE_S = 90 * 86400

Row: TypeAlias = tuple[str, str]  # namespace and model
OTHER: Row = ("", "")  # all that is past MAX_ROWS. No namespace is empty.

# KEYS: stats, writer. ARGV: the write's number, rows as JSON, most rows, now, seconds to live.
_ADD = """
if redis.call('GET', KEYS[2]) == ARGV[1] then return end
redis.call('SET', KEYS[2], ARGV[1], 'EX', 86400)
redis.call('HSETNX', KEYS[1], 'since', ARGV[4])
for row, counts in pairs(cjson.decode(ARGV[2])) do
  local place = row
  if redis.call('HEXISTS', KEYS[1], row .. ':requests') == 0
    and redis.call('HINCRBY', KEYS[1], 'rows', 1) > tonumber(ARGV[3]) then place = ':' end
  for name, amount in pairs(counts) do
    redis.call('HINCRBYFLOAT', KEYS[1], place .. ':' .. name, amount)
  end
end
redis.call('EXPIRE', KEYS[1], ARGV[5])
"""


class Counts(Struct):
    requests: int = 0
    hits: int = 0  # with those that shared a twin's call
    errors: int = 0
    unpriced: int = 0  # answers that are in no sum of dollars
    tokens_spent: int = 0
    tokens_saved: int = 0
    dollars_spent: float = 0
    dollars_saved: float = 0


class ToolCounts(Struct):
    hits: int = 0
    misses: int = 0
    saved_s: float = 0


class Totals(NamedTuple):
    since: float | None
    rows: dict[Row, Counts]


class StatsWriter:
    """Adds counts exactly once, even if it has to repeat a write that timed out."""

    def __init__(self, link: RedisConnection) -> None:
        self._link = link
        self._keys = (link.names.stats(), link.names.stats_writer(secrets.token_hex(8)))
        self._number = 0
        self._unconfirmed: bytes | None = None

    def take(self, rows: dict[Row, Counts]) -> None:
        """Make these the next write. Call it only after `send` has given True."""
        self._number += 1
        self._unconfirmed = jsontext.encode(
            {":".join(map(escape, row)): _amounts(counts) for row, counts in rows.items()}
        )

    async def send(self) -> bool:
        """Whether all that was taken is now in Redis."""
        if self._unconfirmed:
            args = (self._number, self._unconfirmed, MAX_ROWS, time.time(), _IDLE_S)
            if await write_aside(self._link, _ADD, self._keys, *args):
                self._unconfirmed = None
        return self._unconfirmed is None


def _amounts(counts: Counts) -> dict[str, str]:
    return {name: repr(value) for name, value in msgspec.structs.asdict(counts).items() if value}


async def read_totals(link: RedisConnection) -> Totals:
    fields = await _read_hash(link, link.names.stats())
    rows: dict[Row, dict[str, float]] = defaultdict(dict)
    for field, amount in fields.items():
        if field.count(":") == 2:
            namespace, model, name = field.split(":")
            rows[unquote(namespace), unquote(model)][name] = amount
    counts = {row: msgspec.convert(each, Counts, strict=False) for row, each in rows.items()}
    return Totals(fields.get("since"), counts)


async def read_tools(
    link: RedisConnection, hashes: Iterable[str]
) -> dict[tuple[str, str], ToolCounts]:
    """The counts of cached tools, by namespace and tool."""
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name in hashes:
        namespace = link.names.parse(name).namespace
        for field, amount in (await _read_hash(link, name)).items():
            tool, _, count = field.rpartition(":")
            rows[namespace, unquote(tool)][count] = amount
    return {row: msgspec.convert(each, ToolCounts, strict=False) for row, each in rows.items()}


async def reset(link: RedisConnection) -> None:
    await link.run(lambda redis: redis.unlink(link.names.stats()))
    if tools := await find_tool_hashes(link):
        await link.run(lambda redis: redis.unlink(*tools))


async def find_tool_hashes(link: RedisConnection) -> set[str]:
    pattern = link.names.pattern("toolstats")
    return {name.decode() async for batch in link.scan(pattern) for name in batch}


async def _read_hash(link: RedisConnection, name: str) -> dict[str, float]:
    fields = await link.run(lambda redis: redis.execute_command("HGETALL", name))  # type: ignore[no-untyped-call]
    return {field.decode(): float(amount) for field, amount in fields.items()}
