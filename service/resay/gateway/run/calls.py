"""What a program's request is: its API and address, and which of its headers count. No I/O."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from yarl import URL

from resay.backends.providers.auth import Caller
from resay.core.jsontext import Json
from resay.core.settings import Provider
from resay.gateway.run.hosts import LISTS_MODELS, MODEL_PATH, ONLY_A_MODELS
from resay.protocol.apis import ROUTED
from resay.protocol.apis.base import Api
from resay.protocol.http import ACCOUNT_HEADERS, KEY_HEADERS
from resay.protocol.messages import ANSWER_HEADERS

STAND_IN = "not-needed-under-resay"  # for a key, since most SDKs do not start without one

# Headers and query parameters that are not in the key, with the reason. All others are.
NOT_IN_KEY = {
    "host|accept.*|content-.*|te|sec-fetch-.*|cache-control|pragma": "they are about the transfer",
    r"(.*-)?user-agent|x-stainless-.*|x-goog-api-client|x-app|x-fern-.*|x-client-name"
    r"|anthropic-dangerous-direct-browser-access|(http-)?referer|x-(openrouter-)?title"
    r"|x-litellm-version": "they name the client",
    r"traceparent|tracestate|baggage|b3|x-b3-.*|sentry-trace|x-datadog-.*|x-amzn-trace-id"
    r"|langsmith-trace|x-irid|idempotency-key|(.*-)?(request|correlation)-id": "they trace a call",
    "x-amz-(date|content-sha256)|amz-sdk-.*": "they belong to a signature, or count its tries",
    "x-server-timeout": "it says how long the caller waits",
    "|".join(ACCOUNT_HEADERS): "they say who pays",
    "beta": "Anthropic's SDK adds it to the query, and `anthropic-beta` says what it turns on",
}
_HARMLESS = re.compile("|".join(NOT_IN_KEY))
_SECRET = re.compile(
    r"key|sig|cookie|(.*[-_])?(auth(orization)?|(api|access|subscription)[-_]?key|token|secret"
    r"|password|signature)"
)
_SET_BY_RESAY = re.compile("accept-encoding|content-(length|encoding|type)|x-resay-.*")
_ANSWERS_AS_CHAT = ("/fim", "/agents")  # at Mistral, before `/completions`
_TELEMETRY = re.compile(r".*/(v1/traces(/ingest)?|api/event_logging/.*)")


class CachedRoute(NamedTuple):
    """The URL of a call in an API that resay speaks."""

    api: Api
    base_url: str
    fields: Json  # of the body, which the URL gives

    def is_at(self, base_url: str) -> bool:
        """Whether a provider with this base URL would be called at the same address."""
        base_url = plain(URL(base_url))
        return self.api.url(base_url, self.fields) == self.api.url(self.base_url, self.fields)


def plain(url: URL) -> str:
    """A URL in one normal spelling, without its login and its query."""
    return str(url.origin()).lower() + url.raw_path.rstrip("/")


def cached_route(url: URL) -> CachedRoute | None:
    return _route(plain(url), url.query.get("alt", ""))


@functools.lru_cache(maxsize=256)
def _route(address: str, alt: str) -> CachedRoute | None:
    """Find an API and a base URL with which resay would call this very address."""
    for slash in list(re.finditer("/", address))[2:][-8:]:
        base, path = address[: slash.start()], address[slash.start() :]
        for api in ROUTED:
            tried = (api.fields_in(each, {"alt": alt}) for each in (path, f"/v1{path}"))
            if (fields := next((each for each in tried if each is not None), None)) is None:
                continue
            if unquote(api.url(base, fields).partition("?")[0]) == unquote(address):
                return None if base.endswith(_ANSWERS_AS_CHAT) else CachedRoute(api, base, fields)
    return None


def is_model_call(method: str, url: URL, route: CachedRoute | None, outline: Json | None) -> bool:
    """Whether a request to an unknown host is a model call.

    Its path is not enough, since a program's own server may well have an `/api/chat`.
    """
    if not (found := MODEL_PATH.search(url.raw_path)):
        return False
    if re.fullmatch(LISTS_MODELS, found[0]):
        return method == "GET"
    if method != "POST":
        return False
    if re.fullmatch(ONLY_A_MODELS, found[0]):
        return True
    if outline is None or (route and route.api.history_field not in outline):
        return False
    is_claude = "anthropic_version" in outline
    return (
        is_claude
        or type(outline.get("model")) is str
        or url.raw_path.endswith("/v1/chat/completions")
    )


def is_telemetry(url: URL) -> bool:
    """Whether a URL takes an SDK's reports, which differ in every run and need no reply."""
    return bool(_TELEMETRY.fullmatch(url.raw_path))


def caller_of(name: str, provider: Provider, headers: Mapping[str, str], url: URL) -> Caller:
    sent = _merged(headers)
    account = {each: sent.pop(each) for each in (*KEY_HEADERS, *ACCOUNT_HEADERS) if each in sent}
    secret = {each: sent.pop(each) for each in list(sent) if _SECRET.fullmatch(each)}
    rest = {each: value for each, value in sent.items() if not _SET_BY_RESAY.fullmatch(each)}
    if rest.get("host") == url.host_port_subcomponent:
        del rest["host"]
    pairs = url.raw_query_string.split("&")
    in_query = next((each for each in pairs if each.startswith("key=")), "")
    keys = {account[each].rpartition(" ")[2] for each in account.keys() & KEY_HEADERS}
    keys = (keys | {unquote(in_query.removeprefix("key="))}) - {"", STAND_IN, "Bearer"}
    in_settings = {*provider.query, *URL(provider.base_url).query}
    query = without_params(url.raw_query_string, {"key", *in_settings})
    return Caller(name, frozenset(keys), account, secret, rest, query, in_query)


def without_params(query: str, names: Collection[str]) -> str:
    return "&".join(each for each in query.split("&") if each.partition("=")[0] not in names)


def digests_of(headers: Mapping[str, str], query: str) -> dict[str, str]:
    """What a message holds for the headers and the query parameters that count in its key."""
    values: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for prefix, name, value in _named_values(headers, query):
        if not any(each.fullmatch(name.lower()) for each in (_HARMLESS, _SECRET, _SET_BY_RESAY)):
            values[prefix + re.sub(r"[^a-z0-9_-]", "_", name.lower())].append((name, value))
    return {name: digest(each) for name, each in sorted(values.items())}


def digest(value: object) -> str:
    raw = value if isinstance(value, bytes) else ascii(value).encode()
    return f"sha256:{hashlib.sha256(raw).hexdigest()[:32]}"


def secrets_in(headers: Mapping[str, str], query: str) -> list[str]:
    return [
        value
        for _, name, value in _named_values(headers, query)
        if _SECRET.fullmatch(name.lower()) and not value.startswith("AWS4-")
    ]


def _named_values(headers: Mapping[str, str], query: str) -> Iterator[tuple[str, str, str]]:
    for name, value in _merged(headers).items():
        if name not in ANSWER_HEADERS:  # which a message holds as they are
            yield "", name, value
    for name, value in parse_qsl(query, keep_blank_values=True):
        yield "query-", name, value


def _merged(headers: Mapping[str, str]) -> dict[str, str]:
    merged: dict[str, str] = {}
    for given, value in headers.items():
        name = given.lower()
        merged[name] = f"{merged[name]},{value}" if name in merged else value
    return merged
