"""A request as a few named parts, each with a checksum, and the entry that is nearest to it."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from resay import jsontext
from resay.apis.canonical import tool_name
from resay.jsontext import as_object, as_text
from resay.store.redis.recent import Digest

# What a user calls each member of KeyParts, other than the body.
SCOPE = {
    "namespace": "envelope.namespace",
    "provider": "envelope.provider",
    "api": "envelope.api",
    "headers": "envelope.headers",
    "sample": "envelope.cache.sample",
    "base_url": "settings.base_url",
    "account": "settings.account",
    "quoted_ids": "(call ids that the text quotes)",
}

_MOST_ITEMS = 200  # of one list. The rest are one part.
_MOST_PARTS = 500
_LONGEST_NAME = 80

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class Change(NamedTuple):
    part: str
    how: Literal["changed", "added", "removed"]


def checksums(encoded: bytes, history_member: str) -> dict[str, int]:
    """The parts of the JSON that a key is the hash of. A checksum is too short to hold text."""
    sums: dict[str, int] = {}
    for name, value in _parts(encoded, history_member):
        name = name[:_LONGEST_NAME] if len(sums) < _MOST_PARTS else "(the rest)"
        sums[name] = zlib.crc32(value, sums.get(name, 0))
    return sums


def _parts(encoded: bytes, history_member: str) -> Iterator[tuple[str, Raw]]:
    scope = _members(encoded)
    body = _members(scope.pop("body"))
    for name, value in scope.items():
        yield SCOPE.get(name, name), value
    for name, value in body.items():
        if name not in (history_member, "tools") or memoryview(value)[0] != ord("["):
            yield member_label(name), value
            continue
        items = _items(value)
        first = items[:_MOST_ITEMS]
        labels = tool_labels(list(map(jsontext.decode, first))) if name == "tools" else None
        for index, item in enumerate(items):
            place = f"{_MOST_ITEMS}:" if index >= len(first) else labels[index] if labels else index
            yield f"{name}[{place}]", item


def member_label(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() else json.dumps(name, ensure_ascii=False)


def tool_labels(tools: Sequence[Any]) -> list[str]:
    """A label for each tool: its name, or else its type, numbered if it repeats."""
    seen: Counter[str] = Counter()
    labels = []
    for tool in map(as_object, tools):
        name = member_label(tool_name(tool) or as_text(tool.get("type")))
        seen[name] += 1
        labels.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return labels


def changes(stored: dict[str, int], asked: dict[str, int]) -> list[Change]:
    found = [
        Change(part, "changed" if part in stored else "added")
        for part, checksum in asked.items()
        if stored.get(part) != checksum
    ]
    return found + [Change(part, "removed") for part in stored if part not in asked]


def nearest(asked: dict[str, int], recent: Sequence[Digest]) -> Digest | None:
    """The entry with the fewest changes, and among those the one that shares the rarest parts.

    In an eval, the same question under the old system prompt then beats another question under
    the new one.
    """
    shared = [asked.items() & each.parts.items() for each in recent]
    holders = Counter(part for parts in shared for part in parts)

    def distance(index: int) -> tuple[int, float]:
        rarity = sum(1 / holders[part] for part in sorted(shared[index]))
        return len(changes(recent[index].parts, asked)), -rarity

    return recent[min(range(len(recent)), key=distance)] if recent else None
