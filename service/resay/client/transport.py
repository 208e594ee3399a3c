"""httpx2 transports that take an SDK's requests to the queue. They need the `sdk` extra."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import httpx2

from resay import tracing
from resay.apis import api_of_caller
from resay.client import http_in, http_out
from resay.client.http_out import HttpReply
from resay.client.line import Line
from resay.errors import Refused
from resay.messages import Mode, check_size
from resay.settings import check_url, load_settings

_T = TypeVar("_T")


class _Relay:
    """Owns the connection, on a thread of its own.

    Frameworks use one HTTP client from several threads and event loops, and block those loops.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        prefix: str | None = None,
        namespace: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        """`url` and `prefix` default to the settings. A request's own headers win over the rest."""
        self._settings = load_settings()
        self._url = url or self._settings.amqp_url
        check_url("The broker's URL", self._url, ("amqp", "amqps"))
        self._prefix = prefix or self._settings.prefix
        self._namespace, self._mode = namespace, mode
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._line: Line | None = None

    def _submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run, args=[self._loop], name="resay", daemon=True).start()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _answer(self, request: httpx2.Request, cleanup: AsyncExitStack) -> HttpReply:
        path = request.url.raw_path.partition(b"?")[0].decode()
        target = http_in.read_path(path)
        if (api := target.api) is None or request.method != "POST":
            why = http_in.no_such_route(request.method, path)
            return http_out.error_reply(api_of_caller(request.headers), 404, "unsupported", why)
        namespace, mode = target.namespace or self._namespace, target.mode or self._mode
        timeout_s = request.extensions.get("timeout", {}).get("read") or 600
        try:
            target = target._replace(namespace=namespace, mode=mode)
            members = http_in.read_controls(target, request.headers.multi_items())
            message = http_in.to_message(api, members, request.content, timeout_s)
            check_size(len(message), self._settings.max_request_bytes)
        except Refused as refusal:
            return http_out.refusal_reply(api, refusal)
        if self._line is None:
            self._line = Line(self._url, self._prefix, tracing.for_library())
        body = http_in.small_members(request.content)
        return await http_out.through_queue(self._line, api, body, message, timeout_s, cleanup)

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        async with AsyncExitStack() as cleanup:
            reply = await self._answer(request, cleanup)
            body = _Body(self, reply.body, cleanup.pop_all())
        return httpx2.Response(reply.status, headers=reply.headers, stream=body)

    def _shut_down(self) -> Future[None]:
        async def close() -> None:
            line, self._line = self._line, None
            if line:
                await line.close()

        closed = self._submit(close())
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            closed.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
        return closed


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(
        self, relay: _Relay, body: bytes | AsyncIterator[bytes], cleanup: AsyncExitStack
    ) -> None:
        self._relay = relay
        self._body = body
        self._cleanup = cleanup

    async def _next(self) -> bytes:
        if isinstance(self._body, bytes):
            whole, self._body = self._body, b""
            return whole
        return await anext(self._body, b"")

    def __iter__(self) -> Iterator[bytes]:
        while block := self._relay._submit(self._next()).result():
            yield block

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while block := await asyncio.wrap_future(self._relay._submit(self._next())):
            yield block

    def close(self) -> None:
        if loop := self._relay._loop:
            asyncio.run_coroutine_threadsafe(self._cleanup.aclose(), loop)

    async def aclose(self) -> None:
        self.close()


class Transport(_Relay, httpx2.BaseTransport):
    """For `OpenAI(http_client=httpx2.Client(transport=Transport()))` and the like."""

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        return self._submit(self._exchange(request)).result()

    def close(self) -> None:
        self._shut_down().result()


class AsyncTransport(_Relay, httpx2.AsyncBaseTransport):
    """For `AsyncOpenAI(http_client=httpx2.AsyncClient(transport=AsyncTransport()))`."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        return await asyncio.wrap_future(self._submit(self._exchange(request)))

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._shut_down())
