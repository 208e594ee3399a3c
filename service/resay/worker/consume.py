"""Feeds the engine from RabbitMQ: take a message, handle it, publish what follows, and ack."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

from resay.backends.broker.base import DEFAULT_PRIORITY, Broker, Consumer, Delivery
from resay.backends.broker.headers import (
    FAIL_FAST,
    GATEWAY,
    KEEP_ALIVE,
    KEYED,
    LEFT_BATCH,
    NO_WAIT,
    arrival,
    cheapest_of,
    job_of,
    published_at,
    sample_of,
    sender_of,
)
from resay.backends.broker.queues import FLEX, Queue, Queues
from resay.backends.broker.roster import Route
from resay.core.errors import Code, Refused
from resay.core.jsontext import as_text
from resay.core.memory import BytePool, ByteReservation, NoRoom
from resay.core.tasks import Tasks
from resay.core.telemetry.logs import Logger
from resay.engine import results, ways
from resay.engine.collected import Collected, Parked, Released
from resay.engine.engine import Engine
from resay.engine.events import Settled
from resay.engine.limits.admission import MoveToLane, Requeue
from resay.engine.lookup import Missed
from resay.engine.pending import Requester
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered
from resay.protocol.keys import read_handover
from resay.protocol.messages import inflate_to, inflated_size, is_gzipped, salvage_envelope
from resay.worker.outbox import Forward, Outbox
from resay.worker.poison import SUSPECT_FROM, IsolationGate, PoisonDetector

log = Logger(__name__)

# After this long a request that has not begun goes back to its queue. With a provider's
# deadline_s, that keeps every delivery inside RabbitMQ's consumer timeout of 30 minutes.
_LONGEST_HOLD_S = 600
_LONGEST_DELIVERY_S = 1740
_MOST_REQUEUES = 3

_Action = Answered | Forward | Requeue | Parked
# The bytes are the message, unzipped. The reservation is for the answer, until that is published.
_Handle = Callable[[Delivery, bytes, ByteReservation], Awaitable[_Action]]


class RequestHandler:
    """Handles the messages of all of a worker's request queues."""

    # The worker sets these.
    queue_for: Callable[[Route], Awaitable[Queue]]
    lane: Callable[[str, int], Awaitable[Queue]]

    def __init__(self, engine: Engine, broker: Broker, queues: Queues, outbox: Outbox) -> None:
        self._engine = engine
        self._settings = engine.settings
        self._now = engine.clock.now
        self._broker = broker
        self._queues = queues
        self._outbox = outbox
        self._poison = PoisonDetector(engine.store.claims)

    async def intake(self, delivery: Delivery, raw: bytes, memory: ByteReservation) -> _Action:
        """Answer a request from the cache, or forward it to its provider's queue."""
        engine, arrived_at = self._engine, self._now()
        plan = self._plan(delivery, raw)
        found = await engine.lookup(plan, arrived_at, memory, arrived_at + _LONGEST_HOLD_S)
        if not isinstance(found, Missed):
            return found
        plan, said = found.plan, delivery.headers
        if failed := engine.fail_fast(
            plan, arrived_at, no_wait=NO_WAIT in said, over_http=FAIL_FAST in said
        ):
            return failed
        lane = engine.lane_for(plan, _priority(delivery))
        route = Route(plan.provider, plan.team)
        queue = await (self.lane(plan.provider, lane) if lane else self.queue_for(route))
        return Forward(queue, arrived_at, plan.sample)

    def dispatch(
        self, provider: str, source: Queue, *, is_lane: bool, collected: Collected | None = None
    ) -> _Handle:
        """The handler for one of a provider's queues, which takes each miss to its end."""

        async def handle(delivery: Delivery, raw: bytes, memory: ByteReservation) -> _Action:
            plan, now = self._plan(delivery, raw, provider), self._now()

            def park(slot: int) -> Awaitable[None]:
                return self._outbox.forward(delivery, Forward(self._queues.slot(provider, slot)))

            requester = Requester(
                _priority(delivery),
                arrival(delivery, now),
                begin_by=now + _LONGEST_HOLD_S,
                finish_by=now + _LONGEST_DELIVERY_S,
                send_chunk=partial(self._outbox.chunk, delivery),
                hears_chunks=delivery.reply_to is not None,
                wants_keep_alives=KEEP_ALIVE in delivery.headers,
                no_wait=NO_WAIT in delivery.headers,
                blocks_queue=not is_lane,
                job=job_of(delivery),
                sent_at=published_at(delivery, arrival(delivery, now)),
                park=park,
                cheapest="standard" if collected else cheapest_of(delivery),
                left_batch=as_text(delivery.headers.get(LEFT_BATCH)),
                collected=collected,
                is_waiting=lambda: delivery.held,
            )
            match await self._engine.resolve(plan, requester, memory):
                case Released() as released:
                    queue = await self.queue_for(Route(provider, plan.team))
                    return Forward(queue, released=released)
                case MoveToLane(ways.FLEX_LANE):
                    return Forward(await self.queue_for(Route(provider, FLEX)))
                case MoveToLane(lane):
                    return Forward(await self.lane(provider, lane))
                case Requeue(to_back=True):
                    return Forward(source, self._now())
                case outcome:
                    return outcome

        return handle

    def orphaned(self, provider: str) -> _Handle:
        """The handler for the queues of a provider that no worker has any more.

        Routing them afresh could send a private prompt elsewhere, so that is left to an operator.
        """

        async def handle(delivery: Delivery, raw: bytes, memory: ByteReservation) -> _Action:
            why = f"Its provider, {provider}, was removed from the settings while it waited"
            raise Refused(Code.UNKNOWN_MODEL, why)

        return handle

    def _plan(self, delivery: Delivery, raw: bytes, provider: str | None = None) -> Plan:
        """Plan a request, or raise Refused.

        The sender is checked at dispatch too, since some publishers can reach those queues.
        """
        trusted = sender_of(delivery, self._broker.user) == GATEWAY
        handed = read_handover(delivery.headers.get(KEYED)) if trusted else None
        plan, keyed = make_keyed_plan(raw, self._settings, provider, sample_of(delivery), handed)
        if refusal := self.forbidden(delivery, plan.namespace):
            raise refusal
        return with_checksums(plan, keyed) if provider else plan

    def forbidden(self, delivery: Delivery, namespace: str) -> Refused | None:
        if (listed := self._settings.namespace(namespace).amqp_users) is None:
            return None
        if (sender := sender_of(delivery, self._broker.user)) in (*filter(None, listed), GATEWAY):
            return None
        if not sender:
            why = "Set the AMQP property user_id to one of its `amqp_users`"
            return Refused(Code.FORBIDDEN, f"The namespace {namespace!r} is not open to all. {why}")
        why = f"The user {sender!r} is not among the `amqp_users` of the namespace {namespace!r}"
        return Refused(Code.FORBIDDEN, why)

    # Each delivery, on any queue

    async def take(self, stage: "Stage", delivery: Delivery) -> None:
        try:
            with self._engine.tracer.span(stage.span_name, "CONSUMER", delivery.headers):
                if delivery.redeliveries >= SUSPECT_FROM:
                    return await self._take_alone(stage, delivery)
                while not stage.gate.open.is_set():
                    await stage.gate.open.wait()
                stage.gate.enter()
                try:
                    await self._process(stage, delivery)
                finally:
                    stage.gate.leave()
        except Exception:  # a task's edge: even the error result could not be published
            log.exception("cannot settle a message")
            await asyncio.sleep(1)
            delivery.requeue()

    async def _take_alone(self, stage: "Stage", delivery: Delivery) -> None:
        async with self._poison.alone(stage.gate, delivery.body) as refusal:
            if refusal:
                rejection = self._rejection(delivery, delivery.body, refusal)
                await self._settle(stage, delivery, delivery.body, rejection)
            else:
                await self._process(stage, delivery)

    async def _process(self, stage: "Stage", delivery: Delivery) -> None:
        raw = delivery.body
        with (
            ByteReservation(self._engine.pools.answers) as memory,
            ByteReservation(stage.pool, _LONGEST_HOLD_S) as for_raw,
        ):
            try:
                if is_gzipped(raw):
                    size = inflated_size(raw, self._settings.max_request_bytes)
                    await for_raw.cover(size)
                    raw = inflate_to(raw, size)
                action = await stage.handle(delivery, raw, memory)
            except NoRoom:
                action = Requeue()
            except Refused as refusal:
                action = self._rejection(delivery, raw, refusal)
            except Exception as error:
                action = self._rejection(delivery, raw, results.internal_error(error))
            await self._settle(stage, delivery, raw, action)

    def _rejection(self, delivery: Delivery, raw: bytes, refusal: Refused) -> Answered:
        """A sender who may not use the namespace is told only that, and leaves nothing in it."""
        salvaged = salvage_envelope(raw)
        forbidden = self.forbidden(delivery, salvaged[0].namespace) if salvaged else None
        answered = results.rejected(
            raw, forbidden or refusal, self._settings, self._now(), delivery.correlation_id or ""
        )
        if forbidden:
            answered.result.namespace = answered.salvaged_keep_s = None
        return answered

    async def _settle(
        self, stage: "Stage", delivery: Delivery, raw: bytes, action: _Action
    ) -> None:
        match action:
            case Answered(arrived_at=arrived_at):
                ready_at = self._now()
                await self._engine.before_reply(raw, action)
                published = await self._outbox.reply(delivery, action)
                self._engine.emit(
                    Settled.of(published, ready_at, published_at(delivery, arrived_at))
                )
            case Forward():
                await self._outbox.forward(delivery, action)
            case Parked():
                pass
            case Requeue():
                # A requeue keeps a message's place but raises its delivery count. Republishing
                # resets that count, or a long outage would flag healthy messages as poison, and a
                # policy's delivery limit would destroy them.
                if not (delivery.held and delivery.redeliveries >= _MOST_REQUEUES):
                    delivery.requeue()
                    return
                await self._outbox.forward(delivery, Forward(stage.consumer.queue))
            case other:
                assert_never(other)
        delivery.ack()

    def stage(self, queue: Queue, handle: _Handle, prefetch: int, pool: BytePool) -> "Stage":
        def receive(delivery: Delivery) -> None:
            # A task of our own, so that a paid call outlives the loss of the connection.
            stage.tasks.start(self.take(stage, delivery))

        consumer = self._broker.consume(queue, receive, prefetch, pool)
        stage = Stage(consumer, handle, pool, f"process {queue.name}")
        return stage


@dataclass
class Stage:
    """One queue that is consumed, with the tasks that handle its messages."""

    consumer: Consumer
    handle: _Handle
    pool: BytePool  # which counts its messages
    span_name: str
    tasks: Tasks = field(default_factory=Tasks)
    gate: IsolationGate = field(default_factory=IsolationGate)


def _priority(delivery: Delivery) -> int:
    return DEFAULT_PRIORITY if delivery.priority is None else delivery.priority
