"""Adding up a chat stream's deltas, in time that grows only with their length."""

import copy
import re
from typing import Any

from resay.core.jsontext import Json, as_object

# Text in a delta is added to what came before, but servers repeat these whole.
_REPEATED = frozenset({"role", "id", "type", "format", "name"})
_JSON_MARK = re.compile(r'\\.?|["{}]', re.S)


class _Pieces(list[str]):
    """A text that is still growing. Adding to a string would copy all of it each time."""


def merge(total: Json, delta: Json) -> None:
    """Add a delta to a total. Read the total's texts through `joined`."""
    for name, value in delta.items():
        before = total.get(name)
        if value is None:
            total.setdefault(name, None)
        elif type(before) is _Pieces and type(value) is str:
            before.append(value)
        elif name == "content" and list in (type(before), type(value)) and before is not None:
            total[name] = _as_parts(before)
            _extend_content(total[name], _as_parts(value))
        elif type(before) is not type(value):
            total[name] = copy.deepcopy(value)
        elif type(value) is dict:
            merge(total[name], value)
        elif type(value) is list:
            _extend(total[name], value)
        elif type(value) is not str:
            total[name] = value
        elif value:
            total[name] = value if name in _REPEATED else _Pieces((total[name], value))


def _extend(total: list[Any], delta: list[Any]) -> None:
    """Add items to a list. One with the `index` and `type` of the last goes on with that one."""
    for item in delta:
        last, new = as_object(total[-1] if total else None), as_object(item)
        if "index" in new and all(last.get(name) == new.get(name) for name in ("index", "type")):
            merge(last, new)
        else:
            total.append(copy.deepcopy(item))


def _as_parts(content: Any) -> list[Any]:
    """Mistral streams thinking as a list of parts, and then the answer as plain text."""
    if type(content) is list:
        return content
    return [{"type": "text", "text": content}] if content else []


def _extend_content(total: list[Any], delta: list[Any]) -> None:
    """A part of text or of thinking goes on with the last part, if that is of its kind."""
    for part in delta:
        last, new = as_object(total[-1] if total else None), as_object(part)
        if (kind := new.get("type")) not in ("text", "thinking") or kind != last.get("type"):
            _extend(total, [part])
        elif type(last.get(kind)) is list and type(new.get(kind)) is list:
            _extend_content(last[kind], new[kind])
            merge(last, {name: value for name, value in new.items() if name != kind})
        else:
            merge(last, new)


def joined(total: Any) -> Any:
    """A copy of a total, as plain JSON."""
    if type(total) is dict:
        return {name: joined(value) for name, value in total.items()}
    if type(total) is list:
        return [joined(item) for item in total]
    return "".join(total) if type(total) is _Pieces else total


class ObjectEnd:
    """Finds whether a growing text has closed the JSON object that it opened."""

    def __init__(self) -> None:
        self._read = 0  # pieces
        self._depth = 0
        self._closed = self._in_string = self._escaped = False

    def reached(self, text: Any) -> bool:
        """`text` is a field of a total. Each of its pieces is read only once."""
        if type(text) is not str and type(text) is not _Pieces:
            return type(text) is dict
        for piece in ([text] if type(text) is str else text)[self._read :]:
            self._scan(piece)
            self._read += 1
        return self._closed

    def _scan(self, piece: str) -> None:
        start, self._escaped = int(self._escaped), self._escaped and not piece
        for mark in _JSON_MARK.findall(piece, start):
            self._escaped = mark == "\\"
            if mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                self._closed = self._depth == 0
