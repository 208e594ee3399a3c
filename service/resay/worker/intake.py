"""Intake: answer a request from Redis, or forward it to its provider's queue."""

import asyncio
import time

from resay.answering.events import Answered
from resay.answering.plan import Plan, make_plan
from resay.broker.rabbitmq.delivery import Delivery
from resay.broker.rabbitmq.queues import FAIL_FAST
from resay.broker.rabbitmq.window import Window
from resay.errors import CacheCommandError, CacheDown, Refused
from resay.memory import Hold
from resay.worker.stage import Forward, Reply, Shared, Stage
from resay.worker.waiting import LONGEST_HOLD_S

_PREFETCH = 256
_CACHE_POLL_S = 0.2


class Intake:
    def __init__(self, shared: Shared) -> None:
        window = Window(_PREFETCH, shared.answerer.budgets.arriving)
        self.stage = Stage(shared, shared.queues.requests, window, self._decide)
        self._shared = shared

    async def _decide(self, delivery: Delivery, hold: Hold) -> Reply | Forward:
        answerer, arrived_at = self._shared.answerer, time.time()
        plan = make_plan(delivery.body, answerer.settings)
        if answered := await try_cache(self._shared, plan, hold, arrived_at, arrived_at):
            return Reply(answered)
        refusal = answerer.link.health.problems.get("permission")
        if refusal and FAIL_FAST in delivery.headers and not plan.bypass:
            return Reply(answerer.refused(plan, Refused("cache_down", refusal), arrived_at))
        return Forward(plan.provider, arrived_at)


async def try_cache(
    shared: Shared, plan: Plan, hold: Hold, arrived_at: float, held_since: float
) -> Answered | None:
    """The result of a request that needs no call, with on_cache_down applied."""
    answerer = shared.answerer
    while True:
        try:
            return await answerer.try_cache(plan, arrived_at, hold)
        except CacheDown as down:
            hold.release()
            if plan.time_left_s(time.time()) <= 0:
                return answerer.expired(plan, arrived_at)
            if await waited_for_cache(shared, down, held_since):
                continue
            if plan.request.cache.mode == "only":
                return answerer.refused(plan, Refused("cache_down", str(down)), arrived_at)
            return None


async def waited_for_cache(shared: Shared, down: CacheDown, held_since: float) -> bool:
    """Wait a moment for Redis, if the settings say to wait and not to go on without it."""
    if shared.answerer.settings.on_cache_down != "wait" or isinstance(down, CacheCommandError):
        return False
    async with shared.until_drain.wait(held_since + LONGEST_HOLD_S - time.time()):
        await asyncio.sleep(_CACHE_POLL_S)
    return True
