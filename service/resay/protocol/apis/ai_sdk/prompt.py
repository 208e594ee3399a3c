"""The AI SDK's `prompt` as chat messages."""

from typing import Any, assert_never

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.protocol.apis.ai_sdk import shapes
from resay.protocol.apis.ai_sdk.shapes import EXTRA_CONTENT, options_of, untranslatable

_OF_MESSAGE = {"openai.name": "name"}
_OF_CALL = {EXTRA_CONTENT: "extra_content"}
_OF_IMAGE = {"openai.imageDetail": "detail"}
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def messages(prompt: list[shapes.Message]) -> list[Json]:
    return [each for message in prompt for each in _as_messages(message)]


def _as_messages(message: shapes.Message) -> list[Json]:
    match message:
        case shapes.System():
            made: Json = {"role": "system", "content": message.content}
        case shapes.User():
            made = {"role": "user", "content": _user_content(message.content)}
        case shapes.Assistant():
            made = _assistant(message.content)
        case shapes.ToolMessage():
            options_of(message)
            return [_result(part) for part in message.content]
        case other:
            assert_never(other)
    return [made | options_of(message, _OF_MESSAGE)]


def _text(part: shapes.Text | shapes.Reasoning) -> str:
    options_of(part)
    return part.text


def _json_text(value: Any) -> str:
    return jsontext.encode(value).decode()


def _user_content(content: str | list[shapes.Text | shapes.File]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if len(content) == 1 and isinstance(content[0], shapes.Text):
        return _text(content[0])  # the form that every server takes
    return [
        _file(part, index) if isinstance(part, shapes.File) else _text_part(_text(part))
        for index, part in enumerate(content)
    ]


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _file(part: shapes.File, index: int) -> Json:
    data = part.data
    if isinstance(data, str):  # base64 has no colon
        is_url = ":" in data[:32]
        data = shapes.UrlData(data, part.original_url) if is_url else shapes.InlineData(data)
    is_image = part.media_type.partition("/")[0] == "image"
    if is_image and isinstance(data, shapes.UrlData | shapes.InlineData):
        image = {"url": _image_url(part.media_type, data), **options_of(part, _OF_IMAGE)}
        return {"type": "image_url", "image_url": image}
    options_of(part)
    match data:
        case shapes.TextData():
            return _text_part(data.text)
        case shapes.ReferenceData() if "openai" in data.reference:
            return {"type": "file", "file": {"file_id": data.reference["openai"]}}
        case shapes.InlineData() if part.media_type in _AUDIO_FORMATS:
            audio = {"data": data.data, "format": _AUDIO_FORMATS[part.media_type]}
            return {"type": "input_audio", "input_audio": audio}
        case shapes.InlineData() if part.media_type == "application/pdf":
            name, url = part.filename or f"part-{index}.pdf", _data_url(part.media_type, data)
            return {"type": "file", "file": {"filename": name, "file_data": url}}
    raise untranslatable(
        f"file part with this kind of data and the mediaType {part.media_type!r}",
        "send an image, a file's id at OpenAI, or WAV, MP3 or PDF as base64",
    )


def _image_url(media_type: str, data: shapes.UrlData | shapes.InlineData) -> str:
    if isinstance(data, shapes.UrlData):
        return data.original_url or data.url
    if media_type.partition("/")[2] in ("", "*"):
        raise untranslatable(f"mediaType {media_type!r}", "name the format, as in image/png")
    return _data_url(media_type, data)


def _data_url(media_type: str, data: shapes.InlineData) -> str:
    return f"data:{media_type};base64,{data.data}"


def _assistant(content: str | list[shapes.Text | shapes.Reasoning | shapes.ToolCallPart]) -> Json:
    if isinstance(content, str):
        return {"role": "assistant", "content": content}
    text = "".join(_text(part) for part in content if isinstance(part, shapes.Text))
    message: Json = {"role": "assistant", "content": text}
    if thought := "".join(_text(part) for part in content if isinstance(part, shapes.Reasoning)):
        message["reasoning_content"] = thought
    if calls := [_call(part) for part in content if isinstance(part, shapes.ToolCallPart)]:
        message |= {"content": text or None, "tool_calls": calls}
    return message


def _call(part: shapes.ToolCallPart) -> Json:
    if part.provider_executed:
        raise untranslatable("tool call with providerExecuted")
    function = {"name": part.tool_name, "arguments": _arguments(part.input)}
    call = {"id": part.tool_call_id, "type": "function", "function": function}
    return call | options_of(part, _OF_CALL)


def _arguments(given: Any) -> str:
    """A string is the model's own text, which the SDK could not parse."""
    return given if isinstance(given, str) else _json_text({} if given is None else given)


def _result(part: shapes.ToolResultPart) -> Json:
    options_of(part, _OF_CALL)  # the SDK copies a call's options to its result
    options_of(part.output)
    return {"role": "tool", "tool_call_id": part.tool_call_id, "content": _output(part.output)}


def _output(output: shapes.Output) -> str | list[Json]:
    match output:
        case shapes.TextOutput():
            return output.value
        case shapes.JsonOutput():
            return _json_text(output.value)
        case shapes.ErrorText() | shapes.ErrorJson():
            return _json_text({"error": output.value})  # chat has no flag for an error
        case shapes.ExecutionDenied():
            return output.reason or "Tool call execution denied."
        case shapes.ContentOutput():
            return [_text_part(_text(part)) for part in output.value] or ""
        case other:
            assert_never(other)
