"""A Python function as a tool: its schema, its arguments and its output. No I/O."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from resay.client.tools.code import describe_code
from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.settings.schema import MAX_TTL_S

Function = Callable[..., Any]

ID_PARAMETER = "tool_call_id"  # filled in by the Toolbox, and hidden from the model

_decode_plain = msgspec.json.Decoder(float_hook=jsontext.plain_number).decode


class ToolError(Exception):
    """Why a call has no output, in words for the model."""


@dataclass(frozen=True)
class Tool:
    """A registered function, with its schema and its options."""

    function: Function
    name: str
    description: str
    version: str | None  # without one, a description of its code serves as the version
    cache_s: float | None
    idempotent: bool
    arguments: type[Struct]
    defaults: Json  # those that JSON can hold
    wants_id: bool

    def schema(self) -> Json:
        """Made anew each time, so that a caller may change it."""
        (reference,), definitions = msgspec.json.schema_components([self.arguments])
        schema: Json = definitions.pop(reference["$ref"].rpartition("/")[2])
        del schema["title"]
        for name, default in self.defaults.items():
            schema["properties"][name] = {**schema["properties"][name], "default": default}
        return schema | ({"$defs": definitions} if definitions else {})

    def keywords(self, arguments: Any, tool_call_id: str) -> Json:
        """A model's arguments as the function's types, or ToolError."""
        fields = _as_object(arguments)
        try:
            given = msgspec.convert(fields, self.arguments, str_keys=True)
        except Exception as error:  # the user's code too: a `__post_init__` may raise anything
            raise ToolError(f"the arguments do not fit {self.name}: {error}") from None
        values = msgspec.structs.asdict(given)
        keywords = {name: value for name, value in values.items() if value is not UNSET}
        return keywords | ({ID_PARAMETER: tool_call_id} if self.wants_id else {})

    def fingerprint(self, arguments: Any) -> str:
        """A hash of the version and the arguments, with omitted defaults filled in."""
        version = describe_code(self.function) if self.version is None else self.version
        meant = (version, self.defaults | _as_object(arguments))
        return hashlib.sha256(canonical(meant)).hexdigest()


def describe(
    function: Function,
    *,
    name: str | None = None,
    description: str | None = None,
    version: str | None = None,
    cache_s: float | None = None,
    idempotent: bool = False,
) -> Tool:
    """Raises TypeError or ValueError, with the reason, for what cannot be a tool."""
    if not callable(function):
        raise TypeError(f"a tool must be a function, not {function!r}; give a name as name=")
    inner = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(inner, "__name__", "")
    if not name or name == "<lambda>":
        raise ValueError("this tool has no name of its own; give name=")
    check_cache_s(name, cache_s)
    parameters = _parameters(function, name)
    wants_id = parameters.pop(ID_PARAMETER, None) is not None
    if description is None:
        description = inspect.getdoc(inner) or ""
    tool = Tool(
        function,
        name,
        description,
        None if version is None else str(version),
        cache_s,
        idempotent or cache_s is not None,
        _struct(parameters),
        {key: each.default for key, each in parameters.items() if _is_json(each.default)},
        wants_id,
    )
    try:
        tool.schema()
    except TypeError as error:
        raise TypeError(f"the tool {name} has a type hint with no JSON schema: {error}") from None
    return tool


def check_cache_s(name: str, cache_s: float | None) -> None:
    if cache_s is not None and (isinstance(cache_s, bool) or not 0 < cache_s <= MAX_TTL_S):
        raise ValueError(f"cache_s of {name} is {cache_s}; use seconds above 0, up to {MAX_TTL_S}")


def _parameters(function: Function, name: str) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError as error:
        raise TypeError(f"a type hint of the tool {name} cannot be resolved: {error}") from None
    for each in parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"the tool {name} takes `{each}`, but a model passes arguments by name")
    # What a partial has bound is the program's: a model must neither see nor replace it.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return {key: each for key, each in parameters.items() if key not in bound}


def _struct(parameters: dict[str, inspect.Parameter]) -> type[Struct]:
    """The type of a tool's arguments. An omitted one stays UNSET, so that its default applies."""
    fields: list[Any] = [
        (name, Any if each.annotation is each.empty else each.annotation)
        + (() if each.default is each.empty else (UNSET,))
        for name, each in parameters.items()
    ]
    return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)


def _is_json(value: object) -> bool:
    try:
        jsontext.require_json(value)
    except TypeError:
        return False
    return True


def _as_object(arguments: Any) -> Json:
    if arguments is None or arguments == "":  # what some servers send for no arguments
        return {}
    if not isinstance(arguments, dict):
        raise ToolError("the arguments are not a JSON object")
    return jsontext.as_object(_decode_plain(jsontext.encode(arguments)))


def canonical(value: Any) -> bytes:
    """JSON in which field order, and `1` against `1.0`, make no difference."""
    return jsontext.encode_sorted(_decode_plain(jsontext.encode(value)))


def as_content(output: object) -> str:
    """A function's return value as the model reads it: text as it is, and the rest as JSON."""
    if isinstance(output, str):
        return output.encode(errors="replace").decode()
    try:
        return jsontext.encode(output).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise ToolError(f"the tool ran, but what it returned is not JSON: {error}") from None
