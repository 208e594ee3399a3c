"""What the cache would do for a request, found without answering it."""

import time
from typing import NamedTuple

from resay.answering import lookup
from resay.answering.plan import Plan
from resay.memory import Hold
from resay.store.entries import Entry
from resay.store.redis.connection import RedisConnection


class Forecast(NamedTuple):
    miss: str | None  # why it would not hit
    entry: Entry | None
    calls: bool  # whether the provider would be called
    repeat: bool = False  # whether it is answered as a redelivery of a request with its id


async def forecast(link: RedisConnection, plan: Plan) -> Forecast:
    """Raises CacheDown."""
    return judge(plan, await lookup.read(link, plan, Hold()), time.time())


def judge(plan: Plan, stored: lookup.Stored, now: float) -> Forecast:
    """The steps of `Answerer.try_cache`, in its order."""
    if plan.refusal:
        return Forecast("refused", None, calls=False)
    if stored.receipt.entry:
        return Forecast(None, stored.receipt.entry, calls=False, repeat=True)
    entry = stored.answer.entry
    if plan.time_left_s(now) <= 0:
        return Forecast("expired", entry, calls=False)
    miss = lookup.miss_reason(stored.answer, plan, now, now)
    return Forecast(miss, entry, calls=bool(miss) and plan.request.cache.mode != "only")
