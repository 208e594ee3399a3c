"""For an API in which each input of a list has its own answer, whatever the other inputs are."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from resay.core.jsontext import Json


class Part(NamedTuple):
    """One input's part of an answer."""

    value: bytes
    rest: Json  # all else that the answer says, with this input's share of the usage


class Splitter(ABC):
    @abstractmethod
    def split(self, canonical: Json) -> tuple[Json, list[Any]] | None:
        """The members that count for every input, and the inputs. None if it must stay whole."""

    @abstractmethod
    def only(self, body: Json, positions: Sequence[int]) -> Json:
        """A request for some of its inputs."""

    @abstractmethod
    def weights(self, body: Json) -> list[int]:
        """By which the cost of a call is shared out among its inputs."""

    @abstractmethod
    def take_apart(self, body: Json, answer: Json) -> list[Part] | None:
        """One part for each input, or None if the answer does not have that."""

    @abstractmethod
    def size_of(self, parameters: Json, value: bytes) -> int:
        """What all parts of one answer must have in common. It is 0 for one that is of no use."""

    @abstractmethod
    def join(
        self, parameters: Json, parts: Sequence[Part], charged: Sequence[Part], most_bytes: int
    ) -> bytes:
        """An answer as JSON, with the usage of the `charged` parts. Raises Refused."""


def shared_out(figures: Json, weights: Sequence[int]) -> list[Json]:
    """Each gets its share of every number. The shares of a whole number add up to it exactly."""
    total, ends = sum(weights), itertools.accumulate(weights, initial=0)

    def share(value: Any, start: int, end: int) -> Any:
        if type(value) is int:
            return value * end // total - value * start // total
        if type(value) is dict:
            return {name: share(each, start, end) for name, each in value.items()}
        return value * (end - start) / total if type(value) is float else value

    return [share(figures, start, end) for start, end in itertools.pairwise(ends)]


def added_up(shares: Sequence[Any], blank: Any) -> Any:
    """The inverse of `shared_out`. `blank` has the shape, and what is not a number."""
    if type(blank) is dict:
        members = [each for each in shares if type(each) is dict]
        return {name: added_up([m.get(name) for m in members], one) for name, one in blank.items()}
    if type(blank) not in (int, float):
        return blank
    return round(sum(each for each in shares if type(each) in (int, float)), 15)
