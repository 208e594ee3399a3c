"""An embedding as bytes, from which it is written again as floats or as base64.

Format 1: a letter, and then the numbers. After `f` they are little-endian floats of 32 bits, and
after `d` of 64, for decimals that 32 bits would change. After `j` the embedding is JSON, as the
provider wrote it. A capital letter says that the provider gave floats in place of base64.
"""

import base64
import math
import struct
from contextlib import suppress
from typing import Any

from resay.core import jsontext

_WIDTHS = {"f": 4, "d": 8}


def pack(embedding: Any, *, asked_base64: bool) -> bytes:
    with suppress(ValueError):
        if type(embedding) is str and asked_base64:
            raw = base64.b64decode(embedding, validate=True)
            if len(raw) % 4 == 0:
                return b"f" + raw
    if type(embedding) is list and float in set(map(type, embedding)):
        for kind in _WIDTHS:
            with suppress(struct.error, OverflowError):
                raw = struct.pack(f"<{len(embedding)}{kind}", *embedding)
                if _numbers(kind, raw) == tuple(embedding):
                    return (kind.upper() if asked_base64 else kind).encode() + raw
    return b"j" + jsontext.encode(embedding)


def usable_size(packed: bytes, *, of_floats: bool) -> int:
    """How many dimensions it has, or 0 if it is all zeros or has something that is no number.

    Unless it is known to be `of_floats`, what looks like NaN may be a narrower kind of number.
    """
    kind, raw = packed[:1].decode().lower(), packed[1:]
    if kind in _WIDTHS:
        numbers = memoryview(raw).cast("f" if kind == "f" else "d")
        finite = not of_floats or math.isfinite(sum(numbers))
        return len(numbers) if finite and any(numbers) else 0
    given = jsontext.decode(raw)
    if type(given) is str:  # base64 of numbers whose width is not known
        return len(given) if given.strip("A=") else 0
    usable = type(given) is list and any(given) and None not in given
    return len(given) if usable else 0


def ignored_base64(packed: bytes) -> bool:
    return packed[:1].isupper()


def as_json(packed: bytes, *, as_base64: bool) -> bytes:
    kind, raw = packed[:1].decode().lower(), packed[1:]
    if kind not in _WIDTHS:
        return raw
    if not as_base64:
        return jsontext.encode(_numbers(kind, raw))
    if kind == "d":
        raw = struct.pack(f"<{len(raw) // 8}f", *_numbers(kind, raw))
    return jsontext.encode(raw)  # msgspec writes bytes as base64


def _numbers(kind: str, raw: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(raw) // _WIDTHS[kind]}{kind}", raw)
