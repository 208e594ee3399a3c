"""Responses streams: from events to an answer, and back."""

import copy
from collections.abc import Iterator

from resay.apis.base import Call, Cut, Step
from resay.apis.responses import items
from resay.jsontext import Json, as_object, as_text, objects

_ENDINGS = ("response.completed", "response.incomplete")

# The member of a call that arrives in pieces, and the name of its events.
_CALL_TEXT = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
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


class ResponsesAssembler:
    """The last event holds the whole answer. The others matter for the ids that they repeat."""

    def __init__(self) -> None:
        self._opened: list[object] = []  # what names each call that has begun
        self._done: list[Json] = []
        self._answer: Json | None = None

    def feed(self, event: Json) -> Step:
        kind, item = event.get("type"), as_object(event.get("item"))
        if kind == "response.output_item.done":
            self._done.append(copy.deepcopy(item))
        if items.is_call(item):
            return Step([event], [self._call(event, item)])
        response = as_object(event.get("response"))
        if kind in _ENDINGS:
            if not response.get("output") and self._done:
                response["output"] = self._done
            self._answer = copy.deepcopy(response)
        return Step([event], items.calls(objects(response.get("output"))))

    def _call(self, event: Json, item: Json) -> Call:
        # Some servers send no output_index, and some no item id.
        name = event.get("output_index", item.get("id") or item.get("call_id"))
        if event.get("type") == "response.output_item.added" or name not in self._opened:
            index = len(self._opened)
            self._opened.append(name)
        else:
            index = self._opened.index(name)
        if event.get("type") == "response.output_item.done":
            self._opened[index] = self  # equal to no name, so that a repeated name is a new call
        return items.call(item, index)

    def answer(self, *, saw_done: bool) -> Json | None:
        return self._answer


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
    at = {"output_index": index, "item_id": item.get("id")}
    kind, opening = as_text(item.get("type")), dict(item)
    middle: list[Json] = []
    if "status" in item:
        opening["status"] = "in_progress"
    if kind in _CALL_TEXT:
        member, events = _CALL_TEXT[kind]
        opening[member] = ""
        middle += _text_events(item, member, events, at, cut)
        middle[-1]["name"] = item.get("name")
    elif kind in ("message", "reasoning"):
        for member, index_name, events in _PART_LISTS:
            for position, part in enumerate(objects(item.get(member))):
                opening[member] = []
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


def _text_events(holder: Json, member: str, name: str, at: Json, cut: Cut) -> Iterator[Json]:
    text = as_text(holder.get(member))
    scored = name == "output_text"
    for piece in cut(text):
        yield {"type": f"response.{name}.delta", **at, "delta": piece} | (
            {"logprobs": []} if scored else {}
        )
    yield {"type": f"response.{name}.done", **at, member: text} | (
        {"logprobs": holder.get("logprobs") or []} if scored else {}
    )
