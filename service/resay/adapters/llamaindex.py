"""LlamaIndex's messages and tools as a chat request.

Objects are read by their attributes, so llama-index is never imported here.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json

_ROLES = {"chatbot": "assistant", "model": "assistant"}
_CHANGE_NO_ANSWER = {
    "cache": "a hint for the provider's prompt cache",
    "thinking": "chat takes none back, and LlamaIndex's own OpenAI client sends none",
}
_CHAT_FIELDS = ("name", "tool_call_id", "tool_calls", "function_call")
_MEDIA = {"image": "image", "audio": "audio", "document": "data"}  # where each holds its base64


def prepare_params(
    messages: Iterable[Any], *, model: str, tools: Iterable[Any] | None = None, **params: Any
) -> Json:
    """A chat body from `ChatMessage`s and tools. `params` are further fields, such as `seed`.

    Raises TypeError for a value that is not JSON, and ValueError for what chat cannot hold.
    """
    made = [_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    body = {"model": model, "messages": made, **params}
    if defined := [_tool(each, f"tools[{index}]") for index, each in enumerate(tools or ())]:
        body["tools"] = defined
    jsontext.require_json(body)
    return body


def _tool(tool: Any, where: str) -> Json:
    metadata = getattr(tool, "metadata", tool)
    if not hasattr(metadata, "get_parameters_dict"):
        raise TypeError(f"{where} is a {type(tool).__name__}; give a tool, such as a FunctionTool")
    if not metadata.name:
        raise ValueError(f"{where} has no name; set one in its ToolMetadata")
    function = {
        "name": re.sub(r"[^A-Za-z0-9_-]", "_", metadata.name),  # as LlamaIndex sends it
        "description": metadata.description,
        "parameters": metadata.get_parameters_dict(),
    }
    return {"type": "function", "function": function}


def _message(message: Any, where: str) -> Json:
    if not hasattr(message, "blocks"):
        raise TypeError(f"{where} is a {type(message).__name__}; give a ChatMessage")
    blocks = [each for each in message.blocks if each.block_type not in _CHANGE_NO_ANSWER]
    parts = [_part(each, where) for each in blocks if each.block_type != "tool_call"]
    made = {"role": _ROLES.get(message.role.value, message.role.value), "content": _content(parts)}
    made |= _further_fields(message.additional_kwargs)
    if calls := [_call(each, where) for each in blocks if each.block_type == "tool_call"]:
        made["tool_calls"] = calls  # a reply holds its calls twice: as blocks, and as kwargs
    if made["content"] == "" and (made.get("tool_calls") or made.get("function_call")):
        made["content"] = None
    return made


def _further_fields(given: Json) -> Json:
    """The rest of `additional_kwargs` is the application's own notes, which no model is sent."""
    return {name: _plain(given[name]) for name in _CHAT_FIELDS if given.get(name) is not None}


def _plain(value: Any) -> Any:
    """The OpenAI SDK's objects, which LlamaIndex keeps from a reply, as JSON."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True, exclude={"index"})
    return value


def _content(parts: list[Json]) -> str | list[Json]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _call(block: Any, where: str) -> Json:
    arguments = block.tool_kwargs
    if not isinstance(arguments, str):
        jsontext.require_json(arguments, f"{where}.tool_kwargs")
        arguments = json.dumps(arguments)  # with the spaces that LlamaIndex sends
    function = {"name": block.tool_name, "arguments": arguments}
    return {"id": block.tool_call_id, "type": "function", "function": function}


def _part(block: Any, where: str) -> Json:
    match block.block_type:
        case "text":
            return {"type": "text", "text": block.text}
        case "image":
            url = str(block.url) if block.url else _data_url(block, block.image_mimetype, where)
            detail = {"detail": block.detail} if block.detail else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        case "audio":
            audio = {"data": _base64(block, where), "format": block.format}
            return {"type": "input_audio", "input_audio": audio}
        case "document":
            url = _data_url(block, block.document_mimetype, where)
            return {"type": "file", "file": {"filename": block.title, "file_data": url}}
    raise ValueError(f"{where} has a {type(block).__name__}, which a chat request cannot hold")


def _base64(block: Any, where: str) -> str:
    data = getattr(block, _MEDIA[block.block_type])
    if not isinstance(data, bytes):
        kind = type(block).__name__
        raise ValueError(f"{where} has a {kind} without its bytes; read the file, and give those")
    return data.decode("ascii")


def _data_url(block: Any, media_type: str | None, where: str) -> str:
    data = _base64(block, where)
    if not media_type:
        raise ValueError(f"{where} has a {type(block).__name__} of unknown type; set its mimetype")
    return f"data:{media_type};base64,{data}"
