"""A language model's call options as a chat request. No option is dropped unseen."""

from typing import Any

from resay.core.errors import invalid
from resay.core.jsontext import Json
from resay.protocol.apis.ai_sdk import prompt, shapes
from resay.protocol.apis.ai_sdk.shapes import untranslatable

_OF_CALL = {
    "openai.logitBias": "logit_bias",
    "openai.maxCompletionTokens": "max_completion_tokens",
    "openai.metadata": "metadata",
    "openai.parallelToolCalls": "parallel_tool_calls",
    "openai.prediction": "prediction",
    "openai.promptCacheKey": "prompt_cache_key",
    "openai.promptCacheOptions": "prompt_cache_options",
    "openai.promptCacheRetention": "prompt_cache_retention",
    "openai.reasoningEffort": "reasoning_effort",
    "openai.safetyIdentifier": "safety_identifier",
    "openai.serviceTier": "service_tier",
    "openai.store": "store",
    "openai.textVerbosity": "verbosity",
    "openai.user": "user",
}
_AS_WRITTEN = "openaiCompatible."  # options for a server's own fields, such as `min_p`
_UNDER_EITHER = ("reasoningEffort", "strictJsonSchema", "textVerbosity")
_NOT_AS_WRITTEN = ("stream", "stream_options", "n")  # a generate result is one whole answer


def chat_request(body: Json) -> Json:
    """Raises Refused, naming the option, for what chat cannot say."""
    call = shapes.read(body)
    _check_headers(call.headers or {})
    options = _with_openai_names(shapes.flat_options(call))
    system_role = _one_of(options, "openai.systemMessageMode", "system", "developer")
    strict = _one_of(options, "openai.strictJsonSchema", True, False)
    chat = _without_nulls(
        model=call.model,
        messages=prompt.messages(call.prompt),
        tools=[_tool(tool) for tool in call.tools or []] or None,
        tool_choice=_tool_choice(call),
        response_format=_response_format(call.response_format, strict),
        max_completion_tokens=call.max_output_tokens,
        temperature=call.temperature,
        top_p=call.top_p,
        top_k=call.top_k,
        presence_penalty=call.presence_penalty,
        frequency_penalty=call.frequency_penalty,
        stop=call.stop_sequences or None,
        seed=call.seed,
        reasoning_effort=None if call.reasoning == "provider-default" else call.reasoning,
    )
    for message in chat["messages"]:
        if message["role"] == "system":
            message["role"] = system_role
    _add(chat, _logprobs(options.pop("openai.logprobs", False)))
    _add(chat, _take_as_written(options))
    _add(chat, shapes.option_fields(options, _OF_CALL))
    return chat


def _with_openai_names(options: Json) -> Json:
    """The SDK reads these under either provider. As written, a server would pass them over."""
    for name in _UNDER_EITHER:
        if (value := options.pop(_AS_WRITTEN + name, None)) is not None:
            _add(options, {f"openai.{name}": value})
    return options


def _without_nulls(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _add(target: Json, fields: Json) -> None:
    for name, value in fields.items():
        if target.setdefault(name, value) != value:
            raise invalid(f"providerOptions and another option both set `{name}`; keep one")


def _check_headers(headers: dict[str, str | None]) -> None:
    for name, value in headers.items():
        if value is not None and name.lower() != "user-agent":
            way_out = "a header that changes the answer belongs in the message's own `headers`"
            raise untranslatable(f"headers.{name}", way_out)


def _one_of(options: Json, path: str, default: Any, other: Any) -> Any:
    value = options.pop(path, default)
    if type(value) is not type(default) or value not in (default, other):
        way_out = f"use {default} or {other}".lower()
        raise untranslatable(f"providerOptions.{path} with this value", way_out)
    return value


def _logprobs(given: object) -> Json:
    if type(given) is bool:
        return {"logprobs": True} if given else {}
    if type(given) is not int:
        raise invalid("providerOptions.openai.logprobs must be true, false or a whole number")
    return {"logprobs": True, "top_logprobs": given}


def _take_as_written(options: Json) -> Json:
    paths = [path for path in options if path.startswith(_AS_WRITTEN)]
    fields = {path.removeprefix(_AS_WRITTEN): options.pop(path) for path in paths}
    for name in _NOT_AS_WRITTEN:
        if name in fields:
            raise invalid(f"providerOptions.{_AS_WRITTEN}{name}: ai-sdk gives one whole answer")
    return fields


def _tool(tool: shapes.SdkTool) -> Json:
    shapes.options_of(tool)
    if tool.input_examples:
        way_out = "put them in the description, as addToolInputExamplesMiddleware does"
        raise untranslatable("inputExamples", way_out)
    function = _without_nulls(
        name=tool.name,
        description=tool.description,
        parameters=tool.input_schema,
        strict=tool.strict,
    )
    return {"type": "function", "function": function}


def _tool_choice(call: shapes.CallOptions) -> str | Json | None:
    choice = call.tool_choice
    if choice is None:
        return None
    if (choice.type == "tool") != (choice.tool_name is not None):
        raise invalid("toolChoice has a toolName if, and only if, its type is `tool`")
    if not call.tools:
        if choice.type in ("auto", "none"):
            return None  # version 7 always sends one, and OpenAI refuses it without tools
        raise invalid("toolChoice asks for a tool, and there are no tools")
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.tool_name}}
    return choice.type


def _response_format(
    given: shapes.TextFormat | shapes.JsonFormat | None, strict: bool
) -> Json | None:
    if not isinstance(given, shapes.JsonFormat):
        return None
    if given.schema is None:
        if given.name or given.description:
            raise untranslatable("responseFormat with a name or description but no schema")
        return {"type": "json_object"}
    described = _without_nulls(
        name=given.name or "response",
        description=given.description,
        schema=given.schema,
        strict=strict,
    )
    return {"type": "json_schema", "json_schema": described}
