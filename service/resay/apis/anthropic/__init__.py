"""Anthropic's Messages API."""

from collections.abc import Mapping, Sequence

from resay.apis import base
from resay.apis.anthropic import request, stream
from resay.apis.base import Api, Assembler, Bypass, Call, Cut, Tokens, ToolOutput
from resay.errors import Refused
from resay.jsontext import Json, as_count, as_object, as_text, objects
from resay.settings import Provider
from resay.tool_ids import IdRewriter

_STOP_FLAWS = {
    "refusal": "filtered",
    "pause_turn": "incomplete",
    "server_timeout": "incomplete",
    "schema_enforcement_failed": "incomplete",
}
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class Messages(Api):
    name = "anthropic.messages"
    route = path = "/v1/messages"
    default_provider = "anthropic"
    not_in_key = request.NOT_IN_KEY
    history_member = "messages"
    numbers_ids = False  # thinking is signed over the history before it, ids included

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        request.restore_ids(objects(body.get("messages")), ids)

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        if cached and body.get("thread") is not None:
            message = "A `thread` cannot be cached. Send the whole history, or use cache mode off"
            return Refused("thread_unsupported_request", message)
        return None

    def bypass(self, body: Json) -> Bypass | None:
        if body.get("container") or body.get("fallback_credit_token"):
            return base.PROVIDER_STATE
        if body.get("mcp_servers") or any(map(request.provider_runs, request.all_tools(body))):
            return base.PROVIDER_TOOLS
        return None

    def keyed_headers(self, given: dict[str, str], provider: Provider) -> dict[str, str]:
        return {"anthropic-version": provider.anthropic_version, **given}

    def auth_headers(self, api_key: str) -> dict[str, str]:
        return {"x-api-key": api_key}

    def output_limit(self, body: Json) -> int:
        return as_count(body.get("max_tokens"))

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        reason = as_text(answer.get("stop_reason"))
        if reason in _STOP_FLAWS:
            return _STOP_FLAWS[reason]
        if reason == "compaction":
            return None
        tools = request.all_tools(body)
        # A toolset does not name its tools.
        offered = {as_text(tool.get("name")) for tool in tools}
        structured = as_object(body.get("output_config")).get("format") or body.get("output_format")
        return base.judge_output(
            self.text(answer),
            self.calls(answer),
            None if "" in offered else offered,
            cut=reason in _CUT_SHORT,
            structured=bool(structured),
        )

    def tokens(self, answer: Json) -> Tokens | None:
        if not (usage := as_object(answer.get("usage"))):
            return None
        read = as_count(usage.get("cache_read_input_tokens"))
        written = as_count(usage.get("cache_creation_input_tokens"))
        total = as_count(usage.get("input_tokens")) + read + written
        return Tokens(total, as_count(usage.get("output_tokens")), read, written)

    def calls(self, answer: Json) -> list[Call]:
        uses = [each for each in objects(answer.get("content")) if each.get("type") == "tool_use"]
        return [stream.call(block, index) for index, block in enumerate(uses)]

    def text(self, answer: Json) -> str:
        return "".join(as_text(block.get("text")) for block in objects(answer.get("content")))

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        error = {"type": kind, "message": message, "details": {"error_code": code}}
        return {"type": "error", "error": error}

    def model_list(self, owners: Mapping[str, str]) -> Json:
        unknown = "1970-01-01T00:00:00Z"
        models = [
            {"type": "model", "id": model, "display_name": model, "created_at": unknown}
            for model in owners
        ]
        ends = {"first_id": next(iter(owners), None), "last_id": next(reversed(list(owners)), None)}
        return {"data": models, "has_more": False, **ends}

    def streams(self, body: Json) -> bool:
        return body.get("stream") is True

    def assembler(self, body: Json) -> Assembler:
        return stream.MessagesAssembler()

    def replay(self, body: Json, answer: Json, cut: Cut = base.whole) -> list[Json]:
        return stream.replay(answer, cut)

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
