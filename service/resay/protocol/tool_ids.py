"""Tool call ids that never collide, and how they are restored. See docs/explanation/ids.md."""

import base64
import binascii
import hashlib
import re
from collections import deque
from urllib.parse import quote

from msgspec import Struct

from resay.core import jsontext
from resay.core.jsontext import Json

MAX_PATH_BYTES = 255  # an id may become an AMQP correlation id

_SAFE = re.compile(r"[A-Za-z0-9_-]+")
_PATH = re.compile(r"[\w.~%-]+/[\w.~%-]+/attempt-[1-9][0-9]*/[\w.~%-]+/[0-9]+", re.ASCII)
TAGGED_HEAD = r"r[ctpxn]-[A-Za-z0-9]{13}"
# It starts at the hyphen, which is far rarer in a text than the letter r.
TAG_IN_TEXT = re.compile(rb"-(?<=r[ctpxn]-)([A-Za-z0-9]{13})")
_TAGGED = re.compile(TAGGED_HEAD + r"[A-Za-z0-9_-]*")
# Frameworks tell a response and each kind of item by the start of its id, so the tag follows that.
_KIND = re.compile(r"(?:[a-z]+_)?")
_RENEWED = re.compile(r"([a-z]+_|)ri-(?:[0-9]{1,9}-)?([A-Za-z0-9]{13})(.*)", re.S)
HEAD = 16  # where the provider's part starts: after a marker of 3 and a tag of 13

# The marker's letter says how to read the rest. `x` is base64, and `n` is no id at all.
_PREFIXES = {"c": "call_", "t": "toolu_", "p": ""}


class Origin(Struct, frozen=True):
    """What makes the ids of one result differ from those of every other."""

    namespace: str
    request_id: str
    answer_id: str


def tagged_id(origin: Origin, choice: int, index: int, provider_id: str) -> str:
    # Derived, not random: a redelivery must publish the same ids.
    place = (origin.namespace, origin.request_id, origin.answer_id, choice, index)
    digest = hashlib.sha256(jsontext.encode(place)).digest()
    marker, rest = _pack(provider_id)
    return f"r{marker}-{base62(digest)}{rest}"


def base62(digest: bytes) -> str:
    """Thirteen digits, which hold 77 bits.

    Dropping `+` and `/` from base64 leaves uniformly distributed base-62 digits.
    """
    return binascii.b2a_base64(digest).translate(None, b"+/")[:13].decode()


def looks_random(tag: str) -> bool:
    """Whether a text is likely to be a tag. The `20261230T1200` of a release candidate is not.

    One tag in about 600 fails this. Where a text quotes it without its call, that costs a miss.
    """
    return tag != tag.lower() and tag != tag.upper()


def _pack(provider_id: str) -> tuple[str, str]:
    if not provider_id:
        return "n", ""
    if _SAFE.fullmatch(provider_id):
        for marker, prefix in _PREFIXES.items():
            if provider_id.startswith(prefix):
                return marker, provider_id[len(prefix) :]
    return "x", base64.urlsafe_b64encode(provider_id.encode()).decode().rstrip("=")


def renewed_id(origin: Origin, given: str, repeat: int = 0) -> str:
    """A hit's own id for a response or an item. `repeat` counts earlier items with that id."""
    place = (origin.namespace, origin.request_id, origin.answer_id)
    tag = base62(hashlib.sha256(jsontext.encode(place)).digest())
    return _KIND.sub(rf"\g<0>ri-{f'{repeat}-' if repeat else ''}{tag}", given, count=1)


def original_id(given: str) -> tuple[str, str]:
    """The provider's id inside one that may have been renewed, and the hit's tag if it was."""
    found = _RENEWED.fullmatch(given) if "ri-" in given else None
    return (found[1] + found[3], found[2]) if found else (given, "")


def path_id(run: str, turn: str, attempt: int, tool: str, index: int) -> str | None:
    """The readable id of a call, or None if it cannot have one."""
    if not tool:
        return None
    segments = (run, turn, f"attempt-{attempt}", tool, str(index))
    path = "/".join(quote(segment, safe="") for segment in segments)
    return path if len(path) <= MAX_PATH_BYTES else None


def provider_id(given: str) -> str | None:
    """The provider's id inside one of ours: "" if it gave none, None if the id is not ours."""
    if not _TAGGED.fullmatch(given):
        return "" if "/" in given and _PATH.fullmatch(given) else None
    marker, rest = given[1], given[HEAD:]
    if marker in _PREFIXES:
        return _PREFIXES[marker] + rest
    if marker == "n":
        return None if rest else ""
    try:
        return base64.urlsafe_b64decode(rest + "==").decode()
    except ValueError:
        return None


# A result's place among its batch: held calls by id, then the request's own by position.
Rank = tuple[int, str]


class IdRewriter:
    """Rewrites the ids in one request's history, which an API's module walks in order.

    Each id becomes the one that the provider is sent, or, if `numbered`, its call's position.
    """

    def __init__(self, form: re.Pattern[str] | None, *, numbered: bool) -> None:
        """An id of ours is restored only to one that has the `form` that the provider accepts."""
        self.numbered = numbered
        self.restored: dict[str, str] = {}  # each id of ours, and the one that the provider is sent
        self._form = form
        self.sent: list[str] = []  # by position, the id that the provider is sent
        self.held: list[str] = []  # ids of results whose calls are not in the request
        self._used: set[str] = set()
        self._ours: set[str] = set()
        self._open: dict[str, int] = {}  # an id as given, and the next call that it answers
        self._repeats: dict[str, deque[int]] = {}  # the calls after that, in the same batch
        self._batch = 0  # the position of the latest batch's first call
        self._latest_stand_in = 0

    @property
    def ambiguous(self) -> bool:
        """Whether two results, whose calls the provider holds, have the same id."""
        return len(self.held) > 1 and len(set(self.held)) < len(self.held)

    def start_batch(self) -> None:
        self._batch = len(self.sent)

    def call(self, holder: Json, field: str, *, optional: bool = False) -> None:
        """Where ids are `optional`, the provider gets back none that it did not give."""
        given = holder.get(field)
        if type(given) is not str:
            self._set_apart(holder, field)
            return
        position = len(self.sent)
        sent = provider_id(given)
        if sent is None:
            sent = given
        else:
            self._ours.add(given)
            if not (optional or self._is_usable(sent)):
                sent = self._stand_in(position)
            self.restored.setdefault(given, sent)
        self.sent.append(sent)
        self._used.add(sent)
        if self._open.get(given, -1) >= self._batch:
            self._repeats.setdefault(given, deque()).append(position)
        else:
            self._open[given] = position
            self._repeats.pop(given, None)
        self._write(holder, field, position, optional)

    def result(self, holder: Json, field: str, *, optional: bool = False) -> Rank | None:
        """Rewrite a result's id, and give its rank if it has one."""
        given = holder.get(field)
        if type(given) is not str:
            self._set_apart(holder, field)
            return None
        position = self._open.get(given)
        if position is None:
            restored = provider_id(given)
            holder[field] = sent = given if restored is None else restored
            self.held.append(sent)
            if restored is not None:
                self.restored.setdefault(given, sent)
            if optional and restored == "":
                del holder[field]
            return -1, sent
        if repeats := self._repeats.get(given):
            self._open[given] = repeats.popleft()
        self._write(holder, field, position, optional)
        return position, ""

    def is_ours(self, given: object) -> bool:
        return type(given) is str and given in self._ours

    def _write(self, holder: Json, field: str, position: int, optional: bool) -> None:
        if optional and not self.sent[position] and self.is_ours(holder[field]):
            del holder[field]
        else:
            holder[field] = position if self.numbered else self.sent[position]

    def _is_usable(self, sent: str) -> bool:
        return bool(
            sent and sent not in self._used and (not self._form or self._form.fullmatch(sent))
        )

    def _stand_in(self, position: int) -> str:
        """Nine alphanumerics, the one form that every provider takes."""
        number = max(position, self._latest_stand_in)  # all between the two are taken
        while (made := f"rs{number:07d}") in self._used:
            number += 1
        self._latest_stand_in = number
        return made

    def _set_apart(self, holder: Json, field: str) -> None:
        """Keep an id that is not text from looking like a position."""
        if self.numbered and field in holder:
            holder[field] = [holder[field]]


def put_in_order(items: list[Json], end: int, ranks: list[Rank]) -> None:
    """Sort the results that end before `items[end]` by their ranks, and forget the ranks."""
    if len(ranks) > 1 and ranks != sorted(ranks):
        start = end - len(ranks)
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        items[start:end] = [items[start + index] for index in order]
    ranks.clear()
