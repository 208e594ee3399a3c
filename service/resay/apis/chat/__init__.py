"""OpenAI's chat completions API, which most other servers speak too."""

from collections.abc import Sequence

from resay.apis import base
from resay.apis.base import Api, Assembler, Bypass, Call, Cut, Tokens, ToolOutput
from resay.apis.canonical import tool_name
from resay.apis.chat import request, stream
from resay.jsontext import Json, as_count, as_object, as_text, objects
from resay.tool_ids import IdRewriter

_FINISH_FLAWS = {"content_filter": "filtered", "error": "incomplete", "abort": "incomplete"}


def _call(holder: Json, choice: int, index: int) -> Call:
    payload = stream.payload(holder)
    name = as_text(payload.get("name"))
    if holder.get("type") == "custom":
        return Call(holder, "id", choice, index, name, payload.get("input"))
    return Call(holder, "id", choice, index, name, *base.parsed_arguments(payload.get("arguments")))


def _calls(message: Json, choice: int) -> list[Call]:
    holders = objects(message.get("tool_calls"))
    return [_call(holder, choice, index) for index, holder in enumerate(holders)]


def _text(message: Json) -> str:
    content = message.get("content")
    return as_text(content) or "".join(as_text(part.get("text")) for part in objects(content))


def _first_message(answer: Json) -> Json:
    choices = objects(answer.get("choices"))
    return as_object(choices[0].get("message")) if choices else {}


def _wants_usage(body: Json) -> bool:
    return as_object(body.get("stream_options")).get("include_usage") is True


def _choice_flaw(body: Json, choice: Json) -> str | None:
    message, reason = as_object(choice.get("message")), as_text(choice.get("finish_reason"))
    if reason in _FINISH_FLAWS or message.get("refusal"):
        return _FINISH_FLAWS.get(reason, "filtered")
    calls = _calls(message, 0)
    if legacy := message.get("function_call"):
        calls.append(_call({"function": legacy}, 0, 0))
    if not calls and (message.get("audio") or message.get("images")):
        return None
    offered = {
        tool_name(tool) for tool in objects(body.get("tools")) + objects(body.get("functions"))
    }
    structured = as_object(body.get("response_format")).get("type") not in (None, "text")
    cut = reason == "length"
    return base.judge_output(_text(message), calls, offered, cut=cut, structured=structured)


class Chat(Api):
    name = "openai.chat"
    route = "/v1/chat/completions"
    path = "/chat/completions"
    not_in_key = request.NOT_IN_KEY
    history_member = "messages"
    echoed = ("metadata", "user", "safety_identifier")
    end_of_stream = b"data: [DONE]\n\n"

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        if type(messages := body.get("messages")) is list:
            request.restore_ids(messages, ids)

    def bypass(self, body: Json) -> Bypass | None:
        if body.get("web_search_options") is not None:
            return base.PROVIDER_TOOLS
        for tool in objects(body.get("tools")):
            if tool.get("type") not in ("function", "custom", None):
                return base.PROVIDER_TOOLS
        return None

    def output_limit(self, body: Json) -> int:
        limit = as_count(body.get("max_completion_tokens")) or as_count(body.get("max_tokens"))
        return limit * (as_count(body.get("n")) or 1)

    def several_choices(self, body: Json) -> bool:
        return as_count(body.get("n")) > 1

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        flaws = [_choice_flaw(body, choice) for choice in objects(answer.get("choices"))]
        return next(filter(None, flaws), None) if flaws else "empty"

    def tokens(self, answer: Json) -> Tokens | None:
        if not (usage := as_object(answer.get("usage"))):
            return None
        details = as_object(usage.get("prompt_tokens_details"))
        return Tokens(
            as_count(usage.get("prompt_tokens")),
            as_count(usage.get("completion_tokens")),
            as_count(details.get("cached_tokens")),
            as_count(details.get("cache_write_tokens")),
        )

    def calls(self, answer: Json) -> list[Call]:
        return [
            call
            for position, choice in enumerate(objects(answer.get("choices")))
            for call in _calls(as_object(choice.get("message")), position)
        ]

    def text(self, answer: Json) -> str:
        return _text(_first_message(answer))

    def streams(self, body: Json) -> bool:
        return body.get("stream") is True

    def ask_for_usage(self, body: Json) -> None:
        body["stream_options"] = {**as_object(body.get("stream_options")), "include_usage": True}

    def assembler(self, body: Json) -> Assembler:
        choices = as_count(body.get("n")) or 1
        return stream.ChatAssembler(relay_usage=_wants_usage(body), choices=choices)

    def replay(self, body: Json, answer: Json, cut: Cut = base.whole) -> list[Json]:
        return stream.replay(answer, cut, with_usage=_wants_usage(body))

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": output.tool_call_id, "content": output.content}
            for output in outputs
        ]
        return [_first_message(answer), *results]
