"""A Messages request: its canonical form, the ids in its history, and who runs its tools."""

from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.canonical import Shape, by_type, each, text_or_parts, unchanged
from resay.protocol.tool_ids import IdRewriter, Rank, put_in_order

NOT_IN_KEY = {
    "stream": rules.STREAM,
    "metadata": rules.BOOKKEEPING,
    "service_tier": rules.TIER,
    "speed": rules.TIER,
    "cache_control": rules.PROMPT_CACHE,
    "system[].cache_control": rules.PROMPT_CACHE,
    "tools[].cache_control": rules.PROMPT_CACHE,
    "messages[].content[].cache_control": rules.PROMPT_CACHE,
    "messages[].content[].content[].cache_control": rules.PROMPT_CACHE,
}

_HINT = ["cache_control"]
_CALLER_RUNS = ("custom", "bash_", "text_editor_", "computer_", "memory_", "browser_")

_INNER = Shape("citations title context parsed_output transformations", ignore=_HINT)
_BLOCK = by_type(
    {
        "tool_use": Shape("caller toolset_name", ignore=_HINT, input=unchanged),
        "tool_result": Shape(
            "status toolset_name",
            ignore=_HINT,
            defaults={"is_error": False},
            content=text_or_parts(_INNER),
        ),
        "search_result": Shape("citations", ignore=_HINT, content=each(_INNER)),
    },
    _INNER,
)
_TOOL = Shape(
    "description input_examples allowed_callers eager_input_streaming",
    ignore=_HINT,
    defaults={"type": "custom", "strict": False, "defer_loading": False},
)

BODY = Shape(
    """model max_tokens container diagnostics inference_geo temperature top_p top_k thinking
    billing_policy compaction context_management fallback_credit_token fallbacks mcp_servers
    resumption server_timeout_minutes thread output_format""",
    ignore=rules.top_level(NOT_IN_KEY),
    defaults={"tool_choice": {"type": "auto"}, "output_config": {}},
    messages=each(Shape(content=text_or_parts(_BLOCK))),
    system=text_or_parts(_INNER),
    tools=rules.tool_set(_TOOL),
    tool_choice=Shape(defaults={"disable_parallel_tool_use": False}),
    stop_sequences=rules.stop_sequences,
    output_config=Shape("effort format"),
)


def restore_ids(messages: list[Json], ids: IdRewriter) -> None:
    for message in messages:
        if type(blocks := message.get("content")) is list:
            ids.start_batch()
            _restore_blocks(blocks, ids)


def _restore_blocks(blocks: list[Any], ids: IdRewriter) -> None:
    ranks: list[Rank] = []
    for index, block in enumerate(blocks):
        kind = as_object(block).get("type")
        if kind == "tool_result":
            # Thinking is signed over the order in which the provider first saw the results,
            # which is known to be the order of the calls only if resay made their ids.
            ours = ids.is_ours(block.get("tool_use_id"))
            if (rank := ids.result(block, "tool_use_id")) and ours:
                ranks.append(rank)
                continue
        elif kind == "tool_use":
            ids.call(block, "id")
        if ranks:
            put_in_order(blocks, index, ranks)
    put_in_order(blocks, len(blocks), ranks)


def all_tools(body: Json) -> list[Json]:
    """The request's tools, with those that its system messages add."""
    system = [each for each in objects(body.get("messages")) if each.get("role") == "system"]
    blocks = [block for message in system for block in objects(message.get("content"))]
    added = [
        as_object(block.get("tool")) for block in blocks if block.get("type") == "tool_addition"
    ]
    named = [as_object(tool.get("definition")) or {"name": tool.get("name")} for tool in added]
    return objects(body.get("tools")) + named


def provider_runs(tool: Json) -> bool:
    """Any tool that is not known to run at the caller is taken to run at the provider."""
    return not (as_text(tool.get("type")) or "custom").startswith(_CALLER_RUNS)


def defers_tools(body: Json) -> bool:
    """A tool that is loaded on demand is in no prefix, and takes no marker."""
    return any(tool.get("defer_loading") for tool in objects(body.get("tools")))
