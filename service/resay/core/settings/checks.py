"""Turns what a user wrote into a struct, or into an error that names the setting at fault."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import regex
from msgspec import Struct

from resay.core.errors import ConfigError
from resay.core.jsontext import Json

REDIS_SCHEMES = (
    *("redis", "redis+cluster", "redis+sentinel"),
    *("rediss", "rediss+cluster", "rediss+sentinel"),
    "unix",
)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_FIELD = re.compile(r"[^.\[\]\s]+(\[\])*(\.[^.\[\]\s]+(\[\])*)*(?<!\])")
_NEVER_IGNORED = ("model", "messages", "input", "contents", "prompt", "documents")
_MAY_BE_SECRET = ("_url", "_env", "headers", "query")

_S = TypeVar("_S", bound=Struct)


def as_table(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table: write [{where}] above its settings")
    return value


def build_each(kind: type[_S], tables: object, where: str) -> dict[str, _S]:
    return {
        name: build(kind, as_table(table, f"{where}.{name}"), f"{where}.{name}.", {})
        for name, table in as_table(tables, where).items()
    }


def build_list(kind: type[_S], tables: object, where: str) -> tuple[_S, ...]:
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise ConfigError(f"{where} must be a list of tables: write [[{where}]] above each")
    return tuple(build(kind, each, f"{where}[{n}].", {}) for n, each in enumerate(tables))


def build(kind: type[_S], values: Json, where: str, labels: dict[str, str]) -> _S:
    """Convert one setting at a time, so that an error can name it as the user wrote it."""
    fields = {each.name: each for each in msgspec.structs.fields(kind)}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name not in fields:
            near = difflib.get_close_matches(name, fields, 1)
            way_out = f"did you mean {near[0]}?" if near else f"use one of {', '.join(fields)}"
            raise ConfigError(f"{where}{name} is not a setting; {way_out}")
        try:
            checked[name] = msgspec.convert(value, fields[name].type, strict=name not in labels)
        except msgspec.ValidationError:
            shown = "not text" if name.endswith(_MAY_BE_SECRET) else repr(value)
            wanted = _describe(msgspec.inspect.type_info(fields[name].type))
            raise ConfigError(
                f"{labels.get(name, where + name)} is {shown}; use {wanted}"
            ) from None
    for name, each in fields.items():
        if each.required and name not in checked:
            raise ConfigError(f"{where}{name} is missing; add it")
    return kind(**checked)


def _describe(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.UnionType(types=types):
            return _describe(types[0])
        case msgspec.inspect.LiteralType(values=values):
            return "one of " + ", ".join(map(str, values))
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            noun = "a whole number" if isinstance(kind, msgspec.inspect.IntType) else "a number"
            low = f"from {kind.ge}" if kind.gt is None else f"above {kind.gt}"
            return f"{noun} {low}" + (f" up to {kind.le}" if kind.le else "")
        case msgspec.inspect.BoolType():
            return "true or false"
        case msgspec.inspect.DictType():
            return 'a table of text, such as { name = "value" }'
        case msgspec.inspect.VarTupleType():
            return 'a list of names, such as ["a", "b"]'
    return "text in quotes"


def check_name(label: str, name: str) -> None:
    if not _PLAIN_NAME.fullmatch(name) or name.partition(".")[0] == "amq":
        raise ConfigError(f"{label} is {name!r}; use up to 64 letters, digits, '_', '.' or '-'")


def check_patterns(label: str, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if not pattern or pattern != pattern.strip() or re.search(r"[,;|]|\*\s", pattern):
            way_out = 'give each pattern its own quotes, as in ["llama*", "qwen*"]'
            raise ConfigError(f"{label} has {pattern!r}, which no model would match; {way_out}")


def check_url(label: str, url: str, schemes: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
        hosts = [urlsplit(f"//{each}") for each in parts.netloc.rpartition("@")[2].split(",")]
        named = all(host.hostname and host.port != 0 for host in hosts)
        valid = parts.scheme in schemes and (named or parts.scheme == "unix")
    except ValueError:
        valid = False
    if not valid:  # the value is not shown: it may hold a password
        raise ConfigError(
            f"{label} is not a valid URL; write it as {schemes[0]}://host:port, with any password "
            f"percent-encoded (schemes: {', '.join(schemes)})"
        )


def check_bucket_url(label: str, url: str) -> None:
    path = r"(/(?!\.\.?(/|$))[^/?#\x00-\x1f]+)"
    if not re.fullmatch(rf"(s3|gs|az)://[\w.-]+{path}*/?(\?.*)?|file://{path}+/?", url):
        forms = "s3://bucket/path, gs://bucket/path, az://container/path or file:///whole/path"
        raise ConfigError(f"{label} is not a valid URL; write it as {forms}")


def shown_url(url: str) -> str:
    """A URL without its credentials and options, for logs and errors."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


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
        matches_nothing = regex.compile(pattern).fullmatch("")
    except (regex.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{label} has {pattern!r}, which is no pattern: {error}") from None
    if matches_nothing:
        raise ConfigError(f"{label} has {pattern!r}, which matches empty text; use + in place of *")
