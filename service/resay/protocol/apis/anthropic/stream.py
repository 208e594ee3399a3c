"""Messages streams: from events to an answer, and back."""

import copy
from collections.abc import Iterator

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.base import Assembler, Call, Cut, StreamPart, parsed_arguments

_WITH_INPUT = ("tool_use", "server_tool_use", "mcp_tool_use")
_INCOMPLETE = "incomplete_"
_KNOWN_AT_THE_END = ("stop_reason", "stop_sequence", "stop_details", "container")


def call(block: Json, index: int) -> Call:
    given = block.get("input")
    return Call(block, "id", 0, index, as_text(block.get("name")), given, type(given) is dict)


class MessagesAssembler(Assembler):
    """Builds a message from its stream."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._inputs: dict[int, list[str]] = {}
        self._texts: dict[int, dict[str, list[str]]] = {}  # by block and field
        self._calls = 0
        self._incomplete: list[Json] = []

    def feed(self, event: Json) -> StreamPart:
        index = as_count(event.get("index"))
        match event.get("type"):
            case "message_start":
                self._message = copy.deepcopy(as_object(event.get("message")))
                given = objects(as_object(event.get("message")).get("content"))
                calls = [each for at, block in enumerate(given) for each in self._open(at, block)]
                return StreamPart([event], calls)
            case "content_block_start":
                return StreamPart([event], self._open(index, as_object(event.get("content_block"))))
            case "content_block_delta":
                self._add(index, as_object(event.get("delta")))
            case "content_block_stop" if event.get("incomplete"):
                self._leave_out(index)
            case "message_delta":
                self._finish(event)
            case "message_stop":
                self.ended = True
        return StreamPart([event])

    def _open(self, index: int, block: Json) -> list[Call]:
        self._blocks[index] = copy.deepcopy(block)
        self._texts.pop(index, None)
        self._incomplete = []  # a fallback model has taken over from where that broke off
        if block.get("type") == "fallback" and (model := as_object(block.get("to")).get("model")):
            self._message["model"] = model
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

    def _leave_out(self, index: int) -> None:
        """Move a block that was closed as incomplete to where a plain answer has it."""
        self._join_texts(index)
        block, partial = self._blocks.pop(index, {}), "".join(self._inputs.pop(index, []))
        self._calls -= block.get("type") == "tool_use"
        if block.get("type") in _WITH_INPUT:
            block.pop("input", None)
            block |= {"tool_use_id": block.pop("id", None), "partial_json": partial}
        self._incomplete = [block | {"type": f"{_INCOMPLETE}{block.get('type')}"}]

    def _join_texts(self, index: int) -> None:
        for name, pieces in self._texts.pop(index, {}).items():
            self._blocks[index][name] = "".join(pieces)

    def answer(self, *, saw_done: bool) -> Json | None:
        if not self.ended:
            return None
        for index in list(self._texts):
            self._join_texts(index)
        for index, pieces in self._inputs.items():
            self._blocks[index]["input"] = parsed_arguments("".join(pieces) or "{}")[0]
        answer = {**self._message, "content": [self._blocks[at] for at in sorted(self._blocks)]}
        return answer | ({"incomplete_content": self._incomplete} if self._incomplete else {})


def replay(answer: Json, cut: Cut) -> list[Json]:
    ending = {name: answer[name] for name in _KNOWN_AT_THE_END if name in answer}
    usage = as_object(answer.get("usage"))
    emptied: Json = {name: [] for name in ("content", "incomplete_content") if name in answer}
    begun = {**answer, **dict.fromkeys(ending), **emptied, "usage": {**usage, "output_tokens": 0}}
    events: list[Json] = [{"type": "message_start", "message": begun}]
    for index, block in enumerate(blocks := objects(answer.get("content"))):
        events += _block_events(index, block, cut)
    for block in objects(answer.get("incomplete_content")):
        events += _block_events(len(blocks), _as_streamed(block), cut)
        events[-1]["incomplete"] = True
    # The AI SDK looks for this only beside the delta.
    beside = {name: answer[name] for name in ("context_management",) if name in answer}
    events.append({"type": "message_delta", "delta": ending, "usage": usage, **beside})
    return [*events, {"type": "message_stop"}]


def _block_events(index: int, block: Json, cut: Cut) -> Iterator[Json]:
    opening = dict(block)
    deltas = list(_empty_into_deltas(opening, cut))
    yield {"type": "content_block_start", "index": index, "content_block": opening}
    yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
    yield {"type": "content_block_stop", "index": index}


def _as_streamed(incomplete: Json) -> Json:
    block = incomplete | {"type": as_text(incomplete.get("type")).removeprefix(_INCOMPLETE)}
    if "partial_json" in block:
        block |= {"id": block.pop("tool_use_id", None), "input": block.pop("partial_json")}
    return block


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
    elif kind == "compaction":
        summary: Json = {
            name: block[name] for name in ("content", "encrypted_content") if name in block
        }
        block |= dict.fromkeys(summary)
        yield {"type": "compaction_delta", **summary}
    elif kind in _WITH_INPUT:
        given, block["input"] = block.get("input"), {}
        # The AI SDK reads `{}` after the opening `{}` of a provider's tool as `{}{}`.
        text = "" if given == {} else as_text(given) or jsontext.encode(given).decode()
        yield from ({"type": "input_json_delta", "partial_json": piece} for piece in cut(text))
