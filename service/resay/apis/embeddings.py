"""OpenAI's embeddings API."""

from typing import Any

from resay.apis.base import Api, Tokens
from resay.apis.canonical import BOOKKEEPING, Shape
from resay.jsontext import Json, as_count, as_object, objects

NOT_IN_KEY = {"user": BOOKKEEPING}


def _input(value: Any) -> Any:
    return [value] if type(value) is str else value


_BODY = Shape(
    "model dimensions", ignore=NOT_IN_KEY, defaults={"encoding_format": "float"}, input=_input
)


class Embeddings(Api):
    name = "openai.embeddings"
    operation = "embeddings"
    route = "/v1/embeddings"
    path = "/embeddings"
    not_in_key = NOT_IN_KEY
    history_member = "input"

    def canonical(self, body: Json) -> Json:
        return as_object(_BODY(body))

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        data = objects(answer.get("data"))
        return None if data and all(item.get("embedding") for item in data) else "empty"

    def tokens(self, answer: Json) -> Tokens | None:
        usage = as_object(answer.get("usage"))
        return Tokens(as_count(usage.get("prompt_tokens")), 0) if usage else None
