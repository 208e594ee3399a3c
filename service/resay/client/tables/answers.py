"""From a result to the cells that it adds to a row. No I/O."""

from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from resay.client.tables.question import Question
from resay.core import jsontext
from resay.core.errors import InputError
from resay.core.jsontext import Json, as_object
from resay.protocol.apis.judging import json_in
from resay.protocol.apis.schemas import parts_of
from resay.protocol.messages import Result

SCALARS = ("string", "integer", "number", "boolean")
_LARGEST = 2**63 - 1
_DEEPEST = 20  # the longest chain of references that is followed


class Column(NamedTuple):
    """A column of the output. Its `type` is one of the SCALARS, `float32` or `json`."""

    name: str
    type: str
    is_list: bool = False


class Cells(NamedTuple):
    """What one result gives its row."""

    values: Json
    error: str | None = None
    misfit: str | None = None  # how it breaks the schema, if that is its error


def object_schema(schema: Any) -> Json:
    """Check a schema, and resolve a reference at its top level. Raises InputError."""
    try:
        validator_for(as_object(schema), Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise InputError(f"The schema is no JSON Schema: {error.message[:200]}") from None
    for part in parts_of(schema):
        _followed(part, schema)
    top = {n: v for n, v in as_object(schema).items() if n != "$ref"} | _followed(schema, schema)
    if not top.get("properties"):
        raise InputError('The schema must describe an object, with its fields under "properties"')
    return {"type": "object"} | top


def _followed(part: Any, root: Json) -> Json:
    for _ in range(_DEEPEST):
        if (reference := as_object(part).get("$ref")) is None:
            return as_object(part)
        start, *path = str(reference).split("/")
        part = root if start == "#" else None
        for name in path:
            part = as_object(part).get(name)
        if part is None:
            break
    raise InputError(f"The schema's reference {reference!r} leads to no place in it")


class AnswerReader:
    """Knows the columns of a question's answers, and fills them."""

    def __init__(self, question: Question) -> None:
        self._question, schema = question, question.schema
        self.columns = [Column("answer", "string")]
        if question.embed is not None:
            self.columns = [Column("embedding", "float32", is_list=True)]
        elif schema:
            self.columns = [_column(name, of, schema) for name, of in schema["properties"].items()]
            kind = validator_for(schema, Draft202012Validator)
            self._validator = kind(schema, registry=Registry())  # which fetches nothing

    def cells_of(self, result: Result) -> Cells:
        if result.error:
            return Cells({}, f"{result.error.code}: {result.error.message}")
        api, answer = self._question.api, as_object(result.body)
        flaw = api.uncacheable_reason({}, answer)
        if flaw and not (self._question.schema and flaw == "empty"):
            return Cells({}, f"{flaw}: the answer is not fit to use")
        if self._question.embed is not None:
            vector = api.vector(answer)
            is_floats = type(vector) is list
            return Cells({"embedding": vector}) if is_floats else Cells({}, "bad_vector: no list")
        if self._question.schema:
            return self._fields_in(result.text)
        return Cells({"answer": result.text})

    def _fields_in(self, text: str) -> Cells:
        try:
            value = json_in(text)
            error = best_match(self._validator.iter_errors(value))
            misfit = error and f"at {error.json_path}, {error.message[:200]}"
            if not misfit:
                return Cells({e.name: _typed(value.get(e.name), e) for e in self.columns})
        except OverflowError:
            misfit = "a number is too large"
        except jsontext.UNREADABLE:
            misfit = "it is not JSON, or was cut short"
        return Cells({}, f"schema_mismatch: {misfit}", misfit)


def _column(name: str, described: Any, root: Json) -> Column:
    kind, part = _type_of(described, root)
    inner = _type_of(part.get("items"), root)[0] if kind == "array" else kind
    return Column(name, inner, kind == "array") if inner in SCALARS else Column(name, "json")


def _type_of(described: Any, root: Json) -> tuple[str, Json]:
    """A schema's one type, apart from null, and the part of the schema that gives it."""
    part = _followed(described, root)
    parts = [_followed(each, root) for each in part.get("anyOf") or part.get("oneOf") or [part]]
    parts = [each for each in parts if each.get("type") != "null"]
    kinds = set[str]()
    for each in parts:
        values = each.get("enum") or ([each["const"]] if "const" in each else [{}])
        named = each.get("type") or list(map(json_type, values))
        kinds |= {named} if type(named) is str else set(named)
    return one_type(kinds), parts[0] if len(parts) == 1 else {}


def json_type(value: object) -> str:
    if type(value) is int and abs(value) > _LARGEST:
        return "json"
    names = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
    return names.get(type(value), "json")


def one_type(kinds: set[str]) -> str:
    kinds = kinds - {"null"} - ({"integer"} if "number" in kinds else set())
    return "json" if len(kinds) > 1 else min(kinds, default="string")


def _typed(value: Any, column: Column) -> Any:
    """Convert a number to its column's type, since JSON Schema takes 1.0 and 1 for either."""
    if value is None or column.type not in ("integer", "number"):
        return value
    if column.is_list:
        return [_typed(each, column._replace(is_list=False)) for each in value]
    if column.type == "integer" and abs(value) > _LARGEST:
        raise OverflowError
    return int(value) if column.type == "integer" else float(value)
