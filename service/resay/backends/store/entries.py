"""What is stored for an answer, and its bytes.

Format 1: the byte 1, a byte that says whether the rest is compressed, a CRC-32 of the rest, then
MessagePack with named fields. A field that is added needs a default.
"""

import zlib
from contextlib import suppress

import msgspec
import zstandard
from msgspec import Struct

from resay.backends.store.packing import ZSTD
from resay.core.memory import ByteReservation
from resay.protocol.messages import Error, Usage

_PLAIN, _ZSTD = b"\x01\x00", b"\x01\x01"
_COMPRESS_FROM = 2048
ETAG_BYTES = 6


class Entry(Struct, tag="entry", omit_defaults=True):
    """A paid answer, with the provider's own ids in it."""

    answer_id: str
    api: str
    model: str
    body: bytes  # JSON
    begun_at: float
    stored_at: float
    usage: Usage | None = None
    has_calls: bool = False
    echo: bytes = b""  # JSON: the first caller's values of the fields that the API echoes
    flaw: str | None = None
    habit: str | None = None  # how its provider streams, where the answer does not show that
    payer: str | None = None  # the id of the request that made the call
    request_id: str | None = None  # the provider's
    perishable: bool = False  # it drew on a search, so only a request with a lifetime may have it
    masks: tuple[str, ...] = ()  # for the credentials in its request, which `body` does not hold
    users: tuple[str, ...] = ()  # the fingerprints of the end users for whom it was stored


class FailedCall(Struct, tag="failure", omit_defaults=True):
    """A call that gave no answer, as its twins are told of it."""

    error: Error
    begun_at: float
    body: bytes = b"null"  # JSON
    request_id: str | None = None  # the provider's
    stalled: bool = False
    account_refused: bool = False


class Unreadable(ValueError):
    """Bytes that give no entry."""


class Corrupt(Unreadable):
    """An entry that is damaged."""


class UnknownFormat(Unreadable):
    """An entry that a later release may have written, and that must be left alone."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry | FailedCall).decode


def pack(outcome: Entry | FailedCall) -> bytes:
    form, payload = _PLAIN, _encode(outcome)
    if len(payload) >= _COMPRESS_FROM:
        form, payload = _ZSTD, ZSTD.compress(payload)
    return form + zlib.crc32(payload).to_bytes(4) + payload


def etag_of(packed: bytes) -> bytes:
    """What tells one stored value from another: its format and checksum."""
    return packed[:ETAG_BYTES]


def unpack(raw: bytes) -> Entry | FailedCall:
    form, checksum, payload = raw[:2], raw[2:6], memoryview(raw)[6:]
    if form not in (_PLAIN, _ZSTD):
        raise UnknownFormat
    if not payload or zlib.crc32(payload) != int.from_bytes(checksum):
        raise Corrupt
    try:
        outcome: Entry | FailedCall = _decode(
            ZSTD.decompress(payload) if form == _ZSTD else payload
        )
    except (msgspec.DecodeError, zstandard.ZstdError):  # yet it is as it was written
        raise UnknownFormat from None
    return outcome


async def unpack_within(memory: ByteReservation, raw: bytes) -> Entry | FailedCall:
    """Wait for room first: a few stored kilobytes can unpack to many megabytes."""
    if raw.startswith(_ZSTD):
        with suppress(zstandard.ZstdError):
            await memory.cover(zstandard.frame_content_size(memoryview(raw)[6:]))
    return unpack(raw)


def as_entry(raw: bytes) -> Entry | None:
    with suppress(Unreadable):
        if isinstance(entry := unpack(raw), Entry):
            return entry
    return None
