"""Sends a program's requests and connections on as they are, through the user's own proxy."""

import asyncio
import base64
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from resay.backends.providers import sockets
from resay.core.network import Network
from resay.gateway.bodies import ask_for_body, write_blocks
from resay.gateway.pass_through import blocks_of

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

LONGEST_HEADER = 1 << 18
_OF_ONE_CONNECTION = frozenset(
    {"connection", "keep-alive", "expect", "transfer-encoding"}
    | {"proxy-authorization", "proxy-connection"}
)
_BLOCK = 1 << 16


class Outgoing(NamedTuple):
    """A request that a program has made, with the address that it gave."""

    request: web.BaseRequest
    url: URL
    headers: CIMultiDict[str]  # those that are to reach that address
    body: bytes | None = None  # once it has been read


@dataclass
class ObservedReply:
    """The status and headers of a forwarded reply, and on request its body so far."""

    keeps_body: bool = False
    status: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)


class Unreachable(Exception):
    """A host gave no reply. The message says why."""

    def __init__(self, url: URL, why: str) -> None:
        super().__init__(f"{url.host_port_subcomponent} cannot be reached: {why}")


class _ForwardedRequest(aiohttp.ClientRequest):
    """A request of the proxy's own, marked so that the Python hook does not reroute it."""

    resay_role = "proxy"


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict(
        each for each in headers.items() if each[0].lower() not in _OF_ONE_CONNECTION
    )


class Forwarder:
    """The proxy's HTTP client. Make it inside a running event loop."""

    def __init__(self) -> None:
        self.network = Network()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=sockets.CONNECT_S),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
            request_class=_ForwardedRequest,
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(
        self, call: Outgoing, observed: ObservedReply | None = None
    ) -> web.StreamResponse:
        """Send a request on, and stream the reply back to the program. Raises Unreachable."""
        request, url, headers, body = call
        observed = observed or ObservedReply()
        if "upgrade" in headers and "upgrade" in request.headers.get("connection", "").lower():
            if headers["upgrade"] != "h2c":
                return await self._upgrade(call)
            del headers["upgrade"]  # an offer, which a proxy may decline
        if body is None:
            await ask_for_body(request)
        if observed.keeps_body:  # uncompressed, so that keys in it can be redacted
            headers["accept-encoding"] = "identity"
        proxy = self.network.proxy_for(str(url))
        try:
            reply = await self._session.request(
                request.method,
                url,
                data=(request.content if body is None else body) if request.body_exists else None,
                headers=headers,
                proxy=proxy,
                ssl=self.network.trust if url.scheme == "https" else True,
                allow_redirects=False,
                auto_decompress=False,
            )
        except sockets.NOT_CONNECTED as error:
            raise Unreachable(url, sockets.why_unreachable(error, proxy)) from None
        except aiohttp.ClientError as error:
            raise Unreachable(url, f"it dropped the connection ({type(error).__name__})") from None
        async with reply:
            observed.status, observed.headers = reply.status, reply.headers
            response = web.StreamResponse(
                status=reply.status, reason=reply.reason, headers=_reply_headers(call, reply)
            )
            return await write_blocks(request, response, _tapped(reply, observed), None)

    async def connect(self, url: URL) -> Streams:
        """A bare connection to a URL's host. Raises Unreachable."""
        proxy = self.network.proxy_for(str(url))
        first = URL(proxy) if proxy else url
        try:
            async with asyncio.timeout(sockets.CONNECT_S):
                tls = self.network.trust if proxy and first.scheme == "https" else None
                streams = await asyncio.open_connection(first.raw_host, first.port, ssl=tls)
                status = await _ask_for_tunnel(streams, first, url) if proxy else "200"
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise Unreachable(url, sockets.why_unreachable(error, proxy)) from None
        if status != "200":
            streams[1].close()
            raise Unreachable(url, sockets.proxy_refused(str(proxy), status))
        return streams

    async def _upgrade(self, call: Outgoing) -> web.StreamResponse:
        """A WebSocket: send its request on, and then join the two connections."""
        request, url, headers, _ = call
        _, writer = theirs = await self.connect(url)
        try:
            if url.scheme == "https":
                await writer.start_tls(self.network.trust, server_hostname=url.raw_host)
        except OSError as error:
            raise Unreachable(url, sockets.why_unreachable(error, None)) from None
        headers.setdefault("Host", url.host_port_subcomponent or "")
        lines = [f"{request.method} {url.raw_path_qs} HTTP/1.1", "Connection: Upgrade"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        writer.write("\r\n".join([*lines, "", ""]).encode(errors="surrogateescape"))
        try:
            await join(_taken_over(request), theirs)
        finally:
            request.protocol.connection_lost(None)
        return web.Response()


def _reply_headers(call: Outgoing, reply: aiohttp.ClientResponse) -> CIMultiDict[str]:
    """The headers to give the program.

    A client that takes resay for the server would follow a relative redirect wrongly, so the
    location gets resay's path in front.
    """
    headers, path = end_to_end(reply.headers), call.request.rel_url.raw_path
    location = headers.get("location", "")
    if "host" not in call.headers and location.startswith("/") and location[1:2] != "/":
        headers["location"] = path.removesuffix(call.url.raw_path) + location
    return headers


async def _tapped(reply: aiohttp.ClientResponse, observed: ObservedReply) -> AsyncIterator[bytes]:
    async for block in blocks_of(reply):
        if observed.keeps_body:
            observed.body += block
        yield block


async def _ask_for_tunnel(streams: Streams, proxy: URL, url: URL) -> str:
    """The status with which a proxy answers."""
    target = f"{url.host_subcomponent}:{url.port}"
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if proxy.user:
        login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {login}")
    streams[1].write("\r\n".join([*lines, "", ""]).encode())
    return (await streams[0].readuntil(b"\r\n\r\n"))[9:12].decode(errors="replace")


def _taken_over(request: web.BaseRequest) -> Streams:
    transport, reader = request.transport, asyncio.StreamReader()
    if transport is None:
        raise ConnectionResetError
    transport.set_protocol(protocol := asyncio.StreamReaderProtocol(reader))
    protocol.connection_made(transport)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def join(one: Streams, other: Streams) -> None:
    """Copy bytes both ways, until both sides have ended or one has broken."""
    try:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as copying:
                copying.create_task(_copy(one[0], other[1]))
                copying.create_task(_copy(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while block := await reader.read(_BLOCK):
        writer.write(block)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()
