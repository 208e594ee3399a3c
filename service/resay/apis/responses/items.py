"""The output items of a response."""

from resay.apis.base import Call, parsed_arguments
from resay.apis.responses.request import CALLS
from resay.core.jsontext import Json, as_object, as_text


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
