"""Takes one batch from its lines to its deletion. Each step can be done again after a crash."""

import asyncio
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import aclosing, closing, suppress

from msgspec.structs import replace

from resay.backends.providers.batches import BatchApi, BatchError, BatchStatus, BatchTraits
from resay.backends.store import packing
from resay.backends.store.jobs import recent_cancels
from resay.core import jsontext
from resay.core.errors import BrokerDown, CacheDown
from resay.core.telemetry.logs import Logger
from resay.engine.collected import Cancels, Collected, Parking
from resay.engine.deferred import book as rules
from resay.engine.deferred.book import KEPT_S, Batch, Book, State
from resay.engine.deferred.gathering import Gathering, Line, shared_prefixes, within_quota
from resay.engine.deferred.workplace import Workplace, is_cancelled, members_at
from resay.engine.prompt_cache import LONG_LIFE_S, Prefix
from resay.protocol.apis import APIS
from resay.protocol.messages import Tier

log = Logger(__name__)

_NO_ROUTE = (404, 405, 501)
_LEARNED_S = 3600  # how long a missing route or a quota is remembered
_MOST_REFUSALS = 3  # OpenAI may not yet know a file that it has just been given
_MOST_WARMED = 16


class _TakenOver(Exception):
    """Another process owns the batch now."""


class BatchDriver:
    """Takes one batch through its states, in the order of the methods below.

    Only the process that opened the batch has its `gathering`.
    """

    def __init__(
        self, place: Workplace, parking: Parking, batch: Batch, gathering: Gathering | None
    ) -> None:
        self.batch = batch
        self.is_creating = False
        self._place = place
        self._parking = parking
        self._gathering = gathering
        self._store = place.services.store
        self._now = place.services.clock.now
        self._unsure_since = self._now()
        self._cancels_seen: Cancels = {}
        self._cancelled = self._ending = False

    async def run(self) -> None:
        steps = {"gathering": self._submit, "submitting": self._find, "running": self._poll}
        steps |= {"collecting": self._collect, "deleting": self._delete}
        while not self._ending:
            state = self.batch.state
            try:
                await steps[state]()
            except _TakenOver:
                return
            except (BatchError, CacheDown, BrokerDown) as error:
                log.warning("batch held up", batch=self.batch.name, state=state, cause=str(error))
            except Exception:  # a task's edge
                log.exception("cannot go on with a batch")
            if self.batch.state == state and not self._ending:
                with suppress(CacheDown, BrokerDown, _TakenOver):
                    await self._keep_time()
                await asyncio.sleep(self._rest_s())

    # Submitting

    async def _submit(self) -> None:
        batch, book, gathering = self.batch, self._place.book, self._gathering
        if gathering is None:
            return await self._go_on("collecting", "batch")
        await gathering.complete()
        await book.read()
        if self._now() >= rules.cancel_at(batch, book.latest, self._place.provider):
            return await self._go_on("collecting", "standard")
        cancels = await self._cancels()
        lines: Sequence[Line] = [
            each
            for each in gathering.lines.values()
            if not is_cancelled(each.member, batch, cancels)
        ]
        if not lines:
            return await self._go_on("collecting", "flex" if gathering.lines else "batch")
        enqueued = book.latest.enqueued(batch)
        room = book.latest.quota(batch.group, self._now()) - enqueued
        if not (lines := within_quota(lines, room, alone=not enqueued)):
            return None
        costs = [each.dollars for each in lines]
        count = await self._place.budgets.take(batch.id, batch.group.team, batch.group.job, costs)
        if count is None:
            return await self._go_on("collecting", "flex")  # each then gets the budget's error
        return await self._create(gathering, lines[:count]) if count else None

    async def _create(self, gathering: Gathering, lines: Sequence[Line]) -> None:
        batch, api = self.batch, self._place.api_of(self.batch)
        batch.lines, batch.tokens = len(lines), sum(each.tokens for each in lines)
        members = packing.pack(jsontext.encode({each.id: each.member for each in lines}))
        await self._store.values.put_many({members_at(batch): members}, KEPT_S)
        marks = await self._warm(gathering, lines)

        def as_sent(line: Line) -> bytes:
            body = gathering.body_of(line, APIS[batch.group.api], marks.get(line.id))
            return api.line(f"{batch.id}-{line.id}", body)

        async def record_first() -> None:
            batch.submitted_at = self._now()
            await self._go_on("submitting")
            self.is_creating = True

        batch.submitted_at = self._now()  # from here on, there may be a file to delete
        await self._go_on("gathering")
        try:
            with tempfile.TemporaryFile() as file:
                await gathering.write(file, lines, as_sent)
                batch.provider_id = await api.create(batch.name, file, record_first)
            await self._go_on("running")
            log.info(
                "batch submitted", batch=batch.name, provider=self._place.name, lines=len(lines)
            )
            gathering.close()
        except BatchError as error:
            self._unsure_since = self._now()
            if not error.sent:
                await self._refused(gathering, error)
        finally:
            self.is_creating = False

    async def _warm(
        self, gathering: Gathering, lines: Sequence[Line]
    ) -> Mapping[str, tuple[Prefix, bool]]:
        """Put the prefixes that many lines share into the provider's prompt cache.

        It returns each line's prefix, and whether that is now cached.
        """
        place, api = self._place, APIS[self.batch.group.api]
        cache = api.prompt_cache(self.batch.group.model)
        shared = shared_prefixes(lines, automatic=bool(cache and not cache.marker))
        written: dict[bytes, bool] = {}
        for digest, _ in Counter(each.digest for each in shared.values()).most_common(_MOST_WARMED):
            line = next(e for e in lines if e.id in shared and shared[e.id].digest == digest)
            namespace, prefix = line.member.namespace, shared[line.id]
            body = api.warming(gathering.body_of(line, api, (prefix, True)))
            if body and await place.warming.wait_for_turn(namespace, prefix, LONG_LIFE_S):
                async with place.warming.writing(namespace, prefix, LONG_LIFE_S) as done:
                    with suppress(BatchError):
                        answer = await place.api_of(self.batch).warm(body)
                        self.batch.warming_usd += await self._cost_of(answer, "standard")
                        done.append(True)
            written[digest] = place.warming.is_warm(namespace, prefix, LONG_LIFE_S)
        return {
            id: (its, written[its.digest]) for id, its in shared.items() if its.digest in written
        }

    async def _refused(self, gathering: Gathering, error: BatchError) -> None:
        """Retry or give up on a batch that the provider has certainly not created."""
        log.warning("batch refused", provider=self._place.name, cause=str(error))
        gathering.refusals += bool(error.status and error.status < 500 and error.status != 429)
        if error.status in _NO_ROUTE:
            until = self._now() + _LEARNED_S
            await self._place.book.change(lambda book, _: setattr(book, "no_route_until", until))
        elif error.status == 429:
            if await self._lower_quota():
                return await self._go_on("gathering")
        elif gathering.refusals < _MOST_REFUSALS:
            return await self._go_on("gathering")
        return await self._go_on("collecting", "flex")

    async def _lower_quota(self) -> bool:
        """Lower the model's estimated token quota. False if no smaller batch could fit."""
        batch, until = self.batch, self._now() + _LEARNED_S

        def lower(book: Book, _now: float) -> bool:
            book.quotas = {name: its for name, its in book.quotas.items() if its[1] > self._now()}
            enqueued = book.enqueued(batch)
            book.quotas[batch.group.quota] = (enqueued + batch.tokens // 2, until)
            if batch.lines == 1 and not enqueued:
                del book.quotas[batch.group.quota]
            return batch.group.quota in book.quotas

        return await self._place.book.change(lower)

    async def _find(self) -> None:
        """Look for a batch whose creation got no reply, and adopt it only if it is surely ours."""
        batch, api = self.batch, self._place.api_of(self.batch)
        known = {each.provider_id or "" for each in self._place.book.latest.batches.values()}
        wanted = BatchTraits(
            batch.name, batch.submitted_at, batch.lines, {*known, *batch.not_these}
        )
        if (found := await api.find(wanted)) is None:
            if self._now() - self._unsure_since > self._place.lease_s:
                await self._go_on("collecting", "batch")
        elif api.names_batches or (found.ended and await self._has_our_lines(api, found)):
            batch.provider_id = found.id
            await self._go_on("running")
        elif found.ended:
            batch.not_these.append(found.id)
            await self._go_on("submitting")

    async def _has_our_lines(self, api: BatchApi, found: BatchStatus) -> bool:
        async with aclosing(api.answers(found)) as answers:
            first = await anext(answers, None)
        return first is not None and first.custom_id.startswith(f"{self.batch.id}-")

    # Waiting

    async def _poll(self) -> None:
        batch, place = self.batch, self._place
        if (status := await self._status()) is None or status.ended:
            return await self._end(status)
        if not self._cancelled:
            if self._now() >= rules.cancel_at(batch, place.book.latest, place.provider):
                await place.cancel(batch)
                self._cancelled, batch.again = True, "standard"
            elif (cancels := await self._cancels()) != self._cancels_seen:
                self._cancelled = await place.cancel_if_unwanted(batch, cancels)
                self._cancels_seen = cancels
        batch.done = status.done
        return await self._go_on("running")

    async def _end(self, status: BatchStatus | None) -> None:
        batch, again = self.batch, self.batch.again
        if status and status.over_quota:
            again = "batch" if await self._lower_quota() else again
        elif status and any(line < batch.lines for line in status.bad_lines):
            again = "batch"
        elif again != "standard" and (cancels := await self._cancels()):
            members = (await self._place.members_of(batch)).values()
            again = "batch" if any(is_cancelled(e, batch, cancels) for e in members) else again

        def raise_quota(book: Book, _now: float) -> None:
            if its := book.quotas.get(batch.group.quota):
                book.quotas[batch.group.quota] = (its[0] * 5 // 4 + 1, its[1])

        if status and not status.over_quota:
            await self._place.book.change(raise_quota)
        await self._go_on("collecting", again)

    async def _keep_time(self) -> None:
        """If the provider neither ends the batch nor answers, its requests go on without it."""
        batch, place = self.batch, self._place
        is_late = self._now() >= rules.live_at(batch, place.book.latest, place.provider)
        if is_late and not batch.released and batch.state != "deleting":
            batch.released = True
            await self._go_on(batch.state, "standard")
        if batch.released and await self._parking.holds_any(place.name, batch.slot):
            await self._place.budgets.settle(batch.id, batch.group.team, batch.group.job, None)
            with closing(Collected(batch.as_ended(), {}, await self._cancels())) as collected:
                await self._parking.release(place.name, batch.slot, collected)
        if batch.released and self._now() - batch.begun_at > KEPT_S:
            await self._forget()

    def _rest_s(self) -> float:
        batch, book, provider = self.batch, self._place.book.latest, self._place.provider
        now = self._now()
        times = (rules.cancel_at(batch, book, provider), rules.live_at(batch, book, provider))
        return min([provider.batch_poll_s, *(at - now for at in times if at > now)])

    # Collecting

    async def _collect(self) -> None:
        batch, place, status = self.batch, self._place, await self._status()
        members, spent = await place.members_of(batch), defaultdict[str, float](float)
        is_priced = batch.released or self._place.budgets.apply_to(
            batch.group.team, batch.group.job
        )
        with closing(Collected(batch.as_ended(), members, await self._cancels())) as collected:
            if status:
                bad = set(status.bad_lines)
                collected.bad_lines = {id for number, id in enumerate(members) if number in bad}
                async with aclosing(place.api_of(batch).answers(status)) as answers:
                    async for answer in answers:
                        if answer.body and APIS[batch.group.api].error_in(answer.body) is None:
                            collected.add(answer)
                            if is_priced:
                                member = members.get(answer.line)
                                whose = member.namespace if member else batch.group.team
                                spent[whose] += await self._cost_of(answer.body, "batch")
                            await asyncio.sleep(0)
            dollars = sum(spent.values()) + batch.warming_usd
            await self._place.budgets.settle(batch.id, batch.group.team, batch.group.job, dollars)
            await self._parking.release(place.name, batch.slot, collected)
        await self._go_on("deleting")
        if batch.released:
            for namespace, cost in spent.items():
                place.services.on_unclaimed(place.name, namespace, batch.group.model, cost)

    async def _delete(self) -> None:
        batch, contents = self.batch, self._store.contents
        if batch.submitted_at:
            await self._place.api_of(batch).delete(batch.name, await self._status())
            await contents.remove([contents.name_of(members_at(batch))])
        await self._forget()

    # Its record

    async def _go_on(self, state: State, again: Tier | None = None) -> None:
        """Save the batch in a new state, which takes effect only once it is saved."""
        batch, place = self.batch, self._place
        batch.again = again or batch.again

        def save(book: Book, now: float) -> None:
            if (was := book.batches.get(batch.id)) and was.owner != place.owner:
                raise _TakenOver
            batch.due_at = min(batch.due_at, (was or batch).due_at)
            until = was.owned_until if was else now + place.lease_s
            book.batches[batch.id] = replace(batch, state=state, owned_until=until)
            book.slots = max(book.slots, batch.slot)

        await place.book.change(save)
        batch.state = state

    async def restore(self) -> None:
        """Put its record back, if the store has lost it."""
        if not self._ending:
            with suppress(_TakenOver):
                await self._go_on(self.batch.state)

    async def _forget(self) -> None:
        self._ending = True
        await self._place.book.change(lambda book, _: book.batches.pop(self.batch.id, None))

    async def _status(self) -> BatchStatus | None:
        """The batch's status at the provider, or None if the provider has no such batch."""
        try:
            if id := self.batch.provider_id:
                return await self._place.api_of(self.batch).status(id)
        except BatchError as error:
            if error.status != 404:
                raise
        return None

    async def _cancels(self) -> Cancels:
        return await recent_cancels(self._store.boards, self.batch.begun_at)

    async def _cost_of(self, answer: jsontext.Json, tier: Tier) -> float:
        place, group = self._place, self.batch.group
        usage_of = (await place.services.prices.load()).usage_of
        return usage_of(place.provider, APIS[group.api], group.model, answer, tier).cost_usd or 0
