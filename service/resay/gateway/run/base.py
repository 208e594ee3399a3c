"""What all runs share: their options, their hold on the proxy, and their summary."""

import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from resay.backends.store.records import Counts
from resay.core.network import Network, outside
from resay.core.settings import BUILT_IN, LOCAL_CACHE, load_settings
from resay.core.text import counted
from resay.engine.channel.http_reply import HttpReply
from resay.gateway.run import environment
from resay.gateway.run.addresses import Addresses
from resay.gateway.run.forwarding import Outgoing
from resay.gateway.run.hosts import Hosts
from resay.gateway.run.proxy import Proxy, Watch

BUILT_IN_KEYS = [each["api_key_env"] for each in BUILT_IN.values()]
_MOST_NAMED = 5


class RunOptions(NamedTuple):
    """The options of `resay run`, once they have been checked."""

    label: str
    namespace: str | None = None
    mode: str | None = None
    sample: int | str = "auto"
    fallbacks: bool | None = None
    within_s: float | None = None
    hosts: tuple[str, ...] = ()
    ignore_fields: tuple[str, ...] = ()
    ignore_text: tuple[str, ...] = ()
    record: Path | None = None
    replay: Path | None = None
    keep_on_failure: bool = False
    gateway: str | None = None
    cache_file: str = LOCAL_CACHE  # unless the settings name one
    test: str | None = None  # a marked test shares its repeats with no other


class Ending(NamedTuple):
    """The last lines to print for a run, and whether it failed even if its program succeeded."""

    lines: list[str]
    failed: bool = False


class Run(ABC):
    """The model calls of one command, one `with` block or one marked test."""

    def __init__(self, options: RunOptions, environ: Mapping[str, str], proxy: Proxy) -> None:
        self.id = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.counts = Counts()
        self.options, self._environ, self._proxy = options, outside(environ), proxy
        self._network = Network(self._environ)
        environment.check_proxies(self._network)
        settings = load_settings(self._environ, cache_file=options.cache_file)
        self._addresses = Addresses(settings, environment.base_urls_in(self._environ))
        self._hosts = [*options.hosts, *self._addresses.hosts()]
        self._hosts += environment.hosts_named_in(environment.dotenv())
        self._hosts += environment.hosts_named_in(self._environ)
        self._answered: Counter[str] = Counter()  # by host
        self._uncached: Counter[str] = Counter()  # by host
        self._unread: dict[str, str] = {}  # why the proxy could not read a host's calls
        controls = {
            "run": self.id,
            "namespace": options.namespace,
            "cache": options.mode,
            "sample": str(options.sample),
            "fallbacks": {None: "same_model", True: "on", False: "off"}[options.fallbacks],
            "within": None if options.within_s is None else f"{options.within_s:.3f}",
        }
        # The defaults for the program's requests, whose own headers can override them.
        self._controls = tuple((f"x-resay-{name}", v) for name, v in controls.items() if v)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[dict[str, str]]:
        """Serve the program during the block, and yield the environment variables to give it."""
        proxy = self._proxy
        self._watch = Watch(
            Hosts(self._hosts), self._serve, self._note_unread, sealed=bool(self.options.replay)
        )
        outer, proxy.forwarder.network = proxy.watch, self._network
        async with self._opened():
            proxy.watch = self._watch
            try:
                keys, recorded = self._stand_ins(), self._recorded()
                yield environment.for_program(self._environ, proxy, self._watch, keys, recorded)
            finally:
                proxy.watch = outer

    def _recorded(self) -> Iterable[str]:
        """The addresses and the APIs that a replay answers for."""
        return ()

    @abstractmethod
    def _opened(self) -> AbstractAsyncContextManager[None]:
        """Hold the run's resources open. Entering it raises ConfigError or InputError."""

    @abstractmethod
    async def _serve(self, call: Outgoing) -> web.StreamResponse:
        """Serve a request to a provider's host or to a model's path. Raises Unreachable."""

    @abstractmethod
    def _stand_ins(self) -> Iterable[str]:
        """The API key variables that get a stand-in value if the program has none."""

    @abstractmethod
    async def summary(self) -> list[str]:
        """The lines that report on the run. Call it after `watching` has ended."""

    def finish(self, *, failed: bool) -> Ending:
        """Write its recording, or judge its replay. Raises InputError."""
        return Ending([])

    def _note_unread(self, host: str, why: str) -> None:
        self._unread.setdefault(host, why)

    def _traffic(self) -> list[str]:
        watch, lines = self._watch, []
        if self._answered and not watch.sealed:
            lines.append(f"The answers are from {_with_counts(self._answered)}.")
        if count := self._uncached.total():
            passed = f"{counted(count, 'request')} on other routes went by uncached"
            lines.append(f"{passed}, to {_with_counts(self._uncached)}.")
        if not watch.sealed:
            lines += [
                f"Calls to {host} went by uncached: {why}." for host, why in self._unread.items()
            ]
        lines += list(watch.unreachable.values())[:_MOST_NAMED]
        if not (self.counts.requests or lines or self.options.replay):
            lines.append("No model call was seen.")
            if others := ", ".join(list(watch.tunnelled)[:_MOST_NAMED]):
                lines[-1] += f" If one of these hosts serves a model, add it with --host: {others}"
        return lines


def _with_counts(hosts: Counter[str]) -> str:
    return ", ".join(f"{host} ({count:,})" for host, count in hosts.most_common())


def as_response(reply: HttpReply) -> web.Response:
    assert isinstance(reply.body, bytes)
    return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
