"""Token counting. Each API takes the request of the one that it counts for, and costs nothing."""

from typing import ClassVar

from resay.apis import base
from resay.apis.anthropic import Messages
from resay.apis.base import Api, Bypass, Call
from resay.apis.gemini import Gemini
from resay.apis.gemini.request import member
from resay.apis.responses import Responses
from resay.core.jsontext import Json, as_object
from resay.tool_ids import IdRewriter


class _Counting(Api):
    operation = "count_tokens"
    numbers_ids = False  # a longer id is more tokens
    generates = renews_ids = False
    free = True
    count_member: ClassVar[str] = "input_tokens"

    def bypass(self, body: Json) -> Bypass | None:
        """No tool is run for a count."""
        bypass = super().bypass(body)
        return None if bypass == base.PROVIDER_TOOLS else bypass

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        return None if type(answer.get(self.count_member)) is int else "empty"

    def calls(self, answer: Json) -> list[Call]:
        return []

    def streams(self, body: Json) -> bool:
        return False


class MessagesCount(_Counting, Messages):
    name = "anthropic.count_tokens"
    route = path = "/v1/messages/count_tokens"


class ResponsesCount(_Counting, Responses):
    name = "openai.input_tokens"
    route = "/v1/responses/input_tokens"
    path = "/responses/input_tokens"


class GeminiCount(_Counting, Gemini):
    name = "google.count_tokens"
    route = "/v1beta/models/{model}:countTokens"
    count_member = "totalTokens"

    def restore_ids(self, body: Json, ids: IdRewriter) -> None:
        super().restore_ids(as_object(member(body, "generateContentRequest")) or body, ids)
