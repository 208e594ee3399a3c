"""What the journal keeps of each request, and its bytes.

A request is cut into pieces, each stored once for a run under its hash: each field of the body,
and each turn of its history. So a long conversation does not repeat its earlier turns. A piece's
name ends in its likeness: a checksum without digits, which a new date or id does not change.

Format 1: a record is JSON, as `packing.py` stores it. Its name is `s` and a random id for a list
of steps, `p` and a hash for a piece, or `label`. A field that is added needs a default.
"""

import hashlib
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from resay.backends.store.base import Address, Journal
from resay.backends.store.packing import pack, unpack
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.settings import Namespace
from resay.protocol.messages import Usage

LABEL = "label"
SCOPE, SAMPLE = "(scope)", "(sample)"  # the parts of a request that are not in its body
_LIFE_S = 7 * 86400
_STEPS, _PIECE = "s", "p"
_TURNS_IN_BLOCK = 16  # the names of the turns are pieces too, or they would be repeated


class JournalScope(Struct, frozen=True, omit_defaults=True):
    """What is in a request's key beside its body and its sample. It holds no secret."""

    api: str
    provider: str
    base_url: str
    account: str | None = None
    provider_checksum: int = 0  # of its query and headers
    headers: dict[str, str] = field(default_factory=dict)
    ignore_fields: tuple[str, ...] = ()
    ignore_text: tuple[str, ...] = ()


class Outline(Struct, omit_defaults=True):
    """The names of a request's pieces."""

    scope: str
    members: dict[str, str]  # in the body's order. That of a history is empty
    blocks: list[str] = field(default_factory=list)


class JournalAnswer(Struct, omit_defaults=True):
    """An answer's text and tool calls, or an error's message."""

    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)


class JournalStep(Struct, omit_defaults=True):
    """One request of a run, as the journal has it."""

    id: str
    key: str
    model: str
    at: float
    seconds: float
    outcome: str
    paid: bool = False
    reason: str | None = None
    error: str | None = None
    usage: Usage | None = None
    sample: int = 0
    ignored: list[str] = field(default_factory=list)
    request: Outline | None = None  # None if there was no room for its text
    got: str | None = None  # the name of a piece
    users: tuple[str, ...] = ()


def run_at(namespace: str, run_id: str) -> Address:
    return Address("journal", namespace, run_id)


def life_s(rules: Namespace) -> float:
    return min(_LIFE_S, rules.max_ttl_s)


class Pieces:
    """Gathers the pieces of some steps."""

    def __init__(self) -> None:
        self.by_name: dict[str, bytes] = {}

    def add(self, value: object) -> str:
        encoded = jsontext.encode(value)
        likeness = zlib.crc32(encoded.translate(None, b"0123456789abcdef"))
        name = f"{_PIECE}{hashlib.blake2b(encoded, digest_size=8).hexdigest()}{likeness:08x}"
        self.by_name[name] = encoded
        return name

    def outline(self, scope: JournalScope, body: Json, history_field: str) -> Outline:
        history = body.get(history_field)
        turns = history if history and jsontext.objects(history) == history else None
        members = {
            name: "" if turns and each is turns else self.add(each) for name, each in body.items()
        }
        names = list(map(self.add, turns or ()))
        starts = range(0, len(names), _TURNS_IN_BLOCK)
        blocks = [self.add(names[start : start + _TURNS_IN_BLOCK]) for start in starts]
        return Outline(self.add(scope), members, blocks)


def parts_of(outline: Outline, blocks: Iterable[list[str] | None], sample: int) -> dict[str, str]:
    """The name of the piece that holds each part of a request."""
    turns = [name for block in blocks for name in block or ()]
    parts = {SCOPE: outline.scope, SAMPLE: str(sample)}
    for member, name in outline.members.items():
        parts |= {member: name} if name else {f"{member}[{n}]": t for n, t in enumerate(turns)}
    return parts


def likeness_in(piece_name: str) -> str:
    return piece_name[-8:]


def record_of(steps: Sequence[JournalStep]) -> Mapping[str, bytes]:
    return {_STEPS + secrets.token_hex(8): pack(jsontext.encode(steps))}


async def steps_of(journal: Journal, run: Address) -> list[JournalStep]:
    """In the order in which they arrived. Of a request that was delivered twice, the first."""
    steps = sorted(_unpacked(await journal.starting_with(run, _STEPS)), key=lambda each: each.at)
    firsts: dict[tuple[str, str, bool], JournalStep] = {}
    for step in steps:
        firsts.setdefault((step.id, step.key, step.error is None), step)
    return list(firsts.values())


def _unpacked(records: Sequence[bytes]) -> Iterator[JournalStep]:
    for record in records:
        yield from unpack(record, list[JournalStep]) or ()
