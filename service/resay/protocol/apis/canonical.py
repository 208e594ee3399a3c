"""The rules from which each API builds its canonical body."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from resay.core import jsontext
from resay.core.jsontext import Json, as_object, as_text

Rule = Callable[[Any], Any]

STREAM = "one stored answer serves streamed and plain callers"
BOOKKEEPING = "bookkeeping; the model never sees it"
PROMPT_CACHE = "a hint for the provider's prompt cache; it changes price and speed only"
TIER = "it changes price and speed only"

LARGEST_REMEMBERED_TOOLS = 128 * 1024


def unchanged(value: Any) -> Any:
    return value


def keep_property_order(value: Any) -> Any:
    """Number the `properties` of each schema in a value, so that sorting keeps their order.

    Models write fields in that order, so it changes the answer.
    """
    if type(value) is list:
        return [each if type(each) is str else keep_property_order(each) for each in value]
    if type(value) is not dict:
        return value
    kept = value.copy()
    for name, field in value.items():
        if name == "properties" and type(field) is dict:
            kept[name] = {
                f"{position}:{named}": keep_property_order(schema)
                for position, (named, schema) in enumerate(field.items())
            }
        elif type(field) is not str:
            kept[name] = keep_property_order(field)
    return kept


class Shape:
    """How one kind of object is keyed.

    A field that is not named here counts as it stands, even if it is null.
    """

    def __init__(
        self,
        known: str = "",
        *,
        ignore: Iterable[str] = (),
        defaults: Mapping[str, Any] = {},
        **inner: Rule,
    ) -> None:
        """`known` lists the fields for which null, an empty list and absence are the same."""
        self._ignored = frozenset(ignore)
        self._defaults = dict(defaults)
        self._rules = dict.fromkeys([*known.split(), *defaults], keep_property_order) | inner

    def __call__(self, value: Any) -> Any:
        if type(value) is not dict:
            return keep_property_order(value)
        kept = {}
        for name, field in value.items():
            if name in self._ignored:
                continue
            rule = self._rules.get(name)
            if rule is None:
                kept[name] = keep_property_order(field)
                continue
            if field is None or field == []:
                continue
            if rule is not keep_property_order or type(field) is not str:
                field = rule(field)
            default = self._defaults.get(name)
            if type(field) is not type(default) or field != default:  # `true` is not `1`
                kept[name] = field
        return kept


def top_level(not_in_key: Mapping[str, str]) -> list[str]:
    return [path for path in not_in_key if path.isidentifier()]


def each(rule: Rule) -> Rule:
    return lambda value: [rule(item) for item in value] if type(value) is list else value


def by_type(shapes: Mapping[str, Rule], other: Rule = keep_property_order) -> Rule:
    """Choose a rule by an object's `type`. The entry "" is for one that has none."""
    return lambda value: shapes.get(as_text(as_object(value).get("type")), other)(value)


def text_or_parts(part: Rule, text_type: str = "text") -> Rule:
    """Content, in which a single text part is the same as its text."""

    def rule(content: Any) -> Any:
        if type(content) is not list:
            return content
        parts = [part(item) for item in content]
        if len(parts) == 1 and len(only := as_object(parts[0])) == 2:
            text = only.get("text")
            if only.get("type") == text_type and type(text) is str:
                return text
        return parts

    return rule


def stop_sequences(value: Any) -> Any:
    if type(value) is str:
        return [value]
    is_texts = type(value) is list and all(type(item) is str for item in value)
    return sorted(value) if is_texts else value


def tool_name(tool: Json) -> str:
    """The name of a tool, flat or inside the field that its type names. Mistral needs no type."""
    return as_text(as_object(tool.get(as_text(tool.get("type")) or "function", tool)).get("name"))


def tool_set(tool: Rule) -> Rule:
    """A rule that keys tools regardless of their order.

    If two tools share a name, the order counts, since a server may use either one.
    """

    def encode(tools: list[Any]) -> msgspec.Raw:
        encoded = [jsontext.encode_sorted(tool(item)) for item in tools]
        names = [name for item in tools if (name := tool_name(as_object(item)))]
        if len(set(names)) == len(names):
            encoded.sort()
        return msgspec.Raw(b"[" + b",".join(encoded) + b"]")

    # An agent sends the same tools on every turn, and walking their schemas is the costly part.
    @functools.lru_cache(maxsize=128)
    def remembered(written: bytes) -> msgspec.Raw:
        return encode(jsontext.decode(written))

    def rule(tools: Any) -> Any:
        if type(tools) is not list:
            return keep_property_order(tools)
        written = jsontext.encode(tools)
        return remembered(written) if len(written) < LARGEST_REMEMBERED_TOOLS else encode(tools)

    return rule
