"""Puts one provider's deferred requests into batches, and sees that each batch has an owner."""

import asyncio
import math
import secrets
from contextlib import suppress

from msgspec.structs import replace

from resay.backends.providers.batches import FORMATS
from resay.backends.providers.guess import estimate_tokens
from resay.backends.store.base import Address
from resay.core import jsontext
from resay.core.errors import BrokerDown, CacheCommandError, CacheDown
from resay.core.settings import shown_url
from resay.core.tasks import Interrupted, cancel_all
from resay.engine import prompt_cache
from resay.engine.collected import LookAgain, Member, Parked, Parking, line_of
from resay.engine.deferred.book import Batch, Book, Group, SharedBook, State, gathering_times
from resay.engine.deferred.driver import BatchDriver
from resay.engine.deferred.gathering import Gathering, Line
from resay.engine.deferred.workplace import Workplace
from resay.engine.pending import PendingRequest
from resay.engine.results import echo_of
from resay.protocol.apis import APIS

_MOST_SLOTS = 256
_FRESH_S = 0.5  # how long a twin may rely on the last reading of the book
_LAST_S = 10  # how long a stopping process waits for a batch to be created or deleted


class Deferrer:
    """Adds requests to one provider's batches, and runs a driver for each batch that it owns.

    The process that opens a batch owns it. If that one stops, any other takes it over.
    """

    def __init__(self, place: Workplace) -> None:
        self.book: SharedBook = place.book
        self._place = place
        self._now = place.services.clock.now
        self._parking: Parking | None = None
        self._open: dict[Group, Gathering] = {}
        self._opening = asyncio.Lock()
        self._drivers: dict[str, tuple[BatchDriver, asyncio.Task[None]]] = {}
        self._read_at = self._swept_at = -math.inf
        self._slots: int | None = None

    # A request

    async def join_twin(self, request: PendingRequest, due_at: float) -> Parked | LookAgain | None:
        """Park a request with the batch that has its line already, if any. Raises CacheDown."""
        [named] = await self._place.services.store.values.get_many([_address(request)])
        if not named or (id := named.decode(errors="replace")) == request.requester.left_batch:
            return None
        if id not in self.book.latest.batches or self._now() - self._read_at > _FRESH_S:
            self._read_at = self._now()
            await self.book.read()
        batch = self.book.latest.batches.get(id)
        if batch is None or batch.released or batch.state == "deleting":
            request.requester.left_batch = id
            return LookAgain()  # its answers may have been stored since this request looked
        if due_at < batch.due_at - 1:

            def bring_forward(book: Book, _now: float) -> None:
                if its := book.batches.get(id):
                    its.due_at = min(its.due_at, due_at)

            await self.book.change(bring_forward)
        await request.requester.park(batch.slot)
        return Parked()

    async def add(
        self, request: PendingRequest, due_at: float, dollars: tuple[float, float]
    ) -> bool:
        """Park a request, and give it a line. False if it can have none. Raises CacheDown."""
        plan, place = request.plan, self._place
        endpoint = await place.endpoint_for(plan)
        if endpoint is None or self.book.latest.no_route_until > self._now():
            return False
        body = plan.api.as_sent(plan.upstream_body(), with_usage=False)
        encoded, inputs = jsontext.encode(body), len(plan.wanted) if plan.wanted else 1
        if len(encoded) > FORMATS[plan.api.batch_format].most_bytes / 2:
            return False
        group = Group(
            shown_url(place.provider.base_url),
            endpoint,
            plan.api.name,
            plan.model,
            tuple(sorted(plan.sent_headers.items())),
            plan.team,
            request.requester.job,
            int(math.log2(plan.within_s)),
        )
        run = plan.run.id if plan.run else None
        member = Member(plan.namespace, plan.id, run, echo_of(plan), plan.wanted)
        prefixes, cache = [], prompt_cache.cache_for(plan)
        if cache and cache.in_batches and place.provider.prompt_cache:
            prefixes = prompt_cache.prefixes_of(plan, body, cache)
            if cache.marker:
                own = prompt_cache.has_own_markers(plan)
                prefixes = [each for each in prefixes if (each.marked if own else each.markable)]
            else:  # the cache is automatic
                prefixes = [each._replace(marked=True) for each in prefixes]
        line = Line(line_of(plan), member, estimate_tokens(body), dollars, prefixes, inputs)
        while not ((gathering := self._open.get(group)) and gathering.takes(len(encoded), inputs)):
            async with self._opening:
                if self._open.get(group) is gathering and not await self._open_batch(group, due_at):
                    return False
        with gathering.adding(line, encoded):
            batch = gathering.batch
            batch.due_at = min(batch.due_at, due_at)
            await request.requester.park(batch.slot)
            await self._tell_twins(request, batch, due_at - self._now() + 3600)
        return True

    async def _tell_twins(self, request: PendingRequest, batch: Batch, life_s: float) -> None:
        """Record which batch has a line. Without that, a twin would pay for a line of its own."""
        services, named = self._place.services, {_address(request): batch.id.encode()}
        with suppress(Interrupted):
            while True:
                try:
                    return await services.store.values.put_many(named, life_s)
                except CacheCommandError:
                    return None
                except CacheDown:
                    async with services.until_drain.wait(request.patience_s(self._now())):
                        await asyncio.sleep(0.1)
                        await services.store.health.usable.wait()

    async def _open_batch(self, group: Group, due_at: float) -> bool:
        """Start gathering a batch, or return False if no slot is free."""
        assert self._parking
        provider, now = self._place.provider, self._now()
        while True:
            batch = await self._take_slot(Batch(secrets.token_hex(6), 0, group, now, due_at))
            if batch is None:
                return False
            try:
                if await self._parking.make_ready(self._place.name, batch.slot):
                    break
            except BaseException:
                self._drive(batch)
                raise
            self._drive(batch)  # with no lines, it keeps the slot until that answers and is empty
        limits = FORMATS[APIS[group.api].batch_format]
        self._open[group] = gathering = Gathering(
            batch, limits, lambda: gathering_times(batch, self.book.latest, provider)
        )
        self._drive(batch, gathering)
        return True

    async def _take_slot(self, new: Batch) -> Batch | None:
        """Record a batch in the slot that it names, or in the first free one if it names none."""

        def take(book: Book, now: float) -> Batch | None:
            free = {*range(1, _MOST_SLOTS + 1)} - {each.slot for each in book.batches.values()}
            if not (slot := min(free & {new.slot} if new.slot else free, default=0)):
                return None
            owner, until = self._place.owner, now + self._place.lease_s
            book.batches[new.id] = replace(new, slot=slot, owner=owner, owned_until=until)
            book.slots = max(book.slots, slot)
            return replace(book.batches[new.id])

        return await self.book.change(take)

    # The batches

    def attach(self, parking: Parking) -> None:
        self._parking = parking

    async def run(self) -> None:
        """Renew leases, adopt ownerless batches and sweep slots, until the task is cancelled."""
        place = self._place
        while True:
            with suppress(CacheDown, BrokerDown):
                await self._keep_and_adopt()
                if self._now() - self._swept_at >= place.provider.batch_poll_s:
                    await self._sweep()
            await asyncio.sleep(min(place.provider.batch_poll_s, place.lease_s / 3))

    async def _keep_and_adopt(self) -> None:
        place = self._place

        def claim(book: Book, now: float) -> list[Batch]:
            for each in book.batches.values():
                own = self._drivers.get(each.id) if each.owner == place.owner else None
                is_free = each.owned_until < now and place.can_drive(each)
                if is_free or (own and each.owned_until - now < place.lease_s * 2 / 3):
                    each.owner, each.owned_until = place.owner, now + place.lease_s
                if own:
                    each.requests = own[0].batch.requests
            return [each for each in book.batches.values() if each.owner == place.owner]

        async with self._opening:
            for batch in await self.book.change(claim):
                if batch.id in self._drivers:
                    own = self._drivers[batch.id][0].batch
                    own.due_at = min(own.due_at, batch.due_at)
                else:
                    self._drive(replace(batch))
        for id, (driver, task) in list(self._drivers.items()):
            if (its := self.book.latest.batches.get(id)) is None:
                await driver.restore()
            elif its.owner != place.owner:
                task.cancel()

    async def _sweep(self) -> None:
        """Release what waits in a slot that no batch has, as after the store has lost the book."""
        assert self._parking
        name, book = self._place.name, self.book.latest
        if self._slots is None or (self._slots and not book.slots):
            self._slots = await self._parking.slots(name)
        self._slots, self._swept_at = max(self._slots, book.slots), self._now()
        for slot in {*range(1, self._slots + 1)} - {each.slot for each in book.batches.values()}:
            if await self._parking.holds_any(name, slot):
                group, now = Group(shown_url(self._place.provider.base_url)), self._now()
                empty = Batch(secrets.token_hex(6), slot, group, now, now)
                async with self._opening:
                    if batch := await self._take_slot(empty):
                        self._drive(batch)

    def _drive(self, batch: Batch, gathering: Gathering | None = None) -> None:
        assert self._parking
        driver = BatchDriver(self._place, self._parking, batch, gathering)
        self._drivers[batch.id] = (driver, task := asyncio.create_task(driver.run()))

        def forget(_task: object) -> None:
            del self._drivers[batch.id]
            if gathering:
                gathering.close()
                if self._open.get(batch.group) is gathering:
                    del self._open[batch.group]

        task.add_done_callback(forget)

    async def submit_all(self) -> None:
        """Submit what has been gathered now, and wait until the provider has it."""
        for gathering in self._open.values():
            gathering.end()
        await self._until_none_is("gathering", "submitting")

    async def tidy_up(self) -> None:
        """Give batches that have ended a moment to be deleted from the provider."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_S):
                await self._until_none_is("collecting", "deleting")

    async def _until_none_is(self, *states: State) -> None:
        while any(driver.batch.state in states for driver, _ in self._drivers.values()):
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """Stop the drivers, and give up this process's batches so that another can adopt them."""
        drivers = list(self._drivers.values())
        await cancel_all(task for driver, task in drivers if not driver.is_creating)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_S):
                while any(driver.is_creating for driver, _ in drivers):
                    await asyncio.sleep(0.02)
        await cancel_all(task for _, task in drivers)

        def disown(book: Book, _now: float) -> None:
            for each in book.batches.values():
                if each.owner == self._place.owner:
                    each.owned_until = 0

        if drivers:
            with suppress(CacheDown):
                await self.book.change(disown)


def _address(request: PendingRequest) -> Address:
    return Address("deferred", request.plan.namespace, line_of(request.plan))
