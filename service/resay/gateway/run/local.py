"""One run on a private gateway and a cache file: its settings, its port and its summary."""

import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from datetime import datetime
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from resay.backends import open_store
from resay.backends.store import journal, packing
from resay.backends.store.records import Counts
from resay.core import jsontext
from resay.core.clock import SYSTEM_CLOCK
from resay.core.errors import CacheDown, Code, ResayError
from resay.core.settings import Settings
from resay.core.settings.checks import check_rules
from resay.core.tasks import Stopping, Tasks
from resay.core.telemetry import health
from resay.core.telemetry.traces import Tracer
from resay.core.text import counted
from resay.engine.channel import http_reply, open_channel
from resay.engine.channel.base import Withdrawable
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.explain import steps, wording
from resay.engine.explain.runs import RunReader
from resay.gateway.handler import GatewayHandler, Source
from resay.gateway.pass_through import PassThrough
from resay.gateway.process import serving
from resay.gateway.routes import Routes
from resay.gateway.run.recording import Recorder, Recording
from resay.gateway.run.replay import Replay, Unrecorded
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.redaction import SECRET_FIELDS, redact_text

PathHandler = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]  # with its raw path


class PrivateListener:
    """A port on loopback that only one program can use, since its URL holds a secret."""

    def __init__(self) -> None:
        self.url = ""
        self.handler: PathHandler | None = None
        self.secret = secrets.token_hex(16)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        offered, _, path = request.rel_url.raw_path[1:].partition("/")
        if not hmac.compare_digest(offered.encode(errors="replace"), self.secret.encode()):
            return refusal(request, Code.FORBIDDEN, "This port is for one program's own use")
        if self.handler is None:
            why = "This client was made in a test that is marked `resay`. Mark this test too"
            return refusal(request, Code.FORBIDDEN, why)
        return await self.handler(request, f"/{path}")


def refusal(request: web.BaseRequest, code: Code, why: str) -> web.Response:
    status, headers, body = http_reply.error_reply(
        api_of_caller(request.headers), code, why, retry=code.retryable
    )
    return web.Response(status=status, headers=headers, body=body)


@asynccontextmanager
async def open_listener() -> AsyncIterator[PrivateListener]:
    listener = PrivateListener()
    async with serving(listener.handle, drain_s=0.1) as runner:
        port = await health.listen(runner, "127.0.0.1", 0, "the port")
        listener.url = f"http://127.0.0.1:{port}/{listener.secret}"
        yield listener


class RunDefaults(NamedTuple):
    """What a run's requests say unless they say otherwise."""

    run_id: str
    namespace: str | None = None
    mode: str | None = None
    sample: int | str = "auto"
    fallbacks: str = "same_model"

    @property
    def controls(self) -> tuple[tuple[str, str], ...]:
        said = zip(("run", "namespace", "cache", "sample", "fallbacks"), self, strict=True)
        return tuple((f"x-resay-{name}", str(value)) for name, value in said if value is not None)


def new_run_id() -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def with_rules(settings: Settings, fields: tuple[str, ...], text: tuple[str, ...]) -> Settings:
    """With a journal, and these ignore rules, in every namespace."""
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


class LocalRun:
    """One run on a private gateway and a cache file.

    It replays a recording if it is given one. Make it inside a running event loop.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        terms: RunDefaults,
        *,
        records: bool = False,
        replays: Recording | None = None,
        stopping: Stopping | None = None,
    ) -> None:
        if replays:
            check_rules("The recording's ", replays.ignore_fields, replays.ignore_text)
            fields = (*replays.ignore_fields, *SECRET_FIELDS)
            settings = with_rules(settings, fields, replays.ignore_text)
        self.counts = Counts()
        self.unrecorded: list[Unrecorded] = []
        self._settings, self._environ, self._terms = settings, environ, terms
        self._replays, self._stopping = replays, stopping
        self._run = journal.run_at(terms.namespace or "default", terms.run_id)
        self._label = ""
        self._passing: PassThrough | None = None
        self._problem: str | None = None
        self._first_error: str | None = None
        self._engine = Engine(
            settings, environ, Tracer(), SYSTEM_CLOCK, calls=not replays, callers_keys=True
        )
        self.recorder = Recorder(settings, self._engine.secrets)
        self._engine.listeners += [self._note, *[self.recorder.note] * records]

    @asynccontextmanager
    async def serving(self, label: str) -> AsyncIterator[PathHandler]:
        """Raises ConfigError or InputError before it begins."""
        async with self._engine as engine, AsyncExitStack() as stack:
            source = await self._source(stack)
            if not self._replays:
                passing = PassThrough(
                    self._settings, self._environ, engine.store, callers_keys=True
                )
                self._passing = await stack.enter_async_context(passing)
            routes = Routes(engine, source, self._passing, None)

            async def serve(request: web.BaseRequest, path: str) -> web.StreamResponse:
                await self._write_label()
                target = http.read_path(path, lambda: request.query)
                controls = self._terms.controls + target.controls
                return await routes.serve(request, target._replace(controls=controls))

            self._label = label
            yield serve
            self._note_problem()

    async def summary(self) -> list[str]:
        """After `serving` has ended."""
        lines = [f"{wording.totals(self.counts)}."]
        if passed := self._passing.count if self._passing else 0:
            lines.append(f"{counted(passed, 'request')} on other routes went by uncached.")
        if self._problem:
            lines.append(f"{self._problem}. Some answers may not have been stored.")
        if self.unrecorded:
            count = counted(len(self.unrecorded), "request")
            return [*lines, f"The recording lacks {count}. The first:", *self.unrecorded[0].lines()]
        if self._first_error:
            lines.append(f"The first error: {self._first_error}")
        if self.counts.hits < self.counts.requests:
            with suppress(ResayError):
                lines += await self._first_miss()
        return lines

    async def _source(self, stack: AsyncExitStack) -> Source:
        engine = self._engine
        if self._replays:
            replay = Replay(self._replays, engine)
            self.unrecorded = replay.unrecorded
            return replay
        opening = open_channel(self._settings, engine.tracer, engine, stopping=self._stopping)
        channel = await stack.enter_async_context(opening)
        sent, watching = Withdrawable(channel), Tasks()
        stack.push_async_callback(watching.cancel)
        if self._stopping:
            watching.start(_withdraw_on(self._stopping, sent))
        return GatewayHandler(engine, channel, sent)

    async def _write_label(self) -> None:
        """At the first request, so that a command that makes none is no run."""
        if label := self._label:
            self._label, named = "", {journal.LABEL: packing.pack(jsontext.encode(label))}
            with suppress(CacheDown):
                await self._engine.store.journal.add(self._run, named, journal.LIFE_S)

    def _note(self, event: Settled) -> None:
        error = event.result.error
        self.counts.add(
            event.usage, paid=event.paid, failed=bool(error), also_saved=event.also_saved
        )
        if error and not self._first_error:
            secrets = (*self._engine.secrets.tokens, *event.credentials())
            self._first_error = redact_text(f"{error.code}: {error.message}", secrets)
        self._note_problem()

    def _note_problem(self) -> None:
        problems = self._engine.store.health.problems
        self._problem = self._problem or next(iter(problems.values()), None)

    async def _first_miss(self) -> list[str]:
        async with open_store(self._settings) as store:
            run = await RunReader.open(store.journal, self._run)
            first = next(filter(steps.missed, run.steps), None)
            views = steps.views(store.journal, run, lambda step: step is first)
            async with aclosing(views):
                view = await anext(views, None) if first else None
        if not (view and view.why) or view.why.kind == "first":
            return []
        relation, *rest = wording.why_lines(view.why, self._terms.run_id)
        return [f"The first miss was step {view.number}. {relation}", *rest]


async def _withdraw_on(stopping: Stopping, sent: Withdrawable) -> None:
    """A program's threads may go on waiting for their requests, and so not hang up."""
    await stopping.asked.wait()
    await sent.withdraw()
