"""The APIs that need little code: moderation, reranking, token counting and compaction."""

import re
from typing import ClassVar

from resay.core.jsontext import Json, as_object, objects
from resay.protocol.apis import base
from resay.protocol.apis.anthropic import Messages
from resay.protocol.apis.base import Api, Bypass, Call
from resay.protocol.apis.gemini import Gemini
from resay.protocol.apis.gemini.request import field
from resay.protocol.apis.responses import Responses
from resay.protocol.tool_ids import IdRewriter

_VERSION = re.compile(r"(/compatibility)?/v[12]\Z")


class Moderations(Api):
    """OpenAI's `/v1/moderations`."""

    name = "openai.moderations"
    operation = "moderations"
    route = "/v1/moderations"
    path = "/moderations"
    history_field = "input"
    generates = False
    free = True

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if objects(answer.get("results")) else "empty"


class Rerank(Api):
    """Reranking, as vLLM and others serve it."""

    name = "vllm.rerank"
    operation = "rerank"
    route = "/v1/rerank"
    path = "/rerank"
    history_field = "documents"
    generates = False

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        ranked = answer.get("results") or answer.get("data")  # Voyage has the second
        return None if objects(ranked) else "empty"


class CohereRerank(Rerank):
    """Reranking at Cohere's route."""

    name = "cohere.rerank"
    route = path = "/v2/rerank"

    def url(self, base_url: str, body: Json) -> str:
        return _VERSION.sub("", base_url) + self.path


class _Counting(Api):
    """What the three APIs that count tokens share."""

    operation = "count_tokens"
    numbers_ids = False  # a longer id is more tokens
    generates = renews_ids = False
    can_stream = False
    free = True
    count_field: ClassVar[str] = "input_tokens"

    def bypass(self, body: Json) -> Bypass | None:
        """No tool is run for a count."""
        bypass = super().bypass(body)
        return None if bypass == base.PROVIDER_TOOLS else bypass

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if type(answer.get(self.count_field)) is int else "empty"

    def calls(self, answer: Json) -> list[Call]:
        return []


class MessagesCount(_Counting, Messages):
    """Anthropic's token count."""

    name = "anthropic.count_tokens"
    route = path = "/v1/messages/count_tokens"


class ResponsesCount(_Counting, Responses):
    """OpenAI's token count."""

    name = "openai.input_tokens"
    route = "/v1/responses/input_tokens"
    path = "/responses/input_tokens"


class GeminiCount(_Counting, Gemini):
    """Google's token count."""

    name = "google.count_tokens"
    route = "/v1beta/models/{model}:countTokens"
    count_field = "totalTokens"

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        super().restore_ids(as_object(field(body, "generateContentRequest")) or body, ids)


class Compaction(Responses):
    """OpenAI's compaction of a conversation."""

    name = "openai.compact"
    operation = "compact"
    route = "/v1/responses/compact"
    path = "/responses/compact"
    can_stream = False
    batch_format = flex_models = None

    def bypass(self, body: Json) -> Bypass | None:
        return base.PROVIDER_STATE if body.get("conversation") else None

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if objects(answer.get("output")) else "empty"

    def used_provider_tools(self, answer: Json) -> bool:
        """Never: any tool use in the compacted history came from the request."""
        return False

    def fees(self, answer: Json) -> dict[str, int]:
        return {}

    def calls(self, answer: Json) -> list[Call]:
        """A call that the shorter history keeps has been run already."""
        return []
