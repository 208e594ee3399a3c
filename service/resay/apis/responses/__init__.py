"""OpenAI's Responses API."""

from collections.abc import Sequence

from resay.apis import base
from resay.apis.base import Api, Assembler, Bypass, Call, Cut, Tokens, ToolOutput
from resay.apis.responses import items, request, stream
from resay.errors import Refused
from resay.jsontext import Json, as_count, as_object, as_text, objects
from resay.tool_ids import IdRewriter

# The provider keeps a response for 30 days, and a follow-up to a hit needs it there.
_STORED_LIFE_S = 28 * 86400


def _parts(answer: Json) -> list[Json]:
    messages = [item for item in objects(answer.get("output")) if item.get("type") == "message"]
    return [part for message in messages for part in objects(message.get("content"))]


def _offered(body: Json) -> set[str] | None:
    if body.get("prompt"):  # a saved prompt brings tools of its own
        return None
    names = {as_text(tool.get("name") or tool.get("type")) for tool in request.all_tools(body)}
    return names | {"computer"} if "computer_use_preview" in names else names


class Responses(Api):
    name = "openai.responses"
    route = "/v1/responses"
    path = "/responses"
    not_in_key = request.NOT_IN_KEY
    history_member = "input"
    echoed = (
        *("metadata", "user", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        if type(given := body.get("input")) is list:
            request.restore_ids(given, ids)

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        if body.get("background") is True:
            message = "`background: true` is not supported: the queue already runs the request"
            return Refused("unsupported", message + " in the background. Leave it out")
        return None

    def bypass(self, body: Json) -> Bypass | None:
        prompt = as_object(body.get("prompt"))
        if body.get("conversation") or (prompt and not prompt.get("version")):
            return base.PROVIDER_STATE
        if any(map(request.provider_runs, request.all_tools(body))):
            return base.PROVIDER_TOOLS
        return None

    def longest_life_s(self, body: Json) -> float:
        return float("inf") if body.get("store") is False else _STORED_LIFE_S

    def output_limit(self, body: Json) -> int:
        return as_count(body.get("max_output_tokens"))

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        reason = as_object(answer.get("incomplete_details")).get("reason")
        if reason == "content_filter" or any(part.get("refusal") for part in _parts(answer)):
            return "filtered"
        cut = reason == "max_output_tokens"
        if answer.get("status") not in ("completed", None) and not cut:
            return "incomplete"
        calls = self.calls(answer)
        if not calls and any(item.get("result") for item in objects(answer.get("output"))):
            return None  # an image
        form = as_object(as_object(body.get("text")).get("format")).get("type")
        structured = form not in (None, "text")
        text, offered = self.text(answer), _offered(body)
        return base.judge_output(text, calls, offered, cut=cut, structured=structured)

    def tokens(self, answer: Json) -> Tokens | None:
        if not (usage := as_object(answer.get("usage"))):
            return None
        details = as_object(usage.get("input_tokens_details"))
        return Tokens(
            as_count(usage.get("input_tokens")),
            as_count(usage.get("output_tokens")),
            as_count(details.get("cached_tokens")),
            as_count(details.get("cache_write_tokens")),
        )

    def calls(self, answer: Json) -> list[Call]:
        return items.calls(objects(answer.get("output")))

    def text(self, answer: Json) -> str:
        return "".join(as_text(part.get("text")) for part in _parts(answer))

    def error_in(self, reply: Json) -> Json | None:
        response = as_object(reply.get("response")) or reply
        failed = {"message": "the response failed"} if response.get("status") == "failed" else None
        return super().error_in(response) or failed

    def streams(self, body: Json) -> bool:
        return body.get("stream") is True

    def assembler(self, body: Json) -> Assembler:
        return stream.ResponsesAssembler()

    def replay(self, body: Json, answer: Json, cut: Cut = base.whole) -> list[Json]:
        return stream.replay(answer, cut)

    def error_event(self, status: int, code: str, message: str) -> Json:
        # The API documents the flat members, and OpenAI's SDK raises only on `error`.
        flat = {"type": "error", "code": code, "message": message, "param": None}
        return {**flat, "sequence_number": 0, **self.error_body(status, code, message)}

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        described = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", **described, "strict": False}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"type": "function_call_output", "call_id": each.tool_call_id, "output": each.content}
            for each in outputs
        ]
        return [*objects(answer.get("output")), *results]
