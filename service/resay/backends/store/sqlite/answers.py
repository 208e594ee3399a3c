"""Packed values, and the leases under which they are written."""

from collections.abc import Mapping, Sequence

from resay.backends.store.base import AWAITED_S, HANDOFF_S, Address, Write
from resay.backends.store.entries import etag_of
from resay.backends.store.sqlite.database import Database
from resay.backends.store.sqlite.rows import Rows
from resay.core.memory import SMALL, ByteReservation


class SqliteValues:
    """The ValueStore in the cache file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get_many(
        self, addresses: Sequence[Address], memory: ByteReservation | None = None
    ) -> list[bytes | None]:
        read = self._database.read
        found = await read(lambda rows: [rows.get_unless_over(at, SMALL) for at in addresses])
        return [
            await self._get_large(address, value, memory) if isinstance(value, int) else value
            for address, value in zip(addresses, found, strict=True)
        ]

    async def _get_large(
        self, address: Address, size: int, memory: ByteReservation | None
    ) -> bytes | None:
        if memory:
            await memory.cover(size)
        value: bytes | None = await self._database.read(lambda rows: rows.get(address))
        return value

    async def put_many(
        self, values: Mapping[Address, bytes], life_s: float, *, replace: bool = True
    ) -> None:
        def put(rows: Rows) -> None:
            for address, value in values.items():
                (rows.put if replace else rows.put_first)(address, value, life_s)

        await self._database.write(put)

    async def discard(self, etag: bytes, addresses: Sequence[Address]) -> int:
        return await self._database.write(
            lambda rows: sum(rows.delete(at) for at in addresses if rows.etag(at) == etag)
        )


class SqliteLeases:
    """Beside a lease stand its latest `holder`, and a flag that it is `awaited`."""

    def __init__(self, database: Database, answers: SqliteValues) -> None:
        self._database = database
        self._answers = answers

    async def take(
        self, lease: Address, token: str, life_s: float, vacant: Sequence[Address] = ()
    ) -> str:
        def take(rows: Rows) -> str:
            if any(map(rows.life_s, vacant)):
                return ""
            holder = rows.get(lease) or _revive(rows, lease, life_s / 2)
            if holder and holder != token:
                rows.put(_beside(lease, "awaited"), b"", AWAITED_S)
                return str(holder)
            _hold(rows, lease, token, life_s)
            return token

        return await self._database.write(take)

    async def renew(self, lease: Address, token: str, life_s: float) -> None:
        def renew(rows: Rows) -> None:
            if rows.get(lease) in (None, token):
                _hold(rows, lease, token, life_s)

        await self._database.write(renew)

    async def poll(
        self, lease: Address, holder: str, memory: ByteReservation
    ) -> tuple[bool, bytes | None]:
        if await self._database.read(lambda rows: rows.get(lease)) == holder:
            return True, None
        return False, (await self._answers.get_many([_handoff(lease, holder)], memory))[0]

    async def finish(
        self, lease: Address, token: str, packed: bytes, writes: Sequence[Write], *, share: bool
    ) -> bool:
        def finish(rows: Rows) -> bool:
            if any(rows.etag(each.address) not in (each.seen, etag_of(packed)) for each in writes):
                return False
            for write in writes:
                if write.life_s:
                    rows.put(write.address, packed, write.life_s)
            if share and rows.get(_beside(lease, "awaited")) is not None:
                rows.put(_handoff(lease, token), packed, HANDOFF_S)
            _let_go(rows, lease, token)
            return True

        return await self._database.write(finish)

    async def withdraw(self, lease: Address, token: str) -> None:
        await self._database.write(lambda rows: rows.delete(_handoff(lease, token)))


def _revive(rows: Rows, lease: Address, life_s: float) -> str | None:
    holder: str | None = rows.get(_beside(lease, "holder"))
    if holder:
        rows.put(lease, holder, life_s)
        rows.delete(_beside(lease, "holder"))
    return holder


def _hold(rows: Rows, lease: Address, token: str, life_s: float) -> None:
    rows.put(lease, token, life_s)
    rows.put(_beside(lease, "holder"), token, AWAITED_S)


def _let_go(rows: Rows, lease: Address, token: str) -> None:
    rows.delete_if(_beside(lease, "holder"), token)
    if rows.delete_if(lease, token):
        rows.delete(_beside(lease, "awaited"))


def _beside(lease: Address, kind: str) -> Address:
    return Address(kind, *lease[1:])


def _handoff(lease: Address, token: str) -> Address:
    return lease._replace(kind="handoff", detail=f"{token} {lease.detail}")
