"""JSON as resay reads and writes it: strict with callers, forgiving with providers."""

import codecs
import gc
import json
import math
import re
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]

MAX_DEPTH = 200
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

encode = msgspec.json.Encoder().encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode
decode = msgspec.json.Decoder().decode

# msgspec reports bad bytes and deep nesting with errors that are not its own.
UNREADABLE = (msgspec.DecodeError, RecursionError, ValueError)

_HALF_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]..", re.IGNORECASE
)


def plain_number(text: str) -> int | float:
    """Read a JSON float so that `1.0` and `1` are one value."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is out of range")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def without_bom(raw: bytes) -> bytes:
    return raw.removeprefix(codecs.BOM_UTF8)


def too_deep(value: object) -> bool:
    # get_referents steps down one whole level in C. A walk in Python costs more than the decode.
    level = [value]
    for _ in range(MAX_DEPTH + 1):  # noqa: SIM110
        if not (level := gc.get_referents(*level)):
            return False
    return True


def why_unreadable(error: Exception, raw: bytes) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, msgspec.ValidationError):
        return str(error)[:300]
    try:
        raw.decode()
    except UnicodeError:
        return "it is not UTF-8"
    if not raw.strip():
        return "it is empty"
    if _HALF_SURROGATE.search(raw):
        return "a string holds half of a surrogate pair (text cut inside an emoji?)"
    return f"it is not JSON ({error})"


def decode_reply(raw: bytes) -> Json | None:
    """Read a provider's JSON object, or give None.

    The answer is paid for, so `-Infinity` becomes null and half a character becomes `?`.
    """
    try:
        value = decode(raw)
    except UNREADABLE:
        try:
            loose = json.loads(raw.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
            value = decode(json.dumps(loose, ensure_ascii=False).encode("utf-8", "replace"))
        except UNREADABLE:
            return None
    return checked_object(value)


def checked_object(value: object) -> Json | None:
    return value if type(value) is dict and not too_deep(value) else None


def require_json(value: object, path: str = "body") -> None:
    """Raise TypeError for what JSON cannot hold. msgspec would turn much of it into text."""
    if isinstance(value, dict):
        for name, field in value.items():
            if not isinstance(name, str):
                raise TypeError(f"{path} has the field name {name!r}, which is not a string")
            if type(field) is not str:
                require_json(field, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for index, field in enumerate(value):
            require_json(field, f"{path}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise TypeError(f"{path} is {value}, which JSON cannot hold")
    elif value is not None and not isinstance(value, str | int | float):
        raise TypeError(f"{path} is a {type(value).__name__}, which is not JSON")


def as_object(value: object) -> Json:
    """The value if it is an object, else an empty one. Bodies come in any shape."""
    return value if type(value) is dict else {}


def objects(value: object) -> list[Json]:
    """The objects in a value that should be a list of them."""
    return [each for each in value if type(each) is dict] if type(value) is list else []


def as_text(value: object) -> str:
    return value if type(value) is str else ""


def as_count(value: object) -> int:
    return value if type(value) is int and 0 <= value < 2**53 else 0
