"""A chat answer as the result of a language model's `doGenerate`."""

from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis.ai_sdk.shapes import EXTRA_CONTENT

_FINISH_REASONS = {
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_calls": "tool-calls",
    "function_call": "tool-calls",
    "error": "error",
}


def generate_result(answer: Json) -> Json:
    """What is unknown is left out: the SDK tests for `undefined`, which null is not."""
    choice = next(iter(objects(answer.get("choices"))), {})
    message = as_object(choice.get("message"))
    logprobs = as_object(choice.get("logprobs")).get("content")
    return {
        "content": _content(message),
        "finishReason": _finish_reason(as_text(choice.get("finish_reason")), message),
        "usage": _usage(as_object(answer.get("usage"))),
        # No timestamp: it must be a Date, which JSON cannot hold.
        "response": _known(id=as_text(answer.get("id")), modelId=as_text(answer.get("model"))),
        "warnings": [],
        **_known(providerMetadata=logprobs and {"openai": {"logprobs": logprobs}}),
    }


def _known(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _content(message: Json) -> list[Json]:
    content = message.get("content")
    said = as_text(content) or "".join(as_text(part.get("text")) for part in objects(content))
    texts = (
        ("reasoning", as_text(message.get("reasoning_content") or message.get("reasoning"))),
        ("text", said or as_text(as_object(message.get("audio")).get("transcript"))),
        ("text", as_text(message.get("refusal"))),
    )
    return [
        *({"type": kind, "text": text} for kind, text in texts if text),
        *map(_call, objects(message.get("tool_calls"))),
        *_sources(objects(message.get("annotations"))),
    ]


def _call(call: Json) -> Json:
    function = as_object(call.get("function"))
    arguments = function.get("arguments")
    provider, _, option = EXTRA_CONTENT.partition(".")
    extra = call.get("extra_content")
    return {
        "type": "tool-call",
        "toolCallId": as_text(call.get("id")),
        "toolName": as_text(function.get("name")),
        "input": arguments if type(arguments) is str else jsontext.encode(arguments or {}).decode(),
        **_known(providerMetadata=extra and {provider: {option: extra}}),
    }


def _sources(annotations: list[Json]) -> list[Json]:
    cited = [as_object(each.get("url_citation")) for each in annotations]
    return [
        {"type": "source", "sourceType": "url", "id": f"source-{index}", "url": each["url"]}
        | _known(title=as_text(each.get("title")))
        for index, each in enumerate(cited)
        if as_text(each.get("url"))
    ]


def _finish_reason(raw: str, message: Json) -> Json:
    unified = _FINISH_REASONS.get(raw, "other")
    if unified == "stop" and message.get("refusal"):
        unified = "content-filter"
    elif raw in ("stop", "") and objects(message.get("tool_calls")):
        unified = "tool-calls"  # many servers say "stop" after a call
    return _known(unified=unified, raw=raw)


def _usage(usage: Json) -> Json:
    if not usage:
        return {"inputTokens": {}, "outputTokens": {}}
    prompt, output = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
    details = as_object(usage.get("prompt_tokens_details"))
    read, write = (as_count(details.get(name)) for name in ("cached_tokens", "cache_write_tokens"))
    thought = as_count(as_object(usage.get("completion_tokens_details")).get("reasoning_tokens"))
    fresh = max(prompt - read - write, 0)
    return {
        "inputTokens": {"total": prompt, "noCache": fresh, "cacheRead": read, "cacheWrite": write},
        "outputTokens": {"total": output, "text": max(output - thought, 0), "reasoning": thought},
        "raw": usage,
    }


def text_of_result(result: Json) -> str:
    parts = objects(result.get("content"))
    return "".join(as_text(part.get("text")) for part in parts if part.get("type") == "text")
