"""The small records on which all processes must agree: claims, limits and tool calls."""

import hashlib

from resay.backends.store.base import Address, Snapshot, Turn
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.rows import Rows
from resay.core import jsontext
from resay.protocol.messages import RunRef


class SqliteClaims:
    """The Claims in the cache file."""

    def __init__(self, database: Database) -> None:
        self._write = database.write

    async def claim_attempt(
        self, namespace: str, run: RunRef, claimant: bytes, life_s: int
    ) -> bytes:
        attempt = Address("attempt", namespace, run.id, f"{run.attempt} {run.turn or ''}")
        return await self._write(lambda rows: rows.put_first(attempt, claimant, life_s))

    async def take_sample(self, repeats: Address, request_id: str, life_s: float) -> int:
        taken, count, freed = _samples(repeats, request_id)

        def take(rows: Rows) -> int:
            if (sample := rows.get(taken)) is None and (sample := rows.take_first(freed)) is None:
                rows.put(count, (sample := rows.get(count) or 0) + 1, life_s)
            rows.put(taken, sample, life_s)
            return int(sample)

        return await self._write(take)

    async def free_sample(self, repeats: Address, request_id: str) -> None:
        taken, count, freed = _samples(repeats, request_id)

        def free(rows: Rows) -> None:
            if (sample := rows.get(taken)) is not None:
                rows.delete(taken)
                rows.put(freed._replace(detail=f"{sample:010}"), sample, rows.life_s(count))

        await self._write(free)

    async def count_start(self, fingerprint: str, life_s: int) -> int:
        def count(rows: Rows) -> int:
            starts = Address("starts", "", fingerprint)
            rows.put(starts, total := int(rows.get(starts) or 0) + 1, life_s)
            return total

        return await self._write(count)

    async def forget_starts(self, fingerprint: str) -> None:
        await self._write(lambda rows: rows.delete(Address("starts", "", fingerprint)))


def _samples(repeats: Address, request_id: str) -> tuple[Address, Address, Address]:
    """Where a request's sample is, the count of those given out, and those that were freed."""
    count = Address("repeats", repeats.namespace, f"{repeats.key} {repeats.detail}")
    return count._replace(kind="sample", detail=request_id), count, count._replace(kind="freed")


class SqliteLimits:
    """The Limits in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, name: str) -> Snapshot:
        return await self._database.read(lambda rows: _snapshot(rows, name))

    async def swap(
        self, name: str, version: bytes, state: bytes, life_s: float
    ) -> tuple[bool, Snapshot]:
        def swap(rows: Rows) -> tuple[bool, Snapshot]:
            if swapped := _snapshot(rows, name).version == version:
                rows.put(Address("limits", "", name), state, life_s)
            return swapped, _snapshot(rows, name)

        return await self._database.write(swap)


def _snapshot(rows: Rows, name: str) -> Snapshot:
    state = rows.get(Address("limits", "", name)) or b""
    return Snapshot(state, hashlib.sha256(state).digest(), rows.now)


class SqliteToolCalls:
    """A runner's row outlives its lease, which tells a call whose runner died from a new one."""

    def __init__(self, database: Database) -> None:
        self._write = database.write

    async def take(
        self, call: Address, token: str, lease_s: float, keep_s: float
    ) -> bytes | Turn | None:
        def take(rows: Rows) -> bytes | Turn | None:
            if (outcome := rows.get(call)) is not None:
                return bytes(outcome)
            holder, until, turn = _runner(rows, call)
            if holder == token:
                return Turn(turn)
            if holder and until > rows.now:
                return None
            ours = Turn.AFTER_A_DEATH if holder else Turn.FIRST
            _hold(rows, call, (token, rows.now + lease_s, ours.value), lease_s + keep_s)
            return ours

        return await self._write(take)

    async def renew(self, call: Address, token: str, lease_s: float, keep_s: float) -> None:
        def renew(rows: Rows) -> None:
            holder, _, turn = _runner(rows, call)
            if holder == token:
                _hold(rows, call, (token, rows.now + lease_s, turn), lease_s + keep_s)

        await self._write(renew)

    async def record(self, call: Address, outcome: bytes, keep_s: float) -> bytes:
        def record(rows: Rows) -> bytes:
            rows.delete(call._replace(kind="runner"))
            return rows.put_first(call, outcome, keep_s)

        return await self._write(record)


def _runner(rows: Rows, call: Address) -> tuple[str, float, int]:
    """Its token, the end of its lease, and its turn."""
    token, until, turn = jsontext.decode(rows.get(call._replace(kind="runner")) or '["", 0, 0]')
    return token, until, turn


def _hold(rows: Rows, call: Address, runner: tuple[str, float, int], life_s: float) -> None:
    rows.put(call._replace(kind="runner"), jsontext.encode(runner), life_s)
