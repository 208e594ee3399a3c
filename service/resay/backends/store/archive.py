"""The export file, without I/O.

Format 1: JSON lines. A header, then answers, embeddings, cached tool results and digests, then an
end mark with their count. A field that is added needs a default.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Self, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct, field

from resay.backends.store.entries import Entry
from resay.core import jsontext
from resay.core.errors import InputError
from resay.core.files import Record
from resay.core.jsontext import Json
from resay.core.settings.schema import Name
from resay.protocol.messages import Usage

FORMAT, VERSION = "resay-export", 1

Key = Annotated[str, Meta(pattern=r"\Av[0-9]+:[0-9a-f]{64}\Z")]


class Header(Struct):
    """The first line of an export."""

    format: str
    version: int
    namespace: Name
    providers: dict[str, str]  # where each was when the file was written: keys depend on it


class ArchivedAnswer(Struct, tag="answer", omit_defaults=True):
    """A stored answer in an export."""

    key: Key
    api: str
    model: str
    answer_id: str
    begun_at: float
    stored_at: float
    body: Raw
    usage: Usage | None = None
    has_calls: bool = False
    echo: Json | None = None
    end_user: Annotated[str, Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    habit: str | None = None
    flaw: str | None = None
    perishable: bool = False
    masks: tuple[str, ...] = ()
    users: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, end_user: str, entry: Entry) -> Self:
        return cls(
            key,
            entry.api,
            entry.model,
            entry.answer_id,
            entry.begun_at,
            entry.stored_at,
            body=Raw(entry.body),
            usage=entry.usage,
            has_calls=entry.has_calls,
            echo=jsontext.decode(entry.echo) if entry.echo else None,
            end_user=end_user,
            habit=entry.habit,
            flaw=entry.flaw,
            perishable=entry.perishable,
            masks=entry.masks,
            users=entry.users,
        )

    def entry(self) -> Entry:
        return Entry(
            self.answer_id,
            self.api,
            self.model,
            msgspec.json.format(bytes(self.body), indent=-1),
            self.begun_at,
            self.stored_at,
            self.usage,
            self.has_calls,
            jsontext.encode_sorted(self.echo) if self.echo else b"",
            self.flaw,
            self.habit,
            perishable=self.perishable,
            masks=self.masks,
            users=self.users,
        )


class Unfit(ArchivedAnswer, tag="unfit"):
    """An answer that only numbered requests are given."""


class ArchivedToolResult(Struct, tag="tool"):
    """A cached tool output in an export."""

    tool: str
    fingerprint: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_:-]+\Z")] = field(name="digest")
    value: bytes  # as it is stored


class Vector(Struct, tag="vector"):
    """One input's embedding in an export."""

    key: Key
    value: bytes  # as it is stored


class Parts(Struct, tag="parts"):
    """An entry's digest, so that `resay explain` works after an import."""

    key: Key
    stored_at: float
    parts: dict[str, Annotated[int, Meta(ge=0, lt=2**32)]]


class End(Struct, tag="end"):
    """The last line of an export, which shows that it is whole."""

    records: int


class _Mark(Struct):
    """The fields that tell an export from any other file."""

    format: str
    version: int


Item: TypeAlias = ArchivedAnswer | Vector | ArchivedToolResult | Parts

_decode_item = msgspec.json.Decoder(
    ArchivedAnswer | Unfit | Vector | ArchivedToolResult | Parts | End
).decode


def line(item: Header | Item | End) -> bytes:
    return jsontext.encode(item) + b"\n"


def read_header(record: Record | None) -> Header:
    number, raw = record or (1, b"")
    try:
        mark = msgspec.json.decode(raw, type=_Mark)
    except jsontext.UNREADABLE:
        mark = None
    if mark is None or mark.format != FORMAT:
        raise InputError(f"line {number}: this is not how a file from `resay export` begins")
    if mark.version != VERSION:
        raise InputError(
            f"line {number}: the file has format version {mark.version}, and this resay reads "
            f"version {VERSION}. Use the resay that wrote it"
        )
    try:
        return msgspec.json.decode(raw, type=Header)
    except jsontext.UNREADABLE as error:
        raise _damaged(number, jsontext.why_unreadable(error, raw)) from None


def read_items(records: Iterable[Record]) -> Iterator[Item]:
    """What follows the header. Raises InputError, at the latest when the records end."""
    number, count, ended = 1, 0, False
    for number, raw in records:
        if ended:
            raise _damaged(number, "there is more after the end mark")
        if not isinstance(item := _read_item(number, raw), End):
            count += 1
            yield item
        elif not (ended := item.records == count):
            raise _damaged(number, f"{item.records} records were written, and {count} are here")
    if not ended:
        raise _damaged(number, "it ends here, without its end mark")


def _read_item(number: int, raw: bytes) -> Item | End:
    try:
        item: Item | End = _decode_item(raw)
        if isinstance(item, ArchivedAnswer):
            msgspec.json.decode(item.body, type=dict)  # Raw takes anything
    except jsontext.UNREADABLE as error:
        raise _damaged(number, jsontext.why_unreadable(error, raw)) from None
    return item


def _damaged(number: int, why: str) -> InputError:
    return InputError(f"line {number}: the export is cut or damaged: {why}")
