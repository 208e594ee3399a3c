"""Anthropic's Messages API."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from resay.core.errors import Code, Refused
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.core.settings import Provider
from resay.protocol.apis import base, schemas
from resay.protocol.apis.anthropic import request, stream
from resay.protocol.apis.base import Api, Assembler, Bypass, Call, Charge, Cut, ToolOutput
from resay.protocol.apis.judging import Expected, why_uncacheable
from resay.protocol.apis.outside import searches
from resay.protocol.apis.prefixes import Block, PromptCache, blocks_in
from resay.protocol.tool_ids import IdRewriter

# The stop reasons of an answer that the model ended. Any other is a failure or a pause.
_FINISHED = ("end_turn", "stop_sequence", "tool_use", "compaction")
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
_FREE_REFUSALS = ("cyber", "cryptanalysis", "general_harms", None)
_US_ONLY = 1.1  # times the price, with `inference_geo: "us"`
# The shortest prefix that each model caches. A marker on a shorter one does nothing.
_LEAST_CACHED = {r"opus-4-[56]|haiku-4": 4096, r"opus-4-7|3-5-haiku": 2048, r"opus-5|5-5": 512}
_ID_FORM = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def _texts(answer: Json) -> list[str]:
    return [as_text(block["text"]) for block in objects(answer.get("content")) if "text" in block]


def _free(parts: list[Json], answer: Json) -> set[int]:
    """Which attempts were refused before any output, in a category that is not billed.

    A `fallback` block follows each attempt that another model took over from.
    """
    blocks = objects(answer.get("content"))
    refusals = [as_object(each.get("trigger")) for each in blocks if each.get("type") == "fallback"]
    taken_over = [at - 1 for at, each in enumerate(parts) if each.get("type") == "fallback_message"]
    refused = dict(zip(taken_over, refusals, strict=False))
    if parts and answer.get("stop_reason") == "refusal":
        refused[len(parts) - 1] = as_object(answer.get("stop_details"))
    return {
        at
        for at, details in refused.items()
        if details.get("category") in _FREE_REFUSALS and not parts[at].get("output_tokens")
    }


class Messages(Api):
    """Anthropic's `/v1/messages`."""

    name = "anthropic.messages"
    route = path = "/v1/messages"
    default_provider = maker = "anthropic"
    not_in_key = request.NOT_IN_KEY
    history_field = "messages"
    numbers_ids = False  # thinking is signed over the history before it, ids included
    can_stream = True
    auth_header = "x-api-key"
    request_id_header = "request-id"
    usage_fields = ("input_tokens", "output_tokens")
    flavors = ("anthropic", "default")
    batch_format: ClassVar[str | None] = "anthropic"

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        request.restore_ids(objects(body.get("messages")), ids)

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        if cached and body.get("thread") is not None:
            message = "A `thread` cannot be cached. Send the whole history, or use cache mode off"
            return Refused(Code.THREAD_UNSUPPORTED_REQUEST, message)
        return None

    def bypass(self, body: Json) -> Bypass | None:
        if body.get("container") or body.get("fallback_credit_token"):
            return base.PROVIDER_STATE
        if body.get("mcp_servers") or any(map(request.provider_runs, request.all_tools(body))):
            return base.PROVIDER_TOOLS
        return base.PROVIDER_TOOLS if searches(body) else None

    def keyed_headers(self, given: dict[str, str], provider: Provider) -> dict[str, str]:
        return {"anthropic-version": provider.anthropic_version, **given}

    def id_form(self, provider: Provider) -> re.Pattern[str]:
        return _ID_FORM

    def output_limit(self, body: Json) -> int:
        return as_count(body.get("max_tokens"))

    def prompt_cache(self, model: str) -> PromptCache | None:
        least = (tokens for named, tokens in _LEAST_CACHED.items() if re.search(named, model))
        cache = PromptCache(next(least, 1024), "cache_control", automatic=False, in_batches=True)
        return cache if "claude" in model else None

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        yield from blocks_in(body, "tools", markable=not request.defers_tools(body))
        yield from blocks_in(body, "system")
        for message in objects(body.get("messages")):
            yield from blocks_in(message, "content", markable=message.get("role") == "user")

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:
        block.mark("cache_control", {"type": "ephemeral"} | ({"ttl": "1h"} if for_an_hour else {}))

    def warming(self, body: Json) -> Json:
        thinking = as_count(as_object(body.get("thinking")).get("budget_tokens"))
        return body | {"max_tokens": thinking + 1}

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        reason = as_text(answer.get("stop_reason"))
        if reason == "refusal":
            return "filtered"
        if reason not in (*_FINISHED, *_CUT_SHORT) or answer.get("incomplete_content"):
            return "incomplete"
        if reason == "compaction":
            return None
        tools = {
            as_text(tool.get("name")): Expected.of(tool, "input_schema")
            for tool in request.all_tools(body)
        }
        form = as_object(body.get("output_config")).get("format") or body.get("output_format")
        return why_uncacheable(
            _texts(answer),
            self.calls(answer),
            None if "" in tools else tools,  # a toolset does not name its tools
            Expected(as_object(as_object(form).get("schema")), strict=True) if form else None,
            cut=reason in _CUT_SHORT,
        )

    def used_provider_tools(self, answer: Json) -> bool:
        kinds = (block.get("type") for block in objects(answer.get("content")))
        return any(kind in ("server_tool_use", "mcp_tool_use") for kind in kinds)

    def charges(self, answer: Json) -> list[Charge]:
        # The totals leave out the iterations that compact the history or consult an advisor.
        usage = as_object(answer.get("usage"))
        parts = objects(usage.get("iterations")) or [usage] * bool(usage)
        rate, free = _US_ONLY if usage.get("inference_geo") == "us" else 1, _free(parts, answer)
        return [
            Charge(each, as_text(each.get("model")), 0 if position in free else rate)
            for position, each in enumerate(parts)
        ]

    def fees(self, answer: Json) -> dict[str, int]:
        used = as_object(as_object(answer.get("usage")).get("server_tool_use"))
        return {"web_searches": as_count(used.get("web_search_requests"))}

    def calls(self, answer: Json) -> list[Call]:
        uses = [each for each in objects(answer.get("content")) if each.get("type") == "tool_use"]
        return [stream.call(block, index) for index, block in enumerate(uses)]

    def text(self, answer: Json) -> str:
        return "".join(_texts(answer))

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        error = {"type": kind, "message": message, "details": {"error_code": code}}
        return {"type": "error", "error": error}

    def metered_part(self, body: Json) -> Json:
        """Reads of the prompt cache do not count, so it is what follows the last breakpoint."""
        messages = objects(body.get("messages"))
        if body.get("cache_control"):  # its breakpoint was at the end of the turn before
            return {"messages": messages[-2:] if len(messages) > 1 else messages}
        contents = (body.get("tools"), body.get("system"), *(m.get("content") for m in messages))
        blocks = [each for part in contents for each in (part if type(part) is list else [part])]
        marked = [n for n, each in enumerate(blocks) if as_object(each).get("cache_control")]
        return {"content": blocks[marked[-1] + 1 :]} if marked else body

    def unmetered_tokens(self, answer: Json) -> int:
        return as_count(as_object(answer.get("usage")).get("cache_read_input_tokens"))

    def passed_on(self, reply: Json) -> Json | None:
        error = super().passed_on(reply)
        return error and {**error, "type": "error"}  # its SDK passes over an event with no name

    def model_info(self, model: str, owner: str) -> Json:
        unknown = "1970-01-01T00:00:00Z"
        return {"type": "model", "id": model, "display_name": model, "created_at": unknown}

    def model_list(self, owners: Mapping[str, str]) -> Json:
        models = [self.model_info(*each) for each in owners.items()]
        ends = {"first_id": next(iter(owners), None), "last_id": next(reversed(list(owners)), None)}
        return {"data": models, "has_more": False, **ends}

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler:
        return stream.MessagesAssembler()

    def is_preamble(self, event: Json) -> bool:
        opens = event.get("type") in ("message_start", "ping")
        return opens and not as_object(event.get("message")).get("content")

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        return stream.replay(answer, cut)

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        body: Json = {"model": model, "max_tokens": 4096} | ({"system": system} if system else {})
        body["messages"] = [{"role": "user", "content": prompt}]
        if schema:
            sent = schemas.closed(schema, schemas.is_refused_by_claude)
            body["output_config"] = {"format": {"type": "json_schema", "schema": sent}}
        return body

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"type": "tool_result", "tool_use_id": each.tool_call_id, "content": each.content}
            | ({"is_error": True} if each.is_error else {})
            for each in outputs
        ]
        said = {"role": "assistant", "content": answer.get("content")}
        return [said, {"role": "user", "content": results}] if results else [said]
