"""Intake: answer a request from the cache, or forward it to its provider's queue."""

from collections.abc import Mapping

from resay.backends.broker.base import Delivery
from resay.backends.broker.headers import FAIL_FAST
from resay.core.clock import Clock
from resay.core.errors import Code, Refused
from resay.core.memory import Hold
from resay.engine import results
from resay.engine.lookup import OutagePolicy
from resay.engine.results import Answered
from resay.worker.misses import Misses
from resay.worker.outbox import Forward
from resay.worker.reading import Reader
from resay.worker.stage import LONGEST_HOLD_S

PREFETCH = 256


class Intake:
    def __init__(
        self, reader: Reader, misses: Mapping[str, Misses], outages: OutagePolicy, clock: Clock
    ) -> None:
        self._reader = reader
        self._misses = misses
        self._outages = outages
        self._now = clock.now

    async def handle(self, delivery: Delivery, raw: bytes, hold: Hold) -> Answered | Forward:
        arrived_at = self._now()
        plan = self._reader.plan(delivery, raw)
        give_up_at = arrived_at + LONGEST_HOLD_S
        if plan.needs_sample:
            plan = await self._outages.numbered(plan, give_up_at)
        if answered := await self._outages.try_cache(plan, hold, arrived_at, give_up_at):
            return answered
        missing = self._outages.missing_right
        if missing and FAIL_FAST in delivery.headers and not plan.bypass:
            return results.refused(plan, Refused(Code.CACHE_DOWN, missing), arrived_at)
        return self._misses[plan.provider].route(plan, delivery, arrived_at)
