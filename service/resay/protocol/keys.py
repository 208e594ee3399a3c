"""The cache key: a hash of everything that can change an answer. See docs/reference/keys.md."""

import functools
import hashlib
import importlib.metadata
import os
import re
import string
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from resay.core import jsontext
from resay.core.jsontext import Json, encode_sorted
from resay.protocol import aliases
from resay.protocol.apis.base import Api
from resay.protocol.ignore_rules import without_ignored
from resay.protocol.tool_ids import HEAD, TAG_IN_TEXT, TAGGED_HEAD, IdRewriter

VERSION = "v1:"
KEY = re.compile(r"v[0-9]+:[0-9a-f]{64}")

_ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_MASK = bytes(ord("x") if byte in _ID_BYTES else ord(" ") for byte in range(256))
_VERBATIM = re.compile(r"[ !#-\[\]-~]*")  # what JSON writes as it is, however often it is nested
_STARTS_WORD = re.compile(rb"(?:[^\w.+/-]|\\[nrt])%b" % TAGGED_HEAD.encode())  # unlike base64
_MOST_RUNS = 4096  # an inline image has many thousands, and is quicker to search whole
_SEARCH_BUDGET = 1 << 28  # bytes scanned

_LONGEST_HANDOVER = 16 << 10  # a message's headers must fit in one AMQP frame


class KeyParts(Struct, omit_defaults=True):
    """The parts of a request that its key is the hash of.

    All that is hashed. A new field needs a default, so that existing keys stay as they are.
    """

    namespace: str
    provider: str
    base_url: str
    account: str | None
    api: str
    headers: dict[str, str]
    sample: int
    body: Json
    quoted_ids: list[tuple[int, str]] | None = None
    provider_query: dict[str, str] | None = None
    provider_headers: dict[str, str] | None = None
    ignore_fields: tuple[str, ...] = ()
    ignore_text: tuple[str, ...] = ()


def encode_parts(parts: KeyParts, ids: IdRewriter) -> tuple[bytes, bool]:
    """The bytes that are hashed, and whether their text may quote an id of ours."""
    encoded, numbered = encode_sorted(parts), ids.sent if ids.numbered else []
    quotes_ours = _may_quote(ids.restored, encoded)
    if quoted := _quoted(numbered, _narrowed(numbered, encoded)):
        parts.quoted_ids = quoted
        return encode_sorted(parts), quotes_ours
    return encoded, quotes_ours


def _may_quote(ours: Collection[str], text: bytes) -> bool:
    """A text may cut an id short, so a tagged one is found by its tag."""
    if "/" in "".join(ours) and b"/attempt-" in text:  # there are path ids among them
        return True
    tags = set(TAG_IN_TEXT.findall(text))
    if not tags:
        return False
    return any(each[3:HEAD].encode() in tags for each in ours) or bool(_STARTS_WORD.search(text))


def key_of(encoded: bytes) -> str:
    return VERSION + hashlib.sha256(encoded).hexdigest()


def keys_of_each(parts: KeyParts, field: str, inputs: Sequence[object]) -> tuple[str, ...]:
    """For each input, the key of the request that has only that one in the list `field`."""
    gap = Raw(b"\0")  # JSON never holds this byte
    before, after = encode_sorted(replace(parts, body=parts.body | {field: [gap]})).split(b"\0")
    return tuple(key_of(b"".join((before, encode_sorted(each), after))) for each in inputs)


def _narrowed(ids: Sequence[str], text: bytes) -> bytes:
    """The parts of a text in which an id could stand, so that many ids cost one scan."""
    if len(ids) <= 4 or "".join(ids).encode().translate(None, _ID_BYTES):
        return text
    # A start that they share, such as `call_`, is quick to look for.
    stem = os.path.commonprefix(ids)[:5].encode()  # noqa: RUF071
    if len(stem) >= 3 and len(ids) * len(text) <= _SEARCH_BUDGET:
        rest = min(32, *map(len, ids)) - len(stem)
        return b" ".join(re.findall(rb"%b[\w-]{%d,}" % (stem, rest), text))
    return _runs_of_id_bytes(text, min(len(each) or HEAD for each in ids))


def _quoted(ids: Sequence[str], text: bytes) -> list[tuple[int, str]]:
    """The ids that the text may mention. The model can then tell them apart, so they count."""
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
    mask, long_enough = text.translate(_MASK), b"x" * max(shortest, 1)
    runs: set[bytes] = set()
    end = 0
    for _ in range(_MOST_RUNS):
        if (start := mask.find(long_enough, end)) < 0:
            return b" ".join(runs)
        end = mask.find(b" ", start)  # there is one, at the end of the text if not before
        runs.add(text[start:end])
    return b" ".join([*runs, text[end:]])


class Scope(NamedTuple):
    """All that decides a key, other than the body."""

    parts: KeyParts  # with an empty body
    id_form: re.Pattern[str] | None  # of the call ids that the provider accepts

    def fingerprint(self) -> str:
        facts = (_release(), self.parts, self.id_form and self.id_form.pattern)
        return hashlib.sha256(jsontext.encode_sorted(facts)).hexdigest()[:32]


class Keyed(NamedTuple):
    """A key, with what keying has found out about its request."""

    key: str
    encoded: bytes = b""  # the JSON of which it is the hash
    may_quote_ours: bool = False
    aliases: dict[str, str] = {}  # noqa: RUF012
    ambiguous: bool = False
    ignored: list[str] = []  # noqa: RUF012
    input_keys: tuple[str, ...] = ()


class Handover(Struct, frozen=True):
    """A key that a gateway has computed. It holds for a worker that has the same scope."""

    scope: str
    key: str
    checksums: dict[str, int]

    def as_header(self) -> str | None:
        encoded = jsontext.encode(self)
        return encoded.decode() if len(encoded) <= _LONGEST_HANDOVER else None


_decode_handover = msgspec.json.Decoder(Handover).decode


def read_handover(header: object) -> Handover | None:
    with suppress(*jsontext.UNREADABLE):
        return _decode_handover(header) if isinstance(header, str) else None
    return None


def key_body(body: Json, api: Api, scope: Scope, *, hide: bool = False) -> Keyed:
    """It rewrites the body. With `hide`, the ids that its text quotes are keyed as aliases."""
    ids = IdRewriter(scope.id_form, numbered=api.numbers_ids)
    api.restore_ids(body, ids)
    body, hidden = aliases.hide(body, ids.restored) if hide else (body, {})
    body, ignored = without_ignored(body, scope.parts.ignore_fields, scope.parts.ignore_text)
    parts = replace(scope.parts, body=api.canonical(body))
    encoded, may_quote = encode_parts(parts, ids)
    each = _input_keys(api, parts)
    return Keyed(key_of(encoded), encoded, may_quote, hidden, ids.ambiguous, ignored, each)


def _input_keys(api: Api, parts: KeyParts) -> tuple[str, ...]:
    if not (api.splitter and (split := api.splitter.split(parts.body))):
        return ()
    return keys_of_each(replace(parts, body=split[0]), api.history_field, split[1])


@functools.cache
def _release() -> str:
    """A release may correct some keys."""
    return importlib.metadata.version("resay")
