"""Ignore rules: what an operator has chosen to leave out of a namespace's keys. No I/O."""

import functools
import re
from typing import Any

import regex

from resay.core.errors import Code, Refused
from resay.core.jsontext import Json

_STEP = re.compile(r"\[\]|[^.\[\]]+")
# What replaces ignored text. It is a noncharacter, which Unicode reserves for internal use.
IN_PLACE = "\ufdd0"
# A program's header counts in the key but may be secret, so a message holds only this digest.
HEADER_DIGEST = re.compile(r"sha256:[0-9a-f]{32}")
_TIMEOUT_S = 1
# These name a thing, and are not text that a model reads. A date in `model` is its version.
_NOT_TEXT = re.compile(
    r"model|type|role|name|data|signature|encrypted_content|conversation|container"
    r"|(.*_)?(ids?|url)"
    r"|thoughtSignature|thought_signature|cachedContent|cached_content|fileUri|file_uri"
)


def without_ignored(
    body: Json, fields: tuple[str, ...], patterns: tuple[str, ...]
) -> tuple[Json, list[str]]:
    """A copy of a body as it is keyed, and the rules that changed it. Raises Refused."""
    applied = []
    for path in fields:
        if (kept := _without_field(body, _STEP.findall(path))) != body:
            body = kept
            applied.append(path)
    for pattern in patterns:
        try:
            kept = _masked(body, _compiled(pattern))
        except TimeoutError:
            why = f"The ignore_text pattern {pattern!r} is too slow on this request. Simplify it"
            raise Refused(Code.UNSUPPORTED, why) from None
        if kept != body:
            body = kept
            applied.append(pattern)
    return body, applied


def without_ignored_headers(headers: dict[str, str], fields: tuple[str, ...]) -> dict[str, str]:
    """A rule `headers.NAME` leaves out a header that is keyed by its digest."""
    return {
        name: value
        for name, value in headers.items()
        if not (HEADER_DIGEST.fullmatch(value) and f"headers.{name}" in fields)
    }


def values_at(value: Any, path: str) -> list[Any]:
    """What `ignore_fields` with this path would leave out."""
    found = [value]
    for step in _STEP.findall(path):
        if step == "[]":
            found = [item for each in found if type(each) is list for item in each]
        else:
            found = [each[step] for each in found if type(each) is dict and step in each]
    return found


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern)


def _without_field(value: Any, steps: list[str]) -> Any:
    step, *rest = steps
    if step == "[]":
        return [_without_field(item, rest) for item in value] if type(value) is list else value
    if type(value) is not dict or step not in value:
        return value
    if rest:
        return value | {step: _without_field(value[step], rest)}
    return {name: field for name, field in value.items() if name != step}


def _masked(value: Any, pattern: "regex.Pattern[str]") -> Any:
    if type(value) is str:
        return pattern.sub(IN_PLACE, value, timeout=_TIMEOUT_S)
    if type(value) is list:
        return [_masked(item, pattern) for item in value]
    if type(value) is not dict:
        return value
    return {
        name: field if _names_a_thing(name, field) else _masked(field, pattern)
        for name, field in value.items()
    }


def _names_a_thing(name: str, field: Any) -> bool:
    return type(field) is not dict and bool(_NOT_TEXT.fullmatch(name))
