"""Server-sent events."""

import re

from resay.core import jsontext
from resay.core.jsontext import Json

DONE = b"[DONE]"
FIELDS = (b":", b"data:", b"event:", b"id:", b"retry:")

_EVENT_NAME = re.compile(r"[\w.-]+", re.ASCII)


class Parser:
    """Parses a stream into the data of each event, however the bytes are cut.

    Event names are dropped: every API repeats them in the data, as `type`.
    """

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False
        self.stray = bytearray()  # the lines since the last data that are no part of an event

    def feed(self, block: bytes) -> list[bytes]:
        if not block:
            return []
        rest_of_crlf = self._after_cr and block.startswith(b"\n")
        self._after_cr = block.endswith(b"\r")
        events = []
        for piece in block[rest_of_crlf:].splitlines(keepends=True):
            self._partial.append(piece)
            if piece.endswith((b"\n", b"\r")):
                line = b"".join(self._partial).rstrip(b"\r\n")
                self._partial.clear()
                events += self._line(jsontext.without_bom(line))
        return events

    def close(self) -> list[bytes]:
        """The last event, from a server that ends without a blank line."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _line(self, line: bytes) -> list[bytes]:
        if line.startswith(b"data:"):
            self._data.append(line[5:].removeprefix(b" "))
            self.stray.clear()
        elif not line.startswith(FIELDS):
            self.stray += line
        if line:
            return []
        data, self._data = b"\n".join(self._data), []
        return [data] if data else []


def write(event: Json) -> bytes:
    name = jsontext.as_text(event.get("type"))
    head = b"event: %b\n" % name.encode() if _EVENT_NAME.fullmatch(name) else b""
    return b"%bdata: %b\n\n" % (head, jsontext.encode(event))
