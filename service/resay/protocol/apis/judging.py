"""Whether an answer is fit to store, by the rules that all APIs share.

An application that gets a bad answer asks again, and must not then be given the same one.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from resay.core import jsontext
from resay.core.jsontext import Json, as_object
from resay.protocol.apis.base import Call

_FENCE = re.compile(r"```[\w-]*\s(.*)```", re.S)

_STEPS = 10_000
_STEPS_PER_BYTE = 10
_PATTERN_S = 0.05
# Python's own regular expressions would match these, with no timeout.
_UNBOUNDED = (b'"patternProperties"', b'"unevaluatedProperties"', b'"unevaluatedItems"')


class Expected(NamedTuple):
    """What a request asks of a tool's arguments, or of structured output."""

    schema: Json
    strict: bool

    @classmethod
    def of(cls, definition: Json, field: str) -> "Expected":
        return cls(as_object(definition.get(field)), definition.get("strict") is True)

    def is_met_by(self, value: Any) -> bool:
        return not self.strict or fits(value, self.schema)


def why_uncacheable(
    texts: Sequence[str],
    calls: Sequence[Call],
    tools: Mapping[str, Expected] | None,
    output: Expected | None,
    *,
    cut: bool,
) -> str | None:
    """Why an answer with these texts and tool calls must not be stored, or None if it may be.

    `tools` is None if the request does not list them, and `output` if it asks for plain text. `cut`
    says that the answer reached its token limit.
    """
    for call in calls:
        if reason := _judge_call(call, tools):
            return reason
    if cut and (calls or output):
        return "truncated"
    if calls:
        return None
    if not any(text.strip() for text in texts):
        return "empty"
    return _judge_json(texts, output) if output else None


def _judge_call(call: Call, tools: Mapping[str, Expected] | None) -> str | None:
    expected = (tools or {}).get(call.name, Expected({}, strict=False))
    # Many servers write no arguments at all for a tool that needs none.
    none_needed = call.arguments in ("", None) and not expected.schema.get("required")
    if not (call.well_formed or none_needed):
        return "bad_arguments"
    if tools is not None and call.name not in tools:
        return "unknown_tool"
    return None if none_needed or expected.is_met_by(call.arguments) else "bad_arguments"


def json_in(text: str) -> Any:
    """Decode JSON that may be in a Markdown fence. Raises one of `jsontext.UNREADABLE`."""
    fenced = _FENCE.fullmatch(text.strip())
    return jsontext.decode(fenced[1] if fenced else text)


def _judge_json(texts: Sequence[str], output: Expected) -> str | None:
    """Check structured output, in the whole text or else in its last piece.

    A model that uses the provider's tools may remark on its work before its last piece of text.
    """
    for text in dict.fromkeys(("".join(texts).strip(), texts[-1].strip())):
        try:
            value = json_in(text)
        except jsontext.UNREADABLE:
            continue
        return None if output.is_met_by(value) else "schema_mismatch"
    # Some servers report a cut answer as complete.
    return "truncated" if text.startswith("{") else "bad_json"


class _TooCostly(Exception):
    """Stops a validation, since references or patterns can make it take exponential time."""


def fits(value: Any, schema: Json) -> bool:
    """Whether a value fits a schema. If the schema cannot be applied, every value fits."""
    # Imported here, since they take a tenth of a second that only a worker needs to spend.
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    written = jsontext.encode(schema)
    if any(keyword in written for keyword in _UNBOUNDED):
        return True
    steps = iter(range(_STEPS + _STEPS_PER_BYTE * len(jsontext.encode(value))))
    checks = {**Draft202012Validator.VALIDATORS, "pattern": _pattern, "uniqueItems": _unique}
    counted = {name: functools.partial(_counted, steps, check) for name, check in checks.items()}
    validator = validators.extend(Draft202012Validator, counted)  # type: ignore[no-untyped-call]
    try:
        # An empty registry, so that a `$ref` to a URL is never fetched.
        return bool(validator(_without_dialect(schema), registry=Registry()).is_valid(value))
    except Exception:  # jsonschema raises whatever a malformed schema leads it into
        return True


def _without_dialect(schema: Any) -> Any:
    """Remove `$schema`, which would make jsonschema switch to a validator with no step limit."""
    if type(schema) is list:
        return [_without_dialect(each) for each in schema]
    if type(schema) is not dict:
        return schema
    return {
        name: _without_dialect(field)
        for name, field in schema.items()
        if name != "$schema" or type(field) is not str
    }


def _counted(steps: Iterator[int], check: Callable[..., Any], *arguments: Any) -> Any:
    if next(steps, None) is None:
        raise _TooCostly
    return check(*arguments)


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Json) -> Iterator[Exception]:
    import regex

    if type(value) is str and not regex.search(pattern, value, timeout=_PATTERN_S):
        yield _mismatch()


def _unique(_validator: Any, wanted: bool, value: Any, _schema: Json) -> Iterator[Exception]:
    """Check `uniqueItems` in linear time. jsonschema's own check compares every pair."""
    if wanted and type(value) is list and len(set(map(jsontext.encode_sorted, value))) < len(value):
        yield _mismatch()


def _mismatch() -> Exception:
    from jsonschema import ValidationError

    error: Exception = ValidationError("")
    return error
