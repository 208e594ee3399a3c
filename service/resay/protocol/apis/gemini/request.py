"""A Gemini request: its canonical form, the ids in its history, and who runs its tools.

Google reads each field's name in camelCase or in snake_case, and its own SDK mixes the two.
"""

import functools
import re
from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.canonical import Shape, each
from resay.protocol.tool_ids import IdRewriter, Rank, put_in_order

NOT_IN_KEY = {
    "stream": rules.STREAM,
    "labels": rules.BOOKKEEPING,
    "store": "it turns the provider's logging on or off, and no later request can use that log",
    "serviceTier": rules.TIER,
    "service_tier": rules.TIER,
    "cacheControl": rules.PROMPT_CACHE,
    "cache_control": rules.PROMPT_CACHE,
}

_CALLER_RUNS = ("functionDeclarations", "function_declarations", "computerUse", "computer_use")


def model_name(model: Any) -> Any:
    return model.removeprefix("models/") if type(model) is str else model


_DECLARATIONS = rules.tool_set(Shape("description parameters"))
_TOOL = Shape(functionDeclarations=_DECLARATIONS, function_declarations=_DECLARATIONS)

BODY = Shape(
    "contents systemInstruction safetySettings toolConfig cachedContent",
    ignore=rules.top_level(NOT_IN_KEY),
    defaults={"generationConfig": {}, "api_version": "v1beta"},
    model=model_name,
    tools=each(_TOOL),
)


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", name).lower()


def field(holder: Json, name: str) -> Any:
    """The field with this camelCase name, in either spelling."""
    found = holder.get(name)
    return holder.get(_snake_case(name)) if found is None else found


def one_or_many(value: Any) -> list[Json]:
    """Google takes a single object where its API has a list."""
    return [value] if type(value) is dict else objects(value)


def generation_config(body: Json) -> Json:
    return as_object(field(body, "generationConfig"))


def restore_ids(contents: Any, ids: IdRewriter) -> None:
    for content in one_or_many(contents):
        parts = content.get("parts")
        ids.start_batch()
        _restore_parts(parts if type(parts) is list else [parts], ids)


def _restore_parts(parts: list[Any], ids: IdRewriter) -> None:
    ranks: list[Rank] = []
    for index, part in enumerate(map(as_object, parts)):
        if result := as_object(field(part, "functionResponse")):
            # Without ids Gemini pairs by order, so results that lose ours must be put in order.
            ours = ids.is_ours(result.get("id"))
            if (rank := ids.result(result, "id", optional=True)) and ours:
                ranks.append(rank)
                continue
        elif call := as_object(field(part, "functionCall")):
            ids.call(call, "id", optional=True)
        if ranks:
            put_in_order(parts, index, ranks)
    put_in_order(parts, len(parts), ranks)


def provider_runs(tool: Json) -> bool:
    """Any tool that is not known to run at the caller is taken to run at the provider."""
    return any(value is not None and name not in _CALLER_RUNS for name, value in tool.items())


def declarations(body: Json) -> dict[str, Json] | None:
    """The functions by name, or None if the model may call others too."""
    tools = one_or_many(body.get("tools"))
    if field(body, "cachedContent") or any(field(t, "computerUse") is not None for t in tools):
        return None
    declared = [each for t in tools for each in one_or_many(field(t, "functionDeclarations"))]
    return {as_text(each.get("name")): each for each in declared}
