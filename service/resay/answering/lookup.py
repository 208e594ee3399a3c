"""Which stored answer, if any, a request may be given."""

from msgspec import Struct

from resay.answering.plan import Plan
from resay.metrics import Metrics
from resay.store.entries import Corrupt, Entry, unpack
from resay.store.link import RedisLink


class Stored(Struct, frozen=True):
    receipt: Entry | None  # what this very request was given within the hour
    entry: Entry | None


async def read(
    link: RedisLink, metrics: Metrics, plan: Plan, *, with_receipt: bool = True
) -> Stored:
    """Raises CacheDown."""
    namespace = plan.request.namespace
    name = link.names.answer(namespace, plan.key)
    if with_receipt:
        receipt_name = link.names.receipt(namespace, plan.key, plan.request.id)
        entry, receipt = await link.read(name, receipt_name)
        if receipt is not None and (paid := await _open(link, metrics, receipt_name, receipt)):
            return Stored(paid, None)
    else:
        [entry] = await link.read(name)
    return Stored(None, None if entry is None else await _open(link, metrics, name, entry))


async def _open(link: RedisLink, metrics: Metrics, name: str, raw: bytes) -> Entry | None:
    try:
        if isinstance(entry := unpack(raw), Entry):
            return entry
    except Corrupt:
        pass
    # Removed, so that it is counted once and not at each look on the way to the provider.
    metrics.corrupt_entries.inc(await link.run(lambda redis: redis.unlink(name)))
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
