"""Serves one HTTP request."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from aiohttp import web

from resay import jsontext
from resay.answering.answerer import Answerer
from resay.answering.plan import Plan, make_plan
from resay.apis import api_of_caller
from resay.apis.base import Api
from resay.errors import CacheDown, Refused
from resay.gateway.access import Access, Denied
from resay.gateway.bodies import SLOWEST_BYTES_PER_S, Bodies
from resay.memory import SMALL, Hold, NoRoom
from resay.relay import http_in, http_out
from resay.relay.channel import RequestChannel
from resay.relay.http_in import Target
from resay.relay.http_out import HttpReply, Sent
from resay.settings import Settings
from resay.telemetry.logs import get_logger

log = get_logger(__name__)

_RETRY_AFTER = {"retry-after": "5"}
_SLICE = 1 << 18


class Routes:
    def __init__(self, answerer: Answerer, channel: RequestChannel, access: Access) -> None:
        self.bodies = Bodies(answerer.settings)
        self._answerer = answerer
        self._settings = answerer.settings
        self._channel = channel
        self._access = access
        self._patience_s = answerer.settings.gateway_body_timeout_s
        self._responses = functools.cache(answerer.metrics.http_responses.labels)

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        target = http_in.read_path(request.rel_url.raw_path)
        span_name = f"POST {target.route}" if target.api else "HTTP"
        with (
            self._answerer.tracer.span(span_name, "SERVER", request.headers),
            Hold(self._answerer.budgets.answers, self._patience_s) as for_answer,
        ):
            async with AsyncExitStack() as cleanup:
                reply = await self._reply(request, target, for_answer, cleanup)
                return await self._respond(request, target, reply)

    async def _reply(
        self, request: web.BaseRequest, target: Target, for_answer: Hold, cleanup: AsyncExitStack
    ) -> HttpReply:
        api = target.api or api_of_caller(request.headers)
        try:
            begun = await self._begin(request, api, target, for_answer, cleanup)
            return begun if isinstance(begun, HttpReply) else await http_out.reply_to(begun)
        except Denied as denied:
            retry = denied.status == 408
            return http_out.error_reply(api, denied.status, denied.code, str(denied), retry=retry)
        except Refused as refusal:
            return http_out.refusal_reply(api, refusal)
        except NoRoom as cause:
            busy = http_out.error_reply(api, 503, "overloaded", f"{cause}. Ask again", retry=True)
            return busy._replace(headers=busy.headers | _RETRY_AFTER)
        except Exception as error:  # a task's edge
            return _internal_error(api, error)

    async def _begin(
        self,
        request: web.BaseRequest,
        api: Api,
        target: Target,
        for_answer: Hold,
        cleanup: AsyncExitStack,
    ) -> HttpReply | Sent:
        """Answer a request, or publish it. Its body is not held after this."""
        grant = self._access.grant(request.headers, request.method)
        if request.method == "GET" and target.route == "/v1/models":
            return _models(self._settings, api)
        if request.method != "POST" or target.api is None:
            why = http_in.no_such_route(request.method, request.rel_url.raw_path)
            return http_out.error_reply(api, 405 if target.api else 404, "unsupported", why)
        members = http_in.read_controls(target, request.headers.items())
        members["namespace"] = grant.namespace(members.get("namespace"))
        timeout_s = self._settings.gateway_timeout_s
        with Hold(self._answerer.budgets.arriving, self._patience_s) as for_body:
            message = http_in.to_message(
                api, members, await self.bodies.read(request, for_body), timeout_s
            )
            found = await self._from_cache(message, for_answer, new_id="id" not in members)
            if isinstance(found, HttpReply):
                return found
            small = http_in.small_members(jsontext.encode(found.request.body))
            return await http_out.send(self._channel, api, small, message, timeout_s, cleanup)

    async def _from_cache(self, message: bytes, hold: Hold, *, new_id: bool) -> HttpReply | Plan:
        arrived_at = time.time()
        await asyncio.sleep(0)  # requests that came together then go through each step together
        plan = make_plan(message, self._settings)
        try:
            answered = await self._answerer.try_cache(plan, arrived_at, hold, new_id=new_id)
        except CacheDown:  # what happens without Redis is for the workers to say
            hold.release()
            return plan
        if answered is None:
            return plan
        reply = http_out.result_reply(plan.api, plan.request.body, answered.result)
        self._answerer.recorder.record(answered)
        return reply

    async def _respond(
        self, request: web.BaseRequest, target: Target, reply: HttpReply
    ) -> web.StreamResponse:
        status, headers, body = reply
        self._responses(target.api.name if target.api else "none", status).inc()
        if (tracer := self._answerer.tracer).on:
            failed = str(status) if status >= 500 else None
            tracer.note({"http.response.status_code": status, "error.type": failed})
        if not isinstance(body, bytes):
            return await _write(request, reply, body, self._settings.gateway_timeout_s)
        if len(body) > SMALL:  # it counts as held until it has been written
            sized = reply._replace(headers=headers | {"content-length": str(len(body))})
            timeout_s = self._patience_s + _SLICE / SLOWEST_BYTES_PER_S
            return await _write(request, sized, _slices(body), timeout_s)
        # Answers that Redis gave together then leave together, which costs far less.
        await asyncio.sleep(0)
        response = web.Response(status=status, headers=headers, body=body)
        if status == 408 or request.content.exception():  # aiohttp will hang up, so tell the caller
            response.force_close()
        return response


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _SLICE):
        yield body[start : start + _SLICE]


async def _write(
    request: web.BaseRequest, reply: HttpReply, blocks: AsyncIterator[bytes], timeout_s: float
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
