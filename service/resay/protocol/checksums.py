"""A request as a few named parts, each with a checksum."""

import functools
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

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
