"""A port on loopback that only one program can use: its URL holds a secret."""

import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from resay.core.errors import Code
from resay.core.telemetry import health
from resay.engine.channel import http_reply
from resay.gateway.process import serving
from resay.protocol.apis import api_of_caller

Handler = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]  # with its raw path


class Entrance:
    def __init__(self) -> None:
        self.url = ""
        self.handler: Handler | None = None
        self.secret = secrets.token_hex(16)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        offered, _, path = request.rel_url.raw_path[1:].partition("/")
        if not hmac.compare_digest(offered.encode(errors="replace"), self.secret.encode()):
            return refusal(request, Code.FORBIDDEN, "This port is for one program's own use")
        if self.handler is None:
            why = "This client was made in a test that is marked `resay`. Mark this test too"
            return refusal(request, Code.FORBIDDEN, why)
        return await self.handler(request, f"/{path}")


def refusal(request: web.BaseRequest, code: Code, why: str) -> web.Response:
    status, headers, body = http_reply.error_reply(
        api_of_caller(request.headers), code, why, retry=code.retryable
    )
    return web.Response(status=status, headers=headers, body=body)


@asynccontextmanager
async def open_entrance() -> AsyncIterator[Entrance]:
    entrance = Entrance()
    async with serving(entrance.handle, drain_s=0.1) as runner:
        port = await health.listen(runner, "127.0.0.1", 0, "the port")
        entrance.url = f"http://127.0.0.1:{port}/{entrance.secret}"
        yield entrance
