"""From a delivery to its plan: unzip it, and refuse it if its sender may not use its namespace."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, assert_never

from resay.backends.broker.base import DEFAULT_PRIORITY, Broker, Consumer, Delivery
from resay.backends.broker.headers import (
    FAIL_FAST,
    GATEWAY,
    KEEP_ALIVE,
    KEYED,
    NO_WAIT,
    PLAN,
    arrival,
    job_of,
    published_at,
    sample_of,
    sender_of,
)
from resay.backends.broker.queues import Queue, Queues
from resay.core.clock import Clock
from resay.core.errors import Code, Refused
from resay.core.memory import BytePool, ByteReservation, NoRoom
from resay.core.settings import Settings
from resay.core.tasks import Interrupted, Tasks
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine import results
from resay.engine.cancels import Cancellation, Cancellations, Cancelled
from resay.engine.events import EventListener, Settled
from resay.engine.limits.admission import SetAside, Throttle, Unavailable
from resay.engine.limits.quota import OverCap
from resay.engine.lookup import OutagePolicy, Samples
from resay.engine.miss import Chain
from resay.engine.plan import Plan, make_keyed_plan, with_checksums
from resay.engine.results import Answered
from resay.protocol import messages
from resay.protocol.keys import read_handover
from resay.protocol.messages import Chunk, is_gzipped, salvage_envelope, salvage_id
from resay.worker.outbox import Forward, Outbox
from resay.worker.poison import SUSPECT_FROM, IsolationGate, PoisonDetector

log = Logger(__name__)

# After this long a request that has not begun goes back to its queue. With a provider's
# deadline_s, that keeps every delivery inside RabbitMQ's consumer timeout of 30 minutes.
LONGEST_HOLD_S = 600
LONGEST_DELIVERY_S = 1740


# The hold is for the answer, and lasts until that is published. Interrupted asks for a requeue.
# The bytes are the message, unzipped.
Handle = Callable[[Delivery, bytes, ByteReservation], Awaitable[Answered | Forward]]


_EXTRA_PREFETCH = 256
_MAX_EXTRAS = 16


PREFETCH = 256


class Reader:
    def __init__(self, settings: Settings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker

    async def unzipped(self, delivery: Delivery, memory: ByteReservation) -> bytes:
        """Raises Refused or NoRoom."""
        size = messages.inflated_size(delivery.body, self._settings.max_request_bytes)
        await memory.cover(size)
        return messages.inflate_to(delivery.body, size)

    def plan(self, delivery: Delivery, raw: bytes, provider: str | None = None) -> Plan:
        """Raises Refused. Dispatch asks too, since some publishers can reach its queues."""
        made: object = delivery.headers.get(PLAN)
        if isinstance(made, Plan):
            return made
        trusted = sender_of(delivery, self._broker.user) == GATEWAY
        handed = read_handover(delivery.headers.get(KEYED)) if trusted else None
        plan, keyed = make_keyed_plan(raw, self._settings, provider, sample_of(delivery), handed)
        if refusal := self.forbidden(delivery, plan.namespace):
            raise refusal
        return with_checksums(plan, keyed) if provider else plan

    def forbidden(self, delivery: Delivery, namespace: str) -> Refused | None:
        listed = self._settings.namespace(namespace).amqp_users
        if listed is None or not self._broker.durable:
            return None
        if (sender := sender_of(delivery, self._broker.user)) in (*filter(None, listed), GATEWAY):
            return None
        if not sender:
            why = "Set the AMQP property user_id to one of its `amqp_users`"
            return Refused(Code.FORBIDDEN, f"The namespace {namespace!r} is not open to all. {why}")
        why = f"The user {sender!r} is not among the `amqp_users` of the namespace {namespace!r}"
        return Refused(Code.FORBIDDEN, why)

    def rejection(self, delivery: Delivery, raw: bytes, refusal: Refused, now: float) -> Answered:
        """A sender who may not use the namespace is told only that, and leaves nothing in it."""
        request_id = salvage_id(raw) or delivery.correlation_id or ""
        envelope, metadata = salvage_envelope(raw) or (None, None)
        forbidden = envelope and self.forbidden(delivery, envelope.namespace)
        printable = request_id.encode(errors="replace").decode()
        answered = results.unplannable(printable, forbidden or refusal, now)
        answered.result.metadata = metadata
        if envelope and envelope.keep_result_s and request_id and not forbidden:
            answered.result.namespace = envelope.namespace
            answered.salvaged_keep_s = envelope.keep_result_s
        return answered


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
        messages: BytePool,
        answers: BytePool,
        emit: EventListener,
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
        with (
            ByteReservation(self._answers) as memory,
            ByteReservation(self._messages, LONGEST_HOLD_S) as for_raw,
        ):
            try:
                if is_gzipped(raw):
                    raw = await self._reader.unzipped(delivery, for_raw)
                action = await self._handle(delivery, raw, memory)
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


class MissParts(NamedTuple):
    """What all providers' misses use."""

    queues: Queues
    reader: Reader
    chain: Chain
    outages: OutagePolicy
    cancellations: Cancellations
    outbox: Outbox


class Misses:
    """One provider's."""

    def __init__(self, provider: str, throttle: Throttle, parts: MissParts, clock: Clock) -> None:
        self._provider = provider
        self._throttle = throttle
        self._queues, self._reader, self._chain = parts[:3]
        self._outages, self._cancellations, self._outbox = parts[3:]
        self._own = {team: parts.queues.dispatch(provider, team) for team in parts.queues.teams}
        self._now = clock.now

    def route(self, plan: Plan, delivery: Delivery, arrived_at: float) -> Answered | Forward:
        """Where intake is to put a miss. Nobody takes a stopped provider's queue."""
        cause = self._throttle.health.cause
        if cause and NO_WAIT in delivery.headers and self._throttle.stopped:
            return results.failed_fast(plan, cause.error, cause.body, arrived_at)
        queue = self._lane_for(plan, delivery) or self._own[plan.team]
        return Forward(queue, arrived_at, plan.sample)

    async def handle(
        self, source: Queue, delivery: Delivery, raw: bytes, memory: ByteReservation
    ) -> Answered | Forward:
        plan, now = self._reader.plan(delivery, raw, self._provider), self._now()
        blocks_queue = source in self._own.values()
        if blocks_queue and (lane := self._lane_for(plan, delivery)):
            return Forward(lane)
        if plan.needs_sample:  # the store was away at intake
            plan = await self._outages.numbered(plan, now + LONGEST_HOLD_S)
        try:
            async with self._cancellations.watch(plan, job_of(delivery)) as cancellation:
                requester = _QueuedRequester(
                    delivery, self._outbox, cancellation, now, blocks_queue
                )
                answered = await self._chain.answer(plan, requester, memory)
            answered.begun_at = cancellation.begun_at
            return answered
        except (Cancelled, OverCap) as refusal:
            return results.refused(plan, refusal, arrival(delivery, now))
        except SetAside as aside:
            return Forward(self._queues.lane(self._provider, aside.lane))
        except Unavailable as out:
            if out.cause and NO_WAIT in delivery.headers:
                return results.failed_fast(
                    plan, out.cause.error, out.cause.body, arrival(delivery, now)
                )
            # As if it were new, so that the next trial is another's. This one may be at fault.
            return Forward(source, self._now())

    def _lane_for(self, plan: Plan, delivery: Delivery) -> Queue | None:
        lane = self._throttle.lane_for(plan.limited_as, plan.team, _priority(delivery))
        return self._queues.lane(self._provider, lane) if lane else None


def _priority(delivery: Delivery) -> int:
    return DEFAULT_PRIORITY if delivery.priority is None else delivery.priority


class _QueuedRequester:
    def __init__(
        self,
        delivery: Delivery,
        outbox: Outbox,
        cancellation: Cancellation,
        now: float,
        blocks_queue: bool,
    ) -> None:
        self.cancellation = cancellation
        self.job = job_of(delivery)
        self.priority = _priority(delivery)
        self.no_wait = NO_WAIT in delivery.headers
        self.blocks_queue = blocks_queue
        self.arrived_at = arrival(delivery, now)
        self.begin_by = now + LONGEST_HOLD_S
        self.finish_by = now + LONGEST_DELIVERY_S
        self.hears_chunks = delivery.reply_to is not None
        self.wants_keep_alives = KEEP_ALIVE in delivery.headers
        self.credentials = outbox.credentials_of(delivery)
        self._delivery = delivery
        self._outbox = outbox

    @property
    def waiting(self) -> bool:
        return self._delivery.held

    async def send_chunk(self, chunk: Chunk) -> bool:
        return await self._outbox.chunk(self._delivery, chunk)


def prefetches(concurrency: int, twins_waiting: int) -> list[int]:
    """Enough to fill each slot as it frees. More would hoard what other workers could do.

    A twin that waits for another's call uses no slot, so more messages are taken in its place.
    """
    extras = math.ceil((twins_waiting - concurrency) / _EXTRA_PREFETCH)
    return [2 * concurrency, *[_EXTRA_PREFETCH] * min(extras, _MAX_EXTRAS)]


class Intake:
    def __init__(
        self, reader: Reader, misses: Mapping[str, Misses], outages: OutagePolicy, clock: Clock
    ) -> None:
        self._reader = reader
        self._misses = misses
        self._outages = outages
        self._now = clock.now

    async def handle(
        self, delivery: Delivery, raw: bytes, memory: ByteReservation
    ) -> Answered | Forward:
        arrived_at = self._now()
        plan = self._reader.plan(delivery, raw)
        give_up_at = arrived_at + LONGEST_HOLD_S
        if plan.needs_sample:
            plan = await self._outages.numbered(plan, give_up_at)
        if answered := await self._outages.try_cache(plan, memory, arrived_at, give_up_at):
            return answered
        missing = self._outages.missing_right
        if missing and FAIL_FAST in delivery.headers and not plan.bypass:
            return results.refused(plan, Refused(Code.CACHE_DOWN, missing), arrived_at)
        return self._misses[plan.provider].route(plan, delivery, arrived_at)
