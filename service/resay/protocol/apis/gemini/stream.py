"""Gemini streams: from events to an answer, and back.

Google's SDK adds each event to its history as it came, so the next request shows where a stream
was cut. The cuts are therefore stored as the answer's habit, and a replay repeats them.
"""

import copy
import itertools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.base import Assembler, Call, Cut, StreamPart

# For each event, its pieces: a part's position, and where in that part's text the piece starts.
# An event with no content has None.
Cuts: TypeAlias = list[list[tuple[int, int]] | None]

_KNOWN_AT_THE_END = ("candidates", "usageMetadata")


def parts_of(candidate: Json) -> list[Json]:
    return objects(as_object(candidate.get("content")).get("parts"))


def calls_in(parts: list[Json], choice: int, first: int = 0) -> list[Call]:
    given = [as_object(part.get("functionCall")) for part in parts]
    named = [call for call in given if call.get("name")]  # the rest go on with an earlier call
    return [_call(holder, choice, position) for position, holder in enumerate(named, first)]


def _call(holder: Json, choice: int, position: int) -> Call:
    given = holder.get("args", {})
    return Call(holder, "id", choice, position, as_text(holder["name"]), given, type(given) is dict)


def _is_plain_text(part: Json) -> bool:
    """Whether a part can be joined or cut. Google wants a signed part back just as it came."""
    return type(part.get("text")) is str and part.keys() <= {"text", "thought"}


@dataclass
class _Candidate:
    """One candidate, as far as its stream has got."""

    index: int
    rest: Json = field(default_factory=dict)
    content: Json = field(default_factory=dict)
    parts: list[Json] = field(default_factory=list)
    texts: dict[int, list[str]] = field(default_factory=dict)  # by the part's position
    length: int = 0  # of the last part's text
    calls: int = 0
    cuts: Cuts = field(default_factory=list)

    def feed(self, candidate: Json) -> list[Call]:
        for name, value in candidate.items():
            if type(value) is dict and name != "content":
                _add_lists(self.rest, name, value)
            elif name != "content":
                self.rest[name] = value
        self.content |= as_object(candidate.get("content"))
        pieces = list(map(self._add, parts := parts_of(candidate)))
        self.cuts.append(pieces if "content" in candidate else None)
        calls = calls_in(parts, self.index, self.calls)
        self.calls += len(calls)
        return calls

    def _add(self, part: Json) -> tuple[int, int]:
        last, is_text = len(self.parts) - 1, _is_plain_text(part)
        if not (is_text and last in self.texts) or self._thought(last) != part.get("thought"):
            self.parts.append(copy.deepcopy(part))
            last, self.length = last + 1, 0
        start = self.length
        if is_text:
            self.texts.setdefault(last, []).append(part["text"])
            self.length += len(part["text"])
        return last, start

    def _thought(self, position: int) -> object:
        return self.parts[position].get("thought")

    def whole(self) -> Json:
        for position, pieces in self.texts.items():
            self.parts[position]["text"] = "".join(pieces)
        content = self.content | ({"parts": self.parts} if self.parts else {})
        return ({"content": content} if content else {}) | self.rest


def _add_lists(total: Json, name: str, more: Json) -> None:
    """Sources, citations and logprobs come a few with each event."""
    before = total[name] = as_object(total.get(name))
    for inner, value in copy.deepcopy(more).items():
        if type(value) is list and type(before.get(inner)) is list:
            before[inner] += value
        else:
            before[inner] = value


class GeminiAssembler(Assembler):
    """Builds an answer from its stream, which is complete once every candidate has finished."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._head: Json = {}
        self._candidates: dict[int, _Candidate] = {}

    def feed(self, event: Json) -> StreamPart:
        self._head |= event
        calls = []
        for candidate in objects(event.get("candidates")):
            index = as_count(candidate.get("index"))
            calls += self._candidates.setdefault(index, _Candidate(index)).feed(candidate)
        return StreamPart([event], calls)

    def answer(self, *, saw_done: bool) -> Json | None:
        candidates = [self._candidates[index] for index in sorted(self._candidates)]
        if not candidates:
            blocked = as_object(self._head.get("promptFeedback")).get("blockReason")
            return self._head if blocked else None
        finished = sum(bool(each.rest.get("finishReason")) for each in candidates)
        if finished < max(len(candidates), self._expected):
            return None
        if len(candidates) == 1:
            self.habit = jsontext.encode(candidates[0].cuts).decode()
        return self._head | {"candidates": [each.whole() for each in candidates]}


def replay(answer: Json, cut: Cut, habit: str | None) -> list[Json]:
    if len(candidates := objects(answer.get("candidates"))) != 1:
        return [answer]
    [candidate], parts = candidates, parts_of(candidates[0])
    if not parts:
        return [answer]
    head = {name: value for name, value in answer.items() if name not in _KNOWN_AT_THE_END}
    index = {"index": candidate["index"]} if "index" in candidate else {}
    *earlier, last = _contents(candidate["content"], _stored(habit, parts) or _cuts(parts, cut))
    ending = {name: value for name, value in candidate.items() if name != "content"}
    events = [{"candidates": [content | index], **head} for content in earlier]
    return [*events, answer | {"candidates": [last | ending]}]


def _stored(habit: str | None, parts: list[Json]) -> Cuts | None:
    """The cuts that were stored, or None if they do not fit, as in an edited recording."""
    with suppress(*jsontext.UNREADABLE):
        cuts: Cuts = msgspec.json.decode(habit or "", type=Cuts)
        opened = dict.fromkeys(at for pieces in cuts for at, start in pieces or () if start == 0)
        named = {at for pieces in cuts for at, _ in pieces or ()}
        if list(opened) == list(range(len(parts))) and len(named) == len(parts):
            return cuts
    return None


def _cuts(parts: list[Json], cut: Cut) -> Cuts:
    cuts: list[list[tuple[int, int]]] = [[]]
    for position, part in enumerate(parts):
        cuts[-1].append((position, 0))
        pieces = cut(part["text"]) if _is_plain_text(part) else []
        cuts += ([(position, start)] for start in itertools.accumulate(map(len, pieces[:-1])))
    return list(cuts)


def _contents(content: Json, cuts: Cuts) -> list[Json]:
    """For each event, its field `content` if it has one."""
    parts, flat = objects(content["parts"]), [piece for pieces in cuts for piece in pieces or ()]
    ends = [end if same == at else None for (at, _), (same, end) in itertools.pairwise(flat)]
    cut_parts = (
        parts[at] | {"text": parts[at]["text"][start:end]}
        if _is_plain_text(parts[at])
        else parts[at]
        for (at, start), end in zip(flat, [*ends, None], strict=True)
    )
    bare = {name: value for name, value in content.items() if name != "parts"}
    contents: list[Json] = []
    for pieces in cuts:
        own = {"parts": list(itertools.islice(cut_parts, len(pieces)))} if pieces else {}
        contents.append({} if pieces is None else {"content": own | bare})
    return contents
