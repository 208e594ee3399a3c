"""Ignore rules: what an operator has chosen to leave out of a namespace's keys. No I/O."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import regex

from resay.errors import Code, ConfigError, Refused
from resay.jsontext import Json

_FIELD = re.compile(r"[^.\[\]\s]+(\[\])*(\.[^.\[\]\s]+(\[\])*)*(?<!\])")
_STEP = re.compile(r"\[\]|[^.\[\]]+")
_NEVER_IGNORED = ("model", "messages", "input", "contents", "prompt", "documents")
IN_PLACE = "\ufdd0"  # a noncharacter, which Unicode keeps for such use
_TIMEOUT_S = 1
# These name a thing, and are not text that a model reads. A date in `model` is its version.
_NOT_TEXT = re.compile(
    r"model|type|role|name|data|signature|encrypted_content|conversation|container"
    r"|(.*_)?(ids?|url)"
    r"|thoughtSignature|thought_signature|cachedContent|cached_content|fileUri|file_uri"
)


def check_rules(where: str, fields: Iterable[str], patterns: Iterable[str]) -> None:
    """Raises ConfigError. `where` is what comes before `ignore_fields` in its message."""
    for path in fields:
        check_field(f"{where}ignore_fields", path)
    for pattern in patterns:
        check_pattern(f"{where}ignore_text", pattern)


def check_field(label: str, path: str) -> None:
    if not _FIELD.fullmatch(path):
        raise ConfigError(f"{label} has {path!r}; write a path such as metadata.id or input[].id")
    if path in _NEVER_IGNORED:
        raise ConfigError(f"{label} has {path!r}, without which any answer would fit; leave it out")


def check_pattern(label: str, pattern: str) -> None:
    try:
        matches_nothing = _compiled(pattern).fullmatch("")
    except (regex.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{label} has {pattern!r}, which is no pattern: {error}") from None
    if matches_nothing:
        raise ConfigError(f"{label} has {pattern!r}, which matches empty text; use + in place of *")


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
    return {name: member for name, member in value.items() if name != step}


def _masked(value: Any, pattern: "regex.Pattern[str]") -> Any:
    if type(value) is str:
        return pattern.sub(IN_PLACE, value, timeout=_TIMEOUT_S)
    if type(value) is list:
        return [_masked(item, pattern) for item in value]
    if type(value) is not dict:
        return value
    return {
        name: member if _names_a_thing(name, member) else _masked(member, pattern)
        for name, member in value.items()
    }


def _names_a_thing(name: str, member: Any) -> bool:
    return type(member) is not dict and bool(_NOT_TEXT.fullmatch(name))
