"""The APIs that resay speaks. No module here does I/O."""

from collections.abc import Mapping

from resay.adapters import ai_sdk
from resay.apis.anthropic import Messages
from resay.apis.base import Api, Dialect
from resay.apis.chat import Chat
from resay.apis.embeddings import Embeddings
from resay.apis.responses import Responses
from resay.messages import invalid

APIS: dict[str, Api] = {api.name: api for api in (Chat(), Responses(), Embeddings(), Messages())}
DIALECTS: dict[str, Dialect] = {
    "ai-sdk": Dialect(APIS[Chat.name], ai_sdk.chat_request, ai_sdk.generate_result),
}


def find(name: str) -> tuple[Api, Dialect | None]:
    """The API that a request's `api` is sent as, and its dialect if it is one."""
    if api := APIS.get(name):
        return api, None
    if dialect := DIALECTS.get(name):
        return dialect.api, dialect
    raise invalid(f"the api {name!r} is unknown; use one of {', '.join([*APIS, *DIALECTS])}")


def api_of_caller(headers: Mapping[str, str]) -> Api:
    """Whose shapes to answer in, on a route that belongs to no one API."""
    return APIS[Messages.name if "anthropic-version" in headers else Chat.name]
