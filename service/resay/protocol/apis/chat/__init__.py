"""OpenAI's chat completions API, which most other servers speak too."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar
from urllib.parse import urlsplit

from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.core.settings import Provider
from resay.protocol.apis import base, prefixes, schemas
from resay.protocol.apis.base import Api, Assembler, Bypass, Call, Charge, Cut, ToolOutput
from resay.protocol.apis.canonical import tool_name
from resay.protocol.apis.chat import request, stream
from resay.protocol.apis.judging import Expected, why_uncacheable
from resay.protocol.apis.outside import searches
from resay.protocol.apis.prefixes import Block, PromptCache
from resay.protocol.tool_ids import IdRewriter

# The finish reasons of an answer that the model ended, in lower case. Any other is a failure.
_FINISHED = (
    *("stop", "tool_calls", "function_call"),
    *("eos", "eos_token", "stop_sequence"),  # Together, and Hugging Face's TGI
    *("end_turn", "tool_use"),  # proxies that pass on Anthropic's words
)
_CUT_SHORT = ("length", "model_length", "max_tokens")  # OpenAI's, Mistral's and Anthropic's

# The tool call ids that each host accepts, by the end of its name. Other servers take any id, and
# some need their own long ones back.
_ID_FORMS = {
    "api.openai.com": re.compile(r".{1,40}", re.S),
    ".openai.azure.com": re.compile(r".{1,40}", re.S),
    "api.mistral.ai": re.compile(r"[A-Za-z0-9]{9}"),  # its older models take no other
}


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


def _reason(choice: Json) -> str:
    return as_text(choice.get("finish_reason")).lower()


def _judge_ending(choice: Json) -> str | None:
    if _reason(choice) == "content_filter" or as_object(choice.get("message")).get("refusal"):
        return "filtered"
    return None if _reason(choice) in ("", *_FINISHED, *_CUT_SHORT) else "incomplete"


def _judge_choice(body: Json, choice: Json) -> str | None:
    message, reason = as_object(choice.get("message")), _reason(choice)
    calls = _calls(message, 0)
    # Snowflake sends every field that a message can have, with empty text in each.
    if any((legacy := as_object(message.get("function_call"))).values()):
        calls.append(_call({"function": legacy}, 0, 0))
    if not calls and (any(as_object(message.get("audio")).values()) or message.get("images")):
        return None
    return why_uncacheable(
        [_text(message)], calls, _tools(body), _output(body), cut=reason in _CUT_SHORT
    )


def _tools(body: Json) -> dict[str, Expected]:
    return {
        tool_name(tool): Expected.of(as_object(tool.get("function")) or tool, "parameters")
        for tool in objects(body.get("tools")) + objects(body.get("functions"))
    }


def _output(body: Json) -> Expected | None:
    form = as_object(body.get("response_format"))
    if form.get("type") in ("json_object", "json_schema"):
        return Expected.of(as_object(form.get("json_schema")), "schema")
    guided = body.get("guided_json") or as_object(body.get("structured_outputs")).get("json")
    return Expected(as_object(guided), strict=True) if guided else None  # vLLM enforces these


def _searches_in(answer: Json) -> int:
    """The number of web searches that OpenRouter, or a proxy for Anthropic, reports."""
    usage = as_object(answer.get("usage"))
    used = usage.get("server_tool_use_details") or usage.get("server_tool_use")
    return as_count(as_object(used).get("web_search_requests"))


@functools.cache
def _id_form_at(base_url: str) -> re.Pattern[str] | None:
    host = urlsplit(base_url).hostname or ""
    return next((form for ending, form in _ID_FORMS.items() if host.endswith(ending)), None)


class Chat(Api):
    """OpenAI's `/v1/chat/completions`."""

    name = "openai.chat"
    route = "/v1/chat/completions"
    path = "/chat/completions"
    not_in_key = request.NOT_IN_KEY
    history_field = "messages"
    batch_format: ClassVar[str | None] = "openai"
    flex_models: ClassVar[re.Pattern[str] | None] = prefixes.OPENAI_FLEX
    echoed: ClassVar[tuple[str, ...]] = ("metadata", "user", "safety_identifier")
    can_stream = True
    end_of_stream = b"data: [DONE]\n\n"
    flavors = ("chat", "default")

    def canonical(self, body: Json) -> Json:
        return request.canonical(body)

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        if type(messages := body.get("messages")) is list:
            request.restore_ids(messages, ids)

    def id_form(self, provider: Provider) -> re.Pattern[str] | None:
        return _id_form_at(provider.base_url)

    def bypass(self, body: Json) -> Bypass | None:
        if body.get("web_search_options") is not None or searches(body):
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

    def prompt_cache(self, model: str) -> PromptCache | None:
        return prefixes.openai_prompt_cache(model)

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        return prefixes.openai_blocks(body, self.history_field)

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:
        prefixes.mark_for_openai(body, block, "text")

    def warming(self, body: Json) -> Json:
        rest = {name: v for name, v in body.items() if name not in ("max_tokens", "n", "store")}
        return rest | {"max_completion_tokens": 16}

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        reasons = (_judge_choice(body, choice) for choice in objects(answer.get("choices")))
        return self.judge_endings(body, answer) or next(filter(None, reasons), None)

    def judge_endings(self, body: Json, answer: Json) -> str | None:
        choices = objects(answer.get("choices"))
        # Snowflake gives no finish reason. A proxy that cuts a stream and adds `[DONE]` gives none
        # either, but then no usage comes.
        unfinished = not all(choice.get("finish_reason") for choice in choices)
        if unfinished and self.streams(body) and not answer.get("usage"):
            return "incomplete"
        return next(filter(None, map(_judge_ending, choices)), None) if choices else "empty"

    def used_provider_tools(self, answer: Json) -> bool:
        messages = [as_object(each.get("message")) for each in objects(answer.get("choices"))]
        notes = [note for each in messages for note in objects(each.get("annotations"))]
        return bool(
            any(note.get("type") == "url_citation" for note in notes)
            or any(each.get("executed_tools") for each in messages)  # Groq's
            or answer.get("citations")  # Perplexity's and xAI's, as is the next
            or answer.get("search_results")
            or _searches_in(answer)
        )

    def charges(self, answer: Json) -> list[Charge]:
        # Groq has a field of its own in streams, and its systems use several models.
        groq = as_object(answer.get("x_groq"))
        breakdown = as_object(answer.get("usage_breakdown") or groq.get("usage_breakdown"))
        return [
            Charge(as_object(each.get("usage")), as_text(each.get("model")))
            for each in objects(breakdown.get("models"))
        ] or super().charges(answer if answer.get("usage") else groq)

    def fees(self, answer: Json) -> dict[str, int]:
        # OpenAI's search models make one search for each answer, and do not count it.
        return {"web_searches": _searches_in(answer) or int(self.used_provider_tools(answer))}

    def error_in(self, reply: Json) -> Json | None:
        # OpenRouter may put it in a choice, and Groq in its own field.
        for holder in (reply, *objects(reply.get("choices")), as_object(reply.get("x_groq"))):
            if (error := super().error_in(holder)) is not None:
                return error
        return None

    def calls(self, answer: Json) -> list[Call]:
        return [
            call
            for position, choice in enumerate(objects(answer.get("choices")))
            for call in _calls(as_object(choice.get("message")), position)
        ]

    def text(self, answer: Json) -> str:
        return _text(_first_message(answer))

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        options = {**as_object(body.get("stream_options")), "include_usage": True}
        return body | {"stream_options": options} if with_usage else body

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler:
        asker = stream.usage_asker(body, asked_for_usage)
        return stream.ChatAssembler(asker, choices=as_count(body.get("n")) or 1)

    def is_preamble(self, event: Json) -> bool:
        return not any(
            choice.get("finish_reason")
            or any(
                value for name, value in as_object(choice.get("delta")).items() if name != "role"
            )
            for choice in objects(event.get("choices"))
        )

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        return stream.replay(answer, cut, stream.usage_place(body, habit))

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        said = (("system", system), ("user", prompt))
        body: Json = {"model": model, "messages": [{"role": r, "content": t} for r, t in said if t]}
        if schema:
            form = schemas.for_openai(schema)
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        return body

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": output.tool_call_id, "content": output.content}
            for output in outputs
        ]
        return [_first_message(answer), *results]
