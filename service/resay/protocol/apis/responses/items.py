"""The output items of a response, and their ids.

A hit gets new item ids, because LangGraph takes a message whose id it has seen for an edit of the
earlier one.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects
from resay.protocol.apis.base import Call, parsed_arguments
from resay.protocol.apis.responses.request import CALLS
from resay.protocol.tool_ids import original_id

# The items that the provider accepts without their id. Any other kind cannot be sent twice.
_WHOLE_WITHOUT_ID = ("message", "function_call", "custom_tool_call")


def is_call(item: Json) -> bool:
    """Whether an item is a call for the caller to run. The provider's own keep their ids."""
    hosted = as_object(item.get("environment")).get("type") not in (None, "local")
    return as_text(item.get("type")) in CALLS and not hosted and item.get("execution") != "server"


def call(item: Json, index: int) -> Call:
    kind = item["type"]
    name = as_text(item.get("name")) or kind.removesuffix("_call")
    arguments = item.get(CALLS[kind], item.get("actions"))
    if kind == "function_call":
        return Call(item, "call_id", 0, index, name, *parsed_arguments(arguments))
    return Call(item, "call_id", 0, index, name, arguments)


def calls(items: list[Json]) -> list[Call]:
    return [call(item, index) for index, item in enumerate(filter(is_call, items))]


def renew(answer: Json, renewed: Callable[[str, int], str]) -> None:
    # xAI gives several items one id, which OpenAI's SDK refuses in a stream.
    earlier: Counter[str] = Counter()
    for holder in (answer, *objects(answer.get("output"))):
        if given := as_text(holder.get("id")):
            holder["id"] = renewed(given, earlier[given])
            earlier[given] += 1


def restore(body: Json) -> None:
    _restore(body, "previous_response_id")
    if options := dict(as_object(body.get("prompt_cache_options"))):
        _restore(options, "comparison_response_id")
        body["prompt_cache_options"] = options
    if type(items := body.get("input")) is list:
        sources: dict[str, str] = {}
        items[:] = [item for item in items if _restore_item(item, sources)]


def _restore_item(item: Any, sources: dict[str, str]) -> bool:
    """False for an item that must be left out. OpenAI refuses an id that comes twice.

    `sources` has, for each id so far, the tag of the hit that it came from.
    """
    if type(item) is not dict:
        return True
    _restore(item, "approval_request_id")
    tag, given = _restore(item, "id"), as_text(item.get("id"))
    if not given or sources.setdefault(given, tag) == tag:
        return True
    if "role" in item or item.get("type") in _WHOLE_WITHOUT_ID:
        del item["id"]
        return True
    return False


def _restore(holder: Json, field: str) -> str:
    original, tag = original_id(as_text(holder.get(field)))
    if tag:
        holder[field] = original
    return tag
