"""What intake and dispatch share: take a message, decide, publish what follows, and then ack."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from resay.answering.answerer import Answerer
from resay.answering.events import Answered
from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.consumer import Consumer
from resay.broker.rabbitmq.delivery import Delivery
from resay.broker.rabbitmq.queues import Queue, Queues
from resay.broker.rabbitmq.window import Window
from resay.errors import Refused
from resay.memory import Hold
from resay.messages import salvage_id
from resay.tasks import Tasks
from resay.telemetry.logs import get_logger
from resay.worker.outbox import Outbox
from resay.worker.poison import SUSPECT_FROM, IsolationGate, PoisonDetector
from resay.worker.waiting import Interruptible, Requeue

log = get_logger(__name__)


class Shared(NamedTuple):
    """What all stages of one worker use."""

    answerer: Answerer
    link: AmqpConnection
    queues: Queues
    outbox: Outbox
    poison: PoisonDetector
    until_drain: Interruptible  # closed when the worker begins to drain


class Reply(NamedTuple):
    answered: Answered
    streamed: bool = False  # whether its events have been relayed already


class Forward(NamedTuple):
    provider: str
    arrived_at: float


# The hold is for the answer, and lasts until that is published.
Decide = Callable[[Delivery, Hold], Awaitable[Reply | Forward]]


class Stage:
    def __init__(self, shared: Shared, queue: Queue, window: Window, decide: Decide) -> None:
        self.consumer = Consumer(shared.link, queue, window, self._receive)
        self.tasks = Tasks()
        self._shared = shared
        self._decide = decide
        self._gate = IsolationGate()
        self._span_name = f"process {queue.name}"

    def _receive(self, delivery: Delivery) -> None:
        # A task of our own: aiormq cancels its callbacks with their channel, paid call and all.
        self.tasks.start(self._take(delivery))

    async def _take(self, delivery: Delivery) -> None:
        try:
            with self._shared.answerer.tracer.span(self._span_name, "CONSUMER", delivery.headers):
                if delivery.redeliveries >= SUSPECT_FROM:
                    return await self._take_alone(delivery)
                while not self._gate.open.is_set():
                    await self._gate.open.wait()
                self._gate.enter()
                try:
                    await self._handle(delivery)
                finally:
                    self._gate.leave()
        except Exception:  # a task's edge: even the error result could not be published
            log.exception("cannot settle a message")
            await asyncio.sleep(1)
            delivery.requeue()

    async def _take_alone(self, delivery: Delivery) -> None:
        async with self._shared.poison.alone(self._gate, delivery.body) as refusal:
            if refusal:
                await self._settle(delivery, self._rejection(delivery, refusal))
            else:
                await self._handle(delivery)

    async def _handle(self, delivery: Delivery) -> None:
        with Hold(self._shared.answerer.budgets.answers) as hold:
            try:
                action = await self._decide(delivery, hold)
            except Requeue:
                return await self._requeue(delivery)
            except Refused as refusal:
                action = self._rejection(delivery, refusal)
            except Exception as error:  # a bug must cost one request, and not loop
                log.exception("internal error")
                why = f"resay failed on this request ({type(error).__name__}); see the worker's log"
                action = self._rejection(delivery, Refused("internal", why))
            return await self._settle(delivery, action)

    async def _settle(self, delivery: Delivery, action: Reply | Forward) -> None:
        shared = self._shared
        match action:
            case Reply(answered, streamed):
                await self._reply(delivery, answered, streamed=streamed)
            case Forward(provider, arrived_at):
                queue, trace = shared.queues.dispatch(provider), shared.answerer.tracer.headers()
                await shared.outbox.forward(delivery, queue, arrived_at, trace)
            case other:
                assert_never(other)
        delivery.ack()

    async def _reply(self, delivery: Delivery, answered: Answered, *, streamed: bool) -> None:
        outbox, plan, result = self._shared.outbox, answered.plan, answered.result
        if plan and plan.streams and not streamed and not result.error:
            await outbox.replay(delivery, plan, result)
        if (published := await outbox.reply(delivery, plan, result)) is not result:
            answered = replace(answered, result=published)
        self._shared.answerer.recorder.record(answered)

    async def _requeue(self, delivery: Delivery) -> None:
        # A requeue keeps the message's place but raises its delivery count. In a long outage
        # that would make suspects of them all, so one that is half way there is published anew.
        if delivery.held and delivery.redeliveries >= SUSPECT_FROM // 2:
            await self._shared.outbox.forward(delivery, self.consumer.queue, None, {})
            delivery.ack()
        else:
            delivery.requeue()

    def _rejection(self, delivery: Delivery, refusal: Refused) -> Reply:
        request_id = salvage_id(delivery.body) or delivery.correlation_id or ""
        printable = request_id.encode(errors="replace").decode()
        return Reply(self._shared.answerer.unplannable(printable, refusal))
