"""JSON as a stored value: the byte 1, a byte that says whether the rest is compressed, the rest."""

import threading
from contextlib import suppress
from typing import TypeVar

import msgspec
import zstandard

from resay.core import jsontext

_PLAIN, _COMPRESSED = b"\x01\x00", b"\x01\x01"
_COMPRESS_FROM = 256

_T = TypeVar("_T")


class _Codecs(threading.local):
    """Each thread's zstd codecs. They are costly to make, and threads must not share them."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=3).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


ZSTD = _Codecs()


def pack(encoded: bytes) -> bytes:
    if len(encoded) < _COMPRESS_FROM:
        return _PLAIN + encoded
    return _COMPRESSED + ZSTD.compress(encoded)


def unpack(record: bytes | None, kind: type[_T]) -> _T | None:
    """None for a record that is gone, damaged or of a later format."""
    with suppress(*jsontext.UNREADABLE):
        return msgspec.json.decode(payload_of(record or b""), type=kind)
    return None


def payload_of(record: bytes) -> bytes:
    """What was packed. Raises ValueError."""
    if record.startswith(_PLAIN):
        return record[2:]
    with suppress(zstandard.ZstdError):
        if record.startswith(_COMPRESSED):
            return ZSTD.decompress(record[2:])
    raise ValueError("it is damaged, or in a later format")


def unpacked_size(record: bytes) -> int:
    with suppress(zstandard.ZstdError):
        if record.startswith(_COMPRESSED):
            return zstandard.frame_content_size(memoryview(record)[2:])
    return len(record)
