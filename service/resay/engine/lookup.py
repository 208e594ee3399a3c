"""Numbers a run's identical requests, so that each repeat gets an answer of its own."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

from msgspec.structs import replace

from resay.backends.store.base import Address, Claims, Digests, Health
from resay.backends.store.entries import Entry, FailedCall
from resay.backends.store.records import Digest
from resay.core.clock import Clock
from resay.core.errors import CacheCommandError, CacheDown, Refused
from resay.core.jsontext import Json
from resay.core.memory import ByteReservation
from resay.core.settings import Settings
from resay.core.tasks import Interruptible
from resay.engine import results
from resay.engine.cache import AnswerCache
from resay.engine.decide import CacheLookup, Hit, Miss, Rejected, decide
from resay.engine.plan import Plan, make_keyed_plan, make_plan
from resay.engine.results import Answered, IdMaker, Paid
from resay.protocol import checksums
from resay.protocol.messages import Outcome, Result, ToolCall, Usage

_MOST_NAMED = 8

_POLL_S = 0.2


class Samples:
    def __init__(self, settings: Settings, claims: Claims) -> None:
        self._settings = settings
        self._claims = claims

    async def take(self, plan: Plan) -> Plan:
        """The plan with its sample, if it needs one. Raises CacheDown."""
        if not plan.needs_sample:
            return plan
        life_s = max(plan.ttl_s, self._settings.ttl_s)
        sample = await self._claims.take_sample(_repeats_of(plan), plan.id, life_s)
        if sample == 0:
            return replace(plan, sample=0, needs_sample=False)
        return make_plan(plan.raw, self._settings, plan.provider, sample)

    async def free(self, unnumbered: Plan) -> None:
        """For a request whose caller gets no answer. It raises nothing."""
        if unnumbered.needs_sample:
            with suppress(CacheDown):
                await self._claims.free_sample(_repeats_of(unnumbered), unnumbered.id)

    async def free_for(self, message: bytes) -> None:
        await self.free(make_plan(message, self._settings))


def _repeats_of(plan: Plan) -> Address:
    assert plan.run is not None
    return Address("repeats", plan.namespace, plan.key, plan.run.id)


class Nearest:
    def __init__(self, settings: Settings, digests: Digests) -> None:
        self._settings = settings
        self._digests = digests
        self._reading: dict[str, asyncio.Task[list[Digest]]] = {}

    async def words_for(self, plan: Plan) -> str:
        """A sentence that names parts and quotes no text, or nothing. It raises nothing."""
        keyed = make_keyed_plan(plan.raw, self._settings, plan.provider, plan.sample)[1]
        asked = checksums.checksums_of(keyed, plan.api.history_field)
        if (digest := checksums.nearest(asked, await self._recall(plan.namespace))) is None:
            return ""
        if digest.key == plan.key:
            return ". Its answer was stored, but has expired or was evicted or purged"
        changes = [f"{each.part} ({each.how})" for each in checksums.changes(digest.parts, asked)]
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return f". It differs from the nearest entry in {', '.join(changes[:_MOST_NAMED])}{more}"

    async def _recall(self, namespace: str) -> list[Digest]:
        """Requests that miss together share one read."""
        if namespace not in self._reading:
            self._reading[namespace] = asyncio.create_task(self._read(namespace))
        return await asyncio.shield(self._reading[namespace])

    async def _read(self, namespace: str) -> list[Digest]:
        try:
            with suppress(CacheDown):
                return await self._digests.recall(namespace)
            return []
        finally:
            del self._reading[namespace]


class Answerer:
    """The worker and the gateway both use it. `arrived_at` is when resay first saw a request."""

    def __init__(
        self,
        cache: AnswerCache,
        claims: Claims,
        nearest: Nearest,
        clock: Clock,
        on_conflict: Callable[[], None],
    ) -> None:
        self._cache = cache
        self._claims = claims
        self._nearest = nearest
        self._clock = clock
        self._on_conflict = on_conflict

    async def try_cache(
        self, plan: Plan, arrived_at: float, memory: ByteReservation, *, new_id: bool = False
    ) -> Answered | None:
        """The result of a request that needs no call, or None if it needs one. Raises CacheDown.

        `new_id` says that its id has just been made, so that it can have no receipt.
        """
        seen = await self._cache.read(plan, memory, with_receipt=not new_id)
        if seen.any_unreadable:
            await self._cache.remove_corrupt(plan, seen)
        match decide(plan, seen, arrived_at, self._clock.now()):
            case Hit() as hit:
                outcome: Outcome = "bypass" if plan.bypass else "hit"
                return await self.give(plan, hit.given, outcome, arrived_at)
            case Rejected("absent", error):
                told = Refused(error.code, f"{error}{await self._nearest.words_for(plan)}")
                return results.refused(plan, told, arrived_at)
            case Rejected(_, error):
                return results.refused(plan, error, arrived_at)
            case Miss():
                memory.release()
                return None
            case other:
                assert_never(other)

    def id_maker(self, plan: Plan, answer_id: str) -> IdMaker:
        return IdMaker(plan, answer_id, self._claims, self._on_conflict)

    async def give(
        self,
        plan: Plan,
        given: Entry | FailedCall,
        outcome: Outcome,
        arrived_at: float,
        paid: Paid | None = None,
        ids: IdMaker | None = None,
    ) -> Answered:
        """A result with ids of its own. `ids` has made those of this answer's live stream."""
        if isinstance(given, FailedCall):
            return results.failed(plan, given, outcome, arrived_at)
        result = results.of_entry(plan, given, outcome, self._clock.now(), paid)
        cost = (paid.entry.usage or Usage()) if paid else None
        if not _needs_rewriting(plan, given):
            saved = paid.split.saved if paid and paid.split else None
            return Answered(plan, result, arrived_at, cost, given.body, entry=given, saved=saved)
        ids = ids or self.id_maker(plan, given.answer_id)
        body = results.as_for_caller(plan, given, ids.origin)
        if given.has_calls:
            await _put_in_our_ids(plan, body, ids, result)
        result.body = plan.dialect.answer(body) if plan.dialect else body
        return Answered(plan, result, arrived_at, cost, entry=given)


def _needs_rewriting(plan: Plan, entry: Entry) -> bool:
    if entry.masks:
        return True
    if entry.has_calls or plan.dialect or plan.streams or plan.aliases or plan.api.renews_ids:
        return True
    return results.echo_of(plan) != entry.echo


async def _put_in_our_ids(plan: Plan, body: Json, ids: IdMaker, result: Result) -> None:
    calls = plan.api.calls(body)
    made = await ids.assign(calls, whole=True)
    result.warnings = ids.warnings
    result.tool_calls = {
        made[index]: ToolCall(call.name, call.arguments, index) for index, call in enumerate(calls)
    }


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
        self, plan: Plan, memory: ByteReservation, arrived_at: float, give_up_at: float
    ) -> Answered | None:
        """The result of a request that needs no call, or None if it needs one."""
        while True:
            try:
                return await self._answerer.try_cache(plan, arrived_at, memory)
            except CacheDown as down:
                memory.release()
                now = self._clock.now()
                if now < plan.deadline and await self.waited(down, give_up_at):
                    continue
                match decide(plan, CacheLookup(outage=str(down)), arrived_at, now):
                    case Rejected(_, error):
                        return results.refused(plan, error, arrived_at)
                return None

    async def waited(self, down: CacheDown, give_up_at: float) -> bool:
        """Wait a moment for the store, unless the request is to go on without it."""
        if not self.waits or isinstance(down, CacheCommandError):
            return False
        async with self._until_drain.wait(give_up_at - self._clock.now()):
            await asyncio.sleep(_POLL_S)
        return True
