"""The cache key: a hash of everything that can change an answer. See docs/keys.md."""

import hashlib
import re
import string
from collections.abc import Sequence

from msgspec import Struct

from resay.jsontext import Json, encode_sorted

VERSION = "v1:"

_ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_MASK = bytes(ord("x") if byte in _ID_BYTES else ord(" ") for byte in range(256))
_VERBATIM = re.compile(r"[ !#-\[\]-~]*")  # what JSON writes as it is, however often it is nested
_MOST_RUNS = 4096  # an inline image has many thousands, and is quicker to search whole
_SEARCH_BUDGET = 1 << 28  # bytes scanned


class KeyParts(Struct, omit_defaults=True):
    """All that is hashed. A new member needs a default, so that existing keys stay as they are."""

    namespace: str
    provider: str
    base_url: str
    account: str | None
    api: str
    headers: dict[str, str]
    sample: int
    body: Json
    quoted_ids: list[tuple[int, str]] | None = None


def encode_parts(parts: KeyParts, numbered_ids: Sequence[str]) -> bytes:
    """The bytes that are hashed. `numbered_ids` are the ids that the body has as positions."""
    encoded = encode_sorted(parts)
    if numbered_ids and (quoted := _quoted(numbered_ids, encoded)):
        parts.quoted_ids = quoted
        return encode_sorted(parts)
    return encoded


def key_of(encoded: bytes) -> str:
    return VERSION + hashlib.sha256(encoded).hexdigest()


def _quoted(ids: Sequence[str], text: bytes) -> list[tuple[int, str]]:
    """The ids that the text may mention. The model can then tell them apart, so they count."""
    if len(ids) > 4 and not "".join(ids).encode().translate(None, _ID_BYTES):
        text = _runs_of_id_bytes(text, min(map(len, ids)))
        if not text:
            return []
    if len(ids) * len(text) > _SEARCH_BUDGET:
        return list(enumerate(ids))  # keeping an id can cost a miss, never a wrong hit
    return [
        (position, each)
        for position, each in enumerate(ids)
        if each and (each.encode() in text or not _VERBATIM.fullmatch(each))
    ]


def _runs_of_id_bytes(text: bytes, shortest: int) -> bytes:
    """The parts of a text in which an id could stand, so that many ids cost one scan."""
    mask, long_enough = text.translate(_MASK), b"x" * max(shortest, 1)
    runs: set[bytes] = set()
    end = 0
    for _ in range(_MOST_RUNS):
        if (start := mask.find(long_enough, end)) < 0:
            return b" ".join(runs)
        end = mask.find(b" ", start)  # there is one: the text ends in a brace
        runs.add(text[start:end])
    return b" ".join([*runs, text[end:]])
