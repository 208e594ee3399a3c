"""Writes replies to their callers, within bounds of memory and time."""

import asyncio
import functools
from collections.abc import AsyncIterator

from aiohttp import web

from resay.core.memory import SMALL
from resay.core.settings import Settings
from resay.core.telemetry.metrics import Metrics
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.http_reply import HttpReply
from resay.gateway.bodies import SLOWEST_BYTES_PER_S
from resay.protocol.http import Target

_SLICE = 1 << 18


class Writer:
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
            return await write_blocks(request, reply, body, self._event_timeout_s)
        if len(body) > SMALL:  # it counts as held until it has been written
            sized = reply._replace(headers=headers | {"content-length": str(len(body))})
            return await write_blocks(request, sized, _slices(body), self._slice_timeout_s)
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
    reply: HttpReply,
    blocks: AsyncIterator[bytes],
    timeout_s: float | None,
) -> web.StreamResponse:
    """`timeout_s` is for each block."""
    response = web.StreamResponse(status=reply.status, headers=reply.headers)
    try:
        await response.prepare(request)
        async for block in blocks:
            async with asyncio.timeout(timeout_s):
                await response.write(block)
    except (ConnectionError, TimeoutError):  # the caller has gone, or has stopped reading
        if request.transport:
            request.transport.abort()
    return response
