"""From results to HTTP replies in each API's shape. The gateway and the SDK transport share it."""

import json
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple
from urllib.parse import quote

from resay.core import jsontext
from resay.core.errors import BrokerDown, Code, Refused, ResultTimeout
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.telemetry.logs import Throttled
from resay.engine.channel.base import Channel, Submission
from resay.engine.channel.replies import ChunkReader, Replies
from resay.protocol.apis.base import Api
from resay.protocol.http import dropped_account
from resay.protocol.messages import Chunk, Error, RequestFailed, Result, StreamBroken

_JSON = {"content-type": "application/json"}
_STREAM = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_FINAL = {"x-should-retry": "false"}  # dispatch has already tried as often as is wise
_BROKER_GRACE_S = 2
_KEEP_ALIVE_S = 1
# A stream that no provider has begun by then gets its 200, so that no proxy takes it for dead.
_LONGEST_WAIT_FOR_STATUS_S = 15
_NO_RESULT = (BrokerDown, ResultTimeout, Refused)
_BREAKS = {StreamBroken: Code.STREAM_CUT, BrokerDown: Code.NO_BROKER, ResultTimeout: Code.TIMEOUT}


class HttpReply(NamedTuple):
    """A reply's status, headers and body."""

    status: int
    headers: dict[str, str]
    body: bytes | AsyncIterator[bytes]


class Sent(NamedTuple):
    """A request that has been sent, and whose replies are to come."""

    api: Api
    body: Json  # enough of it to tell whether and how it streams
    replies: Replies


def error_reply(
    api: Api, code: Code, message: str, status: int | None = None, *, retry: bool = False
) -> HttpReply:
    status = status or code.http_status
    body = api.error_body(status, code, message)
    return HttpReply(status, _JSON if retry else _JSON | _FINAL, jsontext.encode(body))


def refusal_reply(api: Api, refusal: Refused) -> HttpReply:
    return error_reply(api, Code.of(refusal.code), str(refusal))


def result_reply(
    api: Api, result: Result, verbatim: bytes | None = None, events: list[Json] | None = None
) -> HttpReply:
    """`verbatim` is the JSON of a plain answer, and `events` are those of a streamed one."""
    headers = _headers_of(api, result)
    if result.usage and result.usage.cost_usd is not None:
        headers["x-resay-cost"] = repr(result.usage.cost_usd)
    if result.usage and result.usage.tier != "standard":
        headers["x-resay-tier"] = result.usage.tier
    if result.warnings:
        headers["x-resay-warning"] = " ".join(result.warnings)[:1000]
    if error := result.error:
        if error.retry_after_s:
            headers["retry-after"] = str(math.ceil(error.retry_after_s))
        status, said = error_of(api, result)
        return HttpReply(status, _JSON | _FINAL | headers, said)
    if events is not None:
        return _stream_reply(api, headers, api.write_events(events, first=True) + api.end_of_stream)
    return HttpReply(200, _JSON | headers, verbatim or jsontext.encode(result.body))


def _stream_reply(
    api: Api, headers: dict[str, str], body: bytes | AsyncIterator[bytes]
) -> HttpReply:
    return HttpReply(200, {"content-type": api.stream_type} | _STREAM | headers, body)


def error_of(api: Api, result: Result) -> tuple[int, bytes]:
    """The status and the body for an error, which are the provider's own where it gave them."""
    error, theirs = result.error, result.body
    assert error is not None
    if (status := _status(error)) != error.http_status or theirs is None:
        passed_on = api.passed_on(theirs) if theirs else None
        theirs = passed_on or api.error_body(status, error.code, error.message)
    return status, jsontext.encode(theirs)


async def send(
    channel: Channel, api: Api, body: Json, submission: Submission, cleanup: AsyncExitStack
) -> Sent | HttpReply:
    """Send a request, or say why not. Keep `cleanup` open until the reply has been read."""
    try:
        if not channel.connected:
            await channel.wait_connected(_BROKER_GRACE_S)
        if problem := await channel.why_no_worker():
            code = (
                Code.NO_WORKER if channel.connected and not channel.problems() else Code.NO_BROKER
            )
            return error_reply(api, code, problem, retry=True)
        sending = channel.send(submission._replace(live=api.streams(body), no_wait=True))
        return Sent(api, body, await cleanup.enter_async_context(sending))
    except _NO_RESULT as error:
        return _no_result(api, error)


async def reply_to(sent: Sent) -> HttpReply:
    api, body, replies = sent
    first, streams = None, api.streams(body)
    try:
        if not streams or await replies.arrives_within(_LONGEST_WAIT_FOR_STATUS_S):
            first = await replies.next()
    except _NO_RESULT as error:
        return _no_result(api, error)
    if isinstance(first, Result):
        events = api.replay(body, first.body or {}) if streams and not first.error else None
        return result_reply(api, first, events=events)
    batches = ChunkReader(api, body, replies).batches(first, _KEEP_ALIVE_S)
    return _stream_reply(api, _headers_of(api, first) if first else {}, _events(api, batches))


def _no_result(api: Api, error: BrokerDown | ResultTimeout | Refused) -> HttpReply:
    if isinstance(error, Refused):
        return refusal_reply(api, error)
    if isinstance(error, BrokerDown):
        return error_reply(api, Code.NO_BROKER, str(error), retry=True)
    return error_reply(api, Code.TIMEOUT, str(error))


async def _events(api: Api, batches: AsyncIterator[list[Json]]) -> AsyncIterator[bytes]:
    first = True
    try:
        async for events in batches:
            if written := api.write_events(events, first=first) if events else api.keep_alive:
                yield written
            first = first and not events
    except RequestFailed as failed:
        error, theirs = failed.error, api.passed_on(failed.result.body or {})
        event = theirs or api.error_event(_status(error), error.code, error.message)
    except (StreamBroken, BrokerDown, ResultTimeout) as cause:
        code = next(code for kind, code in _BREAKS.items() if isinstance(cause, kind))
        event = api.error_event(code.http_status, code, str(cause))
    else:
        if api.end_of_stream:
            yield api.end_of_stream
        return
    yield api.write_error(event, first=first)


def _status(error: Error) -> int:
    if error.http_status and error.http_status >= 400:
        return error.http_status
    return Code.of(error.code).http_status


def _headers_of(api: Api, reply: Result | Chunk) -> dict[str, str]:
    headers = {}
    if reply.provider_request_id:
        headers[api.request_id_header] = reply.provider_request_id
    if by := reply.fallback:
        headers["x-resay-fallback"] = f"{by.provider} {quote(by.model[:200])}"
    if cache := reply.cache:
        headers |= {"x-resay-cache": cache.outcome, "x-resay-key": cache.key}
        if cache.age_s is not None:
            headers["age"] = str(int(cache.age_s))
        if cache.reason:
            headers["x-resay-reason"] = cache.reason
        if cache.sample is not None:
            headers["x-resay-sample"] = str(cache.sample)
        if cache.inputs is not None:
            headers["x-resay-inputs-hit"] = f"{cache.inputs_hit}/{cache.inputs}"
        if cache.ignored:
            headers["x-resay-ignored"] = json.dumps(cache.ignored)[:1000]
    return headers


def with_account_warning(
    reply: HttpReply, asked: Mapping[str, str], settings: Settings, log: Throttled
) -> HttpReply:
    """Tell a caller whose headers name an account that those are not sent on."""
    if (warning := dropped_account(asked, settings)) is None:
        return reply
    log.warning("header dropped", cause=warning)
    said = " ".join(filter(None, (reply.headers.get("x-resay-warning"), warning)))
    return reply._replace(headers=reply.headers | {"x-resay-warning": said})
