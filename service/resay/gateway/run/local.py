"""One run on a cache file. Its methods follow a program's call, from top to bottom."""

import io
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import cached_property, partial
from itertools import chain
from urllib.parse import urlsplit

import zstandard
from aiohttp import web
from msgspec.structs import replace

from resay.backends import open_store
from resay.backends.providers.sign_in import CloudSignIn, Outbound
from resay.backends.store import journal, packing
from resay.core import jsontext
from resay.core.clock import SYSTEM_CLOCK
from resay.core.errors import CacheDown, Code, InputError, Refused, ResayError
from resay.core.jsontext import Json, as_text
from resay.core.memory import NoRoom
from resay.core.settings import BUILT_IN, FIRST_ENDPOINT, Settings, Unlisted
from resay.core.settings.checks import check_rules
from resay.core.tasks import Stopping, Tasks
from resay.core.telemetry.traces import Tracer
from resay.engine.channel import open_channel
from resay.engine.channel.base import Withdrawable
from resay.engine.channel.http_reply import HttpReply, Sent
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.explain import steps, wording
from resay.engine.explain.runs import RunReader
from resay.gateway import routes
from resay.gateway.access import HttpError
from resay.gateway.handler import GatewayHandler, HttpContext, Incoming
from resay.gateway.run import calls, clouds, recording
from resay.gateway.run.addresses import name_for
from resay.gateway.run.base import BUILT_IN_KEYS, Ending, Run, RunOptions, as_response
from resay.gateway.run.calls import CachedRoute
from resay.gateway.run.forwarding import Outgoing
from resay.gateway.run.hosts import host_of, key_variables
from resay.gateway.run.matching import SALT, RunMessage
from resay.gateway.run.other_routes import OtherRoutes
from resay.gateway.run.proxy import Proxy, is_providers
from resay.gateway.run.recorder import Recorder
from resay.gateway.run.recording import Recording
from resay.gateway.run.replay import Replay, Unrecorded
from resay.protocol import http, messages
from resay.protocol.apis.base import Api
from resay.protocol.http import Target
from resay.protocol.redaction import redact_text


class LocalRun(Run):
    """Answers from the cache file, the provider or a recording. Make it inside a running loop."""

    def __init__(
        self,
        options: RunOptions,
        environ: Mapping[str, str],
        proxy: Proxy,
        stopping: Stopping | None,
    ) -> None:
        super().__init__(options, environ, proxy)
        self._stopping, self._label = stopping, options.label
        self._journal_address = journal.run_at(options.namespace or "default", self.id)
        self._problem: str | None = None
        self._first_error: str | None = None
        self._recording = earlier = self._read_recording()
        fields, text = options.ignore_fields, options.ignore_text
        if options.replay:
            check_rules("The recording's ", earlier.ignore_fields, earlier.ignore_text)
            fields, text = fields + earlier.ignore_fields, text + earlier.ignore_text
            self._hosts += map(host_of, earlier.urls())
        settings = _with_rules(self._addresses.settings, fields, text)
        if options.replay:
            settings = replace(settings, bucket_url=None)
        self._settings = settings
        self._engine = engine = Engine(
            settings,
            self._environ,
            Tracer(),
            SYSTEM_CLOCK,
            calls=not options.replay,
            program=self._network,
        )
        self.replay = Replay(earlier, engine, may_move=True) if options.replay else None
        self.recorder = Recorder(earlier, engine) if options.record else None
        engine.listeners.append(self._note)
        self._responder = routes.Responder(engine)
        self._others = OtherRoutes(
            engine, self._addresses, proxy.forwarder, options, self.replay or self.recorder
        )
        self._uncached = self._others.counts

    def _read_recording(self) -> Recording:
        record, replay = self.options.record, self.options.replay
        if replay and (replay.exists() or not self.options.test):
            return recording.read(replay)
        if record:
            recording.require_replaceable(record)
            with suppress(InputError):  # there is none yet, or it is damaged and all is asked anew
                return recording.read(record)
        return Recording()

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        async with self._engine as engine, AsyncExitStack() as stack:
            if not self.replay:
                opening = open_channel(self._settings, Tracer(), engine, stopping=self._stopping)
                channel = await stack.enter_async_context(opening)
                sent, watching = Withdrawable(channel), Tasks()
                stack.push_async_callback(watching.cancel)
                if self._stopping:
                    watching.start(_withdraw_on(self._stopping, sent))
                self._handler = GatewayHandler(engine, channel, sent)
            yield
            self._note_problem()

    def _stand_ins(self) -> Iterable[str]:
        if self.replay:
            return chain(BUILT_IN_KEYS, *map(key_variables, self._recording.urls()))
        return [
            maker["api_key_env"]
            for name, maker in BUILT_IN.items()
            if self._engine.providers[name].keyring.secrets[FIRST_ENDPOINT].api_key
        ]

    def _recorded(self) -> Iterable[str]:
        if not self.replay:
            return ()
        return {*self._recording.urls(), *(each.recorded.api for each in self._recording.steps)}

    # One call

    async def _serve(self, call: Outgoing) -> web.StreamResponse:
        request, url, posts = call.request, call.url, call.request.method == "POST"
        if self.replay and str(url.with_query(None)) == clouds.TOKEN_URL:
            return web.json_response(clouds.TOKEN)
        is_named = is_providers(self._watch.hosts, url)
        route = calls.cached_route(url) if posts else None
        target = Target(
            url.raw_path, route and route.api, self._controls, route.fields if route else {}
        )
        try:
            if route or (self.replay or self.recorder if is_named else posts):
                with self._responder.room_for_body() as room:
                    call = call._replace(body=await self._responder.bodies.read(request, room))
            body = _inflated(call, self._settings.max_request_bytes)
            outline = http.outline_of(jsontext.without_bom(body))
            if not (is_named or calls.is_model_call(request.method, url, route, outline)):
                return await self._proxy.forwarder.send(call)
            self._engine.secrets.learn(calls.secrets_in(call.headers, url.raw_query_string))
            if route is None or outline is None or _is_unsupported(route.api, outline, call):
                return await self._others.serve(call, target, is_named=is_named)
            message = self._message(call, route, target, body, outline | route.fields)
        except (Refused, HttpError, NoRoom) as error:
            return as_response(routes.failure_reply(request, target, error))
        del call, body  # the message holds a copy
        return await self._responder.serve(request, target, partial(self._answer, message))

    def _message(
        self, call: Outgoing, route: CachedRoute, target: Target, body: bytes, outline: Json
    ) -> RunMessage:
        """Turn a program's call into a request message. Raises Refused or HttpError."""
        fields = http.read_controls(target, call.headers.items())
        priority, named = routes.take_priority(fields, self._settings), fields.get("provider")
        name = self._provider_at(route, as_text(outline.get("model")))
        if name != route.api.default_provider:  # which routes by the model's name
            fields.setdefault("provider", name)
        caller = calls.caller_of(name, self._settings.providers[name], call.headers, call.url)
        if route.fields:  # Gemini's, whose `alt=sse` is in the message
            caller = caller._replace(query=calls.without_params(caller.query, {"alt"}))
        if clouds.key_id_in(call.headers):
            caller = caller._replace(sign_in=self._signature_of(call, route.api, body))
            fields["fallbacks"] = False  # the signature is for this very request
        fields["headers"] = fields.get("headers", {}) | calls.digests_of(call.headers, caller.query)
        if self.options.test and route.api.samples(outline):
            fields["headers"][SALT] = calls.digest(self.options.test)
        deadline = self._engine.clock.now() + self._settings.gateway_timeout_s
        message = http.to_message(target, fields, body, deadline)
        incoming = Incoming(message, "id" not in fields, priority, caller)
        return RunMessage(incoming, name, named, self._addresses.names_of(route))

    def _signature_of(self, call: Outgoing, api: Api, body: bytes) -> clouds.ProgramsSignature:
        headers = {name.lower(): value for name, value in call.headers.items()}
        has_reasoning = api.references(jsontext.decode_reply(body) or {})
        asked = Outbound("POST", str(call.url), headers, call.body or b"")
        return clouds.ProgramsSignature(asked, self._aws if has_reasoning else None)

    @cached_property
    def _aws(self) -> CloudSignIn:
        return CloudSignIn("aws")

    def _provider_at(self, route: CachedRoute, model: str) -> str:
        if name := self._addresses.provider_for(route, model):
            return name
        name, cloud = name_for(route.base_url), route.api.cloud
        if (other := self._settings.providers.get(name)) and other.cloud != cloud:
            name = name_for(f"{route.base_url} ({route.api.maker})")
        if name not in self._settings.providers:
            # Not every server takes the field that asks for a stream's usage.
            self._engine.add_provider(
                name, Unlisted(route.base_url, stream_usage=False, cloud=cloud)
            )
        return name

    async def _answer(self, message: RunMessage, context: HttpContext) -> HttpReply | Sent:
        await self._write_label()
        if self.replay:
            return await self.replay.answer(message)
        if self.recorder and (reply := await self.recorder.answer_or_expect(message, context)):
            return reply
        return await self._handler.begin(message.incoming, context)

    # Its journal, its summary and its end

    @property
    def saw_no_call(self) -> bool:
        return not (self.counts.requests or self._others.served)

    def _note_unread(self, host: str, why: str) -> None:
        super()._note_unread(host, why)
        if self.replay:
            self.replay.unrecorded.append(Unrecorded(f"It goes to {host}, and {why}."))

    async def _write_label(self) -> None:
        """Name the run in the journal. This waits for a request, so an idle command is left out."""
        if label := self._label:
            self._label, named = "", {journal.LABEL: packing.pack(jsontext.encode(label))}
            with suppress(CacheDown):
                run = self._journal_address
                life_s = journal.life_s(self._settings.namespace(run.namespace))
                await self._engine.store.journal.add(run, named, life_s)

    def _note(self, event: Settled) -> None:
        error = event.result.error
        self.counts.add(
            event.usage, paid=event.paid, failed=bool(error), also_saved=event.also_saved
        )
        if event.plan and not error:
            base_url = self._settings.providers[event.plan.provider].base_url
            self._answered[urlsplit(base_url).netloc.rpartition("@")[2]] += 1
        if error and not self._first_error:
            secrets = (*self._engine.secrets.tokens, *event.credentials())
            self._first_error = redact_text(f"{error.code}: {error.message}", secrets)
        self._note_problem()

    def _note_problem(self) -> None:
        self._problem = self._problem or next(iter(self._engine.warnings()), None)

    async def summary(self) -> list[str]:
        lines = [f"{wording.totals(self.counts)}.", *self._traffic()]
        if self._problem:
            lines.append(f"{self._problem}. Some answers may not have been stored.")
        if self.replay:
            return lines
        if self._first_error:
            lines.append(f"The first error: {self._first_error}")
        if self.counts.hits < self.counts.requests:
            with suppress(ResayError):
                lines += await self._first_miss()
        return lines

    async def _first_miss(self) -> list[str]:
        async with open_store(self._settings) as store:
            run = await RunReader.open(store.journal, self._journal_address)
            first = next(filter(steps.missed, run.steps), None)
            views = steps.views(store.journal, run, lambda step: step is first)
            async with aclosing(views):
                view = await anext(views, None) if first else None
        if not (view and view.why) or view.why.kind == "first":
            return []
        relation, *rest = wording.why_lines(view.why, self.id)
        return [f"The first miss was step {view.number}. {relation}", *rest]

    def finish(self, *, failed: bool) -> Ending:
        if self.replay:
            return self.replay.ending()
        if not (self.recorder and (path := self.options.record)):
            return Ending([])
        if path.exists() and self.recorder.is_empty:
            return Ending([f"{path} is left as it was, since there is nothing to record."])
        if path.exists() and failed and not self.options.keep_on_failure:
            kept = f"{path} is left as it was, since the command failed."
            return Ending([f"{kept} To record it all the same, give --keep-on-failure."])
        return Ending(self.recorder.write(path))


def _with_rules(settings: Settings, fields: tuple[str, ...], text: tuple[str, ...]) -> Settings:
    """The settings with the journal on, and these ignore rules added, in every namespace."""
    namespaces = {
        name: replace(
            each,
            journal=True,
            ignore_fields=tuple(dict.fromkeys((*each.ignore_fields, *fields))),
            ignore_text=tuple(dict.fromkeys((*each.ignore_text, *text))),
        )
        for name, each in settings.teams.items()
    }
    return replace(settings, namespaces=namespaces)


def _is_unsupported(api: Api, outline: Json, call: Outgoing) -> bool:
    """Whether the engine cannot take a request, which then goes to the provider unchanged."""
    if not api.takes(outline) or (api.splitter and clouds.key_id_in(call.headers)):
        return True
    refusal = api.refusal(outline, cached=False)
    return refusal is not None and refusal.code == Code.UNSUPPORTED


def _inflated(call: Outgoing, limit: int) -> bytes:
    """The decompressed body. One that is damaged will not parse, and so is passed on unchanged."""
    body = call.body or b""
    if call.headers.get("content-encoding") == "zstd":
        with suppress(zstandard.ZstdError):
            return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body)).read(limit)
    return messages.inflate(body, limit)


async def _withdraw_on(stopping: Stopping, sent: Withdrawable) -> None:
    """Withdraw open requests on a stop, since the program's threads may never hang up."""
    await stopping.asked.wait()
    await sent.withdraw()
