"""Reads a message that its publisher has compressed, within a limit."""

import gzip
import io
import zlib
from contextlib import suppress

from resay.core.errors import Code, Refused, invalid

_BLOCK = 1 << 20


def is_gzipped(body: bytes) -> bool:
    """No JSON starts so. Going by the bytes also holds after a forward or a dead letter's retry."""
    return body.startswith(b"\x1f\x8b")


def inflated_size(body: bytes, limit: int) -> int:
    """It keeps nothing, so that room can be found first. Raises Refused."""
    size = 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
            while size <= limit and (block := file.read(_BLOCK)):
                size += len(block)
    except (OSError, EOFError, zlib.error):
        raise invalid("it is gzip, and is cut or damaged") from None
    if size > limit:
        why = f"Unzipped, the request is over the limit of {limit:,} bytes (max_request_bytes)"
        raise Refused(Code.TOO_LARGE, why)
    return size


def inflate(body: bytes, limit: int) -> bytes:
    """For one who needs no room found. A body that cannot be inflated is given as it is."""
    with suppress(Refused):
        return inflate_to(body, inflated_size(body, limit)) if is_gzipped(body) else body
    return body


def inflate_to(body: bytes, size: int) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
        return file.read(size)
