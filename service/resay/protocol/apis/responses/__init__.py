"""OpenAI's Responses API."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from resay.core.errors import Code, Refused
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.core.settings import Provider
from resay.protocol.apis import base, prefixes, schemas
from resay.protocol.apis.base import Api, Assembler, Bypass, Call, Cut, ToolOutput
from resay.protocol.apis.judging import Expected, why_uncacheable
from resay.protocol.apis.outside import searches
from resay.protocol.apis.prefixes import Block, PromptCache
from resay.protocol.apis.responses import items, request, stream
from resay.protocol.tool_ids import IdRewriter

# The provider keeps a response for 30 days, and a follow-up to a hit needs it there.
_STORED_LIFE_S = 28 * 86400
_FINISHED = ("completed", None)  # some compatible servers give no status
_ID_FORM = re.compile(r".{1,64}", re.S)
# The calls that the provider runs, each with the unit in which it is billed.
_FEES = {
    "web_search_call": "web_searches",
    "x_search_call": "social_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
}
_PROVIDERS_CALLS = (*_FEES, "search_results", "mcp_call")
_FREE_ACTIONS = ("open_page", "find_in_page")  # only a search is billed
_PREAMBLE = ("response.created", "response.queued", "response.in_progress", "keepalive")


def _parts(answer: Json) -> list[Json]:
    messages = [item for item in objects(answer.get("output")) if item.get("type") == "message"]
    return [part for message in messages for part in objects(message.get("content"))]


def _texts(answer: Json) -> list[str]:
    return [as_text(part.get("text")) for part in _parts(answer)]


def _stands_alone(item: Json) -> bool:
    """Whether an item is an answer without any text: an image, or a question for the user."""
    return bool(item.get("result")) or item.get("type") == "mcp_approval_request"


def _tools(body: Json) -> dict[str, Expected] | None:
    if body.get("prompt"):  # a saved prompt brings tools of its own
        return None
    tools = {
        as_text(tool.get("name") or tool.get("type")): Expected.of(tool, "parameters")
        for tool in request.all_tools(body)
    }
    if "computer_use_preview" in tools:
        tools["computer"] = tools["computer_use_preview"]
    return tools


def _output(body: Json) -> Expected | None:
    form = as_object(as_object(body.get("text")).get("format"))
    structured = form.get("type") in ("json_object", "json_schema")
    return Expected.of(form, "schema") if structured else None


class Responses(Api):
    """OpenAI's `/v1/responses`."""

    name = "openai.responses"
    route = "/v1/responses"
    path = "/responses"
    not_in_key = request.NOT_IN_KEY
    history_field = "input"
    batch_format: ClassVar[str | None] = "openai"
    flex_models: ClassVar[re.Pattern[str] | None] = prefixes.OPENAI_FLEX
    echoed = (
        *("metadata", "user", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    end_user_field = "safety_identifier"
    renews_ids = True
    can_stream = True
    usage_fields = ("input_tokens", "output_tokens")
    flavors = ("responses",)

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        items.restore(body)
        if type(given := body.get("input")) is list:
            request.restore_ids(given, ids)

    def id_form(self, provider: Provider) -> re.Pattern[str]:
        return _ID_FORM

    def continues_held_history(self, body: Json) -> bool:
        return bool(body.get("previous_response_id") or body.get("conversation"))

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        if body.get("background") is True:
            message = "`background: true` is not supported: the queue already runs the request"
            return Refused(Code.UNSUPPORTED, message + " in the background. Leave it out")
        return None

    def bypass(self, body: Json) -> Bypass | None:
        prompt = as_object(body.get("prompt"))
        if body.get("conversation") or (prompt and not prompt.get("version")):
            return base.PROVIDER_STATE
        if any(map(request.provider_runs, request.all_tools(body))) or searches(body):
            return base.PROVIDER_TOOLS
        return None

    def longest_life_s(self, body: Json) -> float:
        return float("inf") if body.get("store") is False else _STORED_LIFE_S

    def output_limit(self, body: Json) -> int:
        return as_count(body.get("max_output_tokens"))

    def prompt_cache(self, model: str) -> PromptCache | None:
        return prefixes.openai_prompt_cache(model)

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        return prefixes.openai_blocks(body, self.history_field)

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:
        prefixes.mark_for_openai(body, block, "input_text")

    def warming(self, body: Json) -> Json | None:
        return None if "conversation" in body else body | {"max_output_tokens": 16, "store": False}

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        reason = as_object(answer.get("incomplete_details")).get("reason")
        if reason == "content_filter" or any(part.get("refusal") for part in _parts(answer)):
            return "filtered"
        cut = reason == "max_output_tokens"
        if answer.get("status") not in _FINISHED and not cut:
            return "incomplete"
        calls = self.calls(answer)
        if not calls and any(map(_stands_alone, objects(answer.get("output")))):
            return None
        return why_uncacheable(_texts(answer), calls, _tools(body), _output(body), cut=cut)

    def used_provider_tools(self, answer: Json) -> bool:
        notes = [note for part in _parts(answer) for note in objects(part.get("annotations"))]
        return any(note.get("type") == "url_citation" for note in notes) or any(
            item.get("type") in _PROVIDERS_CALLS for item in objects(answer.get("output"))
        )

    def fees(self, answer: Json) -> dict[str, int]:
        counts = Counter(
            _FEES[kind]
            for item in objects(answer.get("output"))
            if (kind := as_text(item.get("type"))) in _FEES
            and as_object(item.get("action")).get("type") not in _FREE_ACTIONS
        )
        stated = as_object(as_object(answer.get("tool_usage")).get("web_search"))
        counts["web_searches"] = as_count(stated.get("num_requests")) or counts["web_searches"]
        return counts

    def renew_ids(self, body: Json, answer: Json, renewed: Callable[[str, int], str]) -> None:
        items.renew(answer, renewed)
        if answer.get("previous_response_id"):
            answer["previous_response_id"] = body.get("previous_response_id")

    def referable(self, answer: Json) -> set[str]:
        ids = {as_text(each.get("id")) for each in (answer, *objects(answer.get("output")))}
        return super().referable(answer) | ids - {""}

    def is_personal(self, answer: Json) -> bool:
        # OpenAI drops reasoning that comes back under another safety_identifier, or under none.
        return any(item.get("type") == "reasoning" for item in objects(answer.get("output")))

    def calls(self, answer: Json) -> list[Call]:
        return items.calls(objects(answer.get("output")))

    def text(self, answer: Json) -> str:
        return "".join(_texts(answer))

    def error_in(self, reply: Json) -> Json | None:
        response = as_object(reply.get("response")) or reply
        error = super().error_in(response)
        return {} if error is None and response.get("status") == "failed" else error

    def passed_on(self, reply: Json) -> Json | None:
        error = super().passed_on(reply)
        return error and {"type": "error", "sequence_number": 0, **error}

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler:
        return stream.ResponsesAssembler()

    def is_preamble(self, event: Json) -> bool:
        return event.get("type") in _PREAMBLE

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        return stream.replay(answer, cut)

    def error_event(self, status: int, code: str, message: str) -> Json:
        # The API documents the flat fields, and OpenAI's SDK raises only on `error`.
        flat = {"type": "error", "code": code, "message": message, "param": None}
        return {**flat, "sequence_number": 0, **self.error_body(status, code, message)}

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        body: Json = {"model": model, "input": prompt}
        if system:
            body["instructions"] = system
        if schema:
            body["text"] = {"format": {"type": "json_schema"} | schemas.for_openai(schema)}
        return body

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        described = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", **described, "strict": False}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"type": "function_call_output", "call_id": each.tool_call_id, "output": each.content}
            for each in outputs
        ]
        return [*objects(answer.get("output")), *results]
