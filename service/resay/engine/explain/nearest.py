"""Chooses the earlier request that a miss is compared with. No I/O."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from resay.backends.store.journal import with_likenesses
from resay.backends.store.records import Digest
from resay.engine.explain.differences import PartChange, changed_parts

_T = TypeVar("_T")

_RAREST = 16  # features of a request by which its candidates are found
_HOLDERS = 6  # the latest requests that are remembered for each part


def nearest(asked: Mapping[str, object], earlier: Sequence[Mapping[str, object]]) -> int | None:
    """The index of the one with the fewest changes, and among those with the rarest shared parts.

    In an eval, the same question under the old system prompt then beats another question under
    the new one.
    """
    shared = [asked.items() & each.items() for each in earlier]
    holders = Counter(part for parts in shared for part in parts)

    def distance(index: int) -> tuple[int, float]:
        rarity = math.fsum(1 / holders[part] for part in shared[index])
        return len(asked.keys() | earlier[index].keys()) - len(shared[index]), -rarity

    return min(range(len(earlier)), key=distance, default=None)


def nearest_entry(
    asked: Mapping[str, int], recent: Sequence[Digest]
) -> tuple[Digest, list[PartChange]] | None:
    """Among the digests of stored answers, for a request that the journal does not have."""
    if (index := nearest(asked, [each.parts for each in recent])) is None:
        return None
    return recent[index], changed_parts(recent[index].parts, asked)


class _Neighbour(NamedTuple, Generic[_T]):
    """An earlier request, with its parts."""

    parts: Mapping[str, str]
    of: _T


class Neighbours(Generic[_T]):
    """Finds the nearest of many earlier requests, without comparing them all."""

    def __init__(self) -> None:
        self._all: list[_Neighbour[_T]] = []
        self._holders: dict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=_HOLDERS))
        self._counts: Counter[Hashable] = Counter()

    def add(self, its_parts: Mapping[str, str], of: _T) -> None:
        for feature in _features(its_parts := with_likenesses(its_parts)):
            self._holders[feature].append(len(self._all))
            self._counts[feature] += 1
        self._all.append(_Neighbour(its_parts, of))

    def nearest(self, asked: Mapping[str, str]) -> _T | None:
        """Of several that are as near, the latest."""
        asked = with_likenesses(asked)
        known = [feature for feature in _features(asked) if feature in self._counts]
        rarest = sorted(known, key=self._counts.__getitem__)[:_RAREST]
        found = {index for feature in rarest for index in self._holders[feature]}
        candidates = [self._all[index] for index in sorted(found, reverse=True)]
        candidates = candidates or self._all[-1:]
        index = nearest(asked, [each.parts for each in candidates])
        return None if index is None else candidates[index].of


def _features(its_parts: Mapping[str, str]) -> Iterator[Hashable]:
    """A conversation's later steps all hold its first turns, so a part also counts by length."""
    for part in its_parts.items():
        yield part
        yield part, len(its_parts)
