"""Chooses the earlier request that a miss is compared with. No I/O."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from resay.backends.store.journal import SAMPLE, likeness_in
from resay.backends.store.records import Digest
from resay.core import jsontext
from resay.engine.explain.differences import PartChange, changed_parts

_RAREST = 16  # features of a request by which its candidates are found
_HOLDERS = 6  # the latest requests that are candidates for each feature
_FIRST_TURNS, _LAST_TURNS = 4, 8


def _nearest(asked: Mapping[str, object], earlier: Sequence[Mapping[str, object]]) -> list[int]:
    """The indexes of those with the fewest changes, and among them with the rarest shared parts.

    In an eval, the same question under the old system prompt then beats another question under
    the new one.
    """
    shared = [asked.items() & each.items() for each in earlier]
    holders = Counter(part for parts in shared for part in parts)
    distances = [
        (len(asked.keys() | each.keys()) - len(same), -math.fsum(1 / holders[p] for p in same))
        for each, same in zip(earlier, shared, strict=True)
    ]
    least = min(distances, default=None)
    return [index for index, distance in enumerate(distances) if distance == least]


def nearest_entry(
    asked: Mapping[str, int], recent: Sequence[Digest]
) -> tuple[Digest, list[PartChange]] | None:
    """The nearest stored answer by its digest, for a request that the journal does not have."""
    if not (found := _nearest(asked, [each.parts for each in recent])):
        return None
    return recent[found[0]], changed_parts(recent[found[0]].parts, asked)


class Neighbours:
    """Finds the nearest of many earlier requests, without comparing them all.

    A request is known by the order in which it was added, from 0.
    """

    def __init__(self) -> None:
        self._sketches: list[dict[str, str]] = []
        self._holders: dict[int, list[int]] = defaultdict(list)  # by the hash of a feature

    def add(self, parts: Mapping[str, str]) -> None:
        for feature in _features(_with_likenesses(sketch := _sketch(parts))):
            self._holders[feature].append(len(self._sketches))
        self._sketches.append(sketch)

    def nearest(self, parts: Mapping[str, str], also: Iterable[int] = ()) -> list[int]:
        """The indexes of the nearest requests, the latest first. `also` adds candidates."""
        asked = _with_likenesses(_sketch(parts))
        known = [self._holders[each] for each in _features(asked) if each in self._holders]
        found = {index for each in sorted(known, key=len)[:_RAREST] for index in each[-_HOLDERS:]}
        candidates = sorted(found.union(also) or range(len(self._sketches))[-1:], reverse=True)
        sketches = [_with_likenesses(self._sketches[index]) for index in candidates]
        return [candidates[index] for index in _nearest(asked, sketches)]


def most_alike(asked: object, others: Sequence[object]) -> int:
    """The index of the value that shares the most words with `asked`. The first wins a tie."""
    words = _words(asked)
    shares = [len(words & each) / (len(words | each) or 1) for each in map(_words, others)]
    return shares.index(max(shares))


def _words(value: object) -> set[bytes]:
    return set(jsontext.encode(value).replace(b"\\n", b" ").replace(b'"', b" ").split())


def _sketch(parts: Mapping[str, str]) -> dict[str, str]:
    """The parts without the middle of a long history, which would take quadratic memory."""
    middle = set([part for part in parts if part.endswith("]")][_FIRST_TURNS:-_LAST_TURNS])
    return {sys.intern(part): name for part, name in parts.items() if part not in middle}


def _with_likenesses(parts: Mapping[str, str]) -> dict[str, str]:
    """Add each part's likeness, so that one that differs only in a date still counts as near."""
    alike = {f"~{part}": likeness_in(name) for part, name in parts.items() if part != SAMPLE}
    return {**parts, **alike}


def _features(parts: Mapping[str, str]) -> Iterator[int]:
    """The hashes by which a request is indexed: each part alone, and with the number of parts.

    The number tells apart the steps of one conversation, which all hold its first turns.
    """
    for part in parts.items():
        yield hash(part)
        yield hash((part, len(parts)))
