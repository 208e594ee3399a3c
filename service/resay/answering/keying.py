"""From a request's body to its key, and how a gateway hands a key on to a worker."""

import functools
import hashlib
import importlib.metadata
import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from resay import aliases, keys
from resay.apis.base import Api
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.ignoring import without_ignored
from resay.tool_ids import IdRewriter

_LONGEST_HANDOVER = 16 << 10  # a message's headers must fit in one AMQP frame


class Scope(NamedTuple):
    """All that decides a key, other than the body."""

    parts: keys.KeyParts  # with an empty body
    id_form: re.Pattern[str] | None  # of the call ids that the provider accepts

    def fingerprint(self) -> str:
        facts = (_release(), self.parts, self.id_form and self.id_form.pattern)
        return hashlib.sha256(jsontext.encode_sorted(facts)).hexdigest()[:32]


class Keyed(NamedTuple):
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
    encoded, may_quote = keys.encode_parts(parts, ids)
    each = _input_keys(api, parts)
    return Keyed(keys.key_of(encoded), encoded, may_quote, hidden, ids.ambiguous, ignored, each)


def _input_keys(api: Api, parts: keys.KeyParts) -> tuple[str, ...]:
    if not (api.splitter and (split := api.splitter.split(parts.body))):
        return ()
    return keys.keys_of_each(replace(parts, body=split[0]), api.history_member, split[1])


@functools.cache
def _release() -> str:
    """A release may correct some keys."""
    return importlib.metadata.version("resay")
