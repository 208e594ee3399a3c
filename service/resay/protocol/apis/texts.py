"""The texts that a stream sends in pieces, and characters that are cut between two pieces."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from resay.core import jsontext
from resay.core.jsontext import Json

# The fields in which one API or another streams text.
_STREAMED = frozenset(
    {"content", "text", "delta", "refusal", "transcript"}
    | {"arguments", "partial_json", "input"}
    | {"reasoning", "reasoning_content", "thinking", "summary"}
)
_PLACES = ("index", "output_index", "content_index", "summary_index")
_SURROGATE = re.compile("[\ud800-\udfff]")
_HIGH_AT_THE_END = re.compile("[\ud800-\udbff]\\Z")


class Piece(NamedTuple):
    """One event's part of a text. The parts of one text have the same `channel`."""

    channel: tuple[str, ...]
    holder: Json
    field: str


def pieces_in(
    value: Any, skip: Callable[[Json], bool] = lambda _: False, path: tuple[str, ...] = ()
) -> Iterator[Piece]:
    if type(value) is list:
        for item in value:
            yield from pieces_in(item, skip, path)
    elif type(value) is dict and not skip(value):
        path += tuple(str(value[name]) for name in _PLACES if name in value)
        for name, field in value.items():
            if type(field) is not str:
                yield from pieces_in(field, skip, (*path, name))
            elif name in _STREAMED:
                yield Piece((*path, name), value, name)


class EventDecoder:
    """Decodes one stream's events, and joins the halves of a character that two of them share.

    A server written in JavaScript can cut a surrogate pair, and one in C++ a UTF-8 sequence.
    """

    def __init__(self) -> None:
        self._halves: dict[tuple[str, ...], str] = {}

    def decode(self, data: bytes) -> Json | None:
        try:
            return jsontext.checked_object(jsontext.decode(data))
        except jsontext.UNREADABLE:  # as an event with either half always is
            return self._mend(data)

    def _mend(self, data: bytes) -> Json | None:
        try:
            event = json.loads(data.decode(errors="surrogateescape"))
            for channel, holder, field in pieces_in(event):
                text = self._halves.pop(channel, "") + holder[field]
                holder[field], self._halves[channel] = _whole_characters(text)
            return jsontext.decode_reply(json.dumps(event).encode())
        except jsontext.UNREADABLE:
            return None


def _whole_characters(text: str) -> tuple[str, str]:
    """The whole characters of a text, and the start of one that is cut at its end."""
    if not _SURROGATE.search(text):
        return text, ""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if high := _HIGH_AT_THE_END.search(text):
        return text[:-1], high[0]
    try:
        raw = text.encode(errors="surrogateescape")
    except UnicodeError:  # half of a pair in the middle, which nothing can complete
        return text, ""
    whole, used = codecs.utf_8_decode(raw, "replace", False)
    return whole, raw[used:].decode(errors="surrogateescape")
