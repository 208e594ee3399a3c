"""The scripted provider's batch APIs: OpenAI's, Anthropic's and Gemini's."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web
from aiohttp.typedefs import Handler

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.core.tasks import Tasks
from resay.testing.model import random_id

# From a route, the headers and a body, to the status and the body of that line's reply.
RunLine = Callable[[str, dict[str, str], Json], Awaitable[tuple[int, Json]]]
_Handler = Callable[[web.Request], Awaitable[Json | bytes]]

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/v1/completions")
_ANTHROPIC = "/v1/messages/batches"


@dataclass
class ScriptedBatch:
    """One batch. Its `state` is in OpenAI's words, whichever API made it."""

    id: str
    lines: dict[str, Json]  # by custom id
    route: str
    given: Json  # what its creator said of it
    state: str = "in_progress"
    created_at: float = field(default_factory=time.time)
    replies: dict[str, tuple[int, Json]] = field(default_factory=dict)
    errors: list[Json] = field(default_factory=list)
    deleted: bool = False
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ended(self) -> bool:
        return self.state not in ("in_progress", "cancelling")

    @property
    def tokens(self) -> int:
        return len(jsontext.encode(list(self.lines.values()))) // 4


class ScriptedBatches:
    """The batches of a scripted provider. Its attributes set their delays and faults."""

    def __init__(self, run_line: RunLine) -> None:
        self.made: list[ScriptedBatch] = []
        self.files: dict[str, tuple[str, bytes]] = {}  # each with its name
        self.enabled = True  # if not, its routes give 404
        self.delay_s = 0.0  # before a batch's lines are run
        self.stall_after: int | None = None  # run this many lines, then none until `finish`
        self.cancel_s = 0.0
        self.quota_tokens: int | None = None  # enqueued at once
        self.refuse: list[int] = []  # the statuses for the next creations
        self.lose_replies = 0  # creations that succeed, and whose connection is then dropped
        self.on_create: Callable[[], Awaitable[None]] | None = None  # before it is answered
        self._run_line = run_line
        self._tasks = Tasks()

    def finish(self, *, expire: bool = False) -> None:
        """End all delays and stalls, by running the lines that are left or by expiring them."""
        self.delay_s, self.stall_after = 0, None
        for batch in (each for each in self.made if each.state == "in_progress"):
            batch.state = "expired" if expire else batch.state
            batch.stop.set()

    async def close(self) -> None:
        await self._tasks.cancel()

    def routes(self) -> list[web.RouteDef]:
        handlers: dict[tuple[str, str], _Handler] = {
            ("POST", "/v1/files"): self._upload,
            ("GET", "/v1/files"): self._list_files,
            ("GET", "/v1/files/{id}/content"): self._download,
            ("DELETE", "/v1/files/{id}"): self._delete_file,
            ("POST", "/v1/batches"): self._create_openai,
            ("POST", _ANTHROPIC): self._create_anthropic,
            ("GET", _ANTHROPIC + "/{id}/results"): self._results,
            ("POST", "/v1beta/models/{model}:batchGenerateContent"): self._create_gemini,
            ("POST", "/v1beta/batches/{id}:cancel"): self._cancel,
        }
        for path in ("/v1/batches", _ANTHROPIC, "/v1beta/batches"):
            handlers |= {("GET", path): self._list, ("GET", path + "/{id}"): self._get}
            handlers["POST", path + "/{id}/cancel"] = self._cancel
            if path != "/v1/batches":
                handlers["DELETE", path + "/{id}"] = self._delete

        def if_enabled(handle: _Handler) -> Handler:
            async def serve(request: web.Request) -> web.Response:
                if not self.enabled:
                    raise web.HTTPNotFound
                if isinstance(reply := await handle(request), bytes):
                    return web.Response(body=reply)
                return web.Response(body=jsontext.encode(reply), content_type="application/json")

            return serve

        return [web.route(*route, if_enabled(handle)) for route, handle in handlers.items()]

    # Creating and running

    async def _create_openai(self, request: web.Request) -> Json:
        given = await request.json()
        if given["endpoint"] not in _OPENAI_ROUTES or given["completion_window"] != "24h":
            raise web.HTTPBadRequest
        lines = list(map(jsontext.decode, self.files[given["input_file_id"]][1].splitlines()))
        bodies = [(each["custom_id"], each["body"]) for each in lines]
        batch = self._new("batch_", bodies, given["endpoint"], given)
        for number, each in enumerate(lines, 1):
            body, model = each["body"], lines[0]["body"].get("model")
            if each["url"] != batch.route or body.get("model") != model or "invalid" in body:
                batch.errors.append({"code": "invalid_request", "message": "bad", "line": number})
        if self._is_over_quota(batch):
            batch.errors.append({"code": "token_limit_exceeded", "message": "over", "line": None})
        return await self._begin(batch, request)

    async def _create_anthropic(self, request: web.Request) -> Json:
        bodies = [
            (each["custom_id"], each["params"]) for each in (await request.json())["requests"]
        ]
        for id, body in bodies:
            if not re.fullmatch(r"[\w-]{1,64}", id) or body.get("stream") or body.get("speed"):
                raise web.HTTPBadRequest
        return await self._begin(self._new("msgbatch_", bodies, "/v1/messages", {}), request)

    async def _create_gemini(self, request: web.Request) -> Json:
        given, model = (await request.json())["batch"], request.match_info["model"]
        lines = given.pop("inputConfig")["requests"]["requests"]
        named = (jsontext.encode([n, e.get("metadata")]).decode() for n, e in enumerate(lines))
        bodies = [(name, each["request"]) for name, each in zip(named, lines, strict=True)]
        batch = self._new("", bodies, f"/v1beta/models/{model}:generateContent", given)
        return await self._begin(batch, request)

    def _new(
        self, prefix: str, bodies: list[tuple[str, Json]], route: str, given: Json
    ) -> ScriptedBatch:
        if not bodies or len(dict(bodies)) < len(bodies):
            raise web.HTTPBadRequest
        if self.refuse:
            refusal = web.HTTPBadRequest()
            refusal.set_status(self.refuse.pop(0))
            raise refusal
        return ScriptedBatch(random_id(prefix), dict(bodies), route, given)

    def _is_over_quota(self, batch: ScriptedBatch) -> bool:
        enqueued = sum(each.tokens for each in self.made if not each.ended)
        return self.quota_tokens is not None and enqueued + batch.tokens > self.quota_tokens

    async def _begin(self, batch: ScriptedBatch, request: web.Request) -> Json:
        if not batch.errors and self._is_over_quota(batch):
            raise web.HTTPTooManyRequests
        self.made.append(batch)
        if batch.errors:
            batch.state = "failed"
        else:
            headers = {name.lower(): value for name, value in request.headers.items()}
            self._tasks.start(self._run(batch, headers, self.delay_s, self.stall_after))
        if self.on_create:
            await self.on_create()
        if self.lose_replies and request.transport:
            self.lose_replies -= 1
            request.transport.abort()
        return self._shown(batch, request)

    async def _run(
        self, batch: ScriptedBatch, headers: dict[str, str], delay_s: float, most: int | None
    ) -> None:
        """Lines begin a hundred at a time, so that many may write the same prefix."""

        async def run(names: list[str]) -> None:
            for start in range(0, len(names), 100):
                step = names[start : start + 100] if batch.state == "in_progress" else []
                lines = (self._run_line(batch.route, headers, batch.lines[each]) for each in step)
                batch.replies.update(zip(step, await asyncio.gather(*lines), strict=True))

        with suppress(TimeoutError):
            await asyncio.wait_for(batch.stop.wait(), delay_s or 1e-6)
        names = list(batch.lines)
        await run(names[:most])
        if most is not None:
            await batch.stop.wait()
            await run(names[most:])
        if batch.state == "cancelling":
            await asyncio.sleep(self.cancel_s)
        batch.state = {"in_progress": "completed", "cancelling": "cancelled"}.get(
            batch.state, batch.state
        )

    # Asking

    def _batch(self, request: web.Request) -> ScriptedBatch:
        for each in self.made:
            if each.id == request.match_info["id"] and not each.deleted:
                return each
        raise web.HTTPNotFound

    async def _get(self, request: web.Request) -> Json:
        return self._shown(self._batch(request), request)

    async def _list(self, request: web.Request) -> Json:
        prefix = {"/v1/batches": "batch", _ANTHROPIC: "msgbatch"}.get(request.path, "")
        own = (e for e in self.made[::-1] if e.id.rpartition("_")[0] == prefix and not e.deleted)
        shown = [self._shown(each, request) for each in own]
        return {"data": shown, "has_more": False} if prefix else {"operations": shown}

    async def _cancel(self, request: web.Request) -> Json:
        if (batch := self._batch(request)).ended:
            raise web.HTTPBadRequest
        batch.state = "cancelling"
        batch.stop.set()
        return self._shown(batch, request)

    async def _delete(self, request: web.Request) -> Json:
        if not (batch := self._batch(request)).ended:
            raise web.HTTPBadRequest
        batch.deleted = True
        return {"id": batch.id, "type": "message_batch_deleted"}

    async def _results(self, request: web.Request) -> bytes:
        if not (batch := self._batch(request)).ended:
            raise web.HTTPBadRequest
        unrun = {"type": "expired" if batch.state == "expired" else "canceled"}
        results = dict.fromkeys(batch.lines, unrun) | {
            id: {"type": "succeeded", "message": body}
            if status == 200
            else {"type": "errored", "error": body}
            for id, (status, body) in batch.replies.items()
        }
        return _lines([{"custom_id": id, "result": each} for id, each in results.items()])

    # OpenAI's files

    async def _upload(self, request: web.Request) -> Json:
        form = await request.post()
        if not isinstance(file := form["file"], web.FileField) or form["purpose"] != "batch":
            raise web.HTTPBadRequest
        with file.file:
            self.files[id := random_id("file-")] = (file.filename, file.file.read())
        return self._file(id)

    def _file(self, id: str) -> Json:
        name, content = self.files[id]
        about = {"object": "file", "purpose": "batch", "status": "processed", "created_at": 0}
        return about | {"id": id, "filename": name, "bytes": len(content)}

    async def _list_files(self, _request: web.Request) -> Json:
        return {"object": "list", "data": list(map(self._file, self.files)), "has_more": False}

    async def _download(self, request: web.Request) -> bytes:
        if (file := self.files.get(request.match_info["id"])) is None:
            raise web.HTTPNotFound
        return file[1]

    async def _delete_file(self, request: web.Request) -> Json:
        await self._download(request)
        del self.files[id := request.match_info["id"]]
        return {"id": id, "object": "file", "deleted": True}

    # A batch, in each API's words

    def _shown(self, batch: ScriptedBatch, request: web.Request) -> Json:
        if batch.id.startswith("msgbatch_"):
            return _for_anthropic(batch, f"{request.url.origin()}{_ANTHROPIC}/{batch.id}/results")
        return self._for_openai(batch) if batch.id.startswith("batch_") else _for_gemini(batch)

    def _for_openai(self, batch: ScriptedBatch) -> Json:
        good = {id for id, (status, _) in batch.replies.items() if status == 200}
        if batch.ended and not batch.errors and "output_file_id" not in batch.given:
            for name, ids in (("output", good), ("error", batch.lines.keys() - good)):
                batch.given[f"{name}_file_id"] = file = random_id("file-") if ids else None
                if file:
                    lines = _lines([_openai_line(id, batch.replies.get(id)) for id in ids])
                    self.files[file] = (f"{batch.id}_{name}.jsonl", lines)
        failed = len(batch.replies) - len(good)
        return batch.given | {
            "id": batch.id,
            "object": "batch",
            "status": batch.state,
            "created_at": int(batch.created_at),
            "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
            "request_counts": {"total": len(batch.lines), "completed": len(good), "failed": failed},
        }


def _lines(lines: list[Json]) -> bytes:
    """JSON lines in reverse order, since no provider promises to keep the order."""
    return b"".join(jsontext.encode(each) + b"\n" for each in reversed(lines))


def _openai_line(id: str, reply: tuple[int, Json] | None) -> Json:
    line = {"id": random_id("batch_req_"), "custom_id": id, "response": None, "error": None}
    if reply is None:
        return line | {"error": {"code": "batch_expired", "message": "It was not run"}}
    response = {"status_code": reply[0], "request_id": random_id("req_"), "body": reply[1]}
    return line | {"response": response}


def _for_anthropic(batch: ScriptedBatch, results_url: str) -> Json:
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    for id in batch.lines:
        unrun = "expired" if batch.state == "expired" else "canceled"
        fate = {200: "succeeded", None: unrun}.get(batch.replies.get(id, [None])[0], "errored")
        counts[fate if batch.ended else "processing"] += 1
    made = datetime.fromtimestamp(batch.created_at, UTC).isoformat()
    state = {"in_progress": "in_progress", "cancelling": "canceling"}.get(batch.state, "ended")
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": state,
        "request_counts": counts,
        "created_at": made,
        "expires_at": made,
        "results_url": results_url if batch.ended else None,
    }


def _for_gemini(batch: ScriptedBatch) -> Json:
    ended = {"completed": "SUCCEEDED", "cancelled": "CANCELLED", "expired": "EXPIRED"}
    about = batch.given | {"state": f"BATCH_STATE_{ended.get(batch.state, 'RUNNING')}"}
    shown: Json = {"name": f"batches/{batch.id}", "metadata": about, "done": batch.ended}
    if batch.state in ("completed", "cancelled"):
        replies = [
            ({"response": body} if status == 200 else body) | {"metadata": jsontext.decode(id)[1]}
            for id, (status, body) in reversed(batch.replies.items())
        ]
        shown["response"] = about["output"] = {"inlinedResponses": {"inlinedResponses": replies}}
    return shown
