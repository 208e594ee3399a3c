"""Splits a list of inputs to embed, and converts the vectors that come back.

Format 1: a letter, and then the numbers. After `f` they are little-endian floats of 32 bits, and
after `d` of 64, for decimals that 32 bits would change. After `j` the embedding is JSON, as the
provider wrote it. A capital letter says that the provider gave floats in place of base64.
"""

import base64
import itertools
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw

from resay.core import jsontext
from resay.core.errors import Code, Refused
from resay.core.jsontext import Json

_WIDTHS = {"f": 4, "d": 8}


class Part(NamedTuple):
    """One input's part of an answer."""

    value: bytes
    rest: Json  # all else that the answer says, with this input's share of the usage


class Splitter(ABC):
    """Takes an API's list of inputs apart, so that each is cached by itself."""

    @abstractmethod
    def split(self, canonical: Json) -> tuple[Json, list[Any]] | None:
        """The fields that count for every input, and the inputs. None if it must stay whole."""

    @abstractmethod
    def only(self, body: Json, positions: Sequence[int]) -> Json:
        """A request for some of its inputs."""

    @abstractmethod
    def weights(self, body: Json) -> list[int]:
        """Each input's weight, by which the cost of a call is divided among them."""

    @abstractmethod
    def take_apart(self, body: Json, answer: Json) -> list[Part] | None:
        """One part for each input, or None if the answer does not have that."""

    @abstractmethod
    def size_of(self, parameters: Json, value: bytes) -> int:
        """A size on which all parts of one answer must agree, or 0 if this vector is unusable."""

    @abstractmethod
    def join(
        self, parameters: Json, parts: Sequence[Part], charged: Sequence[Part], most_bytes: int
    ) -> bytes:
        """An answer as JSON, with the usage of the `charged` parts. Raises Refused."""


def shared_out(figures: Json, weights: Sequence[int]) -> list[Json]:
    """Divide every number in `figures` by weight. The shares of an integer add up exactly."""
    total, ends = sum(weights), itertools.accumulate(weights, initial=0)

    def share(value: Any, start: int, end: int) -> Any:
        if type(value) is int:
            return value * end // total - value * start // total
        if type(value) is dict:
            return {name: share(each, start, end) for name, each in value.items()}
        return value * (end - start) / total if type(value) is float else value

    return [share(figures, start, end) for start, end in itertools.pairwise(ends)]


def added_up(shares: Sequence[Any], blank: Any) -> Any:
    """The inverse of `shared_out`. `blank` gives the shape, and the values that are no numbers."""
    if type(blank) is dict:
        fields = [each for each in shares if type(each) is dict]
        return {name: added_up([m.get(name) for m in fields], one) for name, one in blank.items()}
    if type(blank) not in (int, float):
        return blank
    return round(sum(each for each in shares if type(each) in (int, float)), 15)


def pack(embedding: Any, *, asked_base64: bool) -> bytes:
    with suppress(ValueError):
        if type(embedding) is str and asked_base64:
            raw = base64.b64decode(embedding, validate=True)
            if len(raw) % 4 == 0:
                return b"f" + raw
    if type(embedding) is list and float in set(map(type, embedding)):
        for kind in _WIDTHS:
            with suppress(struct.error, OverflowError):
                raw = struct.pack(f"<{len(embedding)}{kind}", *embedding)
                if _numbers(kind, raw) == tuple(embedding):
                    return (kind.upper() if asked_base64 else kind).encode() + raw
    return b"j" + jsontext.encode(embedding)


def usable_size(packed: bytes, *, of_floats: bool) -> int:
    """How many dimensions it has, or 0 if it is all zeros or has something that is no number.

    Unless it is known to be `of_floats`, what looks like NaN may be a narrower kind of number.
    """
    kind, raw = packed[:1].decode().lower(), packed[1:]
    if kind in _WIDTHS:
        numbers = memoryview(raw).cast("f" if kind == "f" else "d")
        finite = not of_floats or math.isfinite(sum(numbers))
        return len(numbers) if finite and any(numbers) else 0
    given = jsontext.decode(raw)
    if type(given) is str:  # base64 of numbers whose width is not known
        return len(given) if given.strip("A=") else 0
    usable = type(given) is list and any(given) and None not in given
    return len(given) if usable else 0


def ignored_base64(packed: bytes) -> bool:
    return packed[:1].isupper()


def json_of_each(parts: Sequence[Part], *, as_base64: bool, most_bytes: int) -> list[Raw]:
    """The JSON of each part's vector. Raises Refused if together they are over `most_bytes`."""
    written = {value: _as_json(value, as_base64=as_base64) for value in {p.value for p in parts}}
    if sum(len(written[part.value]) for part in parts) > most_bytes:
        why = f"The embeddings are over {most_bytes:,} bytes (max_result_bytes). Send fewer"
        raise Refused(Code.RESULT_TOO_LARGE, why)
    return [Raw(written[part.value]) for part in parts]


def _as_json(packed: bytes, *, as_base64: bool) -> bytes:
    kind, raw = packed[:1].decode().lower(), packed[1:]
    if kind not in _WIDTHS:
        return raw
    if not as_base64:
        return jsontext.encode(_numbers(kind, raw))
    if kind == "d":
        raw = struct.pack(f"<{len(raw) // 8}f", *_numbers(kind, raw))
    return jsontext.encode(raw)  # msgspec writes bytes as base64


def _numbers(kind: str, raw: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(raw) // _WIDTHS[kind]}{kind}", raw)
