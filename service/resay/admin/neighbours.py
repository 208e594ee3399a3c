"""Finds the nearest of many earlier requests without comparing them all. No I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from resay.backends.store.journal import with_likenesses
from resay.protocol import checksums

_T = TypeVar("_T")

_RAREST = 16  # marks of a request by which its candidates are found
_HOLDERS = 6  # the latest requests that are remembered for each part


class _Neighbour(NamedTuple, Generic[_T]):
    parts: Mapping[str, str]
    of: _T


class Neighbours(Generic[_T]):
    def __init__(self) -> None:
        self._all: list[_Neighbour[_T]] = []
        self._holders: dict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=_HOLDERS))
        self._counts: Counter[Hashable] = Counter()

    def add(self, its_parts: Mapping[str, str], of: _T) -> None:
        for mark in _marks(its_parts := with_likenesses(its_parts)):
            self._holders[mark].append(len(self._all))
            self._counts[mark] += 1
        self._all.append(_Neighbour(its_parts, of))

    def nearest(self, asked: Mapping[str, str]) -> _T | None:
        """Of several that are as near, the latest."""
        asked = with_likenesses(asked)
        known = [mark for mark in _marks(asked) if mark in self._counts]
        rarest = sorted(known, key=self._counts.__getitem__)[:_RAREST]
        found = {index for mark in rarest for index in self._holders[mark]}
        candidates = [self._all[index] for index in sorted(found, reverse=True)]
        nearest = checksums.nearest(asked, candidates or self._all[-1:])
        return nearest.of if nearest else None


def _marks(its_parts: Mapping[str, str]) -> Iterator[Hashable]:
    """A conversation's later steps all hold its first turns, so a part also counts by length."""
    for part in its_parts.items():
        yield part
        yield part, len(its_parts)
