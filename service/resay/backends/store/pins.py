"""Pins: which account made a thing that a request may name, or which endpoint had a conversation.

Format 1: JSON, under the first half of the SHA-256 of what is pinned.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from resay.backends.store.base import Address, ValueStore
from resay.core import jsontext
from resay.core.errors import CacheDown


class Pin(Struct, frozen=True):
    """An affinity record: the account or endpoint that a request should go to."""

    provider: str
    place: str  # the name of an account or of an endpoint


_decode = msgspec.json.Decoder(Pin).decode


class Pins:
    """Reads and writes affinity records.

    Its methods raise nothing. While the store is away, no pin is known.
    """

    def __init__(self, values: ValueStore) -> None:
        self._values = values

    async def first_of(self, namespace: str, things: Sequence[bytes]) -> Pin | None:
        with suppress(CacheDown, *jsontext.UNREADABLE):
            found = await self._values.get_many([_address(namespace, each) for each in things])
            return next(map(_decode, filter(None, found)), None)
        return None

    async def put(self, namespace: str, things: Iterable[bytes], pin: Pin, life_s: float) -> None:
        if values := {_address(namespace, each): jsontext.encode(pin) for each in things}:
            with suppress(CacheDown):
                await self._values.put_many(values, life_s)


def _address(namespace: str, thing: bytes) -> Address:
    return Address("pin", namespace, hashlib.sha256(thing).hexdigest()[:32])
