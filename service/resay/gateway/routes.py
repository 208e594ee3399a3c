"""Serves one HTTP request."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from resay.core import jsontext
from resay.core.errors import Code, Refused
from resay.core.jsontext import Json
from resay.core.memory import ByteReservation, NoRoom
from resay.core.settings import Settings
from resay.core.telemetry.logs import Logger, Throttled
from resay.engine import results
from resay.engine.channel import http_reply
from resay.engine.channel.base import INTERACTIVE
from resay.engine.channel.http_reply import HttpReply, Sent
from resay.engine.engine import Engine
from resay.gateway.access import Access, HttpError
from resay.gateway.bodies import BodyReader, ReplyWriter
from resay.gateway.handler import GatewayHandler, HttpContext, Incoming
from resay.gateway.pass_through import Passed, PassThrough
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.apis.base import Api
from resay.protocol.http import Target

log = Logger(__name__)

RESULTS = "/v1/results/"
ONLY_CACHED = ". Cache mode `only` passes on no other route"
_RETRY_AFTER = {"retry-after": "5"}
_JSON = {"content-type": "application/json"}
_NOT_OPEN = ". To pass other routes on, uncached, set providers.<name>.pass_through"
_MODELS = re.compile(r"/v1(?:beta|alpha)?/models(?:/(.+))?")


class Responder:
    """Takes a request from its body to its reply, whatever goes wrong on the way."""

    def __init__(self, engine: Engine) -> None:
        settings = engine.settings
        self.bodies = BodyReader(settings)
        self._writer = ReplyWriter(settings, engine.metrics, engine.tracer)
        self._pools, self._tracer = engine.pools, engine.tracer
        self._patience_s = settings.gateway_body_timeout_s

    def room_for_body(self) -> ByteReservation:
        return ByteReservation(self._pools.arriving, self._patience_s)

    async def serve(
        self,
        request: web.BaseRequest,
        target: Target,
        begin: Callable[[HttpContext], Awaitable[HttpReply | Sent]],
        amend: Callable[[HttpReply], HttpReply] = lambda reply: reply,
    ) -> web.StreamResponse:
        """`begin` answers the request, or publishes it."""
        span_name = f"POST {target.api.route}" if target.api else "HTTP"
        with (
            self._tracer.span(span_name, "SERVER", request.headers),
            ByteReservation(self._pools.answers, self._patience_s) as for_answer,
        ):
            async with AsyncExitStack() as cleanup:
                try:
                    begun = await begin(context := HttpContext(for_answer, cleanup))
                    reply = await http_reply.reply_to(begun) if isinstance(begun, Sent) else begun
                except Exception as error:  # a task's edge
                    reply = failure_reply(request, target, error)
                context.answered = reply.status == 200
                if not context.answered and isinstance(reply.body, bytes):
                    await cleanup.aclose()  # before its caller can ask again
                return await self._writer.write(request, target, amend(reply))


def failure_reply(request: web.BaseRequest, target: Target, error: Exception) -> HttpReply:
    """Call it where the error is caught."""
    api = target.api or api_of_caller(request.headers, target.route)
    match error:
        case HttpError(code=code, status=status):
            return http_reply.error_reply(api, code, str(error), status, retry=status == 408)
        case Refused():
            return http_reply.refusal_reply(api, error)
        case NoRoom():
            busy = http_reply.error_reply(api, Code.OVERLOADED, f"{error}. Ask again", retry=True)
            return busy._replace(headers=busy.headers | _RETRY_AFTER)
    return http_reply.refusal_reply(api, results.internal_error(error))


class Routes:
    """Takes each HTTP request of a shared gateway to the code for its route."""

    def __init__(
        self, engine: Engine, source: GatewayHandler, passing: PassThrough, access: Access
    ) -> None:
        self.responder = Responder(engine)
        self._engine, self._settings = engine, engine.settings
        self._source = source
        self._passing = passing
        self._access = access
        self._repeated = Throttled(log)

    def serve(self, request: web.BaseRequest, target: Target) -> Awaitable[web.StreamResponse]:
        def warn(reply: HttpReply) -> HttpReply:
            asked = request.headers
            return http_reply.with_account_warning(reply, asked, self._settings, self._repeated)

        return self.responder.serve(request, target, partial(self._begin, request, target), warn)

    async def _begin(
        self, request: web.BaseRequest, target: Target, context: HttpContext
    ) -> HttpReply | Sent:
        """Answer a request, or publish it. Its body is not held after this."""
        cached = request.method == "POST" and bool(target.api)
        grant = self._access.grant(_with_key_of_query(request), posts_json=cached)
        fields = http.read_controls(target, request.headers.items())
        fields["namespace"] = grant.namespace(fields.get("namespace"))
        if not cached:
            api = target.api or api_of_caller(request.headers, target.route)
            passed = Passed(request, target, api, fields["namespace"])
            return await self._other_route(passed, fields, context)
        http.check_droppable(request.headers)
        priority = take_priority(fields, self._settings)
        with self.responder.room_for_body() as for_body:
            body = await self.responder.bodies.read(request, for_body)
            deadline = self._engine.clock.now() + self._settings.gateway_timeout_s
            message = http.to_message(target, fields, body, deadline)
            del body  # the message holds a copy
            return await self._source.begin(
                Incoming(message, "id" not in fields, priority), context
            )

    async def _other_route(self, passed: Passed, fields: Json, context: HttpContext) -> HttpReply:
        request, target, api, namespace = passed
        if request.method == "GET" and (described := describe(self._settings, api, target.route)):
            return described
        if request.method in ("GET", "HEAD"):
            self._access.check_reader(request.headers)
        if request.method == "GET" and target.route.startswith(RESULTS):
            return await kept_result(self._engine, namespace, target.route, context)
        why = http.no_such_route(request.method, target.route)
        if fields.get("cache", {}).get("mode") == "only":
            why += ONLY_CACHED
        elif provider := self._passing.provider_for(api, fields.get("provider")):
            return await self._passing.send(passed, provider, context.cleanup)
        else:
            why += _NOT_OPEN
        return http_reply.error_reply(api, Code.UNSUPPORTED, why, 405 if target.api else 404)


def take_priority(fields: Json, settings: Settings) -> int:
    """It is one of the controls, but no field of a message. Raises HttpError."""
    asked: int | None = fields.pop("priority", None)
    most = settings.namespace(fields.get("namespace", "default")).max_priority
    if asked is not None and asked > most:
        why = f"x-resay-priority is {asked}, and this namespace's max_priority is {most}"
        raise HttpError(Code.FORBIDDEN, why)
    return min(INTERACTIVE, most) if asked is None else asked


async def kept_result(
    engine: Engine, namespace: str, route: str, context: HttpContext
) -> HttpReply:
    request_id = unquote(route.removeprefix(RESULTS))
    printable = namespace.encode(errors="replace").decode()
    return HttpReply(200, _JSON, await engine.fetch(printable, request_id, context.for_answer))


def _with_key_of_query(request: web.BaseRequest) -> Mapping[str, str]:
    """Google's API also takes a key as `?key=`."""
    if not (request.rel_url.raw_query_string and (key := request.query.get("key"))):
        return request.headers
    headers = request.headers.copy()
    headers.setdefault("x-goog-api-key", key if key.isascii() and key.isprintable() else "")
    return headers


def named_in(settings: Settings) -> dict[str, str]:
    """The models that are named outright, with their providers."""
    named = {
        model: name
        for name, provider in reversed(settings.providers.items())
        for model in provider.models
        if not any(mark in model for mark in "*?[")
    }
    return dict(sorted(named.items()))


def describe(settings: Settings, api: Api, route: str) -> HttpReply | None:
    """All models or one, if the route asks for that. Any that has a provider is taken to exist."""
    if not (found := _MODELS.fullmatch(route)):
        return None
    if found[1] is None:
        return HttpReply(200, _JSON, jsontext.encode(api.model_list(named_in(settings))))
    if owner := settings.provider_for(model := unquote(found[1]), api.default_provider):
        return HttpReply(200, _JSON, jsontext.encode(api.model_info(model, owner)))
    why = f"No provider lists the model {model[:100]!r}"
    return http_reply.error_reply(api, Code.UNKNOWN_MODEL, why)
