"""Chat streams: from chunks to an answer, and back."""

import copy
from dataclasses import dataclass, field
from typing import Any

from resay.apis.base import Call, Cut, Step, parsed_arguments
from resay.jsontext import Json, as_count, as_object, as_text, objects

# Text in a delta is added to what came before, but servers repeat these whole.
_REPEATED = frozenset({"role", "id", "type", "format", "name"})
_CUT = ("reasoning_content", "reasoning", "content", "refusal")
_NOT_IN_HEAD = ("choices", "object", "obfuscation")  # the last is padding against side channels


def _merge(total: Json, delta: Json) -> None:
    for name, value in delta.items():
        before = total.get(name)
        if value is None:
            total.setdefault(name, None)
        elif type(before) is not type(value):
            total[name] = copy.deepcopy(value)
        elif type(value) is dict:
            _merge(total[name], value)
        elif type(value) is list:
            _extend(total[name], value)
        elif type(value) is str:
            total[name] = (value or before) if name in _REPEATED else total[name] + value
        else:
            total[name] = value


def _extend(total: list[Any], delta: list[Any]) -> None:
    """Add items to a list. One with the `index` and `type` of the last goes on with that one."""
    for item in delta:
        last, new = as_object(total[-1] if total else None), as_object(item)
        if "index" in new and all(last.get(name) == new.get(name) for name in ("index", "type")):
            _merge(last, new)
        else:
            total.append(copy.deepcopy(item))


def payload(call: Json) -> Json:
    return as_object(call.get("function") or call.get("custom"))


@dataclass
class _OpenCall:
    position: int
    said_index: object
    total: Json = field(default_factory=dict)
    relayed: bool = False

    @property
    def ready(self) -> bool:
        """Whether its id can be made. Without the provider's, that takes its whole name."""
        body = payload(self.total)
        return bool(self.total.get("id") or body.get("arguments") or body.get("input"))

    def goes_on_in(self, delta: Json) -> bool:
        """Some servers give every call index 0, or no index, or no id."""
        mine, theirs = self.total.get("id"), delta.get("id")
        if mine and theirs and mine != theirs:
            return False
        new = payload(delta)
        opens = new.get("name") and (new.get("arguments") or (delta.get("type") and not theirs))
        return not (opens and parsed_arguments(payload(self.total).get("arguments"))[1])


@dataclass
class _Choice:
    index: int
    rest: Json = field(default_factory=lambda: {"finish_reason": None})
    message: Json = field(default_factory=lambda: {"role": "assistant", "content": None})
    calls: list[_OpenCall] = field(default_factory=list)

    def feed(self, choice: Json) -> list[Call]:
        """Take one chunk's choice, and rewrite its calls as they are to be relayed."""
        for name, value in choice.items():
            if name == "logprobs":
                _merge(self.rest, {name: value})
            elif name != "delta" and (value is not None or name not in self.rest):
                self.rest[name] = value
        delta = as_object(choice.get("delta"))
        pieces = objects(delta.pop("tool_calls", None))
        _merge(self.message, delta)
        relayed = [more for piece in pieces if (more := self._take(piece))]
        opened = self._release(everything=bool(choice.get("finish_reason")))
        if relayed := relayed + [call.holder for call in opened]:
            choice["delta"] = {**delta, "tool_calls": relayed}
        return opened

    def _take(self, piece: Json) -> Json | None:
        said = piece.pop("index", None)
        same = [call for call in self.calls if said is None or call.said_index == said]
        named = [call for call in same if piece.get("id") and call.total.get("id") == piece["id"]]
        call = (named or same)[-1] if same else None
        if call is None or not call.goes_on_in(piece):
            self.calls.append(call := _OpenCall(len(self.calls), said))
        body, so_far = payload(piece), payload(call.total)
        if (name := as_text(body.get("name"))) and (before := as_text(so_far.get("name"))):
            so_far["name"] = before if name == before else before + name
            body["name"] = so_far["name"]
        if call.relayed:
            piece.pop("id", None)  # ours is made, from the id that the call had then
        _merge(call.total, piece)
        if not call.relayed:
            return None
        if name:
            body["name"] = so_far["name"].removeprefix(before)  # SDKs join the pieces
        return {"index": call.position, **piece}

    def _release(self, *, everything: bool) -> list[Call]:
        """The calls that can now be relayed for the first time. SDKs need them in order."""
        opened = []
        for call in self.calls:
            if call.relayed:
                continue
            if not (everything or call.ready or call is not self.calls[-1]):
                break
            call.relayed = True
            call.total.setdefault("type", "function")
            first = {"index": call.position, **copy.deepcopy(call.total)}
            name = as_text(payload(first).get("name"))
            opened.append(Call(first, "id", self.index, call.position, name, None))
        return opened

    def whole(self) -> Json:
        calls = {"tool_calls": [call.total for call in self.calls]} if self.calls else {}
        return {**self.rest, "index": self.index, "message": {**self.message, **calls}}


class ChatAssembler:
    def __init__(self, *, relay_usage: bool, choices: int) -> None:
        self._relay_usage = relay_usage
        self._expected = choices
        self._head: Json = {}
        self._choices: dict[int, _Choice] = {}

    def feed(self, event: Json) -> Step:
        for name, value in event.items():
            if name not in _NOT_IN_HEAD and (value or name not in self._head):
                self._head[name] = value
        calls = []
        for choice in objects(event.get("choices")):
            index = as_count(choice.get("index"))
            if index not in self._choices:
                self._choices[index] = _Choice(index)
            calls += self._choices[index].feed(choice)
        if not self._relay_usage and event.pop("usage", None) and not event.get("choices"):
            return Step([])
        return Step([event], calls)

    def answer(self, *, saw_done: bool) -> Json | None:
        choices = [self._choices[index].whole() for index in sorted(self._choices)]
        finished = choices and all(choice["finish_reason"] for choice in choices)
        # Usage comes last, so it can stand for the `[DONE]` that some servers leave out.
        ended = saw_done or (self._head.get("usage") and len(choices) >= self._expected)
        if not (finished and ended):
            return None
        return {**self._head, "object": "chat.completion", "choices": choices}


def replay(answer: Json, cut: Cut, *, with_usage: bool) -> list[Json]:
    head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    events = []
    for index, choice in enumerate(objects(answer.get("choices"))):
        for delta in _deltas(as_object(choice.get("message")), cut):
            piece = {"index": index, "delta": delta, "finish_reason": None}
            events.append({**head, "choices": [piece]})
        rest = {name: value for name, value in choice.items() if name != "message"}
        reason = rest.get("finish_reason") or "stop"
        last = {**rest, "index": index, "delta": {}, "finish_reason": reason}
        events.append({**head, "choices": [last]})
    if with_usage and answer.get("usage"):
        events.append({**head, "choices": [], "usage": answer["usage"]})
    return events


def _deltas(message: Json, cut: Cut) -> list[Json]:
    first = {name: value for name, value in message.items() if name != "tool_calls"}
    deltas = [first]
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
