"""Reads a request's body and writes a reply's, within limits of size and time."""

import asyncio
import functools
import io
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from resay.core.errors import Code, Refused, invalid
from resay.core.memory import SMALL, ByteReservation, NoRoom
from resay.core.settings import Settings
from resay.core.tasks import Interrupted, Interruptible
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.http_reply import HttpReply
from resay.gateway.access import HttpError
from resay.protocol.http import Target
from resay.protocol.messages import check_size

SLOWEST_BYTES_PER_S = 100_000

_SLICE = 1 << 18


class BodyReader:
    """Reads the bodies of requests."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_request_bytes
        self._timeout_s = settings.gateway_body_timeout_s
        self._until_stop = Interruptible()

    def stop(self) -> None:
        """aiohttp reads nothing more once it shuts down, so no unfinished body will finish."""
        self._until_stop.close()

    async def read(self, request: web.BaseRequest, memory: ByteReservation) -> bytes:
        """Raises Refused, HttpError or NoRoom."""
        check_size(request.content_length or 0, self._limit)
        try:
            if request.content.is_eof():
                await memory.cover(request.content.total_bytes)
                return request.content.read_nowait()
            return await self._read_in_time(request, memory)
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise invalid("its body is cut, or is not encoded as its headers say") from None
        except Interrupted:
            raise NoRoom("The gateway is stopping") from None

    async def _read_in_time(self, request: web.BaseRequest, memory: ByteReservation) -> bytes:
        async with self._until_stop.wait():
            try:
                return await self._read_blocks(request, memory)
            except TimeoutError:
                limit = f"{self._timeout_s:g} s (gateway_body_timeout_s)"
                raise HttpError(
                    Code.TIMEOUT, f"The body did not arrive within {limit}", 408
                ) from None

    async def _read_blocks(self, request: web.BaseRequest, memory: ByteReservation) -> bytes:
        await memory.cover(request.content_length or 0)
        await ask_for_body(request)
        body, clock, left_s = io.BytesIO(), asyncio.get_running_loop().time, self._timeout_s
        while not request.content.at_eof():
            asked_at = clock()  # a wait for room is not the caller's fault, and is not counted
            async with asyncio.timeout(left_s):
                size = body.write(await request.content.readany())
            left_s = min(
                left_s - (clock() - asked_at) + size / SLOWEST_BYTES_PER_S, self._timeout_s
            )
            if body.tell() > self._limit:
                why = f"The request is over the limit of {self._limit:,} bytes (max_request_bytes)"
                raise Refused(Code.TOO_LARGE, why)
            await memory.cover(body.tell())
        return body.getvalue()


async def ask_for_body(request: web.BaseRequest) -> None:
    if request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the response itself has not begun


class ReplyWriter:
    """Writes replies, and counts them."""

    def __init__(self, settings: Settings, metrics: Metrics, tracer: Tracer) -> None:
        self._event_timeout_s = settings.gateway_timeout_s
        self._slice_timeout_s = settings.gateway_body_timeout_s + _SLICE / SLOWEST_BYTES_PER_S
        self._responses = functools.cache(metrics.http_responses.labels)
        self._tracer = tracer

    async def write(
        self, request: web.BaseRequest, target: Target, reply: HttpReply
    ) -> web.StreamResponse:
        status, headers, body = reply
        self._responses(target.api.name if target.api else "none", status).inc()
        if self._tracer.on:
            failed = str(status) if status >= 500 else None
            self._tracer.note({"http.response.status_code": status, "error.type": failed})
        if not isinstance(body, bytes):
            head = web.StreamResponse(status=status, headers=headers)
            return await write_blocks(request, head, body, self._event_timeout_s)
        if len(body) > SMALL:  # it counts as held until it has been written
            head = web.StreamResponse(status=status, headers=headers)
            head.content_length = len(body)
            return await write_blocks(request, head, _slices(body), self._slice_timeout_s)
        # Answers that the store gave together then leave together, which costs far less.
        await asyncio.sleep(0)
        response = web.Response(status=status, headers=headers, body=body)
        if status == 408 or request.content.exception():  # aiohttp will hang up, so tell the caller
            response.force_close()
        return response


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _SLICE):
        yield body[start : start + _SLICE]


async def write_blocks(
    request: web.BaseRequest,
    response: web.StreamResponse,
    blocks: AsyncIterator[bytes],
    timeout_s: float | None,
) -> web.StreamResponse:
    """`timeout_s` is for each block."""
    try:
        await response.prepare(request)
        async for block in blocks:
            async with asyncio.timeout(timeout_s):
                await response.write(block)
    except (ConnectionError, TimeoutError):  # the caller has gone, or has stopped reading
        if request.transport:
            request.transport.abort()
    return response
