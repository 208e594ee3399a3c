"""Which stored answer, if any, a request may be given."""

from typing import Literal

from msgspec import Struct

from resay.answering.plan import Plan
from resay.memory import Hold
from resay.store.entries import Corrupt, Entry, UnknownFormat, mark_of, unpack_within
from resay.store.redis.connection import RedisConnection


class Found(Struct, frozen=True):
    """What one Redis key held."""

    entry: Entry | None = None
    mark: bytes = b""
    unreadable: Literal["corrupt", "unknown_format"] | None = None


NOTHING = Found()


class Stored(Struct, frozen=True):
    receipt: Found = NOTHING  # what this very request was given within the hour
    answer: Found = NOTHING  # not opened if there is a receipt


def names_of(link: RedisConnection, plan: Plan) -> tuple[str, str]:
    """The Redis keys of a request's receipt and of its answer."""
    names, request = link.names, plan.request
    receipt = names.receipt(request.namespace, plan.key, request.id)
    return receipt, names.answer(request.namespace, plan.key)


async def read(
    link: RedisConnection, plan: Plan, hold: Hold, *, with_receipt: bool = True
) -> Stored:
    """It changes nothing. Raises CacheDown."""
    if not with_receipt:
        [answer] = await link.read(link.names.answer(plan.request.namespace, plan.key), hold=hold)
        return Stored(NOTHING, await _open(answer, hold))
    receipt, answer = await link.read(*names_of(link, plan), hold=hold)
    paid = await _open(receipt, hold)
    return Stored(paid, NOTHING if paid.entry else await _open(answer, hold))


async def _open(raw: bytes | None, hold: Hold) -> Found:
    if raw is None:
        return NOTHING
    try:
        if isinstance(entry := await unpack_within(hold, raw), Entry):
            return Found(entry, mark_of(raw))
    except UnknownFormat:
        return Found(None, mark_of(raw), "unknown_format")
    except Corrupt:
        pass
    return Found(None, mark_of(raw), "corrupt")


def miss_reason(found: Found, plan: Plan, arrived_at: float, now: float) -> str | None:
    """Why a request may not be given the cache's entry, or None if it may."""
    if plan.bypass:
        return plan.bypass
    if (entry := found.entry) is None:
        return "unknown_format" if found.unreadable == "unknown_format" else "absent"
    if plan.request.cache.mode == "refresh" and entry.begun_at < arrived_at:
        return "refresh"
    if plan.max_age_s is not None and now - entry.stored_at > plan.max_age_s:
        return "too_old"
    return None
