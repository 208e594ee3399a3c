"""Converse streams: from events to an answer, and back. An event is `{kind: payload}`."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.base import Assembler, Call, Cut, StreamPart, parsed_arguments

_AT_THE_STOP = ("stopReason", "additionalModelResponseFields")


def blocks_of(answer: Json) -> list[Json]:
    return objects(as_object(as_object(answer.get("output")).get("message")).get("content"))


def is_call(use: Json) -> bool:
    """Whether a `toolUse` is for the caller to run."""
    return bool(use) and use.get("type") != "server_tool_use"


def call(use: Json, position: int) -> Call:
    given = use.get("input")
    return Call(use, "toolUseId", 0, position, as_text(use.get("name")), given, type(given) is dict)


class ConverseAssembler(Assembler):
    """Builds an answer from its stream."""

    def __init__(self) -> None:
        self._role, self._rest, self._calls = "assistant", dict[str, Any](), 0
        self._starts: dict[int, Json] = {}
        self._deltas: dict[int, list[Json]] = defaultdict(list)

    def feed(self, event: Json) -> StreamPart:
        kind, said = next(((name, as_object(each)) for name, each in event.items()), ("", {}))
        index = as_count(said.get("contentBlockIndex"))
        match kind:
            case "messageStart":
                self._role = as_text(said.get("role")) or self._role
            case "contentBlockStart":
                self._starts[index] = copy.deepcopy(start := as_object(said.get("start")))
                if is_call(use := as_object(start.get("toolUse"))):
                    self._calls += 1
                    return StreamPart([event], [call(use, self._calls - 1)])
            case "contentBlockDelta":
                self._deltas[index].append(as_object(said.get("delta")))
            case "messageStop" | "metadata":
                self._rest |= said
                self.ended = kind == "metadata" and "stopReason" in self._rest
        return StreamPart([event])

    def answer(self, *, saw_done: bool) -> Json | None:
        if not self.ended:
            return None
        indexes = sorted({*self._starts, *self._deltas})
        blocks = [_block(self._starts.get(at, {}), self._deltas[at]) for at in indexes]
        message = {"role": self._role, "content": [each for each in blocks if each]}
        return {"output": {"message": message}} | self._rest


def _block(start: Json, deltas: list[Json]) -> Json:
    parts: dict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        for name, value in delta.items():
            parts[name].append(value)
    if "toolUse" in start:
        given = parsed_arguments(_joined(parts["toolUse"]).get("input") or "{}")[0]
        return {"toolUse": as_object(start["toolUse"]) | {"input": given}}
    if "toolResult" in start:
        content = [each for some in parts["toolResult"] for each in objects(some)]
        return {"toolResult": as_object(start["toolResult"]) | {"content": content}}
    if reasoning := _joined(parts.pop("reasoningContent", [])):
        is_sealed = "redactedContent" in reasoning
        return {"reasoningContent": reasoning if is_sealed else {"reasoningText": reasoning}}
    text = {"text": "".join(map(as_text, parts.pop("text")))} if "text" in parts else {}
    if citations := parts.pop("citation", None):
        return {
            "citationsContent": {"citations": citations} | ({"content": [text]} if text else {})
        }
    return text or {name: as_object(start.get(name)) | _joined(of) for name, of in parts.items()}


def _joined(deltas: list[Any]) -> Json:
    pieces: dict[str, list[Any]] = defaultdict(list)
    for delta in objects(deltas):
        for name, value in delta.items():
            pieces[name].append(value)
    return {
        name: "".join(map(as_text, of)) if type(of[0]) is str else of[-1]
        for name, of in pieces.items()
    }


def replay(answer: Json, cut: Cut) -> list[Json]:
    role = as_object(as_object(answer.get("output")).get("message")).get("role")
    events: list[Json] = [{"messageStart": {"role": role}}]
    for index, block in enumerate(blocks_of(answer)):
        parts = [*_parts_of(block, cut), ("contentBlockStop", {})]
        events += [{kind: {"contentBlockIndex": index} | said} for kind, said in parts]
    stop = {name: answer[name] for name in _AT_THE_STOP if name in answer}
    rest = {name: value for name, value in answer.items() if name not in ("output", *stop)}
    return [*events, {"messageStop": stop}, {"metadata": rest}]


def _parts_of(block: Json, cut: Cut) -> Iterator[tuple[str, Json]]:
    kind, value = next(iter(block.items()), ("text", ""))
    inner, deltas = dict(as_object(value)), list[Json]()
    if kind == "toolUse":
        given = inner.pop("input", {})
        text = as_text(given) or jsontext.encode(given).decode()
        deltas = [{kind: {"input": piece}} for piece in cut(text)]
    elif kind == "toolResult":
        deltas = [{kind: inner.pop("content", [])}]
    elif kind == "reasoningContent":
        said = dict(as_object(inner.get("reasoningText")) or inner)
        pieces = cut(as_text(said.pop("text"))) or [""] if "text" in said else []
        deltas = [{kind: {"text": e}} for e in pieces] + [{kind: {n: v}} for n, v in said.items()]
    elif kind == "citationsContent":
        texts = (as_text(each.get("text")) for each in objects(inner.get("content")))
        deltas = [{"text": piece} for text in texts for piece in cut(text) or [""]]
        deltas += [{"citation": each} for each in objects(inner.get("citations"))]
    else:
        deltas = [{kind: each} for each in (cut(value) or [""] if type(value) is str else [value])]
    if kind in ("toolUse", "toolResult"):
        yield "contentBlockStart", {"start": {kind: inner}}
    yield from (("contentBlockDelta", {"delta": each}) for each in deltas)
