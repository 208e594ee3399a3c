"""Everything that a worker publishes. Each method returns once the broker has confirmed."""

import asyncio
import secrets
from typing import Any

from msgspec.structs import replace

from resay import jsontext
from resay.answering.plan import Plan
from resay.broker.rabbitmq.dead import NO_REPLY_QUEUE, Kind, dead_letter
from resay.broker.rabbitmq.delivery import Delivery
from resay.broker.rabbitmq.faults import NotAllowed
from resay.broker.rabbitmq.publisher import NotTaken, Publisher, TooLarge
from resay.broker.rabbitmq.queues import Queue, Queues
from resay.broker.rabbitmq.wire import Outgoing
from resay.errors import CODES, BrokerDown
from resay.messages import Chunk, Error, PublishedToolCall, Result
from resay.telemetry.logs import get_logger
from resay.telemetry.metrics import Metrics
from resay.telemetry.traces import CONTEXT_HEADERS

log = get_logger(__name__)

ARRIVED_AT = "resay-arrived-at"  # microseconds, as a string: AMQP floats are too coarse
_CHUNK_TIMEOUT_S = 10
_LONGEST_TRACE_HEADER = 512


class Outbox:
    def __init__(self, publisher: Publisher, queues: Queues, metrics: Metrics) -> None:
        self._publisher = publisher
        self._queues = queues
        self._dead_letters = {
            reason: metrics.dead_letters.labels(reason)
            for reason in (NO_REPLY_QUEUE, *(code for code in CODES if CODES[code].dead_letter))
        }

    async def forward(
        self, delivery: Delivery, queue: Queue, arrived_at: float | None, trace: dict[str, str]
    ) -> None:
        """Put a request on a queue as it came, but without the broker's own headers."""
        headers: dict[str, Any] = {
            name: value
            for name in (*CONTEXT_HEADERS, ARRIVED_AT)
            if type(value := delivery.headers.get(name)) is str
            and len(value) <= _LONGEST_TRACE_HEADER
        }
        if arrived_at is not None:
            headers[ARRIVED_AT] = str(int(arrived_at * 1e6))
        await self._publisher.put(queue, delivery.as_it_came()._replace(headers=headers | trace))

    async def reply(self, delivery: Delivery, plan: Plan | None, result: Result) -> Result:
        """Publish a result, with the tool calls or the dead letter that go with it.

        Gives the result that was published: an error, if this one is too large.
        """
        if plan and plan.request.publish_tool_calls:
            await self._publish_tool_calls(plan, result)
        error = result.error
        dead = error is not None and CODES[error.code].dead_letter
        if error and dead:
            await self._bury(delivery.as_it_came(), "request", error.code, error.message)
        correlation_id = delivery.correlation_id or result.id or None
        message = Outgoing(jsontext.encode(result), correlation_id)
        try:
            if delivery.reply_to:
                await self._publisher.send(delivery.reply_to, message)
            elif correlation_id:
                await self._publisher.put(self._queues.results, message)
        except NotTaken as cause:
            if not dead:
                addressed = message._replace(reply_to=delivery.reply_to)
                await self._bury(addressed, "result", NO_REPLY_QUEUE, str(cause))
        except TooLarge as cause:
            error = Error.of("result_too_large", f"The result cannot be published: {cause}")
            instead = replace(result, status="error", error=error, body=None, usage=None)
            instead.tool_calls = {}
            # If not even that error fits, its dead letter is all that can be left.
            if result.error is None or result.error.code != error.code:
                return await self.reply(delivery, None, instead)
        return result

    async def chunk(self, delivery: Delivery, chunk: Chunk) -> bool:
        """Try once to publish a chunk. A paid call must not wait for the broker."""
        if not delivery.reply_to:
            return False
        message = Outgoing(jsontext.encode(chunk), delivery.correlation_id or chunk.id)
        try:
            async with asyncio.timeout(_CHUNK_TIMEOUT_S):
                await self._publisher.send_once(delivery.reply_to, message)
        except (BrokerDown, NotTaken, TooLarge, TimeoutError):
            return False
        return True

    async def replay(self, delivery: Delivery, plan: Plan, result: Result) -> None:
        """Stream an answer that is already whole."""
        events = plan.api.replay(plan.request.body, result.body)
        # Not the answer's id: these events are cut otherwise than a first, live stream of it.
        stream = secrets.token_hex(12)
        chunk = Chunk(
            id=result.id, answer=stream, seq=0, events=events, last=True, cache=result.cache
        )
        await self.chunk(delivery, chunk)

    async def _publish_tool_calls(self, plan: Plan, result: Result) -> None:
        request, exchange = plan.request, self._queues.tool_calls_exchange
        for call_id, call in result.tool_calls.items():
            origin = (request.namespace, request.id, request.run)
            body = PublishedToolCall(call_id, call.name, call.arguments, call.index, *origin)
            if max(len(call_id), len(call.name.encode())) > 255:
                why = "its id or name is over the 255 bytes that AMQP allows"
                result.warnings.append(f"The tool call {call_id} was not published: {why}")
                continue
            message = Outgoing(
                jsontext.encode(body), call_id, headers={"resay-namespace": request.namespace}
            )
            try:
                await self._publisher.send(call.name, message, exchange)
            except NotAllowed as refusal:
                result.warnings.append(f"The tool call {call_id} was not published: {refusal}")
            except (NotTaken, TooLarge):
                why = f"bind one to the exchange {exchange} for {call.name!r}"
                result.warnings.append(f"No queue took the tool call {call_id}: {why}")

    async def _bury(self, message: Outgoing, kind: Kind, reason: str, detail: str) -> None:
        await self._publisher.put(self._queues.dead, dead_letter(message, kind, reason, detail))
        self._dead_letters[reason].inc()
        log.warning("dead letter", kind=kind, reason=reason)


def arrival(delivery: Delivery, now: float) -> float:
    """When intake saw a forwarded request."""
    stamp = jsontext.as_text(delivery.headers.get(ARRIVED_AT))
    return int(stamp) / 1e6 if stamp.isdecimal() and len(stamp) < 20 else now
