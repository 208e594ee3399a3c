"""Which stored answer, if any, a request may be given."""

from typing import NamedTuple

from resay.answering.plan import Plan
from resay.metrics import Metrics
from resay.store.entries import Corrupt, Entry, unpack
from resay.store.link import RedisLink


class Stored(NamedTuple):
    receipt: Entry | None  # what this very request was given within the hour
    entry: Entry | None


async def read(link: RedisLink, metrics: Metrics, plan: Plan) -> Stored:
    """Raises CacheDown."""
    namespace = plan.request.namespace
    receipt, entry = await link.read(
        link.names.receipt(namespace, plan.key, plan.request.id),
        link.names.answer(namespace, plan.key),
    )
    if receipt is not None and (paid := _open(receipt, metrics)):
        return Stored(paid, None)
    return Stored(None, None if entry is None else _open(entry, metrics))


def _open(raw: bytes, metrics: Metrics) -> Entry | None:
    try:
        if isinstance(entry := unpack(raw), Entry):
            return entry
    except Corrupt:
        pass
    metrics.corrupt_entries.inc()
    return None


def why_not(entry: Entry | None, plan: Plan, arrived_at: float, now: float) -> str | None:
    """Why a request may not be given the cache's entry, or None if it may."""
    if plan.bypass:
        return plan.bypass
    if entry is None:
        return "absent"
    if plan.request.cache.mode == "refresh" and entry.begun_at < arrived_at:
        return "refresh"
    if plan.max_age_s is not None and now - entry.stored_at > plan.max_age_s:
        return "too_old"
    return None
