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
from resay.backends.store.base import Address, Store, ValueReader, Write
from resay.backends.store.bucket import KINDS, Bucket, BucketObject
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
from resay.core.errors import CacheCommandError, CacheDown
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
from resay.engine.tiers import BothTiers

RECEIPT_S = 3600
_BATCH_RECEIPT_S = 2 * 86400
_MOST_RACES = 5  # that one write to the bucket may lose without finding the winner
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
    owed_to_bucket: bool = False  # whether the bucket was away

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
        """What the store has for a request. It changes nothing."""
        return await self._read(self._store.values, plan, memory, with_receipt)

    def may_be_in_bucket(self, plan: Plan) -> bool:
        return bool(self._store.bucket) and not (plan.bypass or plan.refusal or plan.refreshes)

    async def read_both(self, plan: Plan, memory: ByteReservation) -> CacheLookup:
        """What the store and the bucket have. The store then has all of it."""
        both = BothTiers(self._store, self._clock, plan)
        seen = await self._read(both, plan, memory, with_receipt=True)
        await both.copy_to_store()
        return seen

    async def peek(self, plan: Plan) -> CacheLookup:
        """For a command that only asks whether a request would hit."""
        both = BothTiers(self._store, self._clock, plan) if self.may_be_in_bucket(plan) else None
        return await self._read(both or self._store.values, plan, ByteReservation(), True)

    async def _read(
        self, values: ValueReader, plan: Plan, memory: ByteReservation, with_receipt: bool
    ) -> CacheLookup:
        if plan.refusal:
            return CacheLookup()
        seen = await self._read_whole(values, plan, memory, with_receipt)
        takes_any_age = not plan.refreshes and plan.max_age_s is None
        if not plan.input_keys or seen.receipt.entry or (seen.answer.entry and takes_any_age):
            return seen
        found = await by_input.read(values, plan, plan.input_keys, memory)
        if len(by_input.of_one_size(plan, found)) < len(set(plan.input_keys)):
            return seen
        return replace(seen, joined=by_input.join(plan, found, list(found)))

    async def _read_whole(
        self, source: ValueReader, plan: Plan, memory: ByteReservation, with_receipt: bool
    ) -> CacheLookup:
        if not (with_receipt or plan.end_user or plan.sample is not None):
            [answer] = await source.get_many([_answer_of(plan)], memory)
            return CacheLookup(NOTHING, await _open(answer, memory))
        places, found = places_of(plan), dict[str, Any]()
        values = await source.get_many(list(places.values()), memory)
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
        return entry.stored_at + _receipt_s(entry) - self._clock.now()

    async def remove_corrupt(self, plan: Plan, seen: CacheLookup) -> None:
        """Remove what is damaged, so that it is counted only once. It raises nothing."""
        for address, found in _found_at(plan, seen):
            if found.unreadable == "corrupt":
                with suppress(CacheDown):
                    self._on_corrupt(await self._store.values.discard(found.etag, [address]))

    async def write(self, call: FinishedCall, memory: ByteReservation) -> WriteOutcome:
        """Store a call's outcome, hand it to the twins, and let go of the lease.

        The bucket comes first, since only there can a race with another machine be decided.
        """
        owed = False
        try:
            if lost := await self.write_to_bucket(call, memory):
                return await self._yield_to_winner(call, lost)
        except CacheDown as down:
            owed = not isinstance(down, CacheCommandError)
        if call.split and isinstance(call.outcome, Entry):
            written = await self._write_by_input(call, call.split, call.outcome)
        else:
            written = await self._write_whole(call, memory)
        return written._replace(owed_to_bucket=True) if owed else written

    async def _write_whole(self, call: FinishedCall, memory: ByteReservation) -> WriteOutcome:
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
        """Store each input's vector. A redelivery finds those, so only a refresh has a receipt."""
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
        users = tuple({*entry.users, *plan.users})
        receipt = {places_of(plan)["receipt"]: pack(replace(entry, users=users))}
        await self._store.values.put_many(receipt, _receipt_s(entry), replace=False)

    # The bucket

    async def write_to_bucket(self, call: FinishedCall, memory: ByteReservation) -> Entry | None:
        """If another machine's answer was there first, it gives what the caller is to get."""
        plan, own, bucket = call.plan, call.outcome, self._store.bucket
        if bucket is None or plan.bypass or not isinstance(own, Entry):
            return None
        if call.split:
            vectors = {at: v for at, v in call.split.values(plan, own).items() if at.kind in KINDS}
            await bucket.put_many(vectors, own.stored_at + plan.ttl_s)
            written, lost = list(vectors), None
        else:
            written, lost = await self._race(bucket, call, own, memory)
        with suppress(CacheDown):
            if written and await self._purged(call):
                await bucket.remove(written)
        return lost

    async def _race(
        self, bucket: Bucket, call: FinishedCall, own: Entry, memory: ByteReservation
    ) -> tuple[list[Address], Entry | None]:
        """Write to the bucket by the store's rules. Gives what it wrote, or the answer that won."""
        plan, seen, packed = call.plan, CacheLookup(), pack(own)
        places = {place: at for place, at in places_of(plan).items() if at.kind in KINDS}
        for _ in range(_MOST_RACES):
            kept = what_to_keep(call, seen, self._clock.now())
            if kept.not_stored == "already_stored" and isinstance(kept.given, Entry):
                return [], kept.given
            writes = [each for each in _writes(plan, kept, seen)[1:] if each.life_s]
            puts = (bucket.put(at, packed, own.stored_at + life_s, v) for at, life_s, v in writes)
            if all([await each for each in puts]):
                return [each.address for each in writes], None
            found = await bucket.get_many(list(places.values()), memory)
            opened: list[Any] = [await self._open_object(each, memory) for each in found]
            seen = CacheLookup(**dict(zip(places, opened, strict=True)))
        raise CacheCommandError(f"The bucket {bucket.address} does not take the answer")

    async def _open_object(self, found: BucketObject, memory: ByteReservation) -> StoredValue:
        if found.is_later_format:
            return StoredValue(None, found.version, "unknown_format")
        value = found.value if found.expires_at > self._clock.now() else None
        return replace(await _open(value, memory), etag=found.version)

    async def _yield_to_winner(self, call: FinishedCall, given: Entry) -> WriteOutcome:
        """The store gets only a receipt. The twins look again, and find the winner."""
        with suppress(CacheDown):
            await self.write_receipt(call.plan, given)
            if await self._purged(call):
                contents = self._store.contents
                await contents.remove([contents.name_of(places_of(call.plan)["receipt"])])
            await call.lease.finish(b"", (), share=False)
        return WriteOutcome(given, "already_stored")

    async def _purged(self, call: FinishedCall) -> bool:
        plan, running_s = call.plan, self._clock.monotonic() - call.begun
        users = call.outcome.users if isinstance(call.outcome, Entry) else ()
        selections = await purging.within(self._store, running_s)
        copy = purging.Subject(plan.key, plan.model, users)
        return any(each.takes_copy(plan.namespace, copy) for each in selections)


def _receipt_s(entry: Entry) -> float:
    """Whoever left a batch running may come back for its answers the next day."""
    return _BATCH_RECEIPT_S if entry.usage and entry.usage.tier == "batch" else RECEIPT_S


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
        Write(receipt, _receipt_s(entry) if entry and needs_receipt else 0, paid.etag),
        *(Write(at, plan.ttl_s if at in homes else 0, was.etag) for at, was in answers),
    ]


def _homes(entry: Entry, plan: Plan, seen: CacheLookup) -> list[str]:
    """The places to store an answer in. A fit one also replaces an unfit one."""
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


def lease_of(plan: Plan, *, personal: bool = False, flex: bool = False) -> Address:
    """A request that bypasses the cache shares its call only with its own redeliveries.

    A `personal` lease is shared only by the twins of one end user, and a `flex` one only by
    those that can wait.
    """
    among = ("flex" if flex else "") + (f"user {plan.end_user}" if personal else "")
    return Address("lease", plan.namespace, plan.key, plan.id if plan.bypass else among)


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
