"""Serves one HTTP request."""

import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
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
from resay.gateway.access import EVERYTHING, Access, HttpError
from resay.gateway.bodies import BodyReader, ReplyWriter
from resay.gateway.handler import HttpContext, Incoming, Source
from resay.gateway.pass_through import Passed, PassThrough
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.apis.base import Api
from resay.protocol.http import Target

log = Logger(__name__)

_RESULTS = "/v1/results/"
_RETRY_AFTER = {"retry-after": "5"}
_JSON = {"content-type": "application/json"}
_NOT_OPEN = ". To pass other routes on, uncached, set providers.<name>.pass_through"

ROUTE = re.compile(r"/v1(?:beta|alpha)?/models(?:/(.+))?")


class Routes:
    """Takes each HTTP request to the code for its route.

    With no `access`, its caller has been let in already, and brings its own provider key.
    """

    def __init__(
        self, engine: Engine, source: Source, passing: PassThrough | None, access: Access | None
    ) -> None:
        settings, tracer = engine.settings, engine.tracer
        self._engine = engine
        self.bodies = BodyReader(settings)
        self._settings = settings
        self._source = source
        self._passing = passing
        self._access = access
        self._writer = ReplyWriter(settings, engine.metrics, tracer)
        self._pools = engine.pools
        self._known = engine.secrets
        self._tracer = tracer
        self._now = engine.clock.now
        self._repeated = Throttled(log)
        self._patience_s = settings.gateway_body_timeout_s

    async def serve(self, request: web.BaseRequest, target: Target) -> web.StreamResponse:
        span_name = f"POST {target.api.route}" if target.api else "HTTP"
        with (
            self._tracer.span(span_name, "SERVER", request.headers),
            ByteReservation(self._pools.answers, self._patience_s) as for_answer,
        ):
            async with AsyncExitStack() as cleanup:
                reply = await self._reply(
                    request, target, context := HttpContext(for_answer, cleanup)
                )
                context.answered = reply.status == 200
                if self._access:
                    reply = http_reply.with_account_warning(
                        reply, request.headers, self._settings, self._repeated
                    )
                if not context.answered and isinstance(reply.body, bytes):
                    await cleanup.aclose()  # before its caller can ask again
                return await self._writer.write(request, target, reply)

    async def _reply(
        self, request: web.BaseRequest, target: Target, context: HttpContext
    ) -> HttpReply:
        api = target.api or api_of_caller(request.headers, target.route)
        try:
            begun = await self._begin(request, api, target, context)
            return begun if isinstance(begun, HttpReply) else await http_reply.reply_to(begun)
        except HttpError as denied:
            status = denied.status
            return http_reply.error_reply(
                api, denied.code, str(denied), status, retry=status == 408
            )
        except Refused as refusal:
            return http_reply.refusal_reply(api, refusal)
        except NoRoom as cause:
            busy = http_reply.error_reply(api, Code.OVERLOADED, f"{cause}. Ask again", retry=True)
            return busy._replace(headers=busy.headers | _RETRY_AFTER)
        except Exception as error:  # a task's edge
            return http_reply.refusal_reply(api, results.internal_error(error))

    async def _begin(
        self, request: web.BaseRequest, api: Api, target: Target, context: HttpContext
    ) -> HttpReply | Sent:
        """Answer a request, or publish it. Its body is not held after this."""
        headers, cached = _with_key_of_query(request), request.method == "POST" and bool(target.api)
        grant = self._access.grant(headers, posts_json=cached) if self._access else EVERYTHING
        fields = http.read_controls(target, request.headers.items())
        fields["namespace"] = grant.namespace(fields.get("namespace"))
        credentials = {} if self._access else http.credentials_in(headers)
        if credentials:
            self._known.learn(v for name, v in credentials.items() if name in http.KEY_HEADERS)
        if not cached:
            passed = Passed(request, target, api, fields["namespace"], credentials)
            return await self._other_route(passed, fields, context)
        priority = self._priority(fields.pop("priority", None), fields["namespace"])
        with ByteReservation(self._pools.arriving, self._patience_s) as for_body:
            body = await self.bodies.read(request, for_body)
            deadline = self._now() + self._settings.gateway_timeout_s
            message = http.to_message(target, fields, body, deadline)
            del body  # the message holds a copy
            return await self._source.begin(
                Incoming(message, "id" not in fields, priority, credentials), context
            )

    async def _other_route(self, passed: Passed, fields: Json, context: HttpContext) -> HttpReply:
        request, target, api, namespace, _ = passed
        about = ROUTE.fullmatch(target.route) if request.method == "GET" else None
        if self._access and request.method in ("GET", "HEAD") and not about:
            self._access.check_reader(request.headers)
        if request.method == "GET" and target.route.startswith(_RESULTS):
            return await self._kept_result(namespace, target, context)
        may_call = fields.get("cache", {}).get("mode") != "only"
        passing = self._passing if may_call else None
        provider = passing.provider_for(api, fields.get("provider")) if passing else None
        # Under `resay run`, a provider describes its own models unless the settings name some.
        if about and (self._access or not provider or named_in(self._settings)):
            body = jsontext.encode(describe(self._settings, api, about[1]))
            return HttpReply(200, _JSON, body)
        if passing and provider:
            return await passing.send(passed, provider, context.cleanup)
        why = http.no_such_route(request.method, target.route)
        why += (
            _NOT_OPEN if passing else ". A replay, or cache mode `only`, passes on no other route"
        )
        return http_reply.error_reply(api, Code.UNSUPPORTED, why, 405 if target.api else 404)

    def _priority(self, asked: int | None, namespace: str) -> int:
        most = self._settings.namespace(namespace).max_priority
        if asked is not None and asked > most:
            why = f"x-resay-priority is {asked}, and this namespace's max_priority is {most}"
            raise HttpError(Code.FORBIDDEN, why)
        return min(INTERACTIVE, most) if asked is None else asked

    async def _kept_result(self, namespace: str, target: Target, context: HttpContext) -> HttpReply:
        request_id = unquote(target.route.removeprefix(_RESULTS))
        printable = namespace.encode(errors="replace").decode()
        result = await self._engine.fetch(printable, request_id, context.for_answer)
        return HttpReply(200, _JSON, result)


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


def describe(settings: Settings, api: Api, model: str | None) -> Json:
    """All models, or one. Any model that would be sent to a provider is taken to exist."""
    if model is None:
        return api.model_list(named_in(settings))
    model = unquote(model)
    if owner := settings.provider_for(model, api.default_provider):
        return api.model_info(model, owner)
    raise Refused(Code.UNKNOWN_MODEL, f"No provider lists the model {model[:100]!r}")
