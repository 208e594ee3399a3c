"""A program's calls on routes that resay does not cache: passed on, recorded or replayed."""

from collections import Counter
from functools import partial

from aiohttp import web
from yarl import URL

from resay.backends.providers import sockets
from resay.backends.store.pins import Pins
from resay.core.errors import Code
from resay.engine.channel import http_reply
from resay.engine.engine import Engine
from resay.gateway import routes
from resay.gateway.pass_through import holder_of, with_original_ids
from resay.gateway.run import calls
from resay.gateway.run.addresses import Addresses
from resay.gateway.run.base import RunOptions, as_response
from resay.gateway.run.forwarding import Forwarder, ObservedReply, Outgoing
from resay.gateway.run.recorder import Recorder, as_recorded
from resay.gateway.run.replay import Replay
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.apis.base import Api
from resay.protocol.http import Target


class OtherRoutes:
    """Serves the calls to a provider that the engine does not answer, such as images."""

    def __init__(
        self,
        engine: Engine,
        addresses: Addresses,
        forwarder: Forwarder,
        options: RunOptions,
        recording: Replay | Recorder | None,
    ) -> None:
        self.served = 0
        self.counts: Counter[str] = Counter()  # of those that were passed on, by host
        self._engine, self._addresses, self._forwarder = engine, addresses, forwarder
        self._mode, self._namespace = options.mode, options.namespace or "default"
        self._recording = recording
        self._responder = routes.Responder(engine)

    async def serve(self, call: Outgoing, target: Target, *, is_named: bool) -> web.StreamResponse:
        """Raises Unreachable. A host `is_named` if it is known, or the user has named it."""
        request, recording, settings = call.request, self._recording, self._engine.settings
        api = target.api or api_of_caller(call.headers, call.url.path)
        if calls.is_telemetry(call.url):
            if isinstance(recording, Replay):
                return web.Response(status=204)
            return await self._pass_on(call, api)
        self.served += 1
        route = self._addresses.at_gateway(call.url, api) if request.method == "GET" else ""
        if route.startswith(routes.RESULTS):
            fetch = partial(routes.kept_result, self._engine, self._namespace, route)
            return await self._responder.serve(request, target, fetch)
        described = routes.describe(settings, api, route)
        if described and routes.named_in(settings):  # or else a provider describes its own models
            return as_response(described)

        url = self._addresses.recorded_url(call.url, api.default_provider)
        asked = as_recorded(call, url, self._engine.secrets)
        if isinstance(recording, Replay):
            if reply := recording.answer_call(asked) or described:
                return as_response(reply)
            if not is_named and request.method == "GET":  # perhaps of the program's own server
                return await self._forwarder.send(call)
            why = recording.refuse_call(asked)
            return as_response(http_reply.error_reply(api, Code.NOT_CACHED, why))
        may_reuse = self._mode not in ("refresh", "off")
        if recording and may_reuse and (reply := recording.answer_call(asked)):
            return as_response(reply)
        if self._mode == "only":
            why = http.no_such_route(request.method, call.url.path) + routes.ONLY_CACHED
            return as_response(described or http_reply.error_reply(api, Code.UNSUPPORTED, why, 404))
        observed = ObservedReply(keeps_body=recording is not None)
        try:
            return await self._pass_on(call, api, observed)
        finally:
            if observed.status or "upgrade" in call.headers:
                self.counts[call.url.host_port_subcomponent or ""] += 1
            if recording:
                recording.note_call(asked, observed)

    async def _pass_on(
        self, call: Outgoing, api: Api, observed: ObservedReply | None = None
    ) -> web.StreamResponse:
        path = with_original_ids(call.url.raw_path)
        call = call._replace(url=call.url.with_path(path, encoded=True, keep_query=True))
        if found := self._addresses.provider_of_other_route(call.url, api.default_provider):
            call = await self._as_settings_have_it(call, api, *found)
        return await self._forwarder.send(call, observed)

    async def _as_settings_have_it(
        self, call: Outgoing, api: Api, name: str, rest: str
    ) -> Outgoing:
        """At a provider's own address, and with its key unless the program sent another."""
        keyring, headers = self._engine.providers[name].keyring, call.headers
        endpoint = keyring.usable[0]
        caller = calls.caller_of(name, endpoint.settings, headers, call.url)
        if not caller.lends_key(keyring):
            pins = Pins(self._engine.store.values)
            endpoint = await holder_of(rest, keyring, pins, self._namespace)
        (secrets, query), settings = caller.sent_to(keyring, endpoint.name), endpoint.settings
        url = URL(sockets.url_of(settings, lambda base: base + rest, query), encoded=True)
        for each in caller.account:
            del headers[each]
        if url.origin() != call.url.origin():
            headers.popall("host", None)
        for each, value in settings.headers.items():
            headers.setdefault(each, value)
        headers.update(secrets.headers | sockets.key_header(settings, api, secrets.api_key))
        return call._replace(url=url)
