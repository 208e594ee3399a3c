"""Reads request bodies within bounds of size, memory and time."""

import asyncio
import io

from aiohttp import web
from aiohttp.http import HttpProcessingError

from resay.errors import Refused
from resay.gateway.access import Denied
from resay.memory import Hold, NoRoom
from resay.messages import check_size, invalid
from resay.settings import Settings

SLOWEST_BYTES_PER_S = 100_000


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_request_bytes
        self._timeout_s = settings.gateway_body_timeout_s
        self._reading: set[asyncio.Timeout] = set()
        self._stopped = False

    def stop(self) -> None:
        """aiohttp reads nothing more once it shuts down, so no unfinished body will finish."""
        self._stopped = True
        for timeout in self._reading:
            if not timeout.expired():
                timeout.reschedule(0)

    async def read(self, request: web.BaseRequest, hold: Hold) -> bytes:
        """Raises Refused, Denied or NoRoom."""
        check_size(request.content_length or 0, self._limit)
        try:
            if request.content.is_eof():
                await hold.cover(request.content.total_bytes)
                return request.content.read_nowait()
            return await self._read_in_time(request, hold)
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise invalid("its body is cut, or is not encoded as its headers say") from None
        except TimeoutError:
            if self._stopped:
                raise NoRoom("The gateway is stopping") from None
            why = f"The body did not arrive within {self._timeout_s:g} s (gateway_body_timeout_s)"
            raise Denied(408, "timeout", why) from None

    async def _read_in_time(self, request: web.BaseRequest, hold: Hold) -> bytes:
        async with asyncio.timeout(0 if self._stopped else None) as timeout:
            self._reading.add(timeout)
            try:
                return await self._read_blocks(request, hold)
            finally:
                self._reading.remove(timeout)

    async def _read_blocks(self, request: web.BaseRequest, hold: Hold) -> bytes:
        await hold.cover(request.content_length or 0)
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # the response itself has not begun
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
                raise Refused("too_large", why)
            await hold.cover(body.tell())
        return body.getvalue()
