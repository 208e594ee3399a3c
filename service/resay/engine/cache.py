"""The answer cache: all reading and writing of entries and receipts.

A stored answer stands. A receipt is an idempotency record: it holds what one request was given,
so that a redelivery of that request gets the same. An entry names its payer, and is that request's
receipt too. It is copied to a receipt only if it would go within the hour.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from resay.backends.store import purging
from resay.backends.store.base import Address, Store, Write
from resay.backends.store.entries import (
    Corrupt,
    Entry,
    FailedCall,
    UnknownFormat,
    etag_of,
    pack,
    unpack_within,
)
from resay.core.clock import Clock
from resay.core.errors import CacheDown
from resay.core.memory import ByteReservation
from resay.engine import by_input
from resay.engine.decide import (
    NOTHING,
    CacheLookup,
    StoredValue,
    is_for_another,
    is_personal,
    usable_entry,
)
from resay.engine.lease import Lease
from resay.engine.plan import Plan

RECEIPT_S = 3600
# The flaws of answers that not even a run is given again.
_NEVER_REPLAYED = ("incomplete", "provider_state", "provider_tools")


class FinishedCall(NamedTuple):
    """A call that has ended."""

    plan: Plan
    outcome: Entry | FailedCall
    lease: Lease
    arrived_at: float
    begun: float  # by the monotonic clock
    told: bool  # whether the caller already has some of this outcome
    split: by_input.Split | None = None


class WriteOutcome(NamedTuple):
    """What came of storing a call's outcome."""

    given: Entry | FailedCall  # what the caller gets
    not_stored: str | None = None  # why an answer that was fit for the cache is not in it

    @property
    def for_twins(self) -> Entry | FailedCall | None:
        """None has them look in the cache again."""
        return None if self.not_stored in ("already_stored", "purged") else self.given


class AnswerCache:
    """Reads and writes entries and receipts.

    Its methods raise CacheDown, unless they say otherwise.
    """

    def __init__(
        self, store: Store, clock: Clock, on_corrupt: Callable[[int], None] = lambda _: None
    ) -> None:
        self._store = store
        self._clock = clock
        self._on_corrupt = on_corrupt

    async def read(
        self, plan: Plan, memory: ByteReservation, *, with_receipt: bool = True
    ) -> CacheLookup:
        """What is stored for a request. It changes nothing."""
        if plan.refusal:
            return CacheLookup()
        seen = await self._read_whole(plan, memory, with_receipt)
        takes_any_age = not plan.refreshes and plan.max_age_s is None
        if not plan.input_keys or seen.receipt.entry or (seen.answer.entry and takes_any_age):
            return seen
        found = await by_input.read(self._store.values, plan, plan.input_keys, memory)
        if len(by_input.of_one_size(plan, found)) < len(set(plan.input_keys)):
            return seen
        return replace(seen, joined=by_input.join(plan, found, list(found)))

    async def _read_whole(
        self, plan: Plan, memory: ByteReservation, with_receipt: bool
    ) -> CacheLookup:
        if not (with_receipt or plan.end_user or plan.sample is not None):
            [answer] = await self._store.values.get_many([_answer_of(plan)], memory)
            return CacheLookup(NOTHING, await _open(answer, memory))
        places, found = places_of(plan), dict[str, Any]()
        values = await self._store.values.get_many(list(places.values()), memory)
        for place, value in zip(places, values, strict=True):
            found[place] = await _open(value, memory)
            if found["receipt"].entry:
                break
        if with_receipt and not found["receipt"].entry:
            for entry in (each.entry for each in found.values()):
                if entry and entry.payer == plan.id and self._receipt_left_s(entry) > 0:
                    return CacheLookup(replace(found["receipt"], entry=entry))
        return CacheLookup(**found)

    def _receipt_left_s(self, entry: Entry) -> float:
        return entry.stored_at + RECEIPT_S - self._clock.now()

    async def remove_corrupt(self, plan: Plan, seen: CacheLookup) -> None:
        """Remove what is damaged, so that it is counted only once. It raises nothing."""
        for address, found in _found_at(plan, seen):
            if found.unreadable == "corrupt":
                with suppress(CacheDown):
                    self._on_corrupt(await self._store.values.discard(found.etag, [address]))

    async def write(self, call: FinishedCall, memory: ByteReservation) -> WriteOutcome:
        """Store a call's outcome, hand it to the twins, and let go of the lease."""
        if call.split and isinstance(call.outcome, Entry):
            return await self._write_by_input(call, call.split, call.outcome)
        seen, copies = CacheLookup(), list[Address]()  # as it nearly always is
        while True:
            kept = what_to_keep(call, seen, self._clock.now())
            packed, writes = pack(kept.given), _writes(call.plan, kept, seen)
            copies += await self._copy_to_receipts(call.plan, seen, writes)
            if await call.lease.finish(packed, writes, share=kept.for_twins is not None):
                break
            seen = await self.read(call.plan, memory)
        if isinstance(kept.given, FailedCall) or not await self._purged(call):
            return kept
        await call.lease.withdraw()
        if written := [write.address for write in writes if write.life_s]:
            await self._store.values.discard(etag_of(packed), written)
        if copies:
            await self._store.contents.remove(list(map(self._store.contents.name_of, copies)))
        return WriteOutcome(kept.given, kept.not_stored or "purged")

    async def _copy_to_receipts(
        self, plan: Plan, seen: CacheLookup, writes: list[Write]
    ) -> list[Address]:
        """Keep each entry that is about to be replaced for its payer, and say where."""
        replaced, copies = {write.address for write in writes if write.life_s}, []
        for entry in (was.entry for at, was in _found_at(plan, seen) if at in replaced):
            if entry and entry.payer and (left_s := self._receipt_left_s(entry)) > 0:
                copies.append(at := Address("receipt", plan.namespace, plan.key, entry.payer))
                await self._store.values.put_many({at: pack(entry)}, left_s, replace=False)
        return copies

    async def _write_by_input(
        self, call: FinishedCall, split: by_input.Split, whole: Entry
    ) -> WriteOutcome:
        """A redelivery finds the inputs, so only a refresh needs a receipt."""
        plan, contents, values = call.plan, self._store.contents, split.values(call.plan, whole)
        await self._store.values.put_many(values, plan.ttl_s)
        if plan.refreshes:
            await contents.remove([contents.name_of(_answer_of(plan))])  # it would be found first
            await self.write_receipt(plan, whole)
        await call.lease.finish(pack(whole), (), share=True)
        if not (split.paid and await self._purged(call)):
            return WriteOutcome(whole)
        await call.lease.withdraw()
        await contents.remove(list(map(contents.name_of, (*values, places_of(plan)["receipt"]))))
        return WriteOutcome(whole, "purged")

    async def write_receipt(self, plan: Plan, entry: Entry) -> None:
        receipt = {places_of(plan)["receipt"]: pack(entry)}
        await self._store.values.put_many(receipt, RECEIPT_S, replace=False)

    async def _purged(self, call: FinishedCall) -> bool:
        plan, running_s = call.plan, self._clock.monotonic() - call.begun
        return await purging.purged(self._store, _answer_of(plan), plan.model, within_s=running_s)


def what_to_keep(call: FinishedCall, seen: CacheLookup, now: float) -> WriteOutcome:
    """Only an answer that the request itself would not take may be replaced."""
    plan, own = call.plan, call.outcome
    found = seen.receipt.entry or usable_entry(plan, seen, call.arrived_at, now)
    if isinstance(found, str):
        return WriteOutcome(own, found if found == "unknown_format" else None)
    if isinstance(own, Entry) and own.answer_id == found.answer_id:
        return WriteOutcome(own)
    return WriteOutcome(own if call.told else found, "already_stored")


def _writes(plan: Plan, kept: WriteOutcome, seen: CacheLookup) -> list[Write]:
    """Every address that was looked at is compared, and those of the answer are written."""
    (receipt, paid), *answers = _found_at(plan, seen)
    entry = kept.given if isinstance(kept.given, Entry) else None
    vacant = paid.entry is None and paid.unreadable != "unknown_format"
    places, answers = places_of(plan), [] if plan.bypass or paid.entry else answers
    stored = answers and not kept.not_stored
    homes = [places[each] for each in _homes(entry, plan, seen)] if entry and stored else []
    needs_receipt = vacant and entry and not (homes and plan.ttl_s >= RECEIPT_S)
    return [
        Write(receipt, RECEIPT_S if needs_receipt else 0, paid.etag),
        *(Write(at, plan.ttl_s if at in homes else 0, was.etag) for at, was in answers),
    ]


def _homes(entry: Entry, plan: Plan, seen: CacheLookup) -> list[str]:
    """A fit answer also replaces an unfit one that its request would not take."""
    if entry.flaw:
        return ["unfit"] if plan.sample is not None and entry.flaw not in _NEVER_REPLAYED else []
    return [_home_of(entry, plan, seen), *(["unfit"] if seen.unfit.entry else [])]


def _home_of(entry: Entry, plan: Plan, seen: CacheLookup) -> str:
    """Store an answer for this end user alone if it is bound to them, if they already have
    their own entry, or if the shared entry belongs to another user.
    """
    shared = seen.answer.entry
    personal = plan.end_user and (
        seen.personal.entry or is_personal(entry, plan) or (shared and is_for_another(shared, plan))
    )
    return "personal" if personal else "answer"


def _answer_of(plan: Plan) -> Address:
    return Address("answer", plan.namespace, plan.key)


def places_of(plan: Plan) -> dict[str, Address]:
    """Where a request looks, by the fields of `CacheLookup`. Its receipt comes first."""
    answer = _answer_of(plan)
    places = {"receipt": Address("receipt", plan.namespace, plan.key, plan.id), "answer": answer}
    if plan.end_user:
        places["personal"] = answer._replace(detail=plan.end_user)
    if plan.sample is not None:
        places["unfit"] = Address("unfit", plan.namespace, plan.key, plan.end_user)
    return places


def _found_at(plan: Plan, seen: CacheLookup) -> list[tuple[Address, StoredValue]]:
    return [(address, getattr(seen, place)) for place, address in places_of(plan).items()]


def lease_of(plan: Plan, *, personal: bool = False) -> Address:
    """A request that bypasses the cache shares its call only with its own redeliveries.

    A `personal` lease is shared only by the twins of one end user.
    """
    among = plan.id if plan.bypass else f"user {plan.end_user}" if personal else ""
    return Address("lease", plan.namespace, plan.key, among)


async def _open(raw: bytes | None, memory: ByteReservation) -> StoredValue:
    if raw is None:
        return NOTHING
    try:
        if isinstance(entry := await unpack_within(memory, raw), Entry):
            return StoredValue(entry, etag_of(raw))
    except UnknownFormat:
        return StoredValue(None, etag_of(raw), "unknown_format")
    except Corrupt:
        pass
    return StoredValue(None, etag_of(raw), "corrupt")
