"""A chat request: its canonical form and the ids in its history."""

from typing import Any

from resay.core.jsontext import Json
from resay.protocol.apis import canonical as rules
from resay.protocol.apis.canonical import Shape, by_type, each, text_or_parts
from resay.protocol.tool_ids import IdRewriter, Rank, put_in_order

NOT_IN_KEY = {
    "stream": rules.STREAM,
    "stream_options": rules.STREAM,
    "user": rules.BOOKKEEPING,
    "safety_identifier": rules.BOOKKEEPING,
    "metadata": rules.BOOKKEEPING,
    "store": "it keeps a copy for the provider's dashboard, which no later request can use",
    "service_tier": rules.TIER,
    "prediction": "a guess at the answer that the model checks; it changes price and speed only",
    "prompt_cache_key": rules.PROMPT_CACHE,
    "prompt_cache_retention": rules.PROMPT_CACHE,
    "prompt_cache_options.mode": rules.PROMPT_CACHE,
    "prompt_cache_options.ttl": rules.PROMPT_CACHE,
    "prompt_cache_options.comparison_response_id": rules.PROMPT_CACHE,
    "messages[].content[].prompt_cache_breakpoint": rules.PROMPT_CACHE,
}

PROMPT_CACHE_OPTIONS = Shape(
    ignore=["mode", "ttl", "comparison_response_id"], defaults={"prewarm": False}
)

_PART = Shape(
    ignore=["prompt_cache_breakpoint"],
    image_url=Shape(defaults={"detail": "auto"}),
    file=Shape("file_data file_id filename"),
)
_CALL = Shape(defaults={"type": "function"}, function=Shape("parsed_arguments"))
_MESSAGE = Shape(
    "name refusal audio function_call annotations parsed",
    content=text_or_parts(_PART),
    tool_calls=each(_CALL),
)
_FUNCTION = Shape("description parameters", defaults={"strict": False})
_TOOL = by_type(
    {"function": Shape(function=_FUNCTION), "custom": Shape(custom=Shape("description format"))}
)


def _messages(messages: Any) -> Any:
    if type(messages) is list:
        for index, message in enumerate(messages):
            if type(message) is not dict or not _tidy_usual(message):
                messages[index] = _MESSAGE(message)
    return messages


def _tidy_usual(message: Json) -> bool:
    """Do what _MESSAGE would, in place and faster, if this is one of the usual messages."""
    if type(message.get("role")) is not str:
        return False
    content, size = message.get("content"), len(message)
    if type(content) is str and size == 2 + (type(message.get("tool_call_id")) is int):
        return True
    calls = message.get("tool_calls")
    if type(calls) is not list or not calls or size != 2 + ("content" in message):
        return False
    for call in calls:
        if type(call) is not dict or len(call) != 3 or call.get("type") != "function":
            return False
        function = call.get("function")
        if type(function) is not dict or len(function) != 2 or type(call.get("id")) is not int:
            return False
        if type(function.get("name")) is not str or type(function.get("arguments")) is not str:
            return False
        del call["type"]
    if content is None:
        message.pop("content", None)
    return content is None or type(content) is str


_BODY = Shape(
    """model audio frequency_penalty function_call functions logit_bias max_completion_tokens
    max_tokens moderation parallel_tool_calls presence_penalty reasoning_effort seed temperature
    top_logprobs top_p verbosity web_search_options""",
    ignore=rules.top_level(NOT_IN_KEY),
    defaults={
        "tool_choice": "auto",
        "n": 1,
        "logprobs": False,
        "modalities": ["text"],
        "response_format": {"type": "text"},
        "prompt_cache_options": {},
    },
    messages=_messages,
    tools=rules.tool_set(_TOOL),
    stop=rules.stop_sequences,
    response_format=Shape(json_schema=Shape("description", defaults={"strict": False})),
    prompt_cache_options=PROMPT_CACHE_OPTIONS,
)


# Fields for which null is not absence at vLLM, each with the field that makes that matter.
_NULL_COUNTS = {
    "tool_choice": "tools",  # null turns the parsing of tool calls off
    "top_logprobs": "logprobs",  # null turns logprobs off
}


def canonical(body: Json) -> Json:
    keyed: Json = _BODY(body)
    for name, matters_with in _NULL_COUNTS.items():
        if matters_with in keyed and body.get(name, "absent") is None:
            keyed[name] = None
    return keyed


def restore_ids(messages: list[Any], ids: IdRewriter) -> None:
    ranks: list[Rank] = []
    for index, message in enumerate(messages):
        if type(message) is dict:
            if "tool_call_id" in message and (rank := ids.result(message, "tool_call_id")):
                ranks.append(rank)
                continue
            if type(calls := message.get("tool_calls")) is list:
                ids.start_batch()
                for call in calls:
                    if type(call) is dict:
                        ids.call(call, "id")
        if ranks:
            put_in_order(messages, index, ranks)
    put_in_order(messages, len(messages), ranks)
