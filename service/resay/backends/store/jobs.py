"""What is stored for jobs: results that can be fetched, and the flags of what is cancelled.

Format 1 of a kept result: the bytes of `packing.pack`, around JSON with the result's `key`, its
`model`, the `result`, and any `users`. Format 1 of a flag: one of the words in `CancelFlag`.
"""

import secrets
from collections.abc import Sequence
from typing import Literal

from msgspec import Raw, Struct

from resay.backends.store import packing
from resay.backends.store.base import Address, Boards, ValueStore
from resay.core import jsontext
from resay.core.errors import CacheCommandError, Code, Refused
from resay.core.memory import ByteReservation

# `waiting` cancels a request that has not begun, and `calling` also one that has.
CancelFlag = Literal[b"waiting", b"calling"]
CANCELLED_S = 7 * 86400
_LATEST = Address("cancel", "", "latest")  # changes with each flag, so that workers watch one value


class KeptResult(Struct, omit_defaults=True):
    """A result as it is stored for a later fetch."""

    key: str | None
    model: str | None
    result: Raw
    users: tuple[str, ...] = ()


class KeptResults:
    """The results that can be fetched later. Its methods raise CacheDown."""

    def __init__(self, values: ValueStore) -> None:
        self._values = values

    async def put(
        self, namespace: str, id: str, kept: KeptResult, life_s: float, *, is_error: bool
    ) -> None:
        """An answer replaces an error, and an error replaces nothing."""
        packed = {Address("result", namespace, id): packing.pack(jsontext.encode(kept))}
        await self._values.put_many(packed, life_s, replace=not is_error)

    async def get(self, namespace: str, id: str, memory: ByteReservation) -> bytes | None:
        [packed] = await self._values.get_many([Address("result", namespace, id)], memory)
        await memory.cover(packing.unpacked_size(packed or b""))
        if packed is None:
            return None
        if (kept := as_kept_result(packed)) is None:
            raise CacheCommandError(f"The kept result of {id[:255]!r} is damaged. Send it again")
        return bytes(kept.result)


def no_result(id: str) -> Refused:
    return Refused(
        Code.NO_RESULT,
        f"No result is kept for {id[:255]!r} in this namespace. Its request may still be under "
        "way, may have had no keep_result_s, or may be older than that",
    )


def as_kept_result(packed: bytes | None) -> KeptResult | None:
    return packing.unpack(packed, KeptResult)


def cancel_of_request(namespace: str, id: str) -> Address:
    return Address("cancel", namespace, f"id {id}")


def cancel_of_run(namespace: str, run_id: str) -> Address:
    return Address("cancel", namespace, f"run {run_id}")


def is_of_run(flag: Address) -> bool:
    return flag.key.startswith("run ")


class Cancels:
    """The flags of what has been cancelled. Its methods raise CacheDown."""

    def __init__(self, values: ValueStore) -> None:
        self._values = values

    async def put(self, address: Address, flag: CancelFlag, life_s: float = CANCELLED_S) -> None:
        await self._values.put_many({address: flag}, life_s)
        await self._values.put_many({_LATEST: secrets.token_bytes(8)}, CANCELLED_S)

    async def latest(self) -> bytes | None:
        """None if there is no flag at all."""
        return (await self._values.get_many([_LATEST]))[0]

    async def flags(self, addresses: Sequence[Address]) -> dict[Address, bytes | None]:
        return dict(zip(addresses, await self._values.get_many(addresses), strict=True))


async def announce_cancel(boards: Boards, address: Address, now: float) -> bool:
    """Post a cancel for the provider batches under way, which cannot poll a flag for each line."""
    return await boards.post("cancels", {jsontext.encode(address).decode(): b"%f" % now}, 2 * 86400)


async def recent_cancels(boards: Boards, since: float) -> dict[Address, float]:
    """The cancels that were announced since then, with the time of each."""
    notes = (await boards.read("cancels")).items()
    return {Address(*jsontext.decode(name)): float(at) for name, at in notes if float(at) >= since}
