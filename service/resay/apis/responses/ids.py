"""The ids of a response and of its items, which must differ between a hit and what it repeats.

LangGraph takes a message whose id it has seen for an edit of the earlier one.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects
from resay.tool_ids import original_id

# The items that the provider accepts without their id. Any other kind cannot be sent twice.
_WHOLE_WITHOUT_ID = ("message", "function_call", "custom_tool_call")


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


def _restore(holder: Json, member: str) -> str:
    original, tag = original_id(as_text(holder.get(member)))
    if tag:
        holder[member] = original
    return tag
