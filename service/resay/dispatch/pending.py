"""A request that has missed, for as long as dispatch works on it."""

import secrets
from collections.abc import Callable

from resay.answering.by_input import Split
from resay.answering.cache import lease_of
from resay.answering.ids import IdMaker
from resay.answering.plan import Plan
from resay.core.memory import Hold
from resay.dispatch.live import LiveStream
from resay.dispatch.requester import Requester, Terms
from resay.protocol.messages import Outcome


class PendingRequest:
    def __init__(
        self,
        plan: Plan,
        requester: Requester,
        terms: Terms,
        hold: Hold,
        id_maker: Callable[[Plan, str], IdMaker],
    ) -> None:
        self.plan = plan
        self.requester = requester
        self.terms = terms
        self.hold = hold  # for its answer
        # Chosen before the call, so that a stream has its tool call ids from the first chunk.
        self.answer_id = secrets.token_hex(12)
        self.ids = id_maker(plan, self.answer_id)
        self.lease = lease_of(plan)
        self.degraded = False  # whether it goes on without the store
        self.begun = 0.0  # when its first try began, by the monotonic clock
        self.split: Split | None = None  # once it has an answer, if it is cached by input
        self.stream = LiveStream(plan, requester, self.ids)

    def patience_s(self, now: float) -> float:
        """How much longer it may wait to begin."""
        return min(self.requester.begin_by, self.plan.deadline) - now

    @property
    def own_outcome(self) -> Outcome:
        """The outcome to report if this request makes the call."""
        return "degraded" if self.degraded else "bypass" if self.plan.bypass else "miss"

    @property
    def twin_outcome(self) -> Outcome:
        """The outcome to report if it is given another call's."""
        return self.own_outcome if self.plan.bypass else "shared"
