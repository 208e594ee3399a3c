"""Hands the deliveries of a provider's queues to dispatch, and says how many of them to take."""

import math
from typing import NamedTuple

from resay.backends.broker.base import DEFAULT_PRIORITY, Delivery
from resay.backends.broker.headers import KEEP_ALIVE, NO_WAIT, arrival, job_of
from resay.backends.broker.queues import Queue, Queues
from resay.core.clock import Clock
from resay.core.memory import Hold
from resay.engine import results
from resay.engine.cancels import Cancellation, Cancellations, Cancelled
from resay.engine.limits.admission import SetAside, Throttle, Unavailable
from resay.engine.limits.quota import OverCap
from resay.engine.lookup import OutagePolicy
from resay.engine.miss import Chain
from resay.engine.plan import Plan
from resay.engine.results import Answered
from resay.protocol.messages import Chunk
from resay.worker.outbox import Forward, Outbox
from resay.worker.reading import Reader
from resay.worker.stage import LONGEST_DELIVERY_S, LONGEST_HOLD_S

_EXTRA_PREFETCH = 256
_MAX_EXTRAS = 16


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
        cause = self._throttle.outlook.cause
        if cause and NO_WAIT in delivery.headers and self._throttle.stopped:
            return results.turned_away(plan, cause.error, cause.body, arrived_at)
        queue = self._lane_for(plan, delivery) or self._own[plan.team]
        return Forward(queue, arrived_at, plan.sample)

    async def handle(
        self, source: Queue, delivery: Delivery, raw: bytes, hold: Hold
    ) -> Answered | Forward:
        plan, now = self._reader.plan(delivery, raw, self._provider), self._now()
        in_the_way = source in self._own.values()
        if in_the_way and (lane := self._lane_for(plan, delivery)):
            return Forward(lane)
        if plan.needs_sample:  # the store was away at intake
            plan = await self._outages.numbered(plan, now + LONGEST_HOLD_S)
        try:
            async with self._cancellations.watch(plan, job_of(delivery)) as cancellation:
                requester = _QueuedRequester(delivery, self._outbox, cancellation, now, in_the_way)
                answered = await self._chain.answer(plan, requester, hold)
            answered.begun_at = cancellation.begun_at
            return answered
        except (Cancelled, OverCap) as refusal:
            return results.refused(plan, refusal, arrival(delivery, now))
        except SetAside as aside:
            return Forward(self._queues.lane(self._provider, aside.lane))
        except Unavailable as out:
            if out.cause and NO_WAIT in delivery.headers:
                return results.turned_away(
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
        in_the_way: bool,
    ) -> None:
        self.cancellation = cancellation
        self.job = job_of(delivery)
        self.priority = _priority(delivery)
        self.impatient = NO_WAIT in delivery.headers
        self.in_the_way = in_the_way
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
