"""Consumes one queue: take a message, have it handled, publish what follows, and then ack."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import assert_never

from resay.backends.broker.base import Consumer, Delivery
from resay.backends.broker.headers import published_at
from resay.core.clock import Clock
from resay.core.errors import Code, Refused
from resay.core.memory import Budget, Hold, NoRoom
from resay.core.tasks import Interrupted, Tasks
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.events import Listener, Settled
from resay.engine.lookup import Samples
from resay.engine.results import Answered
from resay.protocol.messages import is_gzipped
from resay.worker.outbox import Forward, Outbox
from resay.worker.poison import SUSPECT_FROM, IsolationGate, PoisonDetector
from resay.worker.reading import Reader

log = Logger(__name__)

# After this long a request that has not begun goes back to its queue. With a provider's
# deadline_s, that keeps every delivery inside RabbitMQ's consumer timeout of 30 minutes.
LONGEST_HOLD_S = 600
LONGEST_DELIVERY_S = 1740


# The hold is for the answer, and lasts until that is published. Interrupted asks for a requeue.
# The bytes are the message, unzipped.
Handle = Callable[[Delivery, bytes, Hold], Awaitable[Answered | Forward]]


class Stage:
    def __init__(
        self,
        consume: Callable[[Callable[[Delivery], None]], Consumer],
        handle: Handle,
        *,
        reader: Reader,
        outbox: Outbox,
        poison: PoisonDetector,
        samples: Samples,
        messages: Budget,
        answers: Budget,
        emit: Listener,
        tracer: Tracer,
        clock: Clock,
    ) -> None:
        self.consumer = consume(self._receive)
        self.tasks = Tasks()
        self._handle = handle
        self._reader = reader
        self._messages = messages
        self._outbox = outbox
        self._poison = poison
        self._samples = samples
        self._answers = answers
        self._emit = emit
        self._tracer = tracer
        self._now = clock.now
        self._gate = IsolationGate()
        self._span_name = f"process {self.consumer.queue.name}"

    def _receive(self, delivery: Delivery) -> None:
        # A task of our own, so that a paid call outlives the loss of the connection.
        self.tasks.start(self._take(delivery))

    async def _take(self, delivery: Delivery) -> None:
        try:
            with self._tracer.span(self._span_name, "CONSUMER", delivery.headers):
                if delivery.redeliveries >= SUSPECT_FROM:
                    return await self._take_alone(delivery)
                while not self._gate.open.is_set():
                    await self._gate.open.wait()
                self._gate.enter()
                try:
                    await self._process(delivery)
                finally:
                    self._gate.leave()
        except Exception:  # a task's edge: even the error result could not be published
            log.exception("cannot settle a message")
            await asyncio.sleep(1)
            delivery.requeue()

    async def _take_alone(self, delivery: Delivery) -> None:
        async with self._poison.alone(self._gate, delivery.body) as refusal:
            if refusal:
                rejection = self._reader.rejection(delivery, delivery.body, refusal, self._now())
                await self._settle(delivery, delivery.body, rejection)
            else:
                await self._process(delivery)

    async def _process(self, delivery: Delivery) -> None:
        raw = delivery.body
        with Hold(self._answers) as hold, Hold(self._messages, LONGEST_HOLD_S) as for_raw:
            try:
                if is_gzipped(raw):
                    raw = await self._reader.unzipped(delivery, for_raw)
                action = await self._handle(delivery, raw, hold)
            except (Interrupted, NoRoom):
                return await self._requeue(delivery)
            except Refused as refusal:
                action = self._reader.rejection(delivery, raw, refusal, self._now())
            except Exception as error:  # a bug must cost one request, and not loop
                log.exception("internal error")
                why = f"resay failed on this request ({type(error).__name__}); see the worker's log"
                action = self._reader.rejection(
                    delivery, raw, Refused(Code.INTERNAL, why), self._now()
                )
            return await self._settle(delivery, raw, action)

    async def _settle(self, delivery: Delivery, raw: bytes, action: Answered | Forward) -> None:
        match action:
            case Answered():
                ready_at = self._now()
                # Before its caller knows of the failure, and can ask again.
                if action.result.error and action.plan and action.plan.sample is not None:
                    await self._samples.free_for(raw)
                published, since = await self._outbox.reply(delivery, action), action.arrived_at
                self._emit(Settled.of(published, ready_at, published_at(delivery, since)))
            case Forward():
                await self._outbox.forward(delivery, action)
            case other:
                assert_never(other)
        delivery.ack()

    async def _requeue(self, delivery: Delivery) -> None:
        # A requeue keeps a message's place but raises its delivery count. Republish to reset
        # that count, or a long outage would flag healthy messages as poison.
        if delivery.held and delivery.redeliveries >= SUSPECT_FROM // 2:
            await self._outbox.forward(delivery, Forward(self.consumer.queue))
            delivery.ack()
        else:
            delivery.requeue()
