"""The Messages API at Bedrock and at Vertex AI, which have the API's version in the body."""

import base64
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from resay.core import jsontext
from resay.core.jsontext import Json, as_text
from resay.protocol.apis import bedrock, vertex
from resay.protocol.apis.anthropic import Messages
from resay.protocol.apis.prefixes import PromptCache

_FIRST_VERSION = "2023-06-01"


class _AtCloud(Messages):
    """The base of the clouds' forms. Each has its own name for Anthropic's first API version."""

    first_version: ClassVar[str]
    batch_format: ClassVar[str | None] = None

    def takes(self, fields: Collection[str]) -> bool:
        return "anthropic_version" in fields

    def headers_in(self, fields: dict[str, Any]) -> dict[str, str]:
        given = (fields.pop(name, b"null") for name in ("anthropic_version", "anthropic_beta"))
        version, betas = map(jsontext.decode, given)
        found = {"anthropic-version": _FIRST_VERSION if version == self.first_version else version}
        found["anthropic-beta"] = ",".join(map(as_text, betas)) if type(betas) is list else betas
        return {name: as_text(value) for name, value in found.items() if value}

    def fields_for(self, headers: Mapping[str, str]) -> Json:
        version = headers["anthropic-version"]
        return {"anthropic_version": self.first_version if version == _FIRST_VERSION else version}

    def prompt_cache(self, model: str) -> PromptCache | None:
        return super().prompt_cache(model) if bedrock.CACHES_PROMPTS.search(model) else None


class BedrockMessages(bedrock.AtBedrock, _AtCloud):
    """Claude through InvokeModel."""

    alias = "aws.invoke_model"
    route = "/model/{model}/invoke"
    methods = ("invoke", "invoke-with-response-stream")
    first_version = "bedrock-2023-05-31"

    def fields_for(self, headers: Mapping[str, str]) -> Json:
        betas = [name for e in headers.get("anthropic-beta", "").split(",") if (name := e.strip())]
        return super().fields_for(headers) | ({"anthropic_beta": betas} if betas else {})

    def event_of(self, kind: str, payload: Json) -> bytes:
        with suppress(ValueError):
            return base64.b64decode(as_text(payload.get("bytes")))
        return b""

    def write_events(self, events: Sequence[Json], *, first: bool) -> bytes:
        # msgspec writes bytes as base64.
        return b"".join(bedrock.frame("chunk", {"bytes": jsontext.encode(e)}) for e in events)


class VertexMessages(_AtCloud):
    """Claude through rawPredict."""

    alias = "vertex.raw_predict"
    cloud = "vertex"
    route = (
        "/v1/projects/{project}/locations/{region}/publishers/anthropic/models/{model}:rawPredict"
    )
    first_version = "vertex-2023-10-16"
    auth_header = "authorization"
    _METHODS = ("rawPredict", "streamRawPredict")

    def fields_in(self, route: str, query: Mapping[str, str]) -> Json | None:
        model, method = vertex.model_and_method(route, "anthropic") or ("", "")
        if method not in self._METHODS or model == "count-tokens":
            return None
        return {"model": model} | ({"stream": True} if method == self._METHODS[1] else {})

    def url(self, base_url: str, body: Json) -> str:
        return vertex.url(base_url, "anthropic", body, self._METHODS[self.streams(body)])

    def as_sent(self, body: Json, *, with_usage: bool) -> Json:
        return {name: value for name, value in body.items() if name != "model"}
