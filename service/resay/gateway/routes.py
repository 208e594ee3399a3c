"""Serves one HTTP request."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from resay import jsontext
from resay.answering.answerer import Answerer
from resay.answering.plan import make_plan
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

    async def serve(self, request: web.Request) -> web.StreamResponse:
        target = http_in.read_path(request.rel_url.raw_path)
        tracer = self._answerer.tracer
        with tracer.span(
            f"POST {target.route}" if target.api else "HTTP", "SERVER", request.headers
        ):
            async with AsyncExitStack() as cleanup:
                reply = await self._reply(request, target, cleanup)
                self._responses(target.api.name if target.api else "none", reply.status).inc()
                if tracer.on:
                    failed = str(reply.status) if reply.status >= 500 else None
                    tracer.note({"http.response.status_code": reply.status, "error.type": failed})
                if not isinstance(reply.body, bytes):
                    return await self._stream(request, reply, reply.body)
                response = web.Response(status=reply.status, headers=reply.headers, body=reply.body)
                if request.content.exception():  # aiohttp will hang up, so tell the caller
                    response.force_close()
                return response

    async def _reply(
        self, request: web.Request, target: Target, cleanup: AsyncExitStack
    ) -> HttpReply:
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
            return await self._answer(message, cleanup)
        except Denied as denied:
            return http_out.error_reply(api, denied.status, denied.code, str(denied))
        except Refused as refusal:
            return http_out.refusal_reply(api, refusal)
        except Exception as error:  # a task's edge
            log.exception("internal error")
            why = f"resay failed on this request ({type(error).__name__}); see the gateway's log"
            return http_out.error_reply(api, 500, "internal", why)

    async def _read(self, request: web.Request) -> bytes:
        limit = self._settings.max_request_bytes
        check_size(request.content_length or 0, limit)
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is over the limit of {limit:,} bytes (max_request_bytes)"
            raise Refused("too_large", message) from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise invalid("its body is cut, or is not encoded as its headers say") from None

    async def _answer(self, message: bytes, cleanup: AsyncExitStack) -> HttpReply:
        arrived_at = time.time()
        plan = make_plan(message, self._settings)
        api, body = plan.api, plan.request.body
        with suppress(CacheDown):  # what happens without Redis is for the workers to say
            if result := await self._answerer.without_provider(plan, arrived_at):
                return http_out.result_reply(api, body, result)
        timeout_s = self._settings.gateway_timeout_s
        return await http_out.through_queue(self._line, api, body, message, timeout_s, cleanup)

    async def _stream(
        self, request: web.Request, reply: HttpReply, blocks: AsyncIterator[bytes]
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
