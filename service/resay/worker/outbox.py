"""Everything that a worker publishes. Each method returns once the broker has confirmed."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from resay.backends.broker.base import (
    Broker,
    Delivery,
    NotAllowed,
    NotTaken,
    Outgoing,
    TooLarge,
    as_it_came,
)
from resay.backends.broker.headers import (
    ARRIVED_AT,
    CHEAPEST,
    JOB,
    KEEP_ALIVE,
    LEFT_BATCH,
    MODEL,
    NO_REPLY,
    NO_REPLY_QUEUE,
    NO_WAIT,
    ON_BEHALF_OF,
    SAMPLE,
    SENT_AT,
    USERS,
    LetterKind,
    dead_letter,
    job_of,
    published_at,
    sender_of,
    stamp,
)
from resay.backends.broker.queues import Queue, Queues
from resay.core import jsontext
from resay.core.errors import BrokerDown, Code, Refused
from resay.core.jsontext import Json
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import CONTEXT_HEADERS
from resay.engine.collected import Released
from resay.engine.engine import Engine
from resay.engine.plan import Plan
from resay.engine.results import Answered, save_result
from resay.protocol.messages import Chunk, Error, PublishedToolCall, Result

log = Logger(__name__)

_PASSED_ON = (SENT_AT, ARRIVED_AT, KEEP_ALIVE, NO_WAIT, NO_REPLY, SAMPLE, JOB, LEFT_BATCH, CHEAPEST)
_CHUNK_TIMEOUT_S = 10
_LONGEST_HEADER = 512


class Forward(NamedTuple):
    """A message is to go on to this queue."""

    queue: Queue
    arrived_at: float | None = None  # None keeps what the message has, here and for the sample
    sample: int | None = None
    released: Released | None = None


class Outbox:
    """Publishes results, chunks, forwarded requests, tool calls and dead letters."""

    def __init__(self, engine: Engine, broker: Broker, queues: Queues) -> None:
        self._results = engine.kept_results
        self._tracer = engine.tracer
        self._now = engine.clock.now
        self._broker = broker
        self._queues = queues
        codes = [Code.PROVIDER_REJECTED, *(code for code in Code if code.dead_letter)]
        self._dead_letters = {
            reason: engine.metrics.dead_letters.labels(reason)
            for reason in (NO_REPLY_QUEUE, *(code.value for code in codes))
        }

    async def forward(self, delivery: Delivery, to: Forward) -> None:
        headers: dict[str, Any] = _texts(delivery, _PASSED_ON)
        if to.arrived_at is not None:
            headers[SENT_AT] = stamp(published_at(delivery, to.arrived_at))
            headers[ARRIVED_AT] = stamp(to.arrived_at)
        if to.sample is not None:
            headers[SAMPLE] = str(to.sample)
        if to.released:
            headers |= {LEFT_BATCH: to.released.batch, CHEAPEST: to.released.cheapest}
        await self._broker.put(to.queue, self._passed_on(delivery, headers))

    async def reply(self, delivery: Delivery, answered: Answered) -> Answered:
        """Publish a result, with the events, tool calls or dead letter that go with it.

        Gives what was published, which is an error if this result is too large.
        """
        plan, result = answered.plan, answered.result
        if chunk := answered.unsent_stream():
            await self.chunk(delivery, chunk)
        if plan and plan.publish_tool_calls:
            await self._publish_tool_calls(plan, result, self._trace(delivery))
        if (
            answered.keep_s
            and await save_result(answered, self._results)
            and NO_REPLY in delivery.headers
        ):
            await self._bury_if_dead(delivery, answered)
            return answered
        try:
            await self._publish_result(delivery, answered)
        except TooLarge as cause:
            answered = _too_large(answered, cause)
            # If not even that error fits, its dead letter is all that can be left.
            with suppress(TooLarge):
                await self._publish_result(delivery, answered)
        return answered

    async def _publish_result(self, delivery: Delivery, answered: Answered) -> None:
        dead = await self._bury_if_dead(delivery, answered)
        correlation_id = delivery.correlation_id or answered.result.id or None
        message = Outgoing(answered.encoded(), correlation_id, headers=self._trace(delivery))
        try:
            if delivery.reply_to:
                await self._broker.send(delivery.reply_to, message)
            elif correlation_id:
                await self._broker.put(self._queues.results, message)
        except NotTaken as cause:
            if not (dead or _is_left_running(delivery, answered)):
                model = answered.plan.model[:_LONGEST_HEADER] if answered.plan else ""
                about = (message.headers or {}) | {MODEL: model, USERS: " ".join(answered.users)}
                addressed = message._replace(reply_to=delivery.reply_to, headers=about)
                await self._bury(addressed, "result", NO_REPLY_QUEUE, str(cause))

    async def _bury_if_dead(self, delivery: Delivery, answered: Answered) -> bool:
        if (error := answered.result.error) and answered.dead_letter:
            await self.bury(delivery, "request", error.code, error.message)
        return answered.dead_letter

    async def bury(self, delivery: Delivery, kind: LetterKind, reason: str, detail: str) -> None:
        await self._bury(
            self._passed_on(delivery, _texts(delivery, [SAMPLE])), kind, reason, detail
        )

    def _passed_on(self, delivery: Delivery, more: dict[str, Any]) -> Outgoing:
        """Copy a message to publish it again, with its sender and trace but no broker headers."""
        sender = {ON_BEHALF_OF: sender_of(delivery, self._broker.user)}
        return as_it_came(delivery)._replace(
            headers=sender | self._trace(delivery) | more, signed=True
        )

    def _trace(self, delivery: Delivery) -> dict[str, str]:
        return _texts(delivery, CONTEXT_HEADERS) | self._tracer.headers()

    async def chunk(self, delivery: Delivery, chunk: Chunk) -> bool:
        """Try once to publish a chunk. A paid call must not wait for the broker."""
        if not delivery.reply_to:
            return False
        message = Outgoing(jsontext.encode(chunk), delivery.correlation_id or chunk.id)
        try:
            async with asyncio.timeout(_CHUNK_TIMEOUT_S):
                await self._broker.send(delivery.reply_to, message, wait=False)
        except (BrokerDown, NotTaken, TooLarge, TimeoutError):
            return False
        return True

    async def _publish_tool_calls(self, plan: Plan, result: Result, trace: dict[str, str]) -> None:
        topic, origin = self._queues.tool_calls, (plan.namespace, plan.id, plan.run)
        for call_id, call in result.tool_calls.items():
            body = PublishedToolCall(call_id, call.name, call.arguments, call.index, *origin)
            body.metadata = plan.metadata
            if max(len(call_id), len(call.name.encode())) > 255:
                why = "its id or name is over the 255 bytes that AMQP allows"
                result.warnings.append(f"The tool call {call_id} was not published: {why}")
                continue
            message = Outgoing(
                jsontext.encode(body), call_id, headers={"resay-namespace": plan.namespace} | trace
            )
            try:
                await self._broker.announce(topic, call.name, message)
            except NotAllowed as refusal:
                result.warnings.append(f"The tool call {call_id} was not published: {refusal}")
            except (NotTaken, TooLarge):
                why = f"bind one to the exchange {topic.name} for {call.name!r}"
                result.warnings.append(f"No queue took the tool call {call_id}: {why}")

    async def _bury(self, message: Outgoing, kind: LetterKind, reason: str, detail: str) -> None:
        await self._broker.put(
            self._queues.dead, dead_letter(message, kind, reason, detail, self._now())
        )
        self._dead_letters[reason].inc()
        log.warning("dead letter", kind=kind, reason=reason)


def _is_left_running(delivery: Delivery, answered: Answered) -> bool:
    """Whether this request's job may stop and ask again later, so that it needs no dead letter."""
    with suppress(Refused):
        job = job_of(delivery)
        return bool(job and job.id and answered.plan and answered.plan.within_s)
    return False


def _texts(delivery: Delivery, names: Iterable[str]) -> dict[str, str]:
    return {
        name: value
        for name in names
        if type(value := delivery.headers.get(name)) is str and len(value) <= _LONGEST_HEADER
    }


def _too_large(answered: Answered, cause: TooLarge) -> Answered:
    error = Error.of(Code.RESULT_TOO_LARGE, f"The result cannot be published: {cause}")
    emptied: Json = {"body": None, "usage": None, "tool_calls": {}}
    result = replace(answered.result, status="error", error=error, **emptied)
    return replace(answered, result=result, verbatim=None)
