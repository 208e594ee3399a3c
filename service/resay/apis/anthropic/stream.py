"""Messages streams: from events to an answer, and back."""

import copy
from collections.abc import Iterator

from resay import jsontext
from resay.apis.base import Call, Cut, Step, parsed_arguments
from resay.jsontext import Json, as_count, as_object, as_text, objects

_WITH_INPUT = ("tool_use", "server_tool_use", "mcp_tool_use")
_KNOWN_AT_THE_END = ("stop_reason", "stop_sequence", "stop_details", "container")


def call(block: Json, index: int) -> Call:
    given = block.get("input")
    return Call(block, "id", 0, index, as_text(block.get("name")), given, type(given) is dict)


class MessagesAssembler:
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._inputs: dict[int, list[str]] = {}
        self._texts: dict[int, dict[str, list[str]]] = {}  # by block and member
        self._calls = 0
        self._stopped = False

    def feed(self, event: Json) -> Step:
        index = as_count(event.get("index"))
        match event.get("type"):
            case "message_start":
                self._message = copy.deepcopy(as_object(event.get("message")))
                given = objects(as_object(event.get("message")).get("content"))
                calls = [each for at, block in enumerate(given) for each in self._open(at, block)]
                return Step([event], calls)
            case "content_block_start":
                return Step([event], self._open(index, as_object(event.get("content_block"))))
            case "content_block_delta":
                self._add(index, as_object(event.get("delta")))
            case "message_delta":
                self._finish(event)
            case "message_stop":
                self._stopped = True
        return Step([event])

    def _open(self, index: int, block: Json) -> list[Call]:
        self._blocks[index] = copy.deepcopy(block)
        self._texts.pop(index, None)
        if block.get("type") != "tool_use":
            return []
        self._calls += 1
        return [call(block, self._calls - 1)]

    def _add(self, index: int, delta: Json) -> None:
        block = self._blocks.setdefault(index, {})
        for name, value in delta.items():
            if name == "partial_json":
                self._inputs.setdefault(index, []).append(as_text(value))
            elif name == "citation":
                if type(block.get("citations")) is not list:
                    block["citations"] = []
                block["citations"].append(value)
            elif name in ("text", "thinking"):
                texts = self._texts.setdefault(index, {})
                texts.setdefault(name, [as_text(block.get(name))]).append(as_text(value))
            elif name != "type":
                block[name] = value

    def _finish(self, event: Json) -> None:
        counts = {name: n for name, n in as_object(event.get("usage")).items() if n is not None}
        rest = {name: value for name, value in event.items() if name not in ("type", "delta")}
        before = as_object(self._message.get("usage"))
        self._message |= as_object(event.get("delta")) | rest
        self._message["usage"] = before | counts

    def answer(self, *, saw_done: bool) -> Json | None:
        if not self._stopped:
            return None
        for index, texts in self._texts.items():
            self._blocks[index] |= {name: "".join(pieces) for name, pieces in texts.items()}
        for index, pieces in self._inputs.items():
            self._blocks[index]["input"] = parsed_arguments("".join(pieces) or "{}")[0]
        return {**self._message, "content": [self._blocks[at] for at in sorted(self._blocks)]}


def replay(answer: Json, cut: Cut) -> list[Json]:
    ending = {name: answer[name] for name in _KNOWN_AT_THE_END if name in answer}
    usage = as_object(answer.get("usage"))
    begun = {
        **answer,
        **dict.fromkeys(ending),
        "content": [],
        "usage": {**usage, "output_tokens": 0},
    }
    events: list[Json] = [{"type": "message_start", "message": begun}]
    for index, block in enumerate(objects(answer.get("content"))):
        opening = dict(block)
        deltas = list(_empty_into_deltas(opening, cut))
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": ending, "usage": usage})
    return [*events, {"type": "message_stop"}]


def _empty_into_deltas(block: Json, cut: Cut) -> Iterator[Json]:
    kind = block.get("type")
    if kind in ("text", "thinking"):
        for citation in objects(block.get("citations")):
            block["citations"] = []
            yield {"type": "citations_delta", "citation": citation}
        text, block[kind] = as_text(block.get(kind)), ""
        yield from ({"type": f"{kind}_delta", kind: piece} for piece in cut(text))
        if signature := block.get("signature"):
            block["signature"] = ""
            yield {"type": "signature_delta", "signature": signature}
    elif kind in _WITH_INPUT:
        given, block["input"] = block.get("input"), {}
        text = as_text(given) or jsontext.encode(given).decode()
        yield from ({"type": "input_json_delta", "partial_json": piece} for piece in cut(text))
