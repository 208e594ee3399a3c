"""A Responses request: its canonical form, the ids in its history, and who runs its tools."""

from collections.abc import Iterator
from typing import Any

from resay.core.jsontext import Json, as_object, as_text, objects
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.canonical import Shape, by_type, each, text_or_parts
from resay.protocol.apis.chat.request import PROMPT_CACHE_OPTIONS
from resay.protocol.tool_ids import IdRewriter, Rank, put_in_order

NOT_IN_KEY = {
    "stream": rules.STREAM,
    "stream_options": rules.STREAM,
    "user": rules.BOOKKEEPING,
    "safety_identifier": rules.BOOKKEEPING,
    "metadata": rules.BOOKKEEPING,
    "service_tier": rules.TIER,
    "prompt_cache_key": rules.PROMPT_CACHE,
    "prompt_cache_retention": rules.PROMPT_CACHE,
    "prompt_cache_options.mode": rules.PROMPT_CACHE,
    "prompt_cache_options.ttl": rules.PROMPT_CACHE,
    "prompt_cache_options.comparison_response_id": rules.PROMPT_CACHE,
    "input[].content[].prompt_cache_breakpoint": rules.PROMPT_CACHE,
    "input[].output[].prompt_cache_breakpoint": rules.PROMPT_CACHE,
}

# The items with which a model asks its caller to do something, and the field that says what.
CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
RESULTS = frozenset({f"{kind}_output" for kind in CALLS} | {"tool_search_output"})
_CALLER_RUNS = frozenset(
    "function custom namespace computer computer_use_preview local_shell apply_patch".split()  # noqa: SIM905
)

_PART = Shape(
    "annotations logprobs parsed file_id file_data file_url filename image_url",
    ignore=["prompt_cache_breakpoint"],
    defaults={"detail": "auto"},
)
_INPUT_TEXT = text_or_parts(_PART, "input_text")
_ASKED = Shape("id status phase", defaults={"type": "message"}, content=_INPUT_TEXT)
_ANSWERED = Shape(
    "id status phase", defaults={"type": "message"}, content=text_or_parts(_PART, "output_text")
)
_REFERENCE = Shape(defaults={"type": "item_reference"})
_CALL = Shape("id status caller namespace async parsed_arguments")
_RESULT = Shape("id status caller name namespace", output=_INPUT_TEXT)


def _message(item: Any) -> Any:
    role = as_object(item).get("role")
    if role is None:
        return _REFERENCE(item) if as_object(item).get("type") != "message" else item
    return _ANSWERED(item) if role == "assistant" else _ASKED(item)


_ITEM = by_type(
    {
        "": _message,
        "message": _message,
        "item_reference": _REFERENCE,
        "reasoning": Shape("status content encrypted_content summary"),
        "function_call": _CALL,
        "custom_tool_call": _CALL,
        "function_call_output": _RESULT,
        "custom_tool_call_output": _RESULT,
    },
    Shape("id status"),
)
_TOOL = Shape("description parameters strict format allowed_callers defer_loading output_schema")


def _input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if type(value) is str else each(_ITEM)(value)


BODY = Shape(
    """model access_programs background_options context_management conversation image include
    instructions max_output_tokens max_tool_calls moderation parallel_tool_calls
    previous_response_id storage_routing store temperature top_logprobs top_p""",
    ignore=rules.top_level(NOT_IN_KEY),
    defaults={
        "tool_choice": "auto",
        "truncation": "disabled",
        "background": False,
        "text": {},
        "prompt_cache_options": {},
    },
    input=_input,
    tools=rules.tool_set(_TOOL),
    text=Shape(
        "verbosity", defaults={"format": {"type": "text"}}, format=Shape("description strict")
    ),
    reasoning=Shape("effort summary generate_summary mode context"),
    prompt=Shape("variables version"),
    prompt_cache_options=PROMPT_CACHE_OPTIONS,
)


def restore_ids(items: list[Any], ids: IdRewriter) -> None:
    ranks: list[Rank] = []
    for index, item in enumerate(items):
        kind = as_text(as_object(item).get("type"))
        if kind in RESULTS:
            # This one result has its call's id in `id`.
            field = "id" if kind == "local_shell_call_output" else "call_id"
            ids.start_batch()
            if rank := ids.result(item, "call_id" if "call_id" in item else field):
                ranks.append(rank)
                continue
        elif kind in CALLS:
            ids.call(item, "call_id")
        if ranks:
            put_in_order(items, index, ranks)
    put_in_order(items, len(items), ranks)


def all_tools(body: Json) -> Iterator[Json]:
    """The request's tools, with those in namespaces and those that its history adds."""
    holders = [body, *(item for item in objects(body.get("input")) if "tools" in item)]
    while holders:
        tools = objects(holders.pop().get("tools"))
        holders += [tool for tool in tools if "tools" in tool]
        yield from tools


def provider_runs(tool: Json) -> bool:
    """Any tool that is not known to run at the caller is taken to run at the provider."""
    kind = as_text(tool.get("type"))
    if kind == "shell":
        return as_object(tool.get("environment")).get("type") not in (None, "local")
    return kind not in _CALLER_RUNS and tool.get("execution") != "client"
