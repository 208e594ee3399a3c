"""A miss, while dispatch holds it."""

import secrets
import time

from resay.answering.plan import Plan
from resay.apis.base import Step
from resay.broker.rabbitmq.delivery import Delivery
from resay.jsontext import Json
from resay.memory import Hold
from resay.messages import CacheInfo, Chunk, Outcome
from resay.worker.outbox import arrival
from resay.worker.stage import Shared
from resay.worker.waiting import LONGEST_HOLD_S

_DEFAULT_PRIORITY = 4  # RabbitMQ's, for a message without one


class Miss:
    def __init__(self, shared: Shared, delivery: Delivery, plan: Plan, hold: Hold) -> None:
        self.plan = plan
        self.hold = hold  # for its answer
        self.delivery = delivery
        self.held_since = time.time()
        self.arrived_at = arrival(delivery, self.held_since)
        self.priority = _DEFAULT_PRIORITY if delivery.priority is None else delivery.priority
        # Chosen before the call, so that a stream has its tool call ids from the first chunk.
        self.answer_id = secrets.token_hex(12)
        self.ids = shared.answerer.id_maker(plan, self.answer_id)
        self.degraded = False  # whether it goes on without Redis
        self.begun = time.monotonic()  # from its first try on, when that began
        self.chunks_sent = 0
        self._relaying = plan.streams
        self._outbox = shared.outbox

    def patience_s(self) -> float:
        """How much longer it may wait to begin."""
        now = time.time()
        return min(self.held_since + LONGEST_HOLD_S - now, self.plan.time_left_s(now))

    async def relay(self, steps: list[Step]) -> None:
        """Pass a provider's events on to the caller, with our ids in them."""
        for step in steps:
            await self.ids.assign(step.calls, whole=False)
        if events := [event for step in steps for event in step.events]:
            await self._send(events, last=False)

    async def end_stream(self) -> bool:
        """Mark the relayed stream as whole. False if there is none, or a chunk of it was lost."""
        if self.chunks_sent:
            await self._send([], last=True)
        return self._relaying and self.chunks_sent > 0

    async def _send(self, events: list[Json], *, last: bool) -> None:
        if not self._relaying:
            return
        plan, seq = self.plan, self.chunks_sent
        chunk = Chunk(id=plan.request.id, answer=self.answer_id, seq=seq, events=events, last=last)
        if seq == 0:
            chunk.cache = CacheInfo(self.own_outcome, plan.key, 0, plan.bypass)
        self._relaying = await self._outbox.chunk(self.delivery, chunk)
        self.chunks_sent += 1

    @property
    def told(self) -> bool:
        """Whether the caller may have some of this call's answer."""
        return self.chunks_sent > 0 and self.delivery.reply_to is not None

    @property
    def own_outcome(self) -> Outcome:
        """The outcome to report if this request makes the call."""
        return "degraded" if self.degraded else "bypass" if self.plan.bypass else "miss"

    @property
    def twin_outcome(self) -> Outcome:
        """The outcome to report if it is given another call's."""
        return self.own_outcome if self.plan.bypass else "shared"
