"""The scripted provider's HTTP server."""

import asyncio
import functools
import inspect
import itertools
from collections import Counter, deque
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import suppress
from typing import Self

from aiohttp import web

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.telemetry import health
from resay.protocol.apis import ROUTED
from resay.protocol.apis.base import Api
from resay.testing import bedrock, gemini, others
from resay.testing.batches import ScriptedBatches
from resay.testing.billing import Billing
from resay.testing.model import MakeId, Model, Rejected, random_id
from resay.testing.script import (
    Asked,
    Drop,
    Events,
    Http,
    Say,
    Script,
    ScriptedReply,
    default_script,
)

_Reader = Callable[[Asked], Callable[[Say], Json]]


class ScriptedProvider:
    """An HTTP server that answers as a script says.

    Use it as `async with ScriptedProvider() as provider`.

    `url` is the base URL for Anthropic's and Gemini's APIs, and `openai_url` the one for OpenAI's.
    `script` decides each reply, and `make_id` each tool call's id. Both can change while it runs.
    `batches` has its batch APIs, and `bill` its prompt cache and what it would charge.
    """

    def __init__(
        self,
        script: Script = default_script,
        *,
        make_id: MakeId = random_id,
        host: str = "127.0.0.1",
        port: int = 0,
        remember: int = 1000,
    ) -> None:
        self.script = script
        self.make_id = make_id
        self.calls = 0
        self.calls_by_tier = Counter[str]()  # a batch has one call for each line that was run
        self.aws_secrets: dict[str, str] = {}  # by access key id. With any, SigV4 is checked
        self.bill = Billing()
        self.batches = ScriptedBatches(self._run_line)
        self.requests: deque[Asked] = deque(maxlen=remember)  # the latest ones
        self.url = self.openai_url = ""
        self._address = (host, port)
        self._next: deque[ScriptedReply] = deque()
        self._open = asyncio.Event()
        self._open.set()
        self._called = asyncio.Event()
        self._runner = web.AppRunner(self._application(), access_log=None, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        port = await health.listen(self._runner, *self._address, "the provider's port")
        self.url = f"http://{self._address[0]}:{port}"
        self.openai_url = f"{self.url}/v1"
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.release()
        await self._runner.cleanup()
        await self.batches.close()

    def then(self, *replies: ScriptedReply) -> None:
        """Give these replies to the next requests, and then go back to the script."""
        self._next.extend(replies)

    def hold(self) -> None:
        """Count requests, but answer none until `release`."""
        self._open.clear()

    def release(self) -> None:
        self._open.set()

    async def wait_for_calls(self, count: int, timeout: float = 30) -> None:
        async with asyncio.timeout(timeout):
            while self.calls < count:
                self._called.clear()
                await self._called.wait()

    def _application(self) -> web.Application:
        def make_id(prefix: str, position: int) -> str | None:
            return self.make_id(prefix, position)

        model, app = Model(make_id), web.Application(client_max_size=1 << 30)
        self._readers: dict[str, _Reader] = {
            "openai.chat": model.chat,
            "openai.responses": model.responses,
            "anthropic.messages": model.messages,
            "google.generate_content": functools.partial(gemini.generate, make_id),
            "openai.embeddings": others.embeddings,
            "openai.completions": others.completions,
            "anthropic.count_tokens": functools.partial(others.count, "input_tokens"),
            "openai.input_tokens": functools.partial(others.count, "input_tokens"),
            "google.count_tokens": functools.partial(others.count, "totalTokens"),
            "openai.compact": others.compaction,
            "openai.moderations": others.moderations,
            "aws.converse": functools.partial(bedrock.converse, make_id),
            "google.embed_content": others.gemini_embeddings,
            "google.batch_embed_contents": others.gemini_embeddings,
            "vllm.rerank": others.rerank,
            "cohere.rerank": others.rerank,
        }
        app.router.add_routes(self.batches.routes())
        app.router.add_post("/{path:.*}", self._serve)
        return app

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        route, query = request.rel_url.raw_path, request.query
        api = _api_at(route, query)
        headers = {name.lower(): value for name, value in request.headers.items()}
        raw = await request.read()
        checks = self.aws_secrets and api.cloud == "bedrock"
        if checks and (kind := bedrock.why_refused(request, raw, self.aws_secrets)):
            refusal = Http(
                {"message": "Its signature is of no use"}, 403, {"x-amzn-errortype": kind}
            )
            return await _send(request, api, refusal)
        if not api.takes(given := jsontext.decode(raw)) or (api.cloud and "model" in given):
            return await _send(request, api, Http(api.error_body(400, "", "malformed input"), 400))
        body = given | api.fields_in(route, query)
        is_flex = "flex" in (body.get("service_tier"), body.get("serviceTier"))
        asked = Asked(request.path, headers, body, tier="flex" if is_flex else "standard")
        if not isinstance(reply := await self._answer(api, asked), dict):
            return await _send(request, api, reply)
        if not api.streams(asked.body):
            return await _send(request, api, Http(reply))
        events = api.replay(asked.body, reply, _in_pieces)
        return await _send(request, api, Events([*events, api.end_of_stream]))

    async def _run_line(self, route: str, headers: dict[str, str], body: Json) -> tuple[int, Json]:
        api = _api_at(route, {})
        asked = Asked(route, headers, body | (api.fields_in(route, {}) or {}), tier="batch")
        if isinstance(reply := await self._answer(api, asked), Http):
            return reply.status, reply.body
        return (200, reply) if isinstance(reply, dict) else (500, api.error_body(500, "", "failed"))

    async def _answer(self, api: Api, asked: Asked) -> Json | Http | Events | Drop:
        self.requests.append(asked)
        self.calls += 1
        self.calls_by_tier[asked.tier] += 1
        self._called.set()
        tokens = self.bill.begin(asked.body, asked.tier)
        await (asyncio.sleep(0) if asked.tier == "batch" else self._open.wait())
        try:
            write = self._readers[api.name](asked)
        except Rejected as why:
            return Http(api.error_body(400, "rejected", str(why)), 400)
        decided = self._next.popleft() if self._next else self.script(asked)
        reply = await decided if inspect.isawaitable(decided) else decided
        if not isinstance(reply, Say):
            return reply
        answer = write(reply)
        if not api.free:
            said = (reply.text or "") + (str(reply.calls) if reply.calls else "")
            self.bill.charge(asked.body, tokens, answer, said, asked.tier)
        return answer


def _api_at(route: str, query: Mapping[str, str]) -> Api:
    for api in ROUTED:
        if api.fields_in(route, query) is not None:
            return api
    raise web.HTTPNotFound


def _in_pieces(text: str) -> list[str]:
    size = max(8, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


async def _send(request: web.Request, api: Api, reply: Http | Events | Drop) -> web.StreamResponse:
    if isinstance(reply, Http):
        body = reply.body if isinstance(reply.body, bytes) else jsontext.encode(reply.body)
        headers = {"content-type": "application/json", **reply.headers}
        return web.Response(status=reply.status, body=body, headers=headers)
    response = web.StreamResponse(headers={"content-type": api.stream_type})
    if isinstance(reply, Drop):
        if request.transport:
            request.transport.abort()
        return response
    numbers = itertools.count()

    async def write(event: Json | bytes) -> None:
        first = not next(numbers)
        await response.write(
            event if isinstance(event, bytes) else api.write_events([event], first=first)
        )

    with suppress(ConnectionError):
        await response.prepare(request)
        if isinstance(reply.events, AsyncIterable):
            async for event in reply.events:
                await write(event)
        else:
            for event in reply.events:
                await write(event)
    return response
