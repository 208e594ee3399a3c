"""The provider's side of chat, Responses and Messages: read strictly, and write an answer."""

import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, as_object, as_text, objects
from resay.testing.script import Asked, Say

# From an API's usual prefix and a call's position in its answer, to the call's id.
MakeId = Callable[[str, int], str | None]

INPUT_TOKENS, OUTPUT_TOKENS = 20, 10


class Rejected(Exception):
    """A request to which a real provider would answer 400."""


def random_id(prefix: str, _position: int = 0) -> str:
    return prefix + secrets.token_hex(12)


def _text(content: Any) -> str:
    return as_text(content) or "".join(as_text(part.get("text")) for part in objects(content))


def _prompt(messages: list[Json]) -> str:
    said = [_text(each.get("content")) for each in messages if each.get("role") == "user"]
    return next(filter(None, reversed(said)), "")


def _schemas(tools: list[Json], field: str) -> dict[str, Json]:
    return {tool["name"]: as_object(tool.get(field)) for tool in tools if "name" in tool}


def _check_pairs(calls: list[Any], results: list[Any]) -> None:
    if Counter(map(repr, calls)) != Counter(map(repr, results)):
        raise Rejected(f"the tool calls {calls} and the results {results} do not pair up")


class Model:
    """Plays the model behind OpenAI's and Anthropic's APIs.

    Each API's method fills in `asked`, and gives the function that writes its answer.
    """

    def __init__(self, make_id: MakeId) -> None:
        self.make_id = make_id
        self._responses: dict[str, list[Json]] = {}
        self._items: dict[str, Json] = {}

    def chat(self, asked: Asked) -> Callable[[Say], Json]:
        body = asked.body
        messages = objects(body.get("messages"))
        results = [each for each in messages if each.get("role") == "tool"]
        calls = [call for each in messages for call in objects(each.get("tool_calls"))]
        _check_pairs([call.get("id") for call in calls], [r.get("tool_call_id") for r in results])
        functions = [as_object(tool.get("function")) for tool in objects(body.get("tools"))]
        asked.prompt, asked.tools = _prompt(messages), _schemas(functions, "parameters")
        asked.results = [_text(each.get("content")) for each in results]
        return lambda say: {
            "id": random_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body.get("model"),
            "choices": [self._choice(index, say) for index in range(body.get("n") or 1)],
            "usage": {
                "prompt_tokens": INPUT_TOKENS,
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }

    def _choice(self, index: int, say: Say) -> Json:
        message: Json = {"role": "assistant", "content": say.text}
        for position, (name, arguments) in enumerate(say.calls):
            function = {"name": name, "arguments": jsontext.encode(arguments).decode()}
            call = {"id": self.make_id("call_", position), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        reason = "tool_calls" if say.calls else "stop"
        return {"index": index, "message": message, "finish_reason": reason}

    def responses(self, asked: Asked) -> Callable[[Say], Json]:
        items = self._history(asked.body)
        calls, results = (
            [item for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        _check_pairs([call.get("call_id") for call in calls], [r.get("call_id") for r in results])
        asked.prompt = _prompt(items)
        asked.tools = _schemas(objects(asked.body.get("tools")), "parameters")
        asked.results = [_text(each.get("output")) for each in results]
        return lambda say: self._response(asked.body, items, say)

    def _history(self, body: Json) -> list[Json]:
        given = body.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)
        try:
            previous = body.get("previous_response_id")
            return (self._responses[previous] if previous else []) + [
                self._items[item["id"]] if item.get("type") == "item_reference" else item
                for item in items
            ]
        except KeyError as missing:
            raise Rejected(f"{missing} is not stored here") from None

    def _response(self, body: Json, history: list[Json], say: Say) -> Json:
        output: list[Json] = []
        if body.get("reasoning"):
            summary = [{"type": "summary_text", "text": "Thinking it over."}]
            output.append({"id": random_id("rs_"), "type": "reasoning", "summary": summary})
        if say.text is not None:
            part = {"type": "output_text", "text": say.text, "annotations": []}
            said = {"type": "message", "role": "assistant", "content": [part]}
            output.append({"id": random_id("msg_"), "status": "completed", **said})
        for position, (name, arguments) in enumerate(say.calls):
            call = {
                "type": "function_call",
                "call_id": self.make_id("call_", position),
                "name": name,
            }
            written = jsontext.encode(arguments).decode()
            output.append(
                {"id": random_id("fc_"), "status": "completed", **call, "arguments": written}
            )
        response_id = random_id("resp_")
        if body.get("store") is not False:
            self._responses[response_id] = history + output
            self._items |= {item["id"]: item for item in output}
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "completed",
            "model": body.get("model"),
            "output": output,
            "metadata": body.get("metadata") or {},
            "user": body.get("user"),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def messages(self, asked: Asked) -> Callable[[Say], Json]:
        messages = objects(asked.body.get("messages"))
        blocks = [block for each in messages for block in objects(each.get("content"))]
        calls = [block.get("id") for block in blocks if block.get("type") == "tool_use"]
        results = [block for block in blocks if block.get("type") == "tool_result"]
        _check_pairs(calls, [block.get("tool_use_id") for block in results])
        if len(set(calls)) < len(calls):
            raise Rejected("tool_use ids must be unique")
        for position, message in enumerate(messages):
            for block in objects(message.get("content")):
                if "thinking" in block and block.get("signature") != _sign(messages[:position]):
                    raise Rejected(
                        "a thinking block's signature does not fit the history before it"
                    )
        asked.prompt = _prompt(messages)
        asked.tools = _schemas(objects(asked.body.get("tools")), "input_schema")
        asked.results = [_text(block.get("content")) for block in results]
        return lambda say: self._message(asked.body, say)

    def _message(self, body: Json, say: Say) -> Json:
        content: list[Json] = []
        if body.get("thinking"):
            signature = _sign(objects(body.get("messages")))
            content.append({"type": "thinking", "thinking": "Thinking.", "signature": signature})
        if say.text is not None:
            content.append({"type": "text", "text": say.text})
        for position, (name, arguments) in enumerate(say.calls):
            call_id = self.make_id("toolu_", position)
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        return {
            "id": random_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": body.get("model"),
            "content": content,
            "stop_reason": "tool_use" if say.calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }


def _sign(history: list[Json]) -> str:
    """Sign what was said and the tool ids, in order, as Anthropic's newer models do."""
    signed = [
        [message.get("role"), _text(message.get("content"))]
        + [
            [block.get("id"), block.get("tool_use_id"), _text(block.get("content"))]
            for block in objects(message.get("content"))
            if block.get("type") in ("tool_use", "tool_result")
        ]
        for message in history
    ]
    return hashlib.sha256(jsontext.encode(signed)).hexdigest()
