"""The APIs that resay speaks. No module here does I/O."""

import functools
from collections.abc import Mapping

from resay.core.errors import invalid
from resay.core.jsontext import Json
from resay.core.settings.schema import Cloud
from resay.protocol.apis import ai_sdk
from resay.protocol.apis.ai_sdk.answer import text_of_result
from resay.protocol.apis.anthropic import Messages
from resay.protocol.apis.anthropic.clouds import BedrockMessages, VertexMessages
from resay.protocol.apis.base import Api, Dialect
from resay.protocol.apis.chat import Chat
from resay.protocol.apis.completions import Completions
from resay.protocol.apis.converse import Converse
from resay.protocol.apis.embeddings import Embeddings
from resay.protocol.apis.gemini import Gemini
from resay.protocol.apis.gemini.embeddings import BatchEmbedContents, EmbedContent
from resay.protocol.apis.gemini.forms import GeminiArray, VertexArray, VertexGemini
from resay.protocol.apis.responses import Responses
from resay.protocol.apis.small import (
    CohereRerank,
    Compaction,
    GeminiCount,
    MessagesCount,
    Moderations,
    Rerank,
    ResponsesCount,
)

APIS: dict[str, Api] = {
    api.name: api
    for api in (
        *(Chat(), Responses(), Embeddings(), Messages(), Gemini(), Completions()),
        *(Converse(), EmbedContent(), BatchEmbedContents()),
        *(MessagesCount(), ResponsesCount(), GeminiCount()),
        *(Compaction(), Moderations(), Rerank(), CohereRerank()),
    )
}
# Other forms of those APIs. A request in one has the key that it would have in the API itself.
FORMS: dict[str, Api] = {
    api.alias: api
    for api in (BedrockMessages(), VertexMessages(), VertexGemini(), GeminiArray(), VertexArray())
}
ROUTED = (*APIS.values(), *FORMS.values())
DIALECTS: dict[str, Dialect] = {
    "ai-sdk": Dialect(APIS[Chat.name], ai_sdk.chat_request, ai_sdk.generate_result, text_of_result),
}


def find(name: str) -> tuple[Api, Dialect | None]:
    """The API that a request's `api` is sent as, and its dialect if it is one."""
    if api := APIS.get(name) or FORMS.get(name):
        return api, None
    if dialect := DIALECTS.get(name):
        return dialect.api, dialect
    raise invalid(f"the api {name!r} is unknown; use one of {', '.join([*APIS, *DIALECTS])}")


@functools.cache
def as_served(name: str, cloud: Cloud | None) -> Api:
    """The form that an API has at this cloud, or the API itself if it has no such form."""
    forms = (each for each in FORMS.values() if cloud and (each.name, each.cloud) == (name, cloud))
    return next(forms, APIS[name])


def text_of(name: str, answer: Json) -> str:
    api, dialect = find(name)
    return dialect.text(answer) if dialect else api.text(answer)


def api_of_caller(headers: Mapping[str, str], route: str = "") -> Api:
    """Guess the caller's API on a route that belongs to none, to reply in its format."""
    if route.startswith("/model/"):
        return APIS[Converse.name]
    if Gemini.auth_header in headers or route.startswith(("/v1beta/", "/upload/")):
        return APIS[Gemini.name]
    return APIS[Messages.name if "anthropic-version" in headers else Chat.name]
