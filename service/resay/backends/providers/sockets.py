"""The connections to one provider: its URL, headers, proxy and sockets."""

import asyncio
import socket
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlencode, urlsplit

import aiohttp

from resay.core.settings import Provider
from resay.protocol.apis.base import Api

# A NAT or a load balancer drops a connection that is silent while a model thinks, and tells nobody.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}
_ERROR_BYTES = 1 << 20


def open_session(base_url: str) -> aiohttp.ClientSession:
    # Idle connections go before the 5 s at which many servers close them, because a request on
    # a closed one looks as if it may have been billed.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4, socket_factory=_with_keepalive)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"content-type": "application/json", "user-agent": "resay"},
        proxy=proxy_for(base_url),
    )


def _with_keepalive(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # Linux and macOS name the first differently
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def proxy_for(url: str) -> str | None:
    """Read HTTPS_PROXY and its kin once. aiohttp's trust_env would do it for every request."""
    parts = urlsplit(url)
    if parts.hostname in ("127.0.0.1", "localhost", "::1"):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def url_of(provider: Provider, at: Callable[[str], str]) -> str:
    """`at` gives the URL from the base URL. The provider's query is added to that."""
    base, _, written = provider.base_url.partition("?")
    path, _, own = at(base.rstrip("/")).partition("?")
    query = "&".join(filter(None, (own, written, urlencode(provider.query))))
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
    """Waking for each event costs more than handling it.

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
