"""One run on a shared gateway. Its requests pass through here, to be counted and given a key."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from yarl import URL

from resay.backends.providers import sockets
from resay.core.errors import Code, ConfigError
from resay.core.settings import check_url, shown_url
from resay.engine.channel import http_reply
from resay.engine.explain import wording
from resay.gateway.access import ONE_KEY
from resay.gateway.run import calls
from resay.gateway.run.base import BUILT_IN_KEYS, Run, RunOptions, as_response
from resay.gateway.run.forwarding import ObservedReply, Outgoing, Unreachable
from resay.gateway.run.proxy import Proxy, is_providers
from resay.protocol import http
from resay.protocol.apis import api_of_caller
from resay.protocol.messages import Usage


class RemoteRun(Run):
    """Passes the calls to each API's usual address to a gateway, which has its own providers."""

    def __init__(self, options: RunOptions, environ: Mapping[str, str], proxy: Proxy) -> None:
        super().__init__(options, environ, proxy)
        check_url("--gateway", url := options.gateway or "", ("http", "https"))
        self._url = url.rstrip("/").removesuffix("/v1")
        key = self._environ.get(ONE_KEY, "").strip()
        self._login = {"authorization": f"Bearer {key}"} if key else {}
        self._first_miss: str | None = None

    async def summary(self) -> list[str]:
        lines = [f"{wording.totals(self.counts)}, in the run {self.id}.", *self._traffic()]
        if self._first_miss:
            lines.append("With the service's settings, this says what changed at the first miss:")
            lines.append(f"  resay explain {self._first_miss}")
        return lines

    def _stand_ins(self) -> Iterable[str]:
        return BUILT_IN_KEYS

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        where, timeout = shown_url(self._url), aiohttp.ClientTimeout(total=sockets.CONNECT_S)
        session = sockets.open_session(self._network.proxy_for(self._url), self._network.trust)
        asking = session.get(f"{self._url}/v1/models", headers=self._login, timeout=timeout)
        try:
            async with session, asking as reply:
                status = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            why = f"No gateway answers at {where} ({type(error).__name__})"
            raise ConfigError(f"{why}. Check --gateway") from None
        if status != 200:
            way_out = f"Set {ONE_KEY} to one of its keys" if status == 401 else "Check --gateway"
            raise ConfigError(f"The gateway at {where} answers {status}. {way_out}")
        yield

    async def _serve(self, call: Outgoing) -> web.StreamResponse:
        route, observed = calls.cached_route(call.url), ObservedReply()
        api = route.api if route else api_of_caller(call.headers, call.url.path)
        if not (rest := self._addresses.at_gateway(call.url, api)):
            if is_providers(self._watch.hosts, call.url) or route:
                why = "the gateway is used only for each API's usual address"
                self._note_unread(call.url.host_port_subcomponent or "", why)
            return await self._proxy.forwarder.send(call)
        for name in ("host", *http.KEY_HEADERS, *http.ACCOUNT_HEADERS, "x-amz-security-token"):
            call.headers.popall(name, None)
        call.headers.update(self._login)
        path = http.path_for(self._controls) + rest
        query = call.url.without_query_params("key").raw_query_string
        url = URL(f"{self._url}{path}?{query}".removesuffix("?"), encoded=True)
        try:
            return await self._proxy.forwarder.send(call._replace(url=url), observed)
        except Unreachable as error:
            why = f"The gateway at {error}"
            return as_response(http_reply.error_reply(api, Code.NO_BROKER, why, retry=True))
        finally:
            if call.request.method == "POST":
                self._count(observed, url)

    def _count(self, reply: ObservedReply, url: URL) -> None:
        outcome, cost = reply.headers.get("x-resay-cache"), reply.headers.get("x-resay-cost")
        failed, usage = reply.status != 200, Usage(cost_usd=float(cost) if cost else None)
        paid = not failed and outcome not in ("hit", "shared")
        self.counts.add(None if failed else usage, paid=paid, failed=failed)
        if not failed:
            self._answered[url.host_port_subcomponent or ""] += 1
        if outcome == "miss" and not failed:
            self._first_miss = self._first_miss or reply.headers.get("x-resay-key")
