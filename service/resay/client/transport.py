"""httpx2 transports that take an SDK's requests to the queue. They need the `sdk` extra."""

import asyncio
import hashlib
import os
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeAlias

import httpx2

from resay.core.errors import BrokerDown, Code, ConfigError, Refused
from resay.core.jsontext import Json
from resay.core.loop_thread import LoopThread, Reopening, result_of
from resay.core.settings import Settings, client_settings
from resay.core.telemetry import traces
from resay.core.telemetry.logs import Logger, Throttled
from resay.engine.channel import http_reply, open_channel
from resay.engine.channel.base import INTERACTIVE, Channel, Submission
from resay.engine.channel.http_reply import HttpReply
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.messages import Mode, check_size

_FIRST_CONNECT_S = 3
_MOST_UNANSWERED = 4096

_Connection: TypeAlias = LoopThread[Channel]


def _connect(settings: Settings) -> _Connection:
    """Give the channel its own thread, since frameworks share a client between event loops."""

    @asynccontextmanager
    async def channel() -> AsyncIterator[Channel]:
        async with open_channel(
            settings, traces.for_library(), os.environ, over_http=True
        ) as opened:
            with suppress(BrokerDown):  # the request will then fail with its API's own error
                await opened.wait_connected(_FIRST_CONNECT_S)
            yield opened

    closed = partial(httpx2.ReadError, "The resay transport was closed")
    return LoopThread(channel, closed, holds_work=bool(settings.cache_file))


class _Relay:
    """What the sync and the async transport share."""

    def __init__(
        self,
        url: str | None = None,
        *,
        prefix: str | None = None,
        namespace: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        """`url` and `prefix` default to the settings. A request's own headers win over the rest."""
        self._settings = client_settings(url or None, prefix)
        self._namespace, self._mode = namespace, mode
        self._repeated = Throttled(Logger(__name__))
        self._connection = Reopening(partial(_connect, self._settings))
        self._unanswered = _Unanswered()

    def _submit(self, request: httpx2.Request) -> Future[httpx2.Response]:
        connection = self._connection.thread()
        return connection.submit(lambda: self._exchange(connection, request))

    async def _exchange(self, connection: _Connection, request: httpx2.Request) -> httpx2.Response:
        async with AsyncExitStack() as cleanup:
            reply = await self._answer(connection, request, cleanup)
            reply = http_reply.with_account_warning(
                reply, request.headers, self._settings, self._repeated
            )
            status, headers, body = reply
            if isinstance(body, bytes):
                return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))
            events = _Events(self, connection, body, cleanup.pop_all())
        return httpx2.Response(status, headers=headers, stream=events)

    async def _answer(
        self, connection: _Connection, request: httpx2.Request, cleanup: AsyncExitStack
    ) -> HttpReply:
        path = request.url.raw_path.partition(b"?")[0].decode()
        target = http.read_path(path, lambda: request.url.params)
        if (api := target.api) is None or request.method != "POST":
            why = http.no_such_route(request.method, path)
            return http_reply.error_reply(
                api_of_caller(request.headers), Code.UNSUPPORTED, why, 404
            )
        timeout_s = request.extensions.get("timeout", {}).get("read") or 600
        digest = reply = None
        try:
            http.check_droppable(request.headers)
            fields = self._controls(target, request)
            priority = fields.pop("priority", INTERACTIVE)
            if "run" in fields and "id" not in fields:
                asked = repr((api.name, target.fields, fields)).encode() + request.content
                digest = hashlib.sha256(asked).digest()
                fields["id"] = self._unanswered.take(digest)
            message = http.to_message(target, fields, request.content, time.time() + timeout_s)
            check_size(len(message), self._settings.max_request_bytes)
            channel, body = await connection.resource(), http.small_fields(message)
            submission = Submission(message, priority, timeout_s)
            sent = await http_reply.send(channel, api, body, submission, cleanup)
            reply = sent if isinstance(sent, HttpReply) else await http_reply.reply_to(sent)
            return reply
        except Refused as refusal:
            return http_reply.refusal_reply(api, refusal)
        except ConfigError as error:  # if it were raised, an SDK would say only "Connection error"
            return http_reply.error_reply(api, Code.NO_BROKER, str(error))
        finally:
            if digest and not (reply and reply.status == 200):
                self._unanswered.add(digest, fields["id"])

    def _controls(self, target: http.Target, request: httpx2.Request) -> Json:
        defaults = {"x-resay-namespace": self._namespace, "x-resay-cache": self._mode}
        given = tuple((name, value) for name, value in defaults.items() if value)
        target = target._replace(controls=given + target.controls)  # the last of a name wins
        return http.read_controls(target, request.headers.multi_items())


class _Unanswered:
    """The ids of a run's requests that got no answer.

    A retry takes such an id, and with it that request's sample. With a new id it would count as a
    repeat, and be paid for again.
    """

    def __init__(self) -> None:
        self._ids: deque[tuple[bytes, str]] = deque(maxlen=_MOST_UNANSWERED)

    def take(self, request: bytes) -> str:
        found = next((each for each in self._ids if each[0] == request), None)
        if found is None:
            return secrets.token_hex(16)
        self._ids.remove(found)
        return found[1]

    def add(self, request: bytes, request_id: str) -> None:
        self._ids.append((request, request_id))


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
        connection.left_open.add(cleanup)

    def _next(self) -> Future[bytes]:
        return self._connection.submit(lambda: anext(self._blocks, b""))

    def __iter__(self) -> Iterator[bytes]:
        while block := result_of(self._next()):
            yield block

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while block := await asyncio.wrap_future(self._next()):
            yield block

    def close(self) -> None:
        with suppress(httpx2.ReadError):
            self._connection.submit(self._close)

    async def _close(self) -> None:
        self._connection.left_open.discard(self._cleanup)
        await self._cleanup.aclose()

    async def aclose(self) -> None:
        self.close()


class Transport(_Relay, httpx2.BaseTransport):
    """Takes an SDK's requests to resay.

    For `OpenAI(http_client=httpx2.Client(transport=Transport()))` and the like.
    """

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        return result_of(self._submit(request))

    def close(self) -> None:
        self._connection.close().result()


class AsyncTransport(_Relay, httpx2.AsyncBaseTransport):
    """Takes an async SDK's requests to resay.

    For `AsyncOpenAI(http_client=httpx2.AsyncClient(transport=AsyncTransport()))`.
    """

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        return await asyncio.wrap_future(self._submit(request))

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._connection.close())
