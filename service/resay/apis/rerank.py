"""Rerank, as vLLM serves it beside its OpenAI-compatible API, and as Cohere does."""

import re

from resay.apis.base import Api
from resay.core.jsontext import Json, objects

_VERSION = re.compile(r"(/compatibility)?/v[12]\Z")


class Rerank(Api):
    name = "vllm.rerank"
    operation = "rerank"
    route = "/v1/rerank"
    path = "/rerank"
    history_member = "documents"
    generates = False

    def uncacheable_reason(self, body: Json, answer: Json) -> str | None:
        ranked = answer.get("results") or answer.get("data")  # Voyage has the second
        return None if objects(ranked) else "empty"


class CohereRerank(Rerank):
    name = "cohere.rerank"
    route = path = "/v2/rerank"

    def url(self, base_url: str, body: Json) -> str:
        return _VERSION.sub("", base_url) + self.path
