"""The call options that have a form in chat. Any other field or `type` is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from resay.core import jsontext
from resay.core.errors import Refused, invalid
from resay.core.jsontext import Json

Number = int | float  # `float` alone would turn 0 into 0.0, which has another key


class SdkShape(Struct, rename="camel", forbid_unknown_fields=True):
    """A value of the AI SDK, with its fields in camel case."""


class WithOptions(SdkShape, kw_only=True):
    """A value that may have `providerOptions`."""

    provider_options: dict[str, Json] | None = None


class InlineData(SdkShape, tag="data"):
    """A file's bytes."""

    data: str


class UrlData(SdkShape, tag="url"):
    """A file's URL."""

    url: str
    original_url: str | None = None


class ReferenceData(SdkShape, tag="reference"):
    """A file that a provider holds."""

    reference: dict[str, str]


class TextData(SdkShape, tag="text"):
    """A file's text."""

    text: str


class Text(WithOptions, tag="text"):
    """A text part of a message."""

    text: str


class File(WithOptions, tag="file"):
    """A file part of a message."""

    data: str | InlineData | UrlData | ReferenceData | TextData  # version 6 has only the string
    media_type: str
    filename: str | None = None
    original_url: str | None = None


class Reasoning(WithOptions, tag="reasoning"):
    """A reasoning part of a message."""

    text: str


class ToolCallPart(WithOptions, tag="tool-call"):
    """A tool call in a message."""

    tool_call_id: str
    tool_name: str
    input: Any = None
    provider_executed: bool | None = None


class TextOutput(WithOptions, tag="text"):
    """A tool's output as text."""

    value: str


class JsonOutput(WithOptions, tag="json"):
    """A tool's output as JSON."""

    value: Any = None


class ErrorText(WithOptions, tag="error-text"):
    """A tool's error as text."""

    value: str


class ErrorJson(WithOptions, tag="error-json"):
    """A tool's error as JSON."""

    value: Any = None


class ExecutionDenied(WithOptions, tag="execution-denied"):
    """A tool call that the user did not allow."""

    reason: str | None = None


class ContentOutput(WithOptions, tag="content"):
    """A tool's output as parts."""

    value: list[Text]


Output = TextOutput | JsonOutput | ErrorText | ErrorJson | ExecutionDenied | ContentOutput


class ToolResultPart(WithOptions, tag="tool-result"):
    """A tool result in a message."""

    tool_call_id: str
    output: Output
    tool_name: str | None = None


class System(WithOptions, tag="system", tag_field="role"):
    """A system message."""

    content: str


class User(WithOptions, tag="user", tag_field="role"):
    """A user's message."""

    content: str | list[Text | File]


class Assistant(WithOptions, tag="assistant", tag_field="role"):
    """A model's message."""

    content: str | list[Text | Reasoning | ToolCallPart]


class ToolMessage(WithOptions, tag="tool", tag_field="role"):
    """A message of tool results."""

    content: list[ToolResultPart]


Message = System | User | Assistant | ToolMessage


class SdkTool(WithOptions, tag="function"):
    """A tool's definition."""

    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None


class ToolChoice(SdkShape):
    """Which tool the model must call."""

    type: Literal["auto", "none", "required", "tool"]
    tool_name: str | None = None


class TextFormat(SdkShape, tag="text"):
    """An answer in plain text."""


class JsonFormat(SdkShape, tag="json"):
    """An answer in JSON."""

    schema: Json | None = None
    name: str | None = None
    description: str | None = None


class CallOptions(WithOptions):
    """A whole request."""

    model: Annotated[str, Meta(min_length=1)]
    prompt: list[Message]
    max_output_tokens: int | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: int | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    stop_sequences: list[str] | None = None
    seed: int | None = None
    reasoning: str | None = None
    response_format: TextFormat | JsonFormat | None = None
    tools: list[SdkTool] | None = None
    tool_choice: ToolChoice | None = None
    headers: dict[str, str | None] | None = None
    abort_signal: Any = None  # changes no answer: it only ends the caller's wait
    include_raw_chunks: bool | None = None  # changes no answer: it is about streams


def read(body: Json) -> CallOptions:
    # Tool inputs and outputs become text, in which `1.0` is not `1`. With plain numbers, the body
    # that is keyed and the body that is sent give the same text.
    try:
        return msgspec.convert(_decode_plain(jsontext.encode(body)), CallOptions)
    except msgspec.ValidationError as error:
        why = str(error).replace("`$", "`body")
        shown = why if len(why) <= 300 else f"{why[:150]}...{why[-150:]}"
        raise invalid(f"these AI SDK options have no form in a chat request: {shown}") from None


def untranslatable(what: str, way_out: str = "leave it out") -> Refused:
    return invalid(f"the AI SDK's {what[:200]} has no form in a chat request; {way_out}")


_decode_plain = msgspec.json.Decoder(float_hook=jsontext.plain_number).decode


# Gemini signs its tool calls in `extra_content`, and wants that back in the history.
EXTRA_CONTENT = "resay.extraContent"

CHANGE_NO_ANSWER = {
    "openai.itemId": "it names a Responses item, whose content is in the prompt as well",
    "openai.promptCacheBreakpoint": "a hint for the provider's prompt cache",
    "anthropic.cacheControl": "a hint for the provider's prompt cache",
}


def flat_options(holder: WithOptions) -> Json:
    """The options that count, each as `provider.name`."""
    return {
        path: value
        for provider, options in (holder.provider_options or {}).items()
        for name, value in options.items()
        if value is not None and (path := f"{provider}.{name}") not in CHANGE_NO_ANSWER
    }


def option_fields(options: Json, known: Mapping[str, str]) -> Json:
    """Options under their chat names. One that is not `known` is refused."""
    for path in options:
        if path not in known:
            raise untranslatable(f"providerOptions.{path}")
    return {known[path]: value for path, value in options.items()}


def options_of(holder: WithOptions, known: Mapping[str, str] = {}) -> Json:
    return option_fields(flat_options(holder), known) if holder.provider_options else {}
