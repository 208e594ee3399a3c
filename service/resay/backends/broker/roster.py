"""The roster of dispatch queues. AMQP cannot list queues, so the store does.

Format 1: on the board `queues`, a note under each queue's name, with its provider and its team as
JSON. On the board `providers`, an empty note for each provider that a running worker has.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from resay.backends.broker.queues import Queues
from resay.backends.store.base import Boards
from resay.core import jsontext

_LISTED_S = 30 * 86400  # after a worker last had it in its settings
_SERVED_S = 8


class Route(NamedTuple):
    """Whose misses a dispatch queue holds."""

    provider: str
    team: str


_decode = msgspec.json.Decoder(Route).decode


class Roster:
    """Reads and writes the roster. Reading raises CacheDown."""

    def __init__(self, boards: Boards, queues: Queues) -> None:
        self._boards = boards
        self._queues = queues

    async def add(self, routes: Iterable[Route]) -> bool:
        notes = {self._queues.dispatch(*each).name: jsontext.encode(each) for each in routes}
        return await self._boards.post("queues", notes, _LISTED_S)

    async def routes(self) -> set[Route]:
        found = set()
        for note in (await self._boards.read("queues")).values():
            with suppress(*jsontext.UNREADABLE):
                found.add(_decode(note))
        return found

    async def serve(self, providers: Iterable[str]) -> bool:
        """Say that a worker has these. It must be said again within a few seconds."""
        return await self._boards.post("providers", dict.fromkeys(providers, b""), _SERVED_S)

    async def served(self) -> Collection[str]:
        return await self._boards.read("providers")
