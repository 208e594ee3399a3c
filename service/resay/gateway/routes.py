"""Serves one HTTP request."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from resay import jsontext
from resay.answering.answerer import Answerer
from resay.answering.plan import Plan, make_plan
from resay.apis import api_of_caller
from resay.apis.base import Api
from resay.client import http_in, http_out
from resay.client.http_in import Target
from resay.client.http_out import HttpReply
from resay.client.line import Line
from resay.errors import CacheDown, Refused
from resay.gateway.access import Access, Denied
from resay.logs import get_logger
from resay.messages import check_size, invalid
from resay.settings import Settings

log = get_logger(__name__)


class Routes:
    def __init__(self, answerer: Answerer, line: Line, access: Access) -> None:
        self._answerer = answerer
        self._settings = answerer.settings
        self._line = line
        self._access = access
        self._responses = functools.cache(answerer.metrics.http_responses.labels)

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        target = http_in.read_path(request.rel_url.raw_path)
        span_name = f"POST {target.route}" if target.api else "HTTP"
        with self._answerer.tracer.span(span_name, "SERVER", request.headers):
            outcome = await self._without_queue(request, target)
            if isinstance(outcome, HttpReply):
                return await self._respond(request, target, outcome)
            async with AsyncExitStack() as cleanup:
                reply = await self._through_queue(outcome, cleanup)
                return await self._respond(request, target, reply)

    async def _without_queue(self, request: web.BaseRequest, target: Target) -> HttpReply | Plan:
        """A hit or a refusal, or else the plan of a request that is for the workers."""
        api = target.api or api_of_caller(request.headers)
        try:
            grant = self._access.grant(request.headers, request.method)
            if request.method == "GET" and target.route == "/v1/models":
                return _models(self._settings, api)
            if request.method != "POST" or target.api is None:
                why = http_in.no_such_route(request.method, request.rel_url.raw_path)
                return http_out.error_reply(api, 405 if target.api else 404, "unsupported", why)
            members = http_in.read_controls(target, request.headers.items())
            members["namespace"] = grant.namespace(members.get("namespace"))
            body = await self._read(request)
            message = http_in.to_message(api, members, body, self._settings.gateway_timeout_s)
            return await self._from_cache(message, new_id="id" not in members)
        except Denied as denied:
            return http_out.error_reply(api, denied.status, denied.code, str(denied))
        except Refused as refusal:
            return http_out.refusal_reply(api, refusal)
        except Exception as error:  # a task's edge
            return _internal_error(api, error)

    async def _read(self, request: web.BaseRequest) -> bytes:
        limit, content = self._settings.max_request_bytes, request.content
        check_size(request.content_length or 0, limit)
        try:
            if content.is_eof():
                return content.read_nowait()
            if request.headers.get("expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # the response itself has not begun
            return await request.clone(client_max_size=limit).read()
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is over the limit of {limit:,} bytes (max_request_bytes)"
            raise Refused("too_large", message) from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise invalid("its body is cut, or is not encoded as its headers say") from None

    async def _from_cache(self, message: bytes, *, new_id: bool) -> HttpReply | Plan:
        arrived_at = time.time()
        await asyncio.sleep(0)  # requests that came together then go through each step together
        plan = make_plan(message, self._settings)
        try:
            result = await self._answerer.without_provider(plan, arrived_at, new_id=new_id)
        except CacheDown:  # what happens without Redis is for the workers to say
            return plan
        return http_out.result_reply(plan.api, plan.request.body, result) if result else plan

    async def _through_queue(self, plan: Plan, cleanup: AsyncExitStack) -> HttpReply:
        api, body, timeout_s = plan.api, plan.request.body, self._settings.gateway_timeout_s
        try:
            return await http_out.through_queue(self._line, api, body, plan.raw, timeout_s, cleanup)
        except Exception as error:  # a task's edge
            return _internal_error(api, error)

    async def _respond(
        self, request: web.BaseRequest, target: Target, reply: HttpReply
    ) -> web.StreamResponse:
        status, headers, body = reply
        counter = self._responses(target.api.name if target.api else "none", status)
        self._answerer.metrics.pending[counter] += 1
        if (tracer := self._answerer.tracer).on:
            failed = str(status) if status >= 500 else None
            tracer.note({"http.response.status_code": status, "error.type": failed})
        if not isinstance(body, bytes):
            return await self._stream(request, reply, body)
        # Answers that Redis gave together then leave together, which costs far less.
        await asyncio.sleep(0)
        response = web.Response(status=status, headers=headers, body=body)
        if request.content.exception():  # aiohttp will hang up, so tell the caller
            response.force_close()
        return response

    async def _stream(
        self, request: web.BaseRequest, reply: HttpReply, blocks: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        try:
            await response.prepare(request)
            async for block in blocks:
                async with asyncio.timeout(self._settings.gateway_timeout_s):
                    await response.write(block)
        except (ConnectionError, TimeoutError):  # the caller has gone, or has stopped reading
            if request.transport:
                request.transport.abort()
        return response


def _internal_error(api: Api, error: Exception) -> HttpReply:
    log.exception("internal error")
    why = f"resay failed on this request ({type(error).__name__}); see the gateway's log"
    return http_out.error_reply(api, 500, "internal", why)


def _models(settings: Settings, api: Api) -> HttpReply:
    """The models that the settings name outright. The gateway has no key to ask a provider."""
    named = {
        model: name
        for name, provider in reversed(settings.providers.items())
        for model in provider.models
        if not any(mark in model for mark in "*?[")
    }
    body = jsontext.encode(api.model_list(dict(sorted(named.items()))))
    return HttpReply(200, {"content-type": "application/json"}, body)
