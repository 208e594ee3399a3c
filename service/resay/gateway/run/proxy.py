"""The proxy that a program is given. It learns each request's address from the request itself.

A request comes in one of three ways: through a CONNECT tunnel, with a whole URL in its first
line, or as `/SECRET/SCHEME/HOST/PATH`, for a client that uses no proxy. Each needs the secret.
"""

import asyncio
import base64
import functools
import hmac
import secrets
import shutil
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from yarl import URL

from resay.core.tasks import Tasks
from resay.core.telemetry import health
from resay.gateway.process import serving
from resay.gateway.run.authority import Authority
from resay.gateway.run.forwarding import (
    LONGEST_HEADER,
    Forwarder,
    Outgoing,
    Unreachable,
    end_to_end,
    join,
)
from resay.gateway.run.hosts import MODEL_PATH, Hosts

_LOOPBACK = "127.0.0.1"
_NOT_YOURS = "This port is for one program's own use"
_FIRST_BYTES_S = 0.5  # after this, a tunnel is taken to be one in which the server speaks first
_TLS = b"\x16"
_HTTP = (b"GET ", b"POST", b"PUT ", b"DELE", b"PATC", b"HEAD", b"OPTI")
_MOST_NOTED = 100
_DISTRUSTS = "its client does not take the certificates in SSL_CERT_FILE"


@dataclass
class Watch:
    """What one run asks of the proxy, and what the proxy has seen of it."""

    hosts: Hosts
    serve: Callable[[Outgoing], Awaitable[web.StreamResponse]]  # serves a possible model call
    on_unread: Callable[[str, str], None]  # is told of a provider's host, and why it was not read
    sealed: bool  # if so, no connection to a provider's host is passed on unread
    tunnelled: dict[str, None] = field(default_factory=dict)  # the other hosts that were called
    unreachable: dict[str, str] = field(default_factory=dict)  # the error of each failed host


class Proxy:
    """The HTTP proxy of a run. It forwards every request unchanged until a run sets `watch`."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self.watch: Watch | None = None
        self.port = 0
        self.folder = Path(tempfile.mkdtemp(prefix="resay-"))  # for the certificates
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.forwarder = Forwarder()
        # A client that is made in one run of a process may be used in the next.
        self.authority = functools.cache(Authority)
        self._secret = secrets.token_hex(16)
        self._login = b"Basic " + base64.b64encode(f"resay:{self._secret}".encode())
        self._tunnels = Tasks()
        self._servers: dict[URL, web.Server] = {}  # for the requests inside tunnels
        self._distrusting: set[str] = set()
        stack.push_async_callback(self._close)

    @property
    def url(self) -> str:
        return f"http://resay:{self._secret}@{_LOOPBACK}:{self.port}"

    @property
    def direct_url(self) -> str:
        return f"http://{_LOOPBACK}:{self.port}/{self._secret}"

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path.startswith("/"):
            return await self._direct(request)
        connects = request.method == "CONNECT"
        try:
            (url := URL("https://" * connects + request.raw_path, encoded=True)).origin()
        except ValueError:
            return web.Response(status=400, text="The request's target is no URL")
        login = request.headers.get("proxy-authorization", "").encode(errors="replace")
        if not (self._is_own(url) or hmac.compare_digest(login, self._login)):
            asking = {"proxy-authenticate": 'Basic realm="resay"', "connection": "close"}
            (refusal := web.Response(status=407, text=_NOT_YOURS, headers=asking)).force_close()
            return refusal
        return self._connect(request, url) if connects else await self._request(request, url)

    # Requests

    def _is_own(self, url: URL) -> bool:
        return url.raw_host == _LOOPBACK and url.port == self.port

    async def _direct(self, request: web.BaseRequest) -> web.StreamResponse:
        _, offered, scheme, rest = [*request.rel_url.raw_path_qs.split("/", 3), "", ""][:4]
        if not hmac.compare_digest(offered.encode(errors="replace"), self._secret.encode()):
            return web.json_response({"error": {"message": _NOT_YOURS}}, status=403)
        return await self._request(request, URL(f"{scheme}://{rest}", encoded=True))

    async def _request(self, request: web.BaseRequest, url: URL) -> web.StreamResponse:
        if self._is_own(url):
            return await self._direct(request)
        watch, call = self.watch, Outgoing(request, url, end_to_end(request.headers))
        if call.headers.get("host") == f"{_LOOPBACK}:{self.port}":
            del call.headers["host"]
        try:
            if watch and (is_providers(watch.hosts, url) or MODEL_PATH.search(url.raw_path)):
                return await watch.serve(call)
            return await self.forwarder.send(call)
        except Unreachable as error:
            self._note_unreachable(url, error)
            if request.transport:  # a status would look like the server's own
                request.transport.abort()
            return web.Response(status=502)

    def _note_unreachable(self, url: URL, error: Unreachable) -> None:
        """Note a host for the summary, unless it is a local server that may not be up yet."""
        if not (watch := self.watch) or len(watch.unreachable) >= _MOST_NOTED:
            return
        if is_providers(watch.hosts, url) or url.raw_host not in (_LOOPBACK, "localhost", "::1"):
            watch.unreachable.setdefault(_place(url), f"{error}.")

    # Tunnels

    def _connect(self, request: web.BaseRequest, url: URL) -> web.StreamResponse:
        """Take the socket away from aiohttp, which has no use for what follows."""
        if transport := request.transport:
            client: socket.socket = transport.get_extra_info("socket").dup()
            transport.abort()
            uses_grpc = "grpc" in request.headers.get("user-agent", "")
            self._tunnels.start(self._tunnel(client, url, uses_grpc))
        return web.Response()

    async def _tunnel(self, client: socket.socket, url: URL, uses_grpc: bool) -> None:
        loop, watch = asyncio.get_running_loop(), self.watch
        with client, suppress(OSError):
            client.setblocking(False)
            await loop.sock_sendall(client, b"HTTP/1.1 200 Connection established\r\n\r\n")
            is_providers_host = bool(watch and is_providers(watch.hosts, url))
            start = await _first_bytes(client, None if is_providers_host else _FIRST_BYTES_S)
            if start.startswith(_HTTP) or self._is_own(url):  # as Node's proxy agents send it
                return await self._open(client, url.with_scheme("http"))
            if watch and is_providers_host:
                if not (why := self._why_unread(watch, url, uses_grpc or start[:1] != _TLS)):
                    return await self._open_tls(client, url, watch)
                watch.on_unread(url.host_port_subcomponent or "", why)
                if watch.sealed:
                    return None
            elif watch and len(watch.tunnelled) < _MOST_NOTED:
                watch.tunnelled[url.host_port_subcomponent or ""] = None
            try:
                theirs = await self.forwarder.connect(url)
            except Unreachable as error:
                return self._note_unreachable(url, error)
            await join(await asyncio.open_connection(sock=client.dup()), theirs)
        return None

    def _why_unread(self, watch: Watch, url: URL, other_protocol: bool) -> str | None:
        if not watch.hosts.watched.fullmatch(_place(url)):
            return "resay does not speak its API"
        if other_protocol:
            return "its client uses gRPC, or another protocol that resay does not read"
        return _DISTRUSTS if _place(url) in self._distrusting and not watch.sealed else None

    async def _open_tls(self, client: socket.socket, url: URL, watch: Watch) -> None:
        context = self.authority(watch.hosts.names).context_for(url.raw_host or "")
        try:
            await self._open(client, url, context)
        except ssl.SSLError:  # its next try is passed on unread
            self._distrusting.add(_place(url))
            watch.on_unread(url.host_port_subcomponent or "", _DISTRUSTS)

    async def _open(
        self, client: socket.socket, url: URL, tls: ssl.SSLContext | None = None
    ) -> None:
        """Serve the requests inside a tunnel."""
        origin = URL.build(scheme=url.scheme, host=url.raw_host or "", port=url.port)

        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            return self._request(
                request, URL(f"{origin}{request.rel_url.raw_path_qs}", encoded=True)
            )

        if origin not in self._servers:
            self._servers[origin] = _server(handle)
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(self._servers[origin], client.dup(), ssl=tls)

    async def _close(self) -> None:
        await self._tunnels.cancel()
        for server in self._servers.values():
            server.pre_shutdown()
            await server.shutdown(0.1)
        await self.forwarder.close()


@asynccontextmanager
async def open_proxy() -> AsyncIterator[Proxy]:
    async with AsyncExitStack() as stack:
        proxy = Proxy(stack)
        runner = await stack.enter_async_context(serving(_server(proxy.handle), drain_s=0.1))
        proxy.port = await health.listen(runner, _LOOPBACK, 0, "the port")
        yield proxy


def is_providers(hosts: Hosts, url: URL) -> bool:
    return bool(hosts.providers.fullmatch(_place(url)))


def _place(url: URL) -> str:
    return f"{url.raw_host}:{url.port}".lower()


def _server(handler: health.Handler) -> web.Server:
    return web.Server(
        handler,
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        max_line_size=LONGEST_HEADER,
        max_field_size=LONGEST_HEADER,
    )


async def _first_bytes(client: socket.socket, seconds: float | None) -> bytes:
    """Peek at a tunnel's first bytes, leaving them in the socket. It is empty if none come."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fileno(), readable.set)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(readable.wait(), seconds)
    finally:
        loop.remove_reader(client.fileno())
    if not readable.is_set():
        return b""
    if not (start := client.recv(4, socket.MSG_PEEK)):
        raise ConnectionResetError
    return start
