"""Stops the requests in a worker that have been cancelled."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from resay.backends.store.base import Address
from resay.backends.store.jobs import (
    CANCELLED_S,
    Cancels,
    cancel_of_request,
    cancel_of_run,
    is_of_run,
)
from resay.core.errors import CacheDown
from resay.engine.plan import Plan
from resay.protocol.messages import JobTerms

KNOWN_WITHIN_S = 0.1  # no call begins on older knowledge of what is cancelled
_CALL_ENDS_WITHIN_S = 0.5  # of one that is cancelled while it is under way
_MOST_REMEMBERED = 10_000


_T = TypeVar("_T")


class Cancellation:
    """Ends one request's waits when it is cancelled, and its try only if the flag says so."""

    def __init__(
        self,
        addresses: list[Address],
        scope: asyncio.Timeout,
        refresh: Callable[[], Awaitable[None]],
    ) -> None:
        self.addresses = addresses
        self.begun_at: float | None = None
        self.cancelled = False
        self._state: Literal["waiting", "calling", "answered"] = "waiting"
        self._flags: set[bytes | None] = set()
        self._scope = scope
        self._refresh = refresh

    @property
    def calling(self) -> bool:
        return self._state == "calling"

    @property
    def answered(self) -> bool:
        return self._state == "answered"

    def note(self, flags: Iterable[bytes | None] = ()) -> None:
        self._flags.update(flags)
        ends_wait = self._state == "waiting" and any(self._flags)
        ends_try = self.calling and b"calling" in self._flags
        if (ends_wait or ends_try) and not self.cancelled:
            self.cancelled = True
            self._scope.reschedule(0)

    async def stop_if_cancelled(self) -> None:
        if self.cancelled:
            await asyncio.Future()  # the scope ends this in the next turn of the loop

    async def before_try(self, now: float) -> None:
        await self._refresh()
        await self.stop_if_cancelled()
        self.begun_at, self._state = self.begun_at or now, "calling"

    def after_failure(self) -> None:
        """Another try would be a new call."""
        self._state = "waiting"
        self.note()

    def after_answer(self) -> None:
        """What has been paid for is stored and counted."""
        self._state = "answered"
        if self.cancelled and not self._scope.expired():
            self._scope.reschedule(None)


class Cancellations:
    """Watches the store for cancels of the requests that this process works on.

    It polls one value, and reads more only if that changes. It remembers the cancels that it has
    seen, so that they hold while the store is away.
    """

    def __init__(self, cancels: Cancels) -> None:
        self._cancels = cancels
        self._watched: set[Cancellation] = set()
        self._busy = asyncio.Event()
        self._reading = asyncio.Lock()
        self._read_at = -math.inf
        self._latest: bytes | None = None
        self._remembered: dict[Address, float] = {}  # until when, with the oldest first

    @property
    def calling(self) -> int:
        """The requests that have a try under way."""
        return sum(each.calling for each in self._watched)

    async def cancel(self, address: Address) -> None:
        """Raises CacheDown, but this worker knows of it even then."""
        self._remember(address)
        for each in self._watched:
            if address in each.addresses:
                each.note([b"waiting"])
        await self._cancels.put(address, b"waiting")

    def none(self) -> Cancellation:
        """For a request whose answer has been paid for, and which no cancel ends."""
        return Cancellation([], asyncio.timeout(None), self._refresh)

    async def unless_cancelled(
        self, plan: Plan, job: JobTerms | None, work: Callable[[Cancellation], Awaitable[_T]]
    ) -> _T | None:
        await self._refresh()
        try:
            async with asyncio.timeout(None) as scope:
                self._watched.add(its := Cancellation(_addresses(plan, job), scope, self._refresh))
                self._busy.set()
                try:
                    if self._remembered:
                        its.note(b"waiting" for at in its.addresses if self._remembers(at))
                    if not its.cancelled and (self._latest or self._reading.locked()):
                        with suppress(CacheDown):
                            await self._look_at([its])
                    await its.stop_if_cancelled()
                    return await work(its)
                finally:
                    self._watched.remove(its)
        except TimeoutError:
            if scope.expired():
                return None
            raise

    async def run(self) -> None:
        while await self._busy.wait():
            all_begun = all(each.begun_at for each in self._watched)
            await asyncio.sleep(_CALL_ENDS_WITHIN_S if all_begun else KNOWN_WITHIN_S * 0.7)
            if self._watched:
                await self._refresh(KNOWN_WITHIN_S / 2)
            else:
                self._busy.clear()

    async def _refresh(self, older_than_s: float = KNOWN_WITHIN_S) -> None:
        clock = asyncio.get_running_loop().time
        if self._read_at >= (wanted := clock() - older_than_s):
            return
        async with self._reading:
            if self._read_at < wanted:
                asked_at = clock()
                with suppress(CacheDown):
                    if (latest := await self._cancels.latest()) != self._latest:
                        await self._look_at(list(self._watched))
                        self._latest = latest
                self._read_at = asked_at

    async def _look_at(self, requests: Sequence[Cancellation]) -> None:
        addresses: set[Address] = {address for each in requests for address in each.addresses}
        flags = await self._cancels.flags(list(addresses)) if addresses else {}
        for address, flag in flags.items():
            if flag and is_of_run(address):  # a single request has now had its cancel
                self._remember(address)
        for each in requests:
            if each in self._watched:
                each.note([flags[address] for address in each.addresses])

    def _remember(self, address: Address) -> None:
        if not self._remembers(address):
            self._remembered[address] = asyncio.get_running_loop().time() + CANCELLED_S
        if len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]

    def _remembers(self, address: Address) -> bool:
        return self._remembered.get(address, -math.inf) > asyncio.get_running_loop().time()


def _addresses(plan: Plan, job: JobTerms | None) -> list[Address]:
    runs = filter(None, (plan.run and plan.run.id, job and job.run))
    flags = [cancel_of_run(plan.namespace, str(run)) for run in runs]
    return [cancel_of_request(plan.namespace, plan.id), *flags]
