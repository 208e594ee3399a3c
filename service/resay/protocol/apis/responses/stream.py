"""Responses streams: from events to an answer, and back."""

import copy
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.base import Assembler, Call, Cut, StreamPart
from resay.protocol.apis.responses import items

_ENDINGS = ("response.completed", "response.incomplete")

# The field of a call that arrives in pieces, and the name of its events.
_CALL_TEXT = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
    "mcp_call": ("arguments", "mcp_call_arguments"),
    "code_interpreter_call": ("code", "code_interpreter_call_code"),
}
# The same for a part.
_PART_TEXT = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("text", "reasoning_text"),
    "summary_text": ("text", "reasoning_summary_text"),
}
# An item's lists of parts, with the index and the name that their events have.
_PART_LISTS = (
    ("summary", "summary_index", "reasoning_summary_part"),
    ("content", "content_index", "content_part"),
)
# The events that belong to a part, and the index that says to which.
_PART_INDEX = {
    **dict.fromkeys(("content_part", "output_text", "refusal", "reasoning_text"), "content_index"),
    **dict.fromkeys(("reasoning_summary_part", "reasoning_summary_text"), "summary_index"),
}


@dataclass
class _OpenItem:
    """An output item whose events are still coming."""

    index: object
    call_position: int
    done: bool = False
    parts: Counter[str] = field(default_factory=Counter)  # how many have begun, by index name

    def place(self, event: Json) -> None:
        """Say where an event belongs, if the server did not."""
        event.setdefault("output_index", self.index)
        family, _, phase = as_text(event.get("type")).removeprefix("response.").partition(".")
        if index_name := _PART_INDEX.get(family):
            self.parts[index_name] += phase == "added"
            event.setdefault(index_name, max(self.parts[index_name] - 1, 0))


class ResponsesAssembler(Assembler):
    """Takes the answer from a stream's last event, and finds the tool calls in every event.

    Some servers leave out the indexes that SDKs need. They are filled in, as a replay has them.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._indexes = itertools.count()
        self._calls = 0
        self._open: defaultdict[bytes, deque[_OpenItem]] = defaultdict(deque)  # by index and name
        self._done: list[tuple[int, Json]] = []
        self._answer: Json | None = None

    def feed(self, event: Json) -> StreamPart:
        event.setdefault("sequence_number", next(self._numbers))
        if item := as_object(event.get("item")):
            return StreamPart([event], self._take_item(event, item))
        if "item_id" in event and (owner := self._owner(event, event["item_id"])):
            owner.place(event)
        response = as_object(event.get("response"))
        if event.get("type") in _ENDINGS:
            if not response.get("output") and self._done:
                response["output"] = [item for _, item in sorted(self._done, key=itemgetter(0))]
            self._answer, self.ended = copy.deepcopy(response), True
        return StreamPart([event], items.calls(objects(response.get("output"))))

    def _take_item(self, event: Json, item: Json) -> list[Call]:
        kind, is_call = event.get("type"), items.is_call(item)
        owner = None if kind == "response.output_item.added" else self._owner(event, _name(item))
        if owner is None:
            index = event.get("output_index", next(self._indexes))
            owner = _OpenItem(index, self._calls)
            for label in ({"index": index}, {"name": _name(item)}):
                self._open[jsontext.encode(label)].append(owner)
            self._calls += is_call
        owner.place(event)
        if kind == "response.output_item.done":
            owner.done = True
            self._done.append((as_count(owner.index), copy.deepcopy(item)))
        return [items.call(item, owner.call_position)] if is_call else []

    def _owner(self, event: Json, name: object) -> _OpenItem | None:
        label = {"index": event["output_index"]} if "output_index" in event else {"name": name}
        opened = self._open[jsontext.encode(label)]
        while opened and opened[0].done:
            opened.popleft()
        return opened[0] if opened else None

    def answer(self, *, saw_done: bool) -> Json | None:
        return self._answer


def _name(item: Json) -> object:
    """What an item's events give as `item_id`. Some servers give a call no id of its own."""
    return item.get("id") or item.get("call_id")


def replay(answer: Json, cut: Cut) -> list[Json]:
    begun: Json = {**answer, "status": "in_progress", "output": [], "usage": None}
    events = [
        {"type": f"response.{kind}", "response": begun} for kind in ("created", "in_progress")
    ]
    for index, item in enumerate(objects(answer.get("output"))):
        events += _item_events(item, index, cut)
    ending = "incomplete" if answer.get("status") == "incomplete" else "completed"
    events.append({"type": f"response.{ending}", "response": answer})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def _item_events(item: Json, index: int, cut: Cut) -> Iterator[Json]:
    at = {"output_index": index, "item_id": _name(item)}
    kind, opening = as_text(item.get("type")), dict(item)
    middle: list[Json] = []
    # Some items, such as a program's output, have no such status, and the AI SDK refuses it there.
    if "status" in item and (kind in ("message", "reasoning") or kind.endswith("_call")):
        opening["status"] = "in_progress"
    if kind in _CALL_TEXT:
        text_field, events = _CALL_TEXT[kind]
        opening[text_field] = ""
        middle += _text_events(item, text_field, events, at, cut)
        if kind == "function_call":
            middle[-1]["name"] = item.get("name")
    elif kind in ("message", "reasoning"):
        for parts_field, index_name, events in _PART_LISTS:
            for position, part in enumerate(objects(item.get(parts_field))):
                opening[parts_field] = []
                middle += _part_events(part, events, {**at, index_name: position}, cut)
    yield {"type": "response.output_item.added", "output_index": index, "item": opening}
    yield from middle
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: Json, name: str, at: Json, cut: Cut) -> Iterator[Json]:
    opening = dict(part)
    middle: list[Json] = []
    if streamed := _PART_TEXT.get(as_text(part.get("type"))):
        opening[streamed[0]] = ""
        middle += _text_events(part, *streamed, at, cut)
    for position, annotation in enumerate(objects(part.get("annotations"))):
        opening["annotations"] = []
        note = {"annotation_index": position, "annotation": annotation}
        middle.insert(-1, {"type": "response.output_text.annotation.added", **at, **note})
    yield {"type": f"response.{name}.added", **at, "part": opening}
    yield from middle
    yield {"type": f"response.{name}.done", **at, "part": part}


def _text_events(holder: Json, text_field: str, name: str, at: Json, cut: Cut) -> Iterator[Json]:
    text = as_text(holder.get(text_field))
    scored = name == "output_text"
    for piece in cut(text):
        yield {"type": f"response.{name}.delta", **at, "delta": piece} | (
            {"logprobs": []} if scored else {}
        )
    yield {"type": f"response.{name}.done", **at, text_field: text} | (
        {"logprobs": holder.get("logprobs") or []} if scored else {}
    )
