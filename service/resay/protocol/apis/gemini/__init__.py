"""Google's own API for Gemini.

Its URL names the model and the API's version, and asks for a stream. In a request message those
are the body's fields `model`, `api_version` and `stream`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar
from urllib.parse import quote, unquote

from resay.core.errors import Refused, invalid
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.protocol.apis import base, schemas
from resay.protocol.apis.base import Api, Assembler, Bypass, Call, Cut, ToolOutput
from resay.protocol.apis.gemini import request, stream
from resay.protocol.apis.gemini.request import field, generation_config, one_or_many
from resay.protocol.apis.judging import Expected, why_uncacheable
from resay.protocol.apis.prefixes import Block, PromptCache
from resay.protocol.tool_ids import IdRewriter

_VERSIONS = ("v1beta", "v1", "v1alpha")  # the first is that of a message that names none
_STREAM = "streamGenerateContent"
_IN_URL = ("model", "api_version", "stream")
_ROUTE = re.compile(rf"/({'|'.join(_VERSIONS)})/models/([^/:]+):(\w+)")
# So that a provider that is set up for Google's OpenAI-compatible API serves this one too.
_VERSION = re.compile(r"/v1beta(/openai)?\Z")
_FILTERED = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
_RECENT = re.compile(r"(models/)?gemini-(2\.5|[3-9])")
_BILLED_BY_PROMPT = re.compile(r"gemini-[12]\.")  # later models bill each search query
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def _texts(candidate: Json) -> list[str]:
    said = [part for part in stream.parts_of(candidate) if not part.get("thought")]
    return [text for part in said if (text := as_text(part.get("text")))]


def _first(answer: Json) -> Json:
    return next(iter(objects(answer.get("candidates"))), {})


def _search_queries(candidate: Json) -> set[str]:
    grounding = as_object(candidate.get("groundingMetadata"))
    lists = (grounding.get(name) for name in ("webSearchQueries", "imageSearchQueries"))
    return {as_text(each) for queries in lists if type(queries) is list for each in queries} - {""}


def _tools(body: Json) -> dict[str, Expected] | None:
    if (declared := request.declarations(body)) is None:
        return None
    return {
        name: Expected(
            as_object(field(each, "parametersJsonSchema") or each.get("parameters")), False
        )
        for name, each in declared.items()
    }


def _output(body: Json) -> Expected | None:
    """`responseSchema` is OpenAPI's dialect, so only `responseJsonSchema` is checked."""
    config = generation_config(body)
    if field(config, "responseMimeType") != "application/json":
        return None
    return Expected(as_object(field(config, "responseJsonSchema")), strict=True)


def _judge_candidate(body: Json, candidate: Json) -> str | None:
    reason, parts = candidate.get("finishReason"), stream.parts_of(candidate)
    if reason not in ("STOP", "MAX_TOKENS"):
        return "filtered" if reason in _FILTERED else "incomplete"
    calls = stream.calls_in(parts, 0)
    if not calls and any(part.get("inlineData") or part.get("fileData") for part in parts):
        return None
    return why_uncacheable(
        _texts(candidate), calls, _tools(body), _output(body), cut=reason != "STOP"
    )


class Gemini(Api):
    """Google's `generateContent`."""

    name = "google.generate_content"
    operation = "generate_content"
    route = "/v1beta/models/{model}:generateContent"
    default_provider = "gemini"
    maker = "google"
    not_in_key = request.NOT_IN_KEY
    history_field = "contents"
    can_stream = True
    keep_alive = b"\n"  # its SDK takes a comment for JSON
    auth_header = "x-goog-api-key"
    model_field = "modelVersion"
    usage_field = "usageMetadata"
    usage_fields = ("promptTokenCount", "candidatesTokenCount")
    flavors = ("default",)
    has_events: ClassVar[bool] = True  # whether a caller gets a stream as server-sent events
    batch_format: ClassVar[str | None] = "gemini"
    tier_field = "serviceTier"
    flex_models: ClassVar[re.Pattern[str] | None] = _RECENT

    def fields_in(self, route: str, query: Mapping[str, str]) -> Json | None:
        if (found := self._in_route(route)) is None:
            return None
        fields, method = found
        fields["stream"] = method == _STREAM
        is_framed = not fields["stream"] or (query.get("alt") == "sse") == self.has_events
        return fields if is_framed and method == self._method(fields) else None

    def _in_route(self, route: str) -> tuple[Json, str] | None:
        """The body's fields that a route gives, and the method that it names."""
        if not (found := _ROUTE.fullmatch(route)):
            return None
        version = {} if found[1] == _VERSIONS[0] else {"api_version": found[1]}
        return {"model": unquote(found[2])} | version, found[3]

    def url(self, base_url: str, body: Json) -> str:
        model = quote(request.model_name(as_text(body.get("model"))), safe="")
        version = body["api_version"] if body.get("api_version") in _VERSIONS else _VERSIONS[0]
        url = f"{_VERSION.sub('', base_url)}/{version}/models/{model}:{self._method(body)}"
        return url + "?alt=sse" * self.streams(body)

    def _method(self, body: Json) -> str:
        return _STREAM if self.streams(body) else self.route.rpartition(":")[2]

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        return {name: value for name, value in body.items() if name not in _IN_URL}

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        request.restore_ids(body.get("contents"), ids)

    def refusal(self, body: Json, *, cached: bool) -> Refused | None:
        return None if as_text(body.get("model")) else invalid("its body names no `model`")

    def bypass(self, body: Json) -> Bypass | None:
        if field(body, "continuationToken"):
            return base.PROVIDER_STATE
        if any(map(request.provider_runs, one_or_many(body.get("tools")))):
            return base.PROVIDER_TOOLS
        # Cached content never changes, but it may hold tools that the provider runs.
        return Bypass("provider_state", unless_ttl=True) if field(body, "cachedContent") else None

    def output_limit(self, body: Json) -> int:
        return as_count(field(generation_config(body), "maxOutputTokens")) * self._count(body)

    def samples(self, body: Json) -> bool:
        return self.generates and generation_config(body).get("temperature") != 0

    def several_choices(self, body: Json) -> bool:
        return self._count(body) > 1

    def _count(self, body: Json) -> int:
        return as_count(field(generation_config(body), "candidateCount")) or 1

    def prompt_cache(self, model: str) -> PromptCache | None:
        cache = PromptCache(2048, None, automatic=True, in_batches=True)
        return cache if _RECENT.match(model) else None

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        opening = ("tools", "systemInstruction", "system_instruction")
        yield from (Block(body, name, markable=False) for name in opening if name in body)
        for content in objects(body.get("contents")):
            for position in range(len(objects(content.get("parts")))):
                yield Block(content, "parts", position, markable=False)

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        if as_object(answer.get("promptFeedback")).get("blockReason"):
            return "filtered"
        reasons = [_judge_candidate(body, each) for each in objects(answer.get("candidates"))]
        return next(filter(None, reasons), None) if reasons else "empty"

    def used_provider_tools(self, answer: Json) -> bool:
        return any(
            _search_queries(each)
            or as_object(each.get("groundingMetadata")).get("groundingChunks")
            or each.get("urlContextMetadata")
            for each in objects(answer.get("candidates"))
        )

    def fees(self, answer: Json) -> dict[str, int]:
        queries = sum(len(_search_queries(each)) for each in objects(answer.get("candidates")))
        by_prompt = _BILLED_BY_PROMPT.search(as_text(answer.get(self.model_field)))
        return {"web_searches": min(queries, 1) if by_prompt else queries}

    def price_context(self, answer: Json) -> Json:
        tier = as_text(as_object(answer.get("usageMetadata")).get("serviceTier"))
        return {"service_tier": tier.lower()} if tier else {}

    def calls(self, answer: Json) -> list[Call]:
        return [
            call
            for position, candidate in enumerate(objects(answer.get("candidates")))
            for call in stream.calls_in(stream.parts_of(candidate), position)
        ]

    def text(self, answer: Json) -> str:
        return "".join(_texts(_first(answer)))

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = _STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
        info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code}
        return {"error": {"code": status, "message": message, "status": kind, "details": [info]}}

    def model_info(self, model: str, owner: str) -> Json:
        return {"name": f"models/{model}", "displayName": model}

    def model_list(self, owners: Mapping[str, str]) -> Json:
        return {"models": [self.model_info(*each) for each in owners.items()]}

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler | None:
        return stream.GeminiAssembler(self._count(body))

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        return stream.replay(answer, cut, habit)

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        body: Json = {"model": model, "contents": [{"role": "user", "parts": [{"text": prompt}]}]}
        if system:
            body["systemInstruction"] = {"parts": [{"text": system}]}
        if schema:
            form = {"responseJsonSchema": schemas.closed(schema)}
            body["generationConfig"] = {"responseMimeType": "application/json"} | form
        return body

    def path_of_setting(self, name: str) -> str:
        name = re.sub("_(.)", lambda found: found[1].upper(), name)
        name = {"maxTokens": "maxOutputTokens"}.get(name, name)
        is_top = re.match(
            "generationConfig|safetySettings|tool|cachedContent|serviceTier|labels", name
        )
        return name if is_top else f"generationConfig.{name}"

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        declared = {"name": name, "description": description, "parametersJsonSchema": parameters}
        return {"functionDeclarations": [declared]}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        names = {call.provider_id: call.name for call in self.calls(answer)}
        results = [
            {
                "id": each.tool_call_id,
                "name": names[each.tool_call_id],
                "response": {"error" if each.is_error else "output": each.content},
            }
            for each in outputs
        ]
        said, parts = _first(answer).get("content", {}), [{"functionResponse": r} for r in results]
        return [said, {"role": "user", "parts": parts}] if parts else [said]
