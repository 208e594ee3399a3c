"""Chat streams: from chunks to an answer, and back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.base import Assembler, Call, Cut, StreamPart
from resay.protocol.apis.chat.deltas import ObjectEnd, joined, merge

_CUT = ("reasoning_content", "reasoning", "content", "refusal")
_NOT_IN_HEAD = ("choices", "object", "obfuscation")  # the last is padding against side channels
_ANY = b"null"

# Where a provider puts usage that nobody asked for. These are stored with its answers.
USAGE_ALONE, USAGE_WITH_CHOICE = "usage_alone", "usage_with_choice"


def _wants_usage(body: Json) -> bool:
    return as_object(body.get("stream_options")).get("include_usage") is True


def usage_asker(body: Json, resay_asked: bool) -> str | None:
    return "caller" if _wants_usage(body) else "resay" if resay_asked else None


def usage_place(body: Json, habit: str | None) -> str | None:
    return habit or (USAGE_ALONE if _wants_usage(body) else None)


def payload(call: Json) -> Json:
    return as_object(call.get("function") or call.get("custom"))


@dataclass
class _OpenCall:
    """A tool call whose deltas are still coming."""

    position: int
    said_index: bytes  # as JSON
    total: Json = field(default_factory=dict)
    relayed: bool = False
    name: list[str] = field(default_factory=list)
    name_length: int = 0
    arguments_end: ObjectEnd = field(default_factory=ObjectEnd)

    @property
    def ready(self) -> bool:
        """Whether its id can be made. Without the provider's, that takes its whole name."""
        body = payload(self.total)
        return bool(self.total.get("id") or body.get("arguments") or body.get("input"))

    def goes_on_in(self, delta: Json) -> bool:
        """Whether a delta continues this call.

        The index cannot say: some servers give every call index 0, or no index, or no id.
        """
        mine, theirs = self.total.get("id"), delta.get("id")
        if mine and theirs and mine != theirs:
            return False
        new = payload(delta)
        opens = new.get("name") and (new.get("arguments") or (delta.get("type") and not theirs))
        return not (opens and self.arguments_end.reached(payload(self.total).get("arguments")))

    def add(self, piece: Json) -> None:
        """A name may come in pieces, or whole in each. SDKs join them, so a repeat is emptied."""
        body = payload(piece)
        if name := as_text(body.get("name")):
            if len(name) == self.name_length and name == "".join(self.name):
                body["name"] = name = ""
            else:
                self.name.append(name)
            self.name_length += len(name)
        merge(self.total, piece)

    def whole(self) -> Json:
        call: Json = joined(self.total)
        if self.name:
            payload(call)["name"] = "".join(self.name)
        return call


@dataclass
class _Choice:
    """One choice, as far as its stream has got."""

    index: int
    rest: Json = field(default_factory=lambda: {"finish_reason": None})
    message: Json = field(default_factory=lambda: {"role": "assistant", "content": None})
    calls: list[_OpenCall] = field(default_factory=list)
    latest: dict[tuple[bytes, bytes], _OpenCall] = field(default_factory=dict)  # by index and id
    released: int = 0

    def feed(self, choice: Json) -> list[Call]:
        """Take one chunk's choice, and rewrite its calls as they are to be relayed."""
        for name, value in choice.items():
            if name == "logprobs" or type(value) is list:  # such as vLLM's token_ids
                merge(self.rest, {name: value})
            elif name != "delta" and (value is not None or name not in self.rest):
                self.rest[name] = value
        delta = as_object(choice.get("delta"))
        pieces = objects(delta.pop("tool_calls", None))
        merge(self.message, delta)
        relayed = [more for piece in pieces if (more := self._take(piece))]
        opened = self.release(everything=bool(choice.get("finish_reason")))
        if relayed := relayed + [call.holder for call in opened]:
            choice["delta"] = {**delta, "tool_calls": relayed}
        return opened

    def _take(self, piece: Json) -> Json | None:
        said = jsontext.encode(piece.pop("index", None))
        id = jsontext.encode(piece.get("id") or None)
        call = self.latest.get((said, id)) or self.latest.get((said, _ANY))
        if call is None or not call.goes_on_in(piece):
            self.calls.append(call := _OpenCall(len(self.calls), said))
            self.latest[said, _ANY] = self.latest[_ANY, _ANY] = call
        if call.relayed:
            piece.pop("id", None)  # ours is made, from the id that the call had then
        elif id != _ANY:
            self.latest[call.said_index, id] = self.latest[_ANY, id] = call
        call.add(piece)
        return {"index": call.position, **piece} if call.relayed else None

    def release(self, *, everything: bool) -> list[Call]:
        """The calls that can now be relayed for the first time. SDKs need them in order."""
        opened = []
        for call in self.calls[self.released :]:
            if not (everything or call.ready or call is not self.calls[-1]):
                break
            call.relayed, self.released = True, self.released + 1
            call.total.setdefault("type", "function")
            first = {"index": call.position, **call.whole()}
            name = as_text(payload(first).get("name"))
            opened.append(Call(first, "id", self.index, call.position, name, None))
        return opened

    def whole(self) -> Json:
        calls = {"tool_calls": [call.whole() for call in self.calls]} if self.calls else {}
        return {**joined(self.rest), "index": self.index, "message": joined(self.message) | calls}


class _Growing(Protocol):
    """What the assembler needs of a choice, in a chat or in a plain completion."""

    index: int

    def feed(self, choice: Json) -> list[Call]: ...
    def release(self, *, everything: bool) -> list[Call]: ...
    def whole(self) -> Json: ...


class ChatAssembler(Assembler):
    """Builds a chat completion from its stream.

    `usage_asker` is who has asked the provider for usage: "caller", "resay" or nobody.
    """

    kind: ClassVar[str] = "chat.completion"
    new_choice: Callable[[int], _Growing] = _Choice

    def __init__(self, usage_asker: str | None, *, choices: int) -> None:
        self._usage_asker = usage_asker
        self._expected = choices
        self._head: Json = {}
        self._choices: dict[int, _Growing] = {}

    def feed(self, event: Json) -> StreamPart:
        first_id = self._head.get("id")  # Groq's systems end with a chunk whose id is "stub"
        for name, value in event.items():
            if name not in _NOT_IN_HEAD and (value or name not in self._head):
                self._head[name] = value
        if first_id:
            self._head["id"] = first_id
        calls = []
        for choice in objects(event.get("choices")):
            index = as_count(choice.get("index"))
            if index not in self._choices:
                self._choices[index] = self.new_choice(index)
            calls += self._choices[index].feed(choice)
        return StreamPart([event] if self._note_usage(event) else [], calls)

    def _note_usage(self, event: Json) -> bool:
        """Note where the provider puts usage, and say whether to relay this chunk.

        The only chunk that is not relayed is the one that came because resay asked for usage.
        """
        if not event.get("usage"):
            if self._usage_asker == "resay":
                event.pop("usage", None)
        elif event.get("choices"):
            self.habit = USAGE_WITH_CHOICE
        elif self._usage_asker is None:
            self.habit = USAGE_ALONE
        else:
            return self._usage_asker == "caller"
        return True

    def flush(self) -> StreamPart:
        """Calls that have no id are held until their names are whole, or a finish reason comes."""
        events, calls = [], []
        for choice in self._choices.values():
            if opened := choice.release(everything=True):
                delta = {"tool_calls": [call.holder for call in opened]}
                piece = {"index": choice.index, "delta": delta, "finish_reason": None}
                events.append({**_head_of(self._head), "choices": [piece]})
                calls += opened
        return StreamPart(events, calls)

    def answer(self, *, saw_done: bool) -> Json | None:
        choices = [self._choices[index].whole() for index in sorted(self._choices)]
        finished = all(choice["finish_reason"] for choice in choices)
        # Usage comes last, so it can stand for the `[DONE]` that some servers leave out.
        counted = self._head.get("usage") and len(choices) >= self._expected
        if not (choices and (saw_done or (finished and counted))):
            return None
        return {**self._head, "object": self.kind, "choices": choices}


def _head_of(answer: Json) -> Json:
    head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
    return head | {"object": "chat.completion.chunk"}


def replay(answer: Json, cut: Cut, place: str | None) -> list[Json]:
    head, events = _head_of(answer), []
    for index, choice in enumerate(objects(answer.get("choices"))):
        for delta in _deltas(as_object(choice.get("message")), cut):
            piece = {"index": index, "delta": delta, "finish_reason": None}
            events.append({**head, "choices": [piece]})
        rest = {name: value for name, value in choice.items() if name != "message"}
        last: Json = {"finish_reason": None, **rest, "index": index, "delta": {}}
        events.append({**head, "choices": [last]})
    return with_usage(events, head, answer, place)


def with_usage(events: list[Json], head: Json, answer: Json, place: str | None) -> list[Json]:
    if place and answer.get("usage"):
        if place != USAGE_WITH_CHOICE or not events:
            events.append({**head, "choices": []})
        events[-1]["usage"] = answer["usage"]
    return events


def _deltas(message: Json, cut: Cut) -> list[Json]:
    first = {name: value for name, value in message.items() if name != "tool_calls"}
    deltas = [first]
    if (parts := objects(first.get("content"))) and parts[0].get("type") == "thinking":
        first["content"] = ""
        deltas += [{"content": piece} for part in parts for piece in _pieces_of(part, cut)]
    for name in _CUT:
        if text := as_text(first.get(name)):
            first[name] = ""
            deltas += [{name: piece} for piece in cut(text)]
    for index, call in enumerate(objects(message.get("tool_calls"))):
        function = as_object(call.get("function"))
        arguments = as_text(function.get("arguments"))
        opening = {**call, "function": {**function, "arguments": ""}} if arguments else call
        pieces = [opening, *({"function": {"arguments": piece}} for piece in cut(arguments))]
        deltas += [{"tool_calls": [{**piece, "index": index}]} for piece in pieces]
    return deltas


def _pieces_of(part: Json, cut: Cut) -> list[str] | list[list[Json]]:
    """As Mistral streams them: thinking as a list of parts, and the answer as plain text."""
    is_text = part.keys() == {"type", "text"} and part["type"] == "text" and as_text(part["text"])
    return cut(part["text"]) if is_text else [[part]]
