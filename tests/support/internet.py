"""A proxy on loopback that gives every host's name to one server of the tests' own."""

import asyncio
import json
import re
import ssl
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
import trustme
from aiohttp import web
from yarl import URL

from resay.core.network import TRUST_VARIABLES
from resay.core.telemetry import health

_ROUTES = re.compile(
    r"/v1\w*/models/.*:.*|/v1/messages$|(/chat/completions|/embeddings|/responses)$"
)
_AT_A_CLOUD = re.compile(r"^/model/.*/(converse|invoke)|/publishers/")


class Seen(NamedTuple):
    host: str
    path: str  # with its query
    headers: dict
    body: bytes


class Internet:
    """Model calls go on to a scripted provider. Any other request is answered by `other`."""

    def __init__(self, provider, folder):
        self.seen, self.tunnels, self.other = [], [], numbered_bytes
        self._provider, self._authority, self._stack = provider, trustme.CA(), AsyncExitStack()
        self.roots = folder / "internet.pem"
        self._authority.cert_pem.write_to_path(self.roots)

    async def __aenter__(self):
        stack, self._joining = self._stack, set()
        self._session = await stack.enter_async_context(aiohttp.ClientSession())
        await (runner := web.ServerRunner(web.Server(self._serve), shutdown_timeout=0.1)).setup()
        stack.push_async_callback(runner.cleanup)
        self.plain_url = f"http://127.0.0.1:{await health.listen(runner, '127.0.0.1', 0, '')}"
        tls = self._context("localhost")
        tls.sni_callback = lambda peer, name, _: setattr(peer, "context", self._context(name))
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.tls_port = runner.addresses[1][1]
        server = await asyncio.start_server(self._tunnel, "127.0.0.1", 0)
        stack.callback(server.close)
        proxy = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.env = {"https_proxy": proxy, "http_proxy": self.plain_url, "no_proxy": ""}
        self.env |= {name.upper(): value for name, value in self.env.items()}
        self.env |= dict.fromkeys(TRUST_VARIABLES, str(self.roots))
        return self

    async def __aexit__(self, *_error):
        for task in self._joining:
            task.cancel()
        await asyncio.gather(*self._joining, return_exceptions=True)
        await self._stack.aclose()

    @property
    def urls(self):
        return [each.host + each.path for each in self.seen]

    def _context(self, name):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(name or "127.0.0.1").configure_cert(context)
        return context

    async def _tunnel(self, reader, writer):
        async def copy(source, sink):
            with suppress(OSError):
                while block := await source.read(1 << 16):
                    sink.write(block)
            sink.close()

        self._joining.add(asyncio.current_task())
        theirs = None
        try:
            self.tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            theirs = await asyncio.open_connection("127.0.0.1", self.tls_port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(copy(reader, theirs[1]), copy(theirs[0], writer))
        except asyncio.CancelledError:
            pass
        finally:
            writer.close()
            if theirs:
                theirs[1].close()

    async def _serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = await request.content.read() if "upgrade" not in headers else b""
        self.seen.append(Seen(headers["host"], request.rel_url.raw_path_qs, headers, body))
        if _AT_A_CLOUD.search(request.path):  # whose signature covers all of it
            url = URL(self._provider.url + request.raw_path, encoded=True)
            return await self._relay(self._session.post(url, data=body, headers=headers))
        if not (found := _ROUTES.search(request.path)) or request.method != "POST":
            return await self.other(request, len(self.seen))
        url = self._provider.url + ("/v1" + found[1] if found[1] else found[0])
        asked = {"model": "deployed"} | json.loads(body)
        sent = {name: headers[name] for name in headers.keys() & {"authorization"}}
        return await self._relay(
            self._session.post(url, params=request.query, json=asked, headers=sent)
        )

    async def _relay(self, asking):
        async with asking as reply:
            kind = {"content-type": reply.content_type}
            return web.Response(status=reply.status, body=await reply.read(), headers=kind)


async def numbered_bytes(_request, number):
    return web.Response(body=b"\xff\x00" + str(number).encode(), content_type="image/png")
