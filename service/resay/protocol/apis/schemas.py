"""A JSON Schema, in the form that providers take for structured output."""

from collections.abc import Callable, Iterator
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, as_object

_OF_ONE = ("items", "additionalProperties", "not")
_OF_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_BY_NAME = ("properties", "$defs", "definitions")


def parts_of(schema: Any) -> Iterator[Json]:
    """A schema, and each one inside it."""
    if type(schema) is dict:
        yield schema
        inner = [schema.get(name) for name in _OF_ONE]
        inner += [each for name in _OF_A_LIST for each in schema.get(name) or ()]
        inner += [each for name in _BY_NAME for each in as_object(schema.get(name)).values()]
        for each in inner:
            yield from parts_of(each)


def closed(schema: Json, is_refused: Callable[[str, Any], bool] = lambda *_: False) -> Json:
    """A copy of a schema whose objects take no other fields.

    Each keyword for which `is_refused` holds is moved into the description.
    """
    copy: Json = jsontext.decode(jsontext.encode(schema))
    for part in parts_of(copy):
        part.pop("$schema", None)
        if "properties" in part:
            part.setdefault("additionalProperties", False)
        if refused := [name for name, value in part.items() if is_refused(name, value)]:
            limits = jsontext.encode({name: part.pop(name) for name in refused}).decode()
            part["description"] = f"{part.get('description', '')} {limits}".strip()
    return copy


def suits_strict_mode(schema: Json) -> bool:
    """Whether OpenAI's strict mode takes a schema. For one thing, it requires every field."""
    return not any(
        as_object(part.get("properties")).keys() - set(part.get("required") or ())
        or (part.get("type") == "object" and part.get("additionalProperties") is not False)
        or part.keys() & {"oneOf", "allOf", "not", "prefixItems", "uniqueItems", "if"}
        or ("$ref" in part and len(part) > 1)
        for part in parts_of(schema)
    )


def for_openai(schema: Json) -> Json:
    sent = closed(schema)
    return {"name": "answer", "schema": sent, "strict": suits_strict_mode(sent)}


def is_refused_by_claude(keyword: str, value: Any) -> bool:
    if keyword == "minItems" and value == 1:
        return False
    is_bound = keyword.startswith(("min", "max", "exclusive"))
    return is_bound or keyword in ("multipleOf", "uniqueItems")
