"""Checks a value against a caller's JSON Schema, with no network and in bounded time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json

_STEPS = 10_000
_STEPS_PER_BYTE = 10
_PATTERN_S = 0.05
# Python's own regular expressions would match these, with no timeout.
_UNBOUNDED = (b'"patternProperties"', b'"unevaluatedProperties"', b'"unevaluatedItems"')


class _TooCostly(Exception):
    """References or patterns can make a small schema take exponential time."""


def fits(value: Any, schema: Json) -> bool:
    """A schema that cannot be applied is no evidence against the value, which then fits."""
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
    """`$schema` would have jsonschema go on with a validator that lacks these bounds."""
    if type(schema) is list:
        return [_without_dialect(each) for each in schema]
    if type(schema) is not dict:
        return schema
    return {
        name: _without_dialect(member)
        for name, member in schema.items()
        if name != "$schema" or type(member) is not str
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
    """jsonschema's own compares every pair of objects."""
    if wanted and type(value) is list and len(set(map(jsontext.encode_sorted, value))) < len(value):
        yield _mismatch()


def _mismatch() -> Exception:
    from jsonschema import ValidationError

    error: Exception = ValidationError("")
    return error
