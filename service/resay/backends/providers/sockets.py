"""The connections to one provider: its URL, headers, proxy and sockets."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import aiohttp

from resay.core.settings import Provider, shown_url
from resay.protocol.apis.base import Api

# A NAT or a load balancer drops a connection that is silent while a model thinks, and tells nobody.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}
_ERROR_BYTES = 1 << 20
CONNECT_S = 10
NOT_CONNECTED = (
    *(aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError),
    aiohttp.ClientHttpProxyError,
)


class _ProviderRequest(aiohttp.ClientRequest):
    """A request that is marked, so that the hook of `resay run` knows it for resay's own."""

    resay_role = "provider"


def open_session(
    proxy: str | None,
    trust: ssl.SSLContext | None = None,
) -> aiohttp.ClientSession:
    """Open a session with a fixed proxy. aiohttp's trust_env would look one up for each request."""
    # Idle connections go before the 5 s at which many servers close them, because a request on
    # a closed one looks as if it may have been billed.
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=4, socket_factory=_with_keepalive, ssl=trust or True
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"content-type": "application/json", "user-agent": "resay"},
        proxy=proxy,
        request_class=_ProviderRequest,
    )


def _with_keepalive(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # Linux and macOS name the first differently
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def why_unreachable(error: BaseException, proxy: str | None) -> str:
    """Why no connection was made, with the way out."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    if isinstance(error, ssl.SSLCertVerificationError):
        said = error.verify_message.rstrip(".")
        return (
            f"its certificate was refused ({said}). To trust a private authority, set SSL_CERT_FILE"
        )
    if proxy and isinstance(error, aiohttp.ClientHttpProxyError):
        return proxy_refused(proxy, str(error.status))
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, socket.gaierror):
        what = "has a name that is not known"
    elif isinstance(error, ssl.SSLError):
        what = f"failed to set up TLS ({error.reason})"
    else:
        what = "took no connection" + " in time" * isinstance(error, TimeoutError)
    return f"the proxy {shown_url(proxy)} {what}. Check HTTPS_PROXY" if proxy else f"it {what}"


def proxy_refused(proxy: str, status: str) -> str:
    return f"the proxy {shown_url(proxy)} answered {status}. Check HTTPS_PROXY"


def url_of(provider: Provider, at: Callable[[str], str], asked: str = "") -> str:
    """`at` gives the URL from the base URL. It gains the query `asked`, and the provider's."""
    base, _, written = provider.base_url.partition("?")
    path, _, own = at(base.rstrip("/")).partition("?")
    query = "&".join(filter(None, (own, asked, written, urlencode(provider.query))))
    return path + (f"?{query}" if query else "")


def key_header(provider: Provider, api: Api, key: str) -> dict[str, str]:
    name = (provider.auth_header or api.auth_header).lower()
    return {name: f"Bearer {key}" if name == "authorization" else key} if key else {}


def merged_headers(configured: Mapping[str, str], asked: Mapping[str, str]) -> dict[str, str]:
    """A request's own header wins, except that two lists of beta features add up."""
    merged = {**configured, **asked}
    for name in asked.keys() & configured.keys():
        if name.endswith("-beta"):
            merged[name] = f"{configured[name]},{asked[name]}"
    return merged


async def start_of(error: aiohttp.ClientResponse) -> bytes:
    """The body of an error, as far as it is worth reading."""
    start = bytearray()
    async for block in error.content.iter_any():
        start += block
        if len(start) > _ERROR_BYTES:
            break
    return bytes(start)


async def next_block(response: aiohttp.ClientResponse, gather_s: float) -> bytes:
    """What comes within some seconds, or else the first bytes after that. Empty at the end."""
    content = response.content
    if gather_s > 0:
        with suppress(TimeoutError, aiohttp.ClientError), _left_in_the_kernel(response):
            async with asyncio.timeout(gather_s):
                await content.wait_eof()
    # aiohttp would raise the error of a broken connection before the bytes that came ahead of it.
    unread = content._read_nowait(-1) if content.exception() else b""
    return unread or await content.readany()


@contextmanager
def _left_in_the_kernel(response: aiohttp.ClientResponse) -> Iterator[None]:
    """Pause reading the socket, since waking for each event costs more than handling it.

    TLS is not paused: it would go on reading, and drop what it had read if the peer reset.
    """
    transport = response.connection.transport if response.connection else None
    if not (transport and transport.is_reading() and response.url.scheme == "http"):
        yield
        return
    transport.pause_reading()
    try:
        yield
    finally:
        if not transport.is_closing():
            transport.resume_reading()
