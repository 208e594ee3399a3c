"""Where two requests differ: in their keys, and in what the key ignores. No I/O.

`_walk` is the one comparison. It is given two requests' text, or else their parts' checksums.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import asdict

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.settings import Settings, shown_url
from resay.engine.plan import Plan, make_keyed_plan
from resay.protocol.checksums import SCOPE, field_label, tool_labels
from resay.protocol.messages import decode_request

Path: TypeAlias = tuple[str, ...]  # each step is `.field` or `[item]`

_ORDER = " (order)"
_NUMBERED = re.compile(r"[0-9]{1,9}:")
_ENVELOPE_REASONS = {
    "envelope.id": "it names the request, and is not sent to the provider",
    "envelope.run": "it shapes tool call ids only",
    "envelope.cache": "it says how the cache is used, not what is asked",
    "envelope.deadline": "it says how long the request may wait",
    "envelope.provider": "both go to the same provider",
    "envelope.publish_tool_calls": "it says where the answer's calls go",
    "envelope.api": "both are sent as the same API",
    f"tools{_ORDER}": "the order of tools says nothing",
}
_CALL_IDS = (".id", ".tool_call_id", ".call_id", ".tool_use_id")


class Difference(Struct):
    """One value in which two requests differ. A side that does not have the path is unset."""

    path: str
    a: Any = UNSET
    b: Any = UNSET
    reason: str | msgspec.UnsetType = UNSET  # why it is ignored


class Comparison(Struct):
    """The differences between two requests, as `resay diff` reports them."""

    same_key: bool
    key_a: str
    key_b: str
    in_key: list[Difference]
    ignored: list[Difference]


class PartChange(Struct):
    """How one part of a request differs from an earlier request's."""

    part: str
    how: Literal["changed", "added", "removed"]


class _Found(NamedTuple):
    """A difference, with its path still in steps."""

    path: Path
    a: Any
    b: Any

    def shown(self, reason: str | msgspec.UnsetType = UNSET) -> Difference:
        return Difference(_text(self.path), self.a, self.b, reason)


class Views(NamedTuple):
    """One request as it is keyed, and as it was written."""

    plan: Plan
    keyed: Json
    written: Json


def views_of(raw: bytes, settings: Settings) -> Views:
    """Raises Refused."""
    plan, encoded = make_keyed_plan(raw, settings)
    request = decode_request(raw)
    body = plan.dialect.request(request.body) if plan.dialect else request.body
    written = asdict(request) | {"body": body, "cache": asdict(request.cache)}
    return Views(plan, jsontext.decode(encoded), written)


def changed_parts(earlier: Mapping[str, object], asked: Mapping[str, object]) -> list[PartChange]:
    """Compare two requests by the checksums of their parts, for when their text is not kept."""
    return [
        PartChange(part, "removed" if now is UNSET else "added" if was is UNSET else "changed")
        for (part,), now, was in _walk_named((), dict(asked), dict(earlier))
    ]


def in_key(a: Views, b: Views) -> list[Difference]:
    return [each.shown() for each in _in_key(a, b)]


def _in_key(a: Views, b: Views) -> list[_Found]:
    keyed = list(_keyed_differences(a.keyed, b.keyed))
    if not keyed and a.plan.key != b.plan.key:  # the order of tools that share a name
        return [_Found((".tools", _ORDER), _tool_order(a.keyed), _tool_order(b.keyed))]
    return keyed


def compare(a: Views, b: Views) -> Comparison:
    keyed = _in_key(a, b)
    paths = {each.path for each in keyed}
    above = {path[:end] for path in paths for end in range(1, len(path))}
    reasons = {**_ENVELOPE_REASONS, **a.plan.api.not_in_key, **b.plan.api.not_in_key}
    ignored = []
    for found in _written_differences(a.written, b.written):
        path = found.path
        counts = path in above or any(path[: end + 1] in paths for end in range(len(path)))
        if reason := _listed_reason(path, reasons, exact=counts):
            if path not in paths:
                ignored.append(found.shown(reason))
        elif not counts:
            ignored.append(found.shown(_other_reason(found)))
    same = a.plan.key == b.plan.key
    return Comparison(same, a.plan.key, b.plan.key, [each.shown() for each in keyed], ignored)


def _keyed_differences(a: Json, b: Json) -> Iterator[_Found]:
    for name, label in SCOPE.items():
        steps = tuple(f".{step}" for step in label.split("."))
        for found in _walk(steps, a.get(name, UNSET), b.get(name, UNSET)):
            is_url = name == "base_url"  # which may hold a password
            yield _Found(steps, shown_url(found.a), shown_url(found.b)) if is_url else found
    yield from _walk((), a["body"], b["body"])


def _written_differences(a: Json, b: Json) -> Iterator[_Found]:
    yield from _walk((".envelope",), {**a, "body": None}, {**b, "body": None})
    yield from _walk((), a["body"], b["body"])
    yield from _order((".tools",), _tool_order(a), _tool_order(b))


def _tool_order(request: Json) -> list[str]:
    return list(_by_label(request["body"].get("tools")))


def _walk(path: Path, a: Any, b: Any) -> Iterator[_Found]:
    if type(a) is dict and type(b) is dict:
        yield from _walk_fields(path, a, b)
    elif path == (".tools",) and all(type(side) is list or side is UNSET for side in (a, b)):
        steps = [{f"[{name}]": tool for name, tool in _by_label(side).items()} for side in (a, b)]
        yield from _walk_named(path, *steps)
    elif type(a) is list and type(b) is list and any(type(item) is dict for item in a + b):
        for index, pair in enumerate(itertools.zip_longest(a, b, fillvalue=UNSET)):
            yield from _walk((*path, f"[{index}]"), *pair)
    elif a is UNSET or b is UNSET:
        if a is not b:
            yield _Found(path, a, b)
    elif jsontext.encode(a) != jsontext.encode(b):  # `true` is not `1`
        yield _Found(path, a, b)


def _walk_fields(path: Path, a: Json, b: Json) -> Iterator[_Found]:
    if path[-1:] == (".properties",) and all(map(_NUMBERED.match, [*a, *b])):
        a, b = _without_numbers(a), _without_numbers(b)
        yield from _order(path, list(a), list(b))
    steps = [{f".{field_label(name)}": value for name, value in side.items()} for side in (a, b)]
    yield from _walk_named(path, *steps)


def _walk_named(path: Path, a: Json, b: Json) -> Iterator[_Found]:
    for step in a | b:
        yield from _walk((*path, step), a.get(step, UNSET), b.get(step, UNSET))


def _order(path: Path, a: list[str], b: list[str]) -> Iterator[_Found]:
    """A difference in the order of the names that both sides have."""
    common = set(a) & set(b)
    first, second = ([name for name in side if name in common] for side in (a, b))
    if first != second:
        yield _Found((*path, _ORDER), first, second)


def _by_label(tools: Any) -> Json:
    return dict(zip(tool_labels(tools), tools, strict=True)) if type(tools) is list else {}


def _without_numbers(properties: Json) -> Json:
    """A schema's properties as they were before keying numbered them."""
    pairs = [(name.split(":", 1), schema) for name, schema in properties.items()]
    return {name: schema for (_, name), schema in sorted(pairs, key=lambda p: int(p[0][0]))}


def _listed_reason(path: Path, reasons: Mapping[str, str], *, exact: bool) -> str | None:
    general = tuple("[]" if step.startswith("[") else step for step in path)
    ends = [len(path)] if exact else range(1, len(path) + 1)
    return next(filter(None, (reasons.get(_text(general[:end])) for end in ends)), None)


def _other_reason(found: _Found) -> str:
    if found.a is UNSET or found.b is UNSET:
        return "this value means the same as leaving it out"
    if found.path[-1] in _CALL_IDS:
        return "both ids stand for the same call"
    return "two ways to write the same thing"


def _text(path: Path) -> str:
    return "".join(path).removeprefix(".")
