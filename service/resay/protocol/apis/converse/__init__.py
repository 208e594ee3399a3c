"""Bedrock's Converse API."""

import re
from collections.abc import Iterable, Sequence

from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.core.settings import Provider
from resay.protocol.apis import base, bedrock, schemas
from resay.protocol.apis.anthropic import Messages
from resay.protocol.apis.base import Assembler, Bypass, Call, Cut, ToolOutput
from resay.protocol.apis.converse import request, stream
from resay.protocol.apis.converse.request import MARKER
from resay.protocol.apis.judging import Expected, why_uncacheable
from resay.protocol.apis.prefixes import Block, PromptCache, blocks_in
from resay.protocol.tool_ids import IdRewriter

_FINISHED = ("end_turn", "stop_sequence", "tool_use")
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
_FILTERED = ("guardrail_intervened", "content_filtered")
_ID_FORM = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_SETTINGS = {"max_tokens": "maxTokens", "top_p": "topP", "stop": "stopSequences"}
_SETTINGS |= {name: name for name in ("temperature", *_SETTINGS.values())}


def _texts(answer: Json) -> list[str]:
    cited = (as_object(each.get("citationsContent")) or each for each in stream.blocks_of(answer))
    holders = [part for each in cited for part in objects(each.get("content")) or [each]]
    return [as_text(each["text"]) for each in holders if "text" in each]


def _uses(answer: Json) -> list[Json]:
    return [use for each in stream.blocks_of(answer) if (use := as_object(each.get("toolUse")))]


def _config(body: Json) -> Json:
    return as_object(body.get("inferenceConfig"))


def _output(body: Json) -> Expected | None:
    form = as_object(as_object(body.get("outputConfig")).get("textFormat"))
    written = as_object(as_object(form.get("structure")).get("jsonSchema")).get("schema")
    schema = jsontext.decode_reply(as_text(written).encode()) or {}
    return Expected(schema, strict=True) if form else None


class Converse(bedrock.AtBedrock):
    """Bedrock's `converse` and `converse-stream`."""

    name = "aws.converse"
    route = "/model/{model}/converse"
    methods = ("converse", "converse-stream")
    default_provider = "anthropic"  # no request goes there, but an unlisted address is keyed so
    maker = "aws"
    not_in_key = request.NOT_IN_KEY
    history_field = "messages"
    numbers_ids = False  # reasoning may be signed over the history before it, ids included
    usage_fields = ("inputTokens", "outputTokens")
    flavors = ("default",)

    def canonical(self, body: Json) -> Json:
        return as_object(request.BODY(body))

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        request.restore_ids(objects(body.get("messages")), ids)

    def bypass(self, body: Json) -> Bypass | None:
        if any("systemTool" in each for each in request.tools_of(body)):
            return base.PROVIDER_TOOLS
        is_draft = as_object(body.get("guardrailConfig")).get("guardrailVersion") == "DRAFT"
        is_draft |= bool(re.search(r":prompt/\w+\Z", as_text(body.get("model"))))
        return Bypass("provider_state", unless_ttl=True) if is_draft else None

    def id_form(self, provider: Provider) -> re.Pattern[str]:
        return _ID_FORM

    def output_limit(self, body: Json) -> int:
        return as_count(_config(body).get("maxTokens"))

    def samples(self, body: Json) -> bool:
        return _config(body).get("temperature") != 0

    def tier_of(self, body: Json) -> str:
        return as_text(as_object(body.get("serviceTier")).get("type"))

    def price_context(self, answer: Json) -> Json:
        return {"service_tier": tier} if (tier := self.tier_of(answer)) else {}

    def unmetered_tokens(self, answer: Json) -> int:
        return as_count(as_object(answer.get("usage")).get("cacheReadInputTokens"))

    def prompt_cache(self, model: str) -> PromptCache | None:
        if bedrock.CACHES_PROMPTS.search(model) and (its := Messages().prompt_cache(model)):
            return its._replace(marker=MARKER)
        is_nova = re.search(r"nova-(2-)?(micro|lite|pro|premier)", model)
        return PromptCache(1024, MARKER, automatic=False, in_batches=False) if is_nova else None

    def prompt_blocks(self, body: Json) -> Iterable[Block]:
        has_tool_markers = "claude" in as_text(body.get("model"))
        yield from blocks_in(as_object(body.get("toolConfig")), "tools", markable=has_tool_markers)
        yield from blocks_in(body, "system")
        for message in objects(body.get("messages")):
            for block in blocks_in(message, "content", markable=message.get("role") == "user"):
                # Some models refuse a marker straight after a document or a tool's result.
                yield block._replace(markable=block.markable and "text" in block.content)

    def mark_prefix(self, body: Json, block: Block, *, for_an_hour: bool) -> None:
        if block.position is not None:
            block.holder[block.field].insert(block.position + 1, {MARKER: {"type": "default"}})

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        if (reason := answer.get("stopReason")) not in (*_FINISHED, *_CUT_SHORT):
            return "filtered" if reason in _FILTERED else "incomplete"
        specs = (as_object(each.get("toolSpec")) for each in request.tools_of(body))
        tools = {
            as_text(each.get("name")): Expected.of(
                each | as_object(each.get("inputSchema")), "json"
            )
            for each in specs
        }
        listed = None if "promptVariables" in body else tools  # a managed prompt has its own
        cut = reason in _CUT_SHORT
        return why_uncacheable(_texts(answer), self.calls(answer), listed, _output(body), cut=cut)

    def used_provider_tools(self, answer: Json) -> bool:
        return not all(map(stream.is_call, _uses(answer)))

    def calls(self, answer: Json) -> list[Call]:
        uses = filter(stream.is_call, _uses(answer))
        return [stream.call(use, position) for position, use in enumerate(uses)]

    def text(self, answer: Json) -> str:
        return "".join(_texts(answer))

    def event_of(self, kind: str, payload: Json) -> bytes:
        return jsontext.encode({kind: payload})

    def write_events(self, events: Sequence[Json], *, first: bool) -> bytes:
        return b"".join(bedrock.frame(*each) for event in events for each in event.items())

    def assembler(self, body: Json, *, asked_for_usage: bool = False) -> Assembler:
        return stream.ConverseAssembler()

    def is_preamble(self, event: Json) -> bool:
        return "messageStart" in event

    def replay(
        self, body: Json, answer: Json, cut: Cut = base.whole, habit: str | None = None
    ) -> list[Json]:
        return stream.replay(answer, cut)

    def question(self, model: str, system: str, prompt: str, schema: Json | None) -> Json:
        body: Json = {"model": model} | ({"system": [{"text": system}]} if system else {})
        body["messages"] = [{"role": "user", "content": [{"text": prompt}]}]
        if schema:
            written = jsontext.encode(schemas.closed(schema, schemas.is_refused_by_claude)).decode()
            structure = {"jsonSchema": {"name": "answer", "schema": written}}
            body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
        return body

    def path_of_setting(self, name: str) -> str:
        return f"inferenceConfig.{_SETTINGS[name]}" if name in _SETTINGS else name

    def tool_definition(self, name: str, description: str, parameters: Json) -> Json:
        spec = {"name": name, "description": description or name}
        return {"toolSpec": spec | {"inputSchema": {"json": parameters}}}

    def follow_up(self, answer: Json, outputs: Sequence[ToolOutput]) -> list[Json]:
        results = [
            {"toolUseId": each.tool_call_id, "content": [{"text": each.content}]}
            | ({"status": "error"} if each.is_error else {})
            for each in outputs
        ]
        said = {"role": "assistant", "content": stream.blocks_of(answer)}
        told = {"role": "user", "content": [{"toolResult": each} for each in results]}
        return [said, told] if results else [said]
