"""A request as a few named parts, each with a checksum, and the entry that is nearest to it."""

import functools
import itertools
import json
import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Raw

from resay.core import jsontext
from resay.core.jsontext import as_object, as_text
from resay.protocol.apis.canonical import LARGEST_REMEMBERED_TOOLS, tool_name

# What a user calls each field of KeyParts, other than the body.
SCOPE = {
    "namespace": "envelope.namespace",
    "provider": "envelope.provider",
    "api": "envelope.api",
    "headers": "envelope.headers",
    "sample": "envelope.cache.sample",
    "base_url": "settings.base_url",
    "account": "settings.account",
    "provider_query": "settings.query",
    "provider_headers": "settings.headers",
    "ignore_fields": "settings.ignore_fields",
    "ignore_text": "settings.ignore_text",
    "quoted_ids": "(call ids that the text quotes)",
}

_MOST_ITEMS = 200  # of one list. The rest are one part.
_MOST_PARTS = 500
_LONGEST_NAME = 80

_fields = msgspec.json.Decoder(
    msgspec.defstruct("Fields", [("body", dict[str, Raw]), *((name, Raw, None) for name in SCOPE)])
).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class HasParts(Protocol):
    """Anything that stands for a request by its named parts."""

    @property
    def parts(self) -> Mapping[str, object]: ...


_P = TypeVar("_P", bound=HasParts)


class PartChange(NamedTuple):
    """How one part of a request differs from an earlier request's."""

    part: str
    how: Literal["changed", "added", "removed"]


def checksums_of(encoded: bytes, history_field: str) -> dict[str, int]:
    """The parts of the JSON that a key is the hash of. A checksum is too short to hold text."""
    sums: dict[str, int] = {}
    for name, value in _parts(encoded, history_field):
        name = name[:_LONGEST_NAME] if len(sums) < _MOST_PARTS else "(the rest)"
        sums[name] = zlib.crc32(value, sums.get(name, 0))
    return sums


def _parts(encoded: bytes, history_field: str) -> list[tuple[str, Raw]]:
    scope = msgspec.structs.asdict(_fields(encoded))
    body = scope.pop("body")
    parts = [(SCOPE[name], value) for name, value in sorted(scope.items()) if value is not None]
    for name, value in body.items():
        if name not in (history_field, "tools") or memoryview(value)[0] != ord("["):
            parts.append((field_label(name), value))
            continue
        labels = _labels_of_tools(bytes(value)) if name == "tools" else _numbered(name)
        rest = itertools.repeat(f"{name}[{_MOST_ITEMS}:]")
        parts += zip(itertools.chain(labels, rest), _items(value), strict=False)
    return parts


@functools.cache
def _numbered(name: str) -> list[str]:
    return [f"{name}[{index}]" for index in range(_MOST_ITEMS)]


def _labels_of_tools(tools: bytes) -> list[str]:
    labels = _remembered_labels if len(tools) < LARGEST_REMEMBERED_TOOLS else _labels
    return labels(tools)


def _labels(tools: bytes) -> list[str]:
    return [f"tools[{label}]" for label in tool_labels(jsontext.decode(tools)[:_MOST_ITEMS])]


_remembered_labels = functools.lru_cache(maxsize=32)(_labels)


def field_label(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() else json.dumps(name, ensure_ascii=False)


def tool_labels(tools: Sequence[Any]) -> list[str]:
    """A label for each tool: its name, or else its type, numbered if it repeats."""
    seen: Counter[str] = Counter()
    labels = []
    for tool in map(as_object, tools):
        name = field_label(tool_name(tool) or as_text(tool.get("type")))
        seen[name] += 1
        labels.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return labels


def changes(stored: Mapping[str, object], asked: Mapping[str, object]) -> list[PartChange]:
    found = [
        PartChange(part, "changed" if part in stored else "added")
        for part, checksum in asked.items()
        if stored.get(part) != checksum
    ]
    return found + [PartChange(part, "removed") for part in stored if part not in asked]


def nearest(asked: Mapping[str, object], recent: Sequence[_P]) -> _P | None:
    """The entry with the fewest changes, and among those the one that shares the rarest parts.

    In an eval, the same question under the old system prompt then beats another question under
    the new one.
    """
    shared = [asked.items() & each.parts.items() for each in recent]
    holders = Counter(part for parts in shared for part in parts)

    def distance(index: int) -> tuple[int, float]:
        rarity = math.fsum(1 / holders[part] for part in shared[index])
        return len(changes(recent[index].parts, asked)), -rarity

    return recent[min(range(len(recent)), key=distance)] if recent else None
