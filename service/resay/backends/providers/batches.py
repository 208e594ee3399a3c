"""The batch APIs of OpenAI, Anthropic and Gemini, behind one interface."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import datetime
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import quote

import aiohttp

from resay.backends.providers import sockets
from resay.backends.providers.sign_in import NotSignedIn, Outbound, SignIn
from resay.core import jsontext
from resay.core.jsontext import Json, as_count, as_object, as_text, objects
from resay.core.settings import Provider, Secrets
from resay.protocol.apis.base import Api

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=sockets.CONNECT_S, sock_read=300)
_BLOCK = 1 << 18
_MOST_PAGES = 50
_CLOCKS_DIFFER_S = 300


class BatchError(Exception):
    """A request to a batch API has failed. With no `status`, no reply came."""

    def __init__(self, status: int | None, *, sent: bool = True) -> None:
        super().__init__(f"the status {status}" if status else "no reply")
        self.status = status
        self.sent = sent  # false if the provider cannot have acted on it


class BatchStatus(NamedTuple):
    """A batch, as its provider reports it."""

    id: str
    ended: bool = False
    done: int = 0  # lines
    over_quota: bool = False
    bad_lines: tuple[int, ...] = ()  # from 0. With any, no line was run
    reply: Json = {}  # noqa: RUF012


class BatchTraits(NamedTuple):
    """What identifies a batch, so that it can be found if its creation got no reply."""

    name: str
    since: float
    lines: int
    not_these: Collection[str]


class Answer(NamedTuple):
    """One line's answer."""

    custom_id: str
    body: Json
    request_id: str | None = None

    @property
    def line(self) -> str:
        return self.custom_id.partition("-")[2]


class BatchApi(ABC):
    """One endpoint's batches for one API and model. Its methods raise BatchError."""

    most_lines: ClassVar[int]
    most_bytes: ClassVar[int]
    names_batches: ClassVar[bool] = True  # if not, what `find` gives may be another program's

    def __init__(
        self,
        session: aiohttp.ClientSession,
        provider: Provider,
        secrets: Secrets,
        sign_in: SignIn | None,
        api: Api,
        model: str,
        headers: dict[str, str],
    ) -> None:
        self._session, self._provider, self._api, self._model = session, provider, api, model
        self._sign_in = sign_in
        self._headers = sockets.merged_headers(provider.headers | secrets.headers, headers)
        self._headers |= sockets.key_header(provider, api, secrets.api_key)

    @abstractmethod
    def line(self, custom_id: str, body: Json) -> bytes:
        """Encode one request of a batch, with the separator that follows it."""

    @abstractmethod
    async def create(
        self, name: str, lines: IO[bytes], before: Callable[[], Awaitable[None]]
    ) -> str:
        """Create a batch and give its id. `before` is awaited just before the step that costs."""

    @abstractmethod
    async def find(self, wanted: BatchTraits) -> BatchStatus | None: ...

    @abstractmethod
    async def status(self, id: str) -> BatchStatus: ...

    @abstractmethod
    async def cancel(self, id: str) -> None: ...

    @abstractmethod
    def answers(self, status: BatchStatus) -> AsyncGenerator[Answer]:
        """A line that did not succeed has cost nothing, and has no answer or an empty one."""

    @abstractmethod
    async def delete(self, name: str, status: BatchStatus | None) -> None:
        """Delete all that the provider keeps of a batch, even one that was never created."""

    async def warm(self, body: Json) -> Json:
        """Make one ordinary call."""
        return await self._ask("POST", self._api.url(self._base(), body), body, whole_url=True)

    def _base(self) -> str:
        return self._provider.base_url.partition("?")[0]

    async def _ask(self, method: str, path: str, body: Any = None, **how: Any) -> Json:
        data = None if body is None else jsontext.encode(body)
        async with self._request(method, path, data, **how) as reply:
            return _object(await reply.read())

    async def _post_file(
        self, path: str, around: tuple[bytes, bytes], lines: IO[bytes], end: int, **headers: str
    ) -> Json:
        """Post the first `end` bytes of `lines`, between the two parts of `around`."""

        async def blocks() -> AsyncIterator[bytes]:
            lines.seek(0)
            yield around[0]
            while block := lines.read(min(_BLOCK, end - lines.tell())):
                yield block
            yield around[1]

        headers["content-length"] = str(end + sum(map(len, around)))
        async with self._request("POST", path, blocks(), headers=headers) as reply:
            return _object(await reply.read())

    async def _lines(self, path: str) -> AsyncGenerator[Json]:
        async with self._request("GET", path, None) as reply:
            started: list[bytes] = []
            async for block in reply.content.iter_any():
                first, *rest = block.split(b"\n")
                started.append(first)
                for part in rest:
                    yield jsontext.decode_reply(b"".join(started)) or {}
                    started = [part]
            yield jsontext.decode_reply(b"".join(started)) or {}

    async def _delete(self, path: str) -> None:
        try:
            await self._ask("DELETE", path)
        except BatchError as error:
            if error.status not in (403, 404, 405):  # it is gone, or asking again will not help
                raise

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        data: Any,
        headers: dict[str, str] | None = None,
        whole_url: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = sockets.url_of(
            self._provider, lambda base: path if whole_url else self._at(base) + path
        )
        sent = self._headers | (headers or {})
        try:
            if self._sign_in:  # with a token, since no batch API here takes SigV4
                sent = (await self._sign_in.sign(Outbound(method, url, sent, b""))).headers
            async with self._session.request(
                method, url, data=data, headers=sent, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                if not 200 <= reply.status < 300:
                    raise BatchError(
                        reply.status, sent=reply.status in (408, 409) or reply.status >= 500
                    )
                yield reply
        except (*sockets.NOT_CONNECTED, NotSignedIn):
            raise BatchError(None, sent=False) from None
        except (aiohttp.ClientError, TimeoutError):
            raise BatchError(None) from None

    def _at(self, base: str) -> str:
        return base


class OpenAiBatches(BatchApi):
    """OpenAI's batch API, which Azure and Groq share. It can delete only a batch's files."""

    most_lines, most_bytes = 50_000, 95_000_000  # Groq takes half of OpenAI's 200 MB

    def line(self, custom_id: str, body: Json) -> bytes:
        line = {"custom_id": custom_id, "method": "POST", "url": self._api.route, "body": body}
        return jsontext.encode(line) + b"\n"

    async def create(
        self, name: str, lines: IO[bytes], before: Callable[[], Awaitable[None]]
    ) -> str:
        edge = secrets.token_hex(16)
        part = f'--{edge}\r\nContent-Disposition: form-data; name="{{}}"{{}}\r\n\r\n'.format
        file = f'; filename="{name}.jsonl"\r\nContent-Type: application/jsonl'
        around = (f"{part('purpose', '')}batch\r\n{part('file', file)}", f"\r\n--{edge}--\r\n")
        form = {"content-type": f"multipart/form-data; boundary={edge}"}
        try:
            uploaded = await self._post_file(
                "/files", (around[0].encode(), around[1].encode()), lines, lines.tell(), **form
            )
        except BatchError as error:
            raise BatchError(error.status, sent=False) from None
        await before()
        batch = {"input_file_id": uploaded.get("id"), "endpoint": self._api.route}
        batch |= {"completion_window": "24h", "metadata": {"resay": name}}
        return _id_in(await self._ask("POST", "/batches", batch))

    async def find(self, wanted: BatchTraits) -> BatchStatus | None:
        after = ""
        for _ in range(_MOST_PAGES):
            page = await self._ask("GET", f"/batches?limit=100{after}")
            for each in (listed := objects(page.get("data"))):
                if as_object(each.get("metadata")).get("resay") == wanted.name:
                    return self._status(each)
            oldest = as_count(listed[-1].get("created_at")) if listed else 0
            if not page.get("has_more") or oldest < wanted.since - _CLOCKS_DIFFER_S:
                break
            after = f"&after={_id_in(listed[-1])}"
        return None

    async def status(self, id: str) -> BatchStatus:
        return self._status(await self._ask("GET", f"/batches/{id}"))

    def _status(self, batch: Json) -> BatchStatus:
        counts = as_object(batch.get("request_counts"))
        errors = objects(as_object(batch.get("errors")).get("data"))
        return BatchStatus(
            _id_in(batch),
            batch.get("status") in ("completed", "failed", "expired", "cancelled"),
            as_count(counts.get("completed")) + as_count(counts.get("failed")),
            any(each.get("code") == "token_limit_exceeded" for each in errors),
            tuple(line - 1 for each in errors if (line := as_count(each.get("line")))),
            batch,
        )

    async def cancel(self, id: str) -> None:
        await self._ask("POST", f"/batches/{id}/cancel")

    async def answers(self, status: BatchStatus) -> AsyncGenerator[Answer]:
        if not status.reply.get("output_file_id"):
            return
        path = f"/files/{_id_in(status.reply, 'output_file_id')}/content"
        async with aclosing(self._lines(path)) as lines:
            async for line in lines:
                response = as_object(line.get("response"))
                if response.get("status_code") == 200 and (body := as_object(response.get("body"))):
                    request_id = as_text(response.get("request_id"))[:200] or None
                    yield Answer(as_text(line.get("custom_id")), body, request_id)

    async def delete(self, name: str, status: BatchStatus | None) -> None:
        fields = ("input_file_id", "output_file_id", "error_file_id")
        files = {_id_in(status.reply, each) for each in fields if status and status.reply.get(each)}
        with suppress(BatchError):  # an upload that no batch came of
            listed = objects((await self._ask("GET", "/files?purpose=batch")).get("data"))
            files |= {_id_in(each) for each in listed if each.get("filename") == f"{name}.jsonl"}
        for file in files:
            await self._delete(f"/files/{file}")


class AnthropicBatches(BatchApi):
    """Anthropic's Message Batches."""

    most_lines, most_bytes = 100_000, 240_000_000
    names_batches = False
    _PATH = "/v1/messages/batches"

    def line(self, custom_id: str, body: Json) -> bytes:
        return jsontext.encode({"custom_id": custom_id, "params": body}) + b","

    async def create(
        self, name: str, lines: IO[bytes], before: Callable[[], Awaitable[None]]
    ) -> str:
        await before()
        around = (b'{"requests":[', b"]}")
        return _id_in(await self._post_file(self._PATH, around, lines, lines.tell() - 1))

    async def find(self, wanted: BatchTraits) -> BatchStatus | None:
        """Match by time and size. An ended batch is preferred, since its ids can confirm it."""
        listed = objects((await self._ask("GET", f"{self._PATH}?limit=1000")).get("data"))
        like = [
            self._status(each)
            for each in listed
            if sum(map(as_count, as_object(each.get("request_counts")).values())) == wanted.lines
            and _time_in(each.get("created_at")) >= wanted.since - _CLOCKS_DIFFER_S
            and _id_in(each) not in wanted.not_these
        ]
        return max(like, key=lambda each: each.ended, default=None)

    async def status(self, id: str) -> BatchStatus:
        return self._status(await self._ask("GET", f"{self._PATH}/{id}"))

    def _status(self, batch: Json) -> BatchStatus:
        done = as_count(as_object(batch.get("request_counts")).get("succeeded"))
        return BatchStatus(_id_in(batch), batch.get("processing_status") == "ended", done)

    async def cancel(self, id: str) -> None:
        await self._ask("POST", f"{self._PATH}/{id}/cancel")

    async def answers(self, status: BatchStatus) -> AsyncGenerator[Answer]:
        """This does not follow `results_url`, since the key must go to no other address."""
        async with aclosing(self._lines(f"{self._PATH}/{status.id}/results")) as lines:
            async for line in lines:
                message = as_object(as_object(line.get("result")).get("message"))
                yield Answer(as_text(line.get("custom_id")), message)

    async def delete(self, name: str, status: BatchStatus | None) -> None:
        if status:
            await self._delete(f"{self._PATH}/{status.id}")


class GeminiBatches(BatchApi):
    """Gemini's batch API, with inline requests. Batches are small: each answer comes twice."""

    most_lines, most_bytes = 5000, 19_000_000

    def _at(self, base: str) -> str:
        return self._api.url(base, {"model": "-"}).rpartition("/models/")[0]

    def line(self, custom_id: str, body: Json) -> bytes:
        return jsontext.encode({"request": body, "metadata": {"key": custom_id}}) + b","

    async def create(
        self, name: str, lines: IO[bytes], before: Callable[[], Awaitable[None]]
    ) -> str:
        await before()
        start = f'{{"batch":{{"displayName":"{name}","inputConfig":{{"requests":{{"requests":['
        path = f"/models/{quote(self._model.removeprefix('models/'), safe='')}:batchGenerateContent"
        made = await self._post_file(path, (start.encode(), b"]}}}}"), lines, lines.tell() - 1)
        return self._status(made).id

    async def find(self, wanted: BatchTraits) -> BatchStatus | None:
        token = ""
        for _ in range(_MOST_PAGES):
            page = await self._ask("GET", f"/batches?pageSize=100{token}")
            for each in objects(page.get("operations")):
                if as_object(each.get("metadata")).get("displayName") == wanted.name:
                    return await self.status(self._status(each).id)
            if not page.get("nextPageToken"):
                break
            token = f"&pageToken={_id_in(page, 'nextPageToken')}"
        return None

    async def status(self, id: str) -> BatchStatus:
        return self._status(await self._ask("GET", f"/batches/{id}"))

    def _status(self, batch: Json) -> BatchStatus:
        about = as_object(batch.get("metadata"))
        done = as_text(as_object(about.get("batchStats")).get("successfulRequestCount"))
        ended = as_text(about.get("state")).endswith(
            ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
        )
        id = _id_in({"id": as_text(batch.get("name")).removeprefix("batches/")})
        return BatchStatus(id, ended, int(done) if done.isdecimal() else 0, reply=batch)

    async def cancel(self, id: str) -> None:
        await self._ask("POST", f"/batches/{id}:cancel", {})

    async def answers(self, status: BatchStatus) -> AsyncGenerator[Answer]:
        about = as_object(status.reply.get("metadata"))
        output = as_object(status.reply.get("response") or about.get("output"))
        for each in objects(as_object(output.get("inlinedResponses")).get("inlinedResponses")):
            key = as_text(as_object(each.get("metadata")).get("key"))
            yield Answer(key, as_object(each.get("response")))

    async def delete(self, name: str, status: BatchStatus | None) -> None:
        if status:
            await self._delete(f"/batches/{status.id}")


FORMATS: dict[str | None, type[BatchApi]] = {
    "openai": OpenAiBatches,
    "anthropic": AnthropicBatches,
    "gemini": GeminiBatches,
}


def _object(raw: bytes) -> Json:
    if (reply := jsontext.decode_reply(raw or b"{}")) is None:
        raise BatchError(None)
    return reply


def _id_in(holder: Json, field: str = "id") -> str:
    """Read an id from a reply, quoted for use in a URL. Raises BatchError if there is none."""
    if not (id := as_text(holder.get(field))):
        raise BatchError(None)
    return quote(id, safe="")


def _time_in(text: object) -> float:
    with suppress(ValueError):
        return datetime.fromisoformat(as_text(text)).timestamp()
    return 0
