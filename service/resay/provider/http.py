"""One try at a provider, over HTTP."""

import asyncio
import io
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from resay import jsontext
from resay.apis import sse
from resay.apis.base import Api, Assembler, Step
from resay.jsontext import Json, as_text
from resay.memory import Hold
from resay.provider.retry import FailedTry, Retry, classify, retry_after_s
from resay.settings import Provider, shown_url

_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_ERROR_BYTES = 1 << 20

Relay = Callable[[list[Step]], Awaitable[None]]


class Try(NamedTuple):
    api: Api
    headers: dict[str, str]
    body: bytes
    assembler: Assembler | None
    relay: Relay  # is given a stream's events as they arrive
    hold: Hold  # is to cover a reply that is not a stream


class _Ended(Exception):
    def __init__(self, failed: FailedTry) -> None:
        self.failed = failed


class ProviderClient:
    def __init__(self, name: str, provider: Provider, api_key: str, max_bytes: int) -> None:
        self._name = name
        self._base_url = provider.base_url
        self._api_key = api_key
        self._max_bytes = max_bytes
        self._session = aiohttp.ClientSession(
            # Idle connections go before the 5 s at which many servers close them: a request
            # on a closed one looks as if it may have been billed.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "user-agent": "resay"},
            proxy=proxy_for(provider.base_url),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, attempt: Try, time_left_s: float) -> Json | FailedTry:
        try:
            async with asyncio.timeout(time_left_s):
                return await self._call(attempt)
        except _Ended as ended:
            return ended.failed
        except _NOT_CONNECTED as error:
            where = f"at {shown_url(self._base_url)} ({type(error).__name__})"
            return self._failed("provider_unreachable", f"cannot be reached {where}", retry="free")
        except TimeoutError:
            return self._failed("provider_timeout", "did not finish within its deadline_s")
        except aiohttp.ClientError as error:
            cause = (
                f"dropped the connection ({type(error).__name__}); the call may have been billed"
            )
            return self._failed("provider_unreachable", cause, retry="billed")

    async def _call(self, attempt: Try) -> Json | FailedTry:
        api = attempt.api
        auth = api.auth_headers(self._api_key) if self._api_key else {}
        async with self._session.post(
            self._base_url + api.path,
            data=attempt.body,
            headers=attempt.headers | auth,
            allow_redirects=False,  # the key must not follow one
        ) as response:
            if not 200 <= response.status < 300:
                return await self._refused(api, response)
            if attempt.assembler and response.content_type == "text/event-stream":
                return await self._stream(attempt, attempt.assembler, response)
            raw = await self._whole(response, attempt.hold)
        if (answer := jsontext.decode_reply(raw)) is None:
            return self._failed("provider_error", "sent a reply that is not a JSON object")
        return self._error_in(api, answer) or answer

    async def _whole(self, response: aiohttp.ClientResponse, hold: Hold) -> bytes:
        """While it waits for room it reads nothing, and so the provider waits too."""
        await hold.cover(min(response.content_length or 0, self._max_bytes))
        raw = io.BytesIO()
        async for block in self._blocks(response, self._max_bytes):
            raw.write(block)
            await hold.cover(raw.tell())
        return raw.getvalue()

    async def _blocks(self, response: aiohttp.ClientResponse, limit: int) -> AsyncIterator[bytes]:
        size = 0
        async for block in response.content.iter_any():
            if (size := size + len(block)) > limit:
                cause = f"sent over {limit:,} bytes (max_result_bytes)"
                raise _Ended(self._failed("result_too_large", cause))
            yield block

    async def _refused(self, api: Api, response: aiohttp.ClientResponse) -> FailedTry:
        start = bytearray()
        async for block in response.content.iter_any():
            start += block
            if len(start) > _ERROR_BYTES:
                break
        raw, status = self._without_key(bytes(start)), response.status
        body = jsontext.decode_reply(raw)
        error = api.error_in(body or {}) or {}
        code, retry = classify(status, response.headers, error)
        said = as_text(error.get("message")) or raw[:500].decode(errors="replace")
        message = f"The provider {self._name} answered {status}: {said[:500]}"
        wait = retry_after_s(response.headers, time.time())
        return FailedTry(code, message, retry, status, body, wait)

    def _error_in(self, api: Api, reply: Json) -> FailedTry | None:
        """An error that came with a 200. It is not tried again: the model may have run."""
        if api.error_in(reply) is None:
            return None
        body = jsontext.decode_reply(self._without_key(jsontext.encode(reply))) or {}
        said = as_text((api.error_in(body) or {}).get("message"))[:500]
        message = f"The provider {self._name} reported an error: {said}"
        return FailedTry("provider_error", message, "no", 200, body)

    async def _stream(
        self, attempt: Try, assembler: Assembler, response: aiohttp.ClientResponse
    ) -> Json | FailedTry:
        begun = saw_done = False
        async for batch in self._events(response):
            saw_done = saw_done or sse.DONE in batch
            steps, failed = self._assemble(attempt.api, assembler, batch)
            if steps:
                begun = True
                await attempt.relay(steps)
            if failed:
                return failed
        if answer := assembler.answer(saw_done=saw_done):
            return answer
        # Once events have gone to the caller, a second try could only contradict them.
        retry: Retry = "no" if begun else "billed"
        return self._failed("stream_cut", "ended its stream before the last event", retry=retry)

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
        parser = sse.Parser()
        try:
            async for block in self._blocks(response, self._max_bytes):
                yield parser.feed(block)
        except aiohttp.ClientError:
            return  # whether the stream was whole is for the assembler to say
        yield parser.close()

    def _assemble(
        self, api: Api, assembler: Assembler, batch: list[bytes]
    ) -> tuple[list[Step], FailedTry | None]:
        steps: list[Step] = []
        for data in batch:
            if data == sse.DONE:
                continue
            if (event := jsontext.decode_reply(data)) is None:
                return steps, self._failed("stream_cut", "sent an event that is not whole JSON")
            if failed := self._error_in(api, event):
                return steps, failed
            steps.append(assembler.feed(event))
        return steps, None

    def _without_key(self, raw: bytes) -> bytes:
        """Some providers quote the key in an error. One too short to be a secret is let be."""
        key = self._api_key.encode()
        return raw.replace(key, b"[key]") if len(key) >= 8 else raw

    def _failed(self, code: str, what: str, retry: Retry = "no") -> FailedTry:
        return FailedTry(code, f"The provider {self._name} {what}", retry)


def proxy_for(url: str) -> str | None:
    """Read HTTPS_PROXY and its kin once. aiohttp's trust_env would do it for every request."""
    parts = urlsplit(url)
    if parts.hostname in ("127.0.0.1", "localhost", "::1"):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
