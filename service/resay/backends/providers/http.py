"""One try at a provider, over HTTP."""

import asyncio
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace
from yarl import URL

from resay.backends.providers import failures, sockets
from resay.backends.providers.allowances import Allowance, stated_in
from resay.backends.providers.batches import FORMATS, BatchApi
from resay.backends.providers.failures import FailedTry, Retry
from resay.backends.providers.sign_in import NotSignedIn, Outbound, SignIn
from resay.backends.providers.streams import StreamListener, StreamReader
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import Code
from resay.core.jsontext import Json, as_text
from resay.core.memory import ByteReservation
from resay.core.network import Network
from resay.core.settings import Provider, Secrets, shown_url
from resay.protocol.apis import sse
from resay.protocol.apis.base import Api, Assembler
from resay.protocol.redaction import without_key

_SLICE = 1 << 18
_BURST = 32 << 10  # after a block this large, more is waiting already
_LAST_BYTES_S = 0.05  # a reply that is read to its end leaves a connection that can be used again

# OpenAI and most others; Anthropic; Azure; Bedrock; Mistral.
_REQUEST_ID_HEADERS = (
    *("x-request-id", "request-id", "apim-request-id"),
    *("x-amzn-requestid", "mistral-correlation-id"),
)
_REQUEST_ID = re.compile(r"[!-~]{1,200}")


class Try(NamedTuple):
    """All that one HTTP request to a provider needs."""

    api: Api
    secrets: Secrets
    sign_in: SignIn | None
    headers: dict[str, str]
    query: str  # a program's own, under `resay run`
    body: bytes
    parameters: Json  # the body's fields, other than its history
    assembler: Assembler | None
    listener: StreamListener
    memory: ByteReservation  # is to cover a reply that is not a stream


class Reply(NamedTuple):
    """A provider's answer, with what its headers say."""

    answer: Json
    request_id: str | None
    allowances: dict[str, Allowance]


class _Ended(Exception):
    """Carries a failure out of the reading of a reply."""

    def __init__(self, failed: FailedTry) -> None:
        self.failed = failed


class ProviderClient:
    """Calls one endpoint. `name` is for messages, and `network` is that of a program."""

    def __init__(
        self, name: str, provider: Provider, max_bytes: int, clock: Clock, network: Network | None
    ) -> None:
        self._name = name
        self._provider = provider
        self._max_bytes = max_bytes
        self._now = clock.now
        self._proxy = (network or Network()).proxy_for(provider.base_url)
        trust = network.trust if network and provider.base_url.startswith("https") else None
        self._session = sockets.open_session(self._proxy, trust)

    async def close(self) -> None:
        await self._session.close()

    def batch_api(
        self,
        secrets: Secrets,
        sign_in: SignIn | None,
        api: Api,
        model: str,
        headers: dict[str, str],
    ) -> BatchApi:
        return FORMATS[api.batch_format](
            self._session, self._provider, secrets, sign_in, api, model, headers
        )

    async def call(self, attempt: Try, time_left_s: float) -> Reply | FailedTry:
        try:
            async with asyncio.timeout(time_left_s):
                return await (self._signed_in if attempt.sign_in else self._call)(attempt)
        except NotSignedIn as fix:
            failed = self._failed(Code.NO_API_KEY, f"has no credentials. To sign in, {fix}")
            return replace(failed, account_fault="key_refused", blameless=True)
        except sockets.NOT_CONNECTED as error:
            why = sockets.why_unreachable(error, self._proxy)
            where = f"at {shown_url(self._provider.base_url)}: {why}"
            return self._failed(Code.PROVIDER_UNREACHABLE, f"cannot be reached {where}", "free")
        except aiohttp.SocketTimeoutError:
            return self._stalled()
        except TimeoutError:
            return self._failed(Code.PROVIDER_TIMEOUT, "did not finish within its deadline_s")
        except aiohttp.ClientError as error:
            what = f"dropped the connection ({type(error).__name__}); the call may have been billed"
            return self._failed(Code.PROVIDER_UNREACHABLE, what, "billed")

    async def _signed_in(self, attempt: Try) -> Reply | FailedTry:
        """A token can be revoked, or expire on its way, so one that is refused is fetched anew."""
        assert attempt.sign_in
        for _ in range(2):
            reply = await self._call(attempt)
            if not (isinstance(reply, FailedTry) and reply.account_fault == "key_refused"):
                return reply
            attempt.sign_in.renew()
        assert isinstance(reply, FailedTry)
        message = f"{reply.message.rstrip('.')}. To sign in, {attempt.sign_in.fix}"
        return replace(reply, message=message, blameless=True)

    async def _call(self, attempt: Try) -> Reply | FailedTry:
        api, body, provider, secrets = attempt.api, attempt.body, self._provider, attempt.secrets
        headers = sockets.merged_headers(provider.headers | secrets.headers, attempt.headers)
        headers |= sockets.key_header(provider, api, secrets.api_key)
        idle_s = provider.idle_timeout_s if api.streams(attempt.parameters) else None
        url = URL(
            sockets.url_of(provider, lambda at: api.url(at, attempt.parameters), attempt.query)
        )
        if attempt.sign_in:
            signed = await attempt.sign_in.sign(Outbound("POST", str(url), headers, body))
            url, headers, body = URL(signed.url, encoded=True), signed.headers, signed.body
            attempt = attempt._replace(secrets=_with_tokens(secrets, headers))
        async with self._session.post(
            url,
            data=_in_slices(body) if len(body) > _SLICE else body,
            headers=headers | {"content-length": str(len(body))},
            timeout=aiohttp.ClientTimeout(sock_connect=sockets.CONNECT_S, sock_read=idle_s),
            allow_redirects=False,  # the key must not follow one
        ) as response:
            request_id = _request_id(response.headers)
            stated = stated_in(response.headers)
            try:
                return Reply(await self._read(attempt, response, request_id), request_id, stated)
            except _Ended as ended:
                return replace(ended.failed, request_id=request_id, allowances=stated)

    async def _read(
        self, attempt: Try, response: aiohttp.ClientResponse, request_id: str | None
    ) -> Json:
        if not 200 <= response.status < 300:
            raise _Ended(await self._refused(attempt, response))
        attempt.listener.opened(request_id)
        start = await _first_bytes(response, attempt.listener)
        async with aclosing(self._blocks(response, start, attempt.listener)) as blocks:
            if attempt.assembler and _is_stream(start, response.content_type, attempt.api):
                return await self._stream(attempt, attempt.assembler, response, blocks)
            attempt.listener.answering()
            expected = min(response.content_length or 0, self._max_bytes)
            raw = await _whole(blocks, expected, attempt.memory)
        if (answer := jsontext.decode_reply(raw)) is None:
            raise _Ended(
                self._failed(Code.PROVIDER_ERROR, "sent a reply that is not a JSON object")
            )
        if attempt.api.error_in(answer) is not None:
            raise _Ended(self._error_inside(attempt, answer, response))
        return answer

    async def _blocks(
        self, response: aiohttp.ClientResponse, block: bytes, listener: StreamListener
    ) -> AsyncGenerator[bytes]:
        size = 0
        while block:
            if (size := size + len(block)) > self._max_bytes:
                what = f"sent over {self._max_bytes:,} bytes (max_result_bytes)"
                raise _Ended(self._failed(Code.RESULT_TOO_LARGE, what))
            yield block
            rest_s = listener.rest_s() if len(block) < _BURST else 0
            block = await sockets.next_block(response, rest_s)

    async def _stream(
        self,
        attempt: Try,
        assembler: Assembler,
        response: aiohttp.ClientResponse,
        blocks: AsyncIterator[bytes],
    ) -> Json:
        reader = StreamReader(attempt.api, assembler, attempt.listener)
        async with aclosing(_until_broken(blocks)) as unbroken:
            ending = await reader.read(unbroken)
        stalled = isinstance(response.content.exception(), aiohttp.SocketTimeoutError)
        if ending.answer:
            await _read_last_bytes(response)
            return ending.answer
        if ending.error:
            failed = self._error_inside(attempt, ending.error, response)
        elif stalled:
            failed = self._stalled()
        elif ending.unreadable:
            failed = self._failed(Code.STREAM_CUT, "sent an event that is not whole JSON")
        else:
            failed = self._failed(
                Code.STREAM_CUT, "ended its stream before the last event", "billed"
            )
        # Once events have gone to the caller, a second try could only contradict them.
        raise _Ended(replace(failed, retry="no", relayed=True) if reader.begun else failed)

    async def _refused(self, attempt: Try, response: aiohttp.ClientResponse) -> FailedTry:
        raw = without_key(await sockets.start_of(response), attempt.secrets)
        status = response.status
        # Google puts its error in a list of one.
        body = jsontext.decode_reply(raw.strip().removeprefix(b"[").removesuffix(b"]"))
        if body and (kind := response.headers.get("x-amzn-errortype")):  # as AWS's SDKs read it
            body["__type"] = re.split("[^A-Za-z]", kind)[0]
        error = attempt.api.error_in(body or {}) or {}
        code, retry = failures.classify(status, response.headers, error)
        said = as_text(error.get("message")) or raw[:500].decode(errors="replace")
        message = f"The provider {self._name} answered {status}: {said[:500]}"
        return self._with_details(FailedTry(code, message, retry, status, body), error, response)

    def _error_inside(
        self, attempt: Try, reply: Json, response: aiohttp.ClientResponse
    ) -> FailedTry:
        body = jsontext.decode_reply(without_key(jsontext.encode(reply), attempt.secrets)) or {}
        error = attempt.api.error_in(body) or {}
        code, retry = failures.classify_inside(error)
        said = as_text(error.get("message"))[:500] or "it gave no detail"
        message = f"The provider {self._name} reported an error: {said}"
        failed = FailedTry(
            code, message, retry, failures.stated_status(error) or response.status, body
        )
        return self._with_details(failed, error, response)

    def _with_details(
        self, failed: FailedTry, error: Json, response: aiohttp.ClientResponse
    ) -> FailedTry:
        wait_s = failures.retry_after_s(response.headers, error, self._now())
        fault = failures.account_fault(response.status, error)
        one_model = failures.is_daily_quota(error)
        return replace(failed, retry_after_s=wait_s, account_fault=fault, one_model=one_model)

    def _stalled(self) -> FailedTry:
        what = f"sent nothing for {self._provider.idle_timeout_s:g} s (idle_timeout_s)"
        return replace(self._failed(Code.PROVIDER_TIMEOUT, what, "billed"), stalled=True)

    def _failed(self, code: Code, what: str, retry: Retry = "no") -> FailedTry:
        return FailedTry(code, f"The provider {self._name} {what}", retry)


def _with_tokens(secrets: Secrets, signed: Mapping[str, str]) -> Secrets:
    """Add a sign-in's tokens to the secrets that are redacted, since an error may quote them."""
    names = signed.keys() & {"authorization", "x-amz-security-token"}
    return secrets._replace(headers=secrets.headers | {name: signed[name] for name in names})


def _request_id(headers: Mapping[str, str]) -> str | None:
    given = (headers.get(name, "") for name in _REQUEST_ID_HEADERS)
    return next(filter(_REQUEST_ID.fullmatch, given), None)


async def _in_slices(body: bytes) -> AsyncIterator[memoryview]:
    """Written whole, a large body would be copied into the socket's buffer in one go."""
    for start in range(0, len(body), _SLICE):
        yield memoryview(body)[start : start + _SLICE]


async def _first_bytes(response: aiohttp.ClientResponse, listener: StreamListener) -> bytes:
    """Enough of a reply to tell what it is, without the blanks that some send while they work."""
    start = b""
    while block := await sockets.next_block(response, 0):
        start = jsontext.without_bom(start + block).lstrip()
        if len(start) >= len(b"event:") or start.startswith(b":"):
            break
        await listener.relay([])
    return start


def _is_stream(start: bytes, content_type: str, api: Api) -> bool:
    """Servers mislabel their replies, so the first bytes count for more than the label."""
    labelled = content_type == api.stream_type
    return start.startswith(sse.FIELDS) or (labelled and not start.startswith(b"{"))


async def _whole(blocks: AsyncIterator[bytes], expected: int, memory: ByteReservation) -> bytes:
    """Read a whole reply. While this waits for memory it reads nothing, so the provider waits."""
    await memory.cover(expected)
    raw = io.BytesIO()
    async for block in blocks:
        raw.write(block)
        await memory.cover(raw.tell())
    return raw.getvalue()


async def _until_broken(blocks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """End quietly if a stream breaks or stalls. Its assembler says whether it was whole."""
    with suppress(aiohttp.ClientError):
        async for block in blocks:
            yield block


async def _read_last_bytes(response: aiohttp.ClientResponse) -> None:
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LAST_BYTES_S):
                await response.content.wait_eof()
