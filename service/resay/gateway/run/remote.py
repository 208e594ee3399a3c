"""One run on a shared gateway. Its requests pass through here, to be counted and given a key."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from yarl import URL

from resay.backends.providers.sockets import proxy_for
from resay.backends.store.records import Counts
from resay.core.errors import Code, ConfigError
from resay.core.settings import check_url, shown_url
from resay.engine.channel.http_reply import HttpReply
from resay.engine.explain import wording
from resay.gateway.access import ONE_KEY
from resay.gateway.bodies import write_blocks
from resay.gateway.pass_through import blocks_of, passed_on
from resay.gateway.run.local import PathHandler, RunDefaults, refusal
from resay.protocol import http
from resay.protocol.messages import Usage

_CONNECT_S = 10


class RemoteRun:
    """Passes a run's requests to a shared gateway, and counts them."""

    def __init__(self, url: str, environ: Mapping[str, str], terms: RunDefaults) -> None:
        check_url("--gateway", url, ("http", "https"))
        self.counts = Counts()
        self._url = url.rstrip("/").removesuffix("/v1")
        self._key = environ.get(ONE_KEY, "").strip()
        self._terms = terms
        self._first_miss: str | None = None

    @asynccontextmanager
    async def serving(self, label: str) -> AsyncIterator[PathHandler]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            proxy=proxy_for(self._url),
        ) as session:
            await self._check(session)
            yield lambda request, path: self._pass_on(session, request, path)

    async def summary(self) -> list[str]:
        lines = [f"{wording.totals(self.counts)}, in the run {self._terms.run_id}."]
        if self._first_miss:
            lines.append("With the service's settings, this says what changed at the first miss:")
            lines.append(f"  resay explain {self._first_miss}")
        return lines

    async def _check(self, session: aiohttp.ClientSession) -> None:
        where, timeout = shown_url(self._url), aiohttp.ClientTimeout(total=_CONNECT_S)
        try:
            async with session.get(f"{self._url}/v1/models", timeout=timeout) as reply:
                status = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            why = f"No gateway answers at {where} ({type(error).__name__})"
            raise ConfigError(f"{why}. Check --gateway") from None
        if status != 200:
            way_out = f"Set {ONE_KEY} to one of its keys" if status == 401 else "Check --gateway"
            raise ConfigError(f"The gateway at {where} answers {status}. {way_out}")

    async def _pass_on(
        self, session: aiohttp.ClientSession, request: web.BaseRequest, path: str
    ) -> web.StreamResponse:
        own = http.credentials_in(request.headers)
        headers = [each for each in passed_on(request.headers).items() if each[0] not in own]
        query = request.rel_url.without_query_params("key").raw_query_string
        path = f"{http.path_for(self._terms.controls)}{path}?{query}".removesuffix("?")
        url = URL(self._url + path, encoded=True)
        body = request.content if request.body_exists else None
        try:
            reply = await session.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            )
        except aiohttp.ClientError as error:
            self.counts.add(None, paid=False, failed=True)
            why = f"The gateway at {shown_url(self._url)} failed ({type(error).__name__})"
            return refusal(request, Code.NO_BROKER, why)
        async with reply:
            if request.method == "POST":
                self._count(reply)
            head = HttpReply(reply.status, passed_on(reply.headers), b"")
            return await write_blocks(request, head, blocks_of(reply), None)

    def _count(self, reply: aiohttp.ClientResponse) -> None:
        outcome, cost = reply.headers.get("x-resay-cache"), reply.headers.get("x-resay-cost")
        failed, usage = reply.status != 200, Usage(cost_usd=float(cost) if cost else None)
        paid = not failed and outcome not in ("hit", "shared")
        self.counts.add(None if failed else usage, paid=paid, failed=failed)
        if outcome == "miss" and not failed:
            self._first_miss = self._first_miss or reply.headers.get("x-resay-key")
