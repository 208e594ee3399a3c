"""What a worker does while the store is away: the setting `on_cache_down`."""

import asyncio

from msgspec.structs import replace

from resay.answering import results
from resay.answering.answerer import Answerer
from resay.answering.decide import Refusal, Seen, decide
from resay.answering.plan import Plan
from resay.answering.results import Answered
from resay.answering.samples import Samples
from resay.backends.store.base import Health
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown
from resay.core.memory import Hold
from resay.core.tasks import Interruptible

_POLL_S = 0.2


class OutagePolicy:
    """If it `waits`, a request waits for the store, and is Interrupted at `give_up_at`."""

    def __init__(
        self,
        answerer: Answerer,
        samples: Samples,
        health: Health,
        until_drain: Interruptible,
        clock: Clock,
        *,
        waits: bool,
    ) -> None:
        self.waits = waits
        self._answerer = answerer
        self._samples = samples
        self._health = health
        self._until_drain = until_drain
        self._clock = clock

    @property
    def missing_right(self) -> str | None:
        """Why the store takes no answers, if that is a fault in the set-up."""
        return self._health.problems.get("permission")

    async def numbered(self, plan: Plan, give_up_at: float) -> Plan:
        """With no number it might be given another repeat's answer, so it bypasses the cache."""
        while True:
            try:
                return await self._samples.take(plan)
            except CacheDown as down:
                if not (self._clock.now() < plan.deadline and await self.waited(down, give_up_at)):
                    return replace(plan, bypass="cache_down", needs_sample=False)

    async def try_cache(
        self, plan: Plan, hold: Hold, arrived_at: float, give_up_at: float
    ) -> Answered | None:
        """The result of a request that needs no call, or None if it needs one."""
        while True:
            try:
                return await self._answerer.try_cache(plan, arrived_at, hold)
            except CacheDown as down:
                hold.release()
                now = self._clock.now()
                if now < plan.deadline and await self.waited(down, give_up_at):
                    continue
                match decide(plan, Seen(outage=str(down)), arrived_at, now):
                    case Refusal(_, error):
                        return results.refused(plan, error, arrived_at)
                return None

    async def waited(self, down: CacheDown, give_up_at: float) -> bool:
        """Wait a moment for the store, unless the request is to go on without it."""
        if not self.waits or isinstance(down, CacheCommandError):
            return False
        async with self._until_drain.wait(give_up_at - self._clock.now()):
            await asyncio.sleep(_POLL_S)
        return True
