"""Passes a request on a route that resay does not cache straight to a provider, and back."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple, Self
from urllib.parse import unquote

import aiohttp
from aiohttp import StreamReader, web
from yarl import URL

from resay.backends.providers import sockets
from resay.backends.providers.auth import Keyring
from resay.backends.providers.sign_in import NotSignedIn, Outbound
from resay.backends.store.base import Store
from resay.backends.store.pins import Pins
from resay.core import jsontext
from resay.core.errors import Code, Refused
from resay.core.network import Network
from resay.core.settings import BUILT_IN, Endpoint, Secrets, Settings, endpoints_of, shown_url
from resay.engine.channel.http_reply import HttpReply
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.apis.base import Api
from resay.protocol.http import Target
from resay.protocol.redaction import without_key
from resay.protocol.tool_ids import original_id

# An SDK goes on to these URLs with its gateway key, so they must lead back to the gateway.
_URL_HEADERS = ("x-goog-upload-url", "location")
_BATCHES = re.compile(r"/v1/messages/batches(/[^/]+(/cancel)?)?")  # each has a `results_url`
# A base URL may have a path of its own before this.
_FROM_VERSION = re.compile(r"(/upload|/download|/openai)?/v1(beta|alpha)?/.*")
# They are about one connection, or about a body that aiohttp has decoded.
_NOT_PASSED_ON = frozenset(
    {"host", "connection", "keep-alive", "expect", "upgrade", "transfer-encoding"}
    | {"accept-encoding", "content-encoding", "proxy-authorization"}
)
_OF_A_SIGNATURE = ("x-amz-date", "x-amz-security-token", "x-amz-content-sha256")


class Passed(NamedTuple):
    """A request that is to be passed on."""

    request: web.BaseRequest
    target: Target
    api: Api  # of its caller's SDK
    namespace: str


class PassThrough:
    """Passes other routes to their provider, uncached. Making it raises ConfigError."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], store: Store) -> None:
        self._keyrings = {
            name: Keyring(name, endpoints_of(provider), environ)
            for name, provider in settings.providers.items()
            if provider.pass_through
        }
        self._pins, self._most_bytes = Pins(store.values), settings.max_request_bytes
        self._clouds = {name: each.cloud for name, each in settings.providers.items()}
        self._sessions: dict[str, aiohttp.ClientSession] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        for session in self._sessions.values():
            await session.close()

    def provider_for(self, api: Api, asked: str | None) -> str | None:
        """The one that is asked for, or else that of the caller's SDK, or else a compatible one."""
        compatible = [name for name in self._keyrings if name not in BUILT_IN]
        if api.cloud and not asked:
            return next((name for name in compatible if self._clouds[name] == api.cloud), None)
        others = compatible if api.default_provider == "openai" else []
        wanted = [asked] if asked else [api.default_provider, *others]
        return next((name for name in wanted if name in self._keyrings), None)

    async def send(self, passed: Passed, provider: str, cleanup: AsyncExitStack) -> HttpReply:
        """Keep `cleanup` open until the reply has been read. Raises Refused."""
        (request, target, api, *_), keyring = passed, self._keyrings[provider]
        path = with_original_ids(target.path)
        if ".." in unquote(target.path).split("/") or "upgrade" in request.headers:
            raise Refused(Code.UNSUPPORTED, "resay passes on no WebSocket, and no path with `..`")
        if not keyring.usable:
            raise Refused(Code.NO_API_KEY, f"The gateway has no API key of the provider {provider}")
        endpoint = await holder_of(path, keyring, self._pins, passed.namespace)
        keyring.reload()
        secrets, settings = keyring.secrets[endpoint.name], endpoint.settings
        url = sockets.url_of(settings, partial(_url, path, request))
        headers = sockets.merged_headers(settings.headers | secrets.headers, _callers(request))
        timeout = aiohttp.ClientTimeout(
            sock_connect=sockets.CONNECT_S, sock_read=settings.idle_timeout_s
        )
        headers |= sockets.key_header(settings, api, secrets.api_key)
        data: StreamReader | bytes | None = request.content if request.body_exists else None
        try:
            if sign_in := keyring.sign_ins.get(endpoint.name):
                if settings.auth == "aws":  # which signs the body
                    data = await request.clone(client_max_size=self._most_bytes).read()
                body = data if isinstance(data, bytes) else b""
                headers = {name: v for name, v in headers.items() if name not in _OF_A_SIGNATURE}
                headers = (await sign_in.sign(Outbound(request.method, url, headers, body))).headers
            session = self._session(settings.base_url)
            sending = session.request(
                request.method,
                URL(url, encoded=True),
                data=data,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,  # the key must not follow one
            )
            reply = await cleanup.enter_async_context(sending)
            if request.method == "GET" and (elsewhere := _redirect_to_another_host(reply)):
                # An SDK that followed it would take its gateway key along.
                reply = await cleanup.enter_async_context(session.get(elsewhere, timeout=timeout))
            return await _reply(reply, passed, secrets)
        except NotSignedIn as fix:
            why = f"The gateway has no credentials for {provider}. To sign in, {fix}"
            raise Refused(Code.NO_API_KEY, why) from None
        except aiohttp.ClientError as error:
            where = f"at {shown_url(settings.base_url)} ({type(error).__name__})"
            why = f"The provider {provider} failed {where}"
            raise Refused(Code.PROVIDER_UNREACHABLE, why) from None

    def _session(self, base_url: str) -> aiohttp.ClientSession:
        if base_url not in self._sessions:
            self._sessions[base_url] = sockets.open_session(Network().proxy_for(base_url))
        return self._sessions[base_url]


def with_original_ids(path: str) -> str:
    """The provider does not know the ids that a hit has renewed."""
    return "/".join(original_id(each)[0] for each in path.split("/"))


async def holder_of(path: str, keyring: Keyring, pins: Pins, namespace: str) -> Endpoint:
    """The account that made what a path names, if that is known, and else the first."""
    pin = None
    if len(keyring.usable) > 1:
        pin = await pins.first_of(namespace, path.encode().split(b"/")[:8])
    held = (each for each in keyring.usable if pin and pin.place == each.account)
    return next(held, keyring.usable[0])


def _url(path: str, request: web.BaseRequest, base: str) -> str:
    route = http.read_path(path).route
    if path.startswith("/openai/") and base.endswith("/openai/v1"):  # Azure's or Groq's own
        base = base.removesuffix("/openai/v1")
    elif api_of_caller(request.headers, route).maker == "google":
        base = base.removesuffix("/openai").removesuffix("/v1beta")
    else:  # an OpenAI SDK's base URL has the version in it, and Anthropic's has not
        path = route if "anthropic-version" in request.headers else route.removeprefix("/v1")
    query = request.rel_url.without_query_params("key").raw_query_string
    return f"{base}{path}?{query}"


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that go from one connection to the next."""
    dropped = _NOT_PASSED_ON | ({"content-length"} if "content-encoding" in headers else set())
    return {name.lower(): value for name, value in headers.items() if name.lower() not in dropped}


def _callers(request: web.BaseRequest) -> dict[str, str]:
    own = {*http.KEY_HEADERS, *http.ACCOUNT_HEADERS, "cookie"}
    given = _passed_on(request.headers).items()
    return {name: value for name, value in given if name not in own and "x-resay-" not in name}


async def _reply(reply: aiohttp.ClientResponse, passed: Passed, secrets: Secrets) -> HttpReply:
    headers = _passed_on(reply.headers) | {"x-resay-cache": "bypass", "x-resay-reason": "route"}
    headers.pop("set-cookie", None)
    for name in headers.keys() & _URL_HEADERS:
        headers[name] = _at_gateway(reply.url.join(URL(headers[name], encoded=True)), passed)
    if reply.status < 300 and _BATCHES.fullmatch(passed.target.route):
        headers.pop("content-length", None)
        return HttpReply(reply.status, headers, _with_results_here(await reply.read(), passed))
    if reply.status < 400:
        return HttpReply(reply.status, headers, blocks_of(reply))
    headers.pop("content-length", None)
    return HttpReply(reply.status, headers, without_key(await sockets.start_of(reply), secrets))


def _redirect_to_another_host(reply: aiohttp.ClientResponse) -> URL | None:
    if not (300 <= reply.status < 400 and "location" in reply.headers):
        return None
    url = reply.url.join(URL(reply.headers["location"], encoded=True))
    return url if url.origin() != reply.url.origin() else None


def _at_gateway(url: URL, passed: Passed) -> str:
    """The gateway's URL for one of the provider's, with the controls of the caller's base URL."""
    request, route = passed.request, _FROM_VERSION.search(url.raw_path_qs)
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.scheme
    start = request.rel_url.raw_path.removesuffix(passed.target.path)
    return f"{scheme}://{request.host}{start}{route[0] if route else url.raw_path_qs}"


def _with_results_here(raw: bytes, passed: Passed) -> bytes:
    if (listed := jsontext.decode_reply(raw)) is None:
        return raw
    for batch in (listed, *jsontext.objects(listed.get("data"))):
        if url := jsontext.as_text(batch.get("results_url")):
            batch["results_url"] = _at_gateway(URL(url, encoded=True), passed)
    return jsontext.encode(listed)


async def blocks_of(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Raises ConnectionError, so that a reply that was cut does not look whole."""
    try:
        async for block in reply.content.iter_any():
            yield block
    except aiohttp.ClientError as error:
        raise ConnectionError from error
