"""Whether a request is a hit, a miss or a refusal. Everything that needs to know asks here."""

import math
from typing import Literal

from msgspec import Struct

from resay.backends.store.entries import Entry, FailedCall
from resay.core import jsontext
from resay.core.errors import Code, Refused
from resay.engine.plan import Plan, end_user_in


class StoredValue(Struct, frozen=True):
    """What one address held."""

    entry: Entry | None = None
    etag: bytes = b""
    unreadable: Literal["corrupt", "unknown_format"] | None = None


NOTHING = StoredValue()


class CacheLookup(Struct, frozen=True):
    """All that the store holds for a request."""

    receipt: StoredValue = NOTHING  # what this very request was given within the hour
    answer: StoredValue = NOTHING  # not opened if there is a receipt
    personal: StoredValue = NOTHING  # the answer that is kept for its end user alone
    unfit: StoredValue = NOTHING  # the answer that is kept for numbered requests alone
    joined: Entry | None = None  # from the entries of its inputs, if it has them all
    twin: Entry | FailedCall | None = None  # the outcome of a call that it waited for
    outage: str | None = None  # why the store or the bucket could not be read

    @property
    def any_unreadable(self) -> bool:
        shared = self.receipt.unreadable or self.answer.unreadable
        return bool(shared or self.personal.unreadable or self.unfit.unreadable)


class Hit(Struct, frozen=True):
    """The request gets this outcome, with no call of its own."""

    given: Entry | FailedCall  # only a twin hands on a failure
    repeat: bool = False  # whether it comes from the request's own receipt


class Miss(Struct, frozen=True):
    """The request needs a call."""

    reason: str


class Rejected(Struct, frozen=True):
    """The request gets an error, and no call."""

    reason: str
    error: Refused


Decision = Hit | Miss | Rejected


def decide(plan: Plan, seen: CacheLookup, arrived_at: float, now: float) -> Decision:
    """`arrived_at` is when resay first saw the request."""
    if plan.refusal:
        return Rejected("refused", plan.refusal)
    if seen.receipt.entry:
        return Hit(seen.receipt.entry, repeat=True)
    if seen.twin:
        reason = _twin_miss_reason(seen.twin, plan, arrived_at)
        return Miss(reason) if reason else Hit(seen.twin)
    if now >= plan.deadline:
        return expired()
    found = usable_entry(plan, seen, arrived_at, now)
    return Hit(found) if isinstance(found, Entry) else _without_answer(plan, found, seen.outage)


def _without_answer(plan: Plan, reason: str, outage: str | None) -> Miss | Rejected:
    if plan.policy.mode != "only":
        return Miss(reason)
    if outage:
        return Rejected("cache_down", Refused(Code.CACHE_DOWN, outage))
    why = f"No stored answer fits ({reason}), and cache mode `only` never calls the provider"
    return Rejected(reason, Refused(Code.NOT_CACHED, why))


def expired() -> Rejected:
    why = "The request's deadline passed before it could be answered"
    return Rejected("expired", Refused(Code.EXPIRED, why))


def usable_entry(plan: Plan, seen: CacheLookup, arrived_at: float, now: float) -> Entry | str:
    """The cache's entry that a request may be given, or else the reason why it has none."""
    if plan.bypass:
        return plan.bypass
    # It comes first, since a run that got it went on from it.
    if seen.unfit.entry and isinstance(unfit := _judge(seen.unfit, plan, arrived_at, now), Entry):
        return unfit
    shared = _judge(seen.answer, plan, arrived_at, now)
    if seen.joined and not isinstance(shared, Entry):
        return _judge(StoredValue(seen.joined), plan, arrived_at, now)
    if seen.personal is NOTHING:
        return shared
    personal = _judge(seen.personal, plan, arrived_at, now)
    return shared if isinstance(shared, Entry) and not isinstance(personal, Entry) else personal


def _judge(found: StoredValue, plan: Plan, arrived_at: float, now: float) -> Entry | str:
    if (entry := found.entry) is None:
        return "unknown_format" if found.unreadable == "unknown_format" else "absent"
    if is_for_another(entry, plan):
        return "other_end_user"
    if plan.refreshes and entry.begun_at < arrived_at:
        return "refresh"
    if plan.max_age_s is not None and now - entry.stored_at > plan.max_age_s:
        return "too_old"
    if entry.perishable and now - entry.stored_at >= (plan.policy.ttl_s or -math.inf):
        return "too_old" if plan.policy.ttl_s else "provider_tools"
    return entry


def _twin_miss_reason(outcome: Entry | FailedCall, plan: Plan, arrived_at: float) -> str | None:
    if plan.refreshes and outcome.begun_at < arrived_at:
        return "refresh"
    if isinstance(outcome, Entry):
        return "other_end_user" if is_for_another(outcome, plan) else None
    # One that came later may be the retry of a caller who gave up on that very call.
    return "stalled" if outcome.stalled and outcome.begun_at < arrived_at else None


def is_for_another(entry: Entry, plan: Plan) -> bool:
    """Whether an answer is bound to an end user other than the one that a request names."""
    if not plan.api.end_user_field:
        return False
    first_caller = jsontext.decode(entry.echo) if entry.echo else {}
    return end_user_in(first_caller, plan.api) != plan.end_user and is_personal(entry, plan)


def is_personal(entry: Entry, plan: Plan) -> bool:
    return plan.api.is_personal(jsontext.decode(entry.body))
