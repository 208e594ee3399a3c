"""httpx2 transports that take an SDK's requests to the queue. They need the `sdk` extra."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import httpx2

from resay.apis import api_of_caller
from resay.apis.base import Api
from resay.errors import BrokerDown, ConfigError, Refused
from resay.messages import Mode, check_size
from resay.relay import http_in, http_out
from resay.relay.channel import RequestChannel
from resay.relay.http_out import HttpReply
from resay.settings import check_url, load_settings
from resay.tasks import cancel_all
from resay.telemetry import traces

_T = TypeVar("_T")

_FIRST_CONNECT_S = 3
_EXIT_S = 5  # after that, the reply queue is left to expire
_CLOSED = "The resay transport was closed"


class _Connection:
    """A channel to the workers, on a thread of its own.

    Frameworks use one HTTP client from several threads and event loops, and block those loops.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self._url, self._prefix = url, prefix
        self._channel: RequestChannel | None = None
        self._working: set[asyncio.Task[Any] | None] = set()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the collector may call `close` at any point
        self._closing = False
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._loop = asyncio.new_event_loop()
        atexit.register(self._at_exit)
        threading.Thread(target=self._run, name="resay", daemon=True).start()

    @property
    def usable(self) -> bool:
        """A forked process has its parent's sockets, but not the thread."""
        return not self._closing and self._pid == os.getpid()

    def submit(self, work: Callable[[], Awaitable[_T]]) -> Future[_T]:
        with self._lock:
            if not self.usable:
                raise httpx2.ReadError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._until_closed(work), self._loop)

    async def channel(self) -> RequestChannel:
        """Only for work that was submitted."""
        if self._channel is None:
            self._channel = RequestChannel(
                self._url, self._prefix, traces.for_library(), fail_fast=True
            )
            with suppress(BrokerDown):  # the request goes on to say so in its API's shape
                await self._channel.wait_connected(_FIRST_CONNECT_S)
        return self._channel

    def close(self) -> Future[None]:
        with self._lock:
            if self.usable:
                self._closing = True
                asyncio.run_coroutine_threadsafe(self._close(), self._loop)
        return self._closed

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_forever()
        finally:
            atexit.unregister(self._at_exit)
            self._closed.set_result(None)

    async def _until_closed(self, work: Callable[[], Awaitable[_T]]) -> _T:
        self._working.add(task := asyncio.current_task())
        try:
            return await work()
        except asyncio.CancelledError:
            if self._closing:  # a caller's own task must not seem to have been cancelled
                raise httpx2.ReadError(_CLOSED) from None
            raise
        finally:
            self._working.remove(task)

    async def _close(self) -> None:
        try:
            working = list(filter(None, self._working))
            await cancel_all(working)
            if self._channel:
                await self._channel.close()
        finally:
            self._loop.stop()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            wait([self.close()], _EXIT_S)


def _result(future: Future[_T]) -> _T:
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


class _Relay:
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
        self._connection: _Connection | None = None

    def _submit(self, request: httpx2.Request) -> Future[httpx2.Response]:
        with self._lock:
            if not (self._connection and self._connection.usable):
                self._connection = _Connection(self._url, self._prefix)
                # Frameworks drop their HTTP clients without closing them.
                weakref.finalize(self, self._connection.close).atexit = False
            connection = self._connection
        return connection.submit(lambda: self._exchange(connection, request))

    def _shut_down(self) -> Future[None] | None:
        with self._lock:
            connection, self._connection = self._connection, None
        return connection.close() if connection and connection.usable else None

    async def _exchange(self, connection: _Connection, request: httpx2.Request) -> httpx2.Response:
        async with AsyncExitStack() as cleanup:
            status, headers, body = await self._answer(connection, request, cleanup)
            if isinstance(body, bytes):
                return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))
            events = _Events(self, connection, body, cleanup.pop_all())
        return httpx2.Response(status, headers=headers, stream=events)

    async def _answer(
        self, connection: _Connection, request: httpx2.Request, cleanup: AsyncExitStack
    ) -> HttpReply:
        path = request.url.raw_path.partition(b"?")[0].decode()
        target = http_in.read_path(path)
        if (api := target.api) is None or request.method != "POST":
            why = http_in.no_such_route(request.method, path)
            return http_out.error_reply(api_of_caller(request.headers), 404, "unsupported", why)
        timeout_s = request.extensions.get("timeout", {}).get("read") or 600
        try:
            message = self._message(api, target, request, timeout_s)
            channel, body = await connection.channel(), http_in.small_members(request.content)
            sent = await http_out.send(channel, api, body, message, timeout_s, cleanup)
            return sent if isinstance(sent, HttpReply) else await http_out.reply_to(sent)
        except Refused as refusal:
            return http_out.refusal_reply(api, refusal)
        except ConfigError as error:  # raised, an SDK would report only "Connection error"
            return http_out.error_reply(api, 503, "no_broker", str(error))

    def _message(
        self, api: Api, target: http_in.Target, request: httpx2.Request, timeout_s: float
    ) -> bytes:
        namespace, mode = target.namespace or self._namespace, target.mode or self._mode
        target = target._replace(namespace=namespace, mode=mode)
        members = http_in.read_controls(target, request.headers.multi_items())
        message = http_in.to_message(api, members, request.content, timeout_s)
        check_size(len(message), self._settings.max_request_bytes)
        return message


class _Events(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """The body of a live stream."""

    def __init__(
        self,
        relay: _Relay,
        connection: _Connection,
        blocks: AsyncIterator[bytes],
        cleanup: AsyncExitStack,
    ) -> None:
        self._relay = relay  # the connection closes once nothing refers to this
        self._connection = connection
        self._blocks = blocks
        self._cleanup = cleanup

    def _next(self) -> Future[bytes]:
        return self._connection.submit(lambda: anext(self._blocks, b""))

    def __iter__(self) -> Iterator[bytes]:
        while block := _result(self._next()):
            yield block

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while block := await asyncio.wrap_future(self._next()):
            yield block

    def close(self) -> None:
        with suppress(httpx2.ReadError):
            self._connection.submit(self._cleanup.aclose)

    async def aclose(self) -> None:
        self.close()


class Transport(_Relay, httpx2.BaseTransport):
    """For `OpenAI(http_client=httpx2.Client(transport=Transport()))` and the like."""

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        return _result(self._submit(request))

    def close(self) -> None:
        if closed := self._shut_down():
            closed.result()


class AsyncTransport(_Relay, httpx2.AsyncBaseTransport):
    """For `AsyncOpenAI(http_client=httpx2.AsyncClient(transport=AsyncTransport()))`."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        return await asyncio.wrap_future(self._submit(request))

    async def aclose(self) -> None:
        if closed := self._shut_down():
            await asyncio.wrap_future(closed)
