"""Deferred requests wait in the cache file, so that they outlive the command that sent them.

Format 1: a thread with no namespace for each slot, whose values are MessagePack.
"""

import asyncio
import hashlib
import math
import secrets
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Struct

from resay.backends.store import packing
from resay.backends.store.base import Address, Threads
from resay.core import jsontext
from resay.core.tasks import cancel_all
from resay.engine.collected import Collected
from resay.engine.plan import Plan
from resay.protocol.messages import JobTerms

_AT_ONCE = 256
_RETURNED_S = 3600


class ParkedRequest(Struct):
    """A message, with all that it needs to be taken up again."""

    message: bytes  # packed
    priority: int
    sent_at: float
    sample: int | None
    job: JobTerms | None
    process: str = ""  # that waits for its result, if one does
    tag: str = ""  # by which that process knows it


Serve = Callable[[ParkedRequest, Collected | None], Awaitable[None]]


class FileParking:
    """The Parking in the cache file. Its methods raise CacheDown.

    `serve` takes a request to its end. One that another process waits for is only given its
    answer to store, and is then returned to that process.
    """

    def __init__(self, threads: Threads, serve: Serve) -> None:
        self.process = secrets.token_hex(6)
        self._threads = threads
        self._serve = serve

    async def park(
        self, plan: Plan, slot: int, request: ParkedRequest, *, is_resumed: bool
    ) -> None:
        """A job that `is_resumed` takes the place that its request had in an earlier run."""
        named = jsontext.encode(
            (plan.namespace, plan.id, plan.key, "" if is_resumed else request.tag)
        )
        name, packed = hashlib.sha256(named).hexdigest()[:32], msgspec.msgpack.encode(request)
        await self._threads.write(_slot(plan.provider, slot), {name: packed}, math.inf)

    async def slots(self, provider: str) -> int:
        return 0  # they are in one file with the book

    async def holds_any(self, provider: str, slot: int) -> bool:
        return bool(await self._threads.names(_slot(provider, slot), "", math.inf, 1))

    async def make_ready(self, provider: str, slot: int) -> bool:
        return not await self.holds_any(provider, slot)

    async def release(self, provider: str, slot: int, collected: Collected) -> None:
        await self._serve_all(_slot(provider, slot), math.inf, collected)

    async def take_returned(self) -> None:
        await self._serve_all(_returned(self.process), _RETURNED_S, None)

    async def _serve_all(self, thread: Address, life_s: float, collected: Collected | None) -> None:
        async def serve(names: list[str]) -> None:
            while names:
                [packed] = await self._threads.read(thread, [name := names.pop()], life_s)
                if packed:
                    await self._serve(
                        its := msgspec.msgpack.decode(packed, type=ParkedRequest), collected
                    )
                    if its.process not in ("", self.process):
                        await self._threads.write(
                            _returned(its.process), {name: packed}, _RETURNED_S
                        )
                    await self._threads.write(thread, {name: None}, life_s)

        while names := await self._threads.names(thread, "", life_s, 20_000):
            serving = [asyncio.create_task(serve(names)) for _ in names[:_AT_ONCE]]
            try:
                await asyncio.gather(*serving)
            finally:
                await cancel_all(serving)


def message_of(request: ParkedRequest) -> bytes:
    return packing.payload_of(request.message)


def _slot(provider: str, slot: int) -> Address:
    return Address("session", "", f"deferred {provider} {slot}")


def _returned(process: str) -> Address:
    return Address("session", "", f"returned {process}")
