"""From results to HTTP replies in each API's shape. The gateway and the SDK transport share it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import NamedTuple

from resay import jsontext
from resay.apis import sse
from resay.apis.base import Api
from resay.errors import CODES, BrokerDown, Refused, ResultTimeout
from resay.jsontext import Json
from resay.messages import CacheInfo, Error, RequestFailed, Result, StreamBroken
from resay.relay.channel import INTERACTIVE, RequestChannel
from resay.relay.chunks import ChunkReader
from resay.relay.replies import Replies

_JSON = {"content-type": "application/json"}
_SSE = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_FINAL = {"x-should-retry": "false"}  # dispatch has already tried as often as is wise
_BROKER_GRACE_S = 2
_NO_RESULT = (BrokerDown, ResultTimeout, Refused)


class HttpReply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | AsyncIterator[bytes]


class Sent(NamedTuple):
    """A request that is on the queue."""

    api: Api
    body: Json  # enough of it to tell whether and how it streams
    replies: Replies


def error_reply(
    api: Api, status: int, code: str, message: str, *, retry: bool = False
) -> HttpReply:
    body = api.error_body(status, code, message)
    return HttpReply(status, _JSON if retry else _JSON | _FINAL, jsontext.encode(body))


def refusal_reply(api: Api, refusal: Refused) -> HttpReply:
    return error_reply(api, CODES[refusal.code].http_status, refusal.code, str(refusal))


def result_reply(api: Api, body: Json, result: Result) -> HttpReply:
    headers = _cache_headers(result.cache)
    if result.warnings:
        headers["x-resay-warning"] = " ".join(result.warnings)[:1000]
    if error := result.error:
        status = _status(error)
        from_provider = status == error.http_status and result.body is not None
        said = result.body if from_provider else api.error_body(status, error.code, error.message)
        return HttpReply(status, _JSON | _FINAL | headers, jsontext.encode(said))
    if api.streams(body):
        events = b"".join(map(sse.write, api.replay(body, result.body)))
        return HttpReply(200, _SSE | headers, events + api.end_of_stream)
    return HttpReply(200, _JSON | headers, jsontext.encode(result.body))


async def send(
    channel: RequestChannel,
    api: Api,
    body: Json,
    message: bytes,
    timeout_s: float,
    cleanup: AsyncExitStack,
) -> Sent | HttpReply:
    """Publish a message, or say why not. Keep `cleanup` open until the reply has been read."""
    try:
        if not channel.connected:
            await channel.wait_connected(_BROKER_GRACE_S)
        if problem := await channel.why_no_worker():
            code = "no_worker" if channel.connected and not channel.problems() else "no_broker"
            return error_reply(api, 503, code, problem, retry=True)
        sending = channel.send(message, INTERACTIVE, timeout_s)
        return Sent(api, body, await cleanup.enter_async_context(sending))
    except _NO_RESULT as error:
        return _no_result(api, error)


async def reply_to(sent: Sent) -> HttpReply:
    api, body, replies = sent
    try:
        first = await replies.next()
    except _NO_RESULT as error:
        return _no_result(api, error)
    if isinstance(first, Result):
        return result_reply(api, body, first)
    batches = ChunkReader(api, body, replies).batches(first)
    return HttpReply(200, _SSE | _cache_headers(first.cache), _events(api, batches))


def _no_result(api: Api, error: BrokerDown | ResultTimeout | Refused) -> HttpReply:
    if isinstance(error, Refused):
        return refusal_reply(api, error)
    if isinstance(error, BrokerDown):
        return error_reply(api, 503, "no_broker", str(error), retry=True)
    return error_reply(api, 504, "timeout", str(error))


async def _events(api: Api, batches: AsyncIterator[list[Json]]) -> AsyncIterator[bytes]:
    try:
        async for events in batches:
            if events:
                yield b"".join(map(sse.write, events))
    except RequestFailed as failed:
        error = failed.error
        yield sse.write(api.error_event(_status(error), error.code, error.message))
    except StreamBroken as broken:
        yield sse.write(api.error_event(502, "stream_cut", str(broken)))
    except BrokerDown as down:
        yield sse.write(api.error_event(503, "no_broker", str(down)))
    except ResultTimeout as late:
        yield sse.write(api.error_event(504, "timeout", str(late)))
    else:
        if api.end_of_stream:
            yield api.end_of_stream


def _status(error: Error) -> int:
    if error.http_status and error.http_status >= 400:
        return error.http_status
    return CODES[error.code].http_status if error.code in CODES else 500


def _cache_headers(cache: CacheInfo | None) -> dict[str, str]:
    if cache is None:
        return {}
    headers = {"x-resay-cache": cache.outcome, "x-resay-key": cache.key}
    if cache.age_s is not None:
        headers["age"] = str(int(cache.age_s))
    if cache.reason:
        headers["x-resay-reason"] = cache.reason
    return headers
