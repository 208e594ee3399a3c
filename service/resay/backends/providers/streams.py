"""Reads a provider's stream: relays its events, assembles its answer, and finds its end."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from resay.core import jsontext
from resay.core.jsontext import Json
from resay.protocol.apis import sse
from resay.protocol.apis.base import Api, Assembler, StreamPart
from resay.protocol.apis.texts import EventDecoder

_LATER_DETAIL_S = 1


class StreamListener(Protocol):
    """Whoever is told of a stream as it arrives."""

    def opened(self, request_id: str | None) -> None:
        """The provider has begun a reply. This may come once for each try."""

    def answering(self) -> None:
        """A reply that is not a stream has begun its answer."""

    async def relay(self, parts: list[StreamPart]) -> None:
        """Some bytes have come. There are no parts if those held no event that is due."""

    def rest_s(self) -> float:
        """How long further events are to gather before they are relayed."""


class Ending(NamedTuple):
    """How a stream ended. Without an answer or an error, it was cut."""

    answer: Json | None = None
    error: Json | None = None  # the event that reports it
    unreadable: bool = False  # whether an event was not JSON


class StreamReader:
    """Reads one stream to its end."""

    def __init__(self, api: Api, assembler: Assembler, listener: StreamListener) -> None:
        self.begun = False  # whether anything has gone to the listener
        self._api = api
        self._assembler = assembler
        self._listener = listener
        self._decoder = EventDecoder()
        # The events before the first of substance are held, so that a failed try can be repeated.
        self._due: list[StreamPart] = []
        self._ending: Ending | None = None
        self._vague_error: Json | None = None

    async def read(self, blocks: AsyncIterator[bytes]) -> Ending:
        """Read up to the stream's last event, and nothing after it."""
        parser = self._api.parser()
        try:
            async with asyncio.timeout(None) as detail:
                async for block in blocks:
                    await self._take(parser.feed(block))
                    if self._ending:
                        return self._ending
                    if self._vague_error and detail.when() is None:
                        detail.reschedule(asyncio.get_running_loop().time() + _LATER_DETAIL_S)
        except TimeoutError:
            if not detail.expired():
                raise
        await self._take(parser.close())
        if self._ending:
            return self._ending
        if self._vague_error:
            return Ending(error=self._vague_error)
        # Gemini ends a stream that fails with its error as bare JSON.
        bare = jsontext.decode_reply(bytes(parser.stray).strip(b"[] ")) or {}
        error = bare if self._api.error_in(bare) is not None else None
        return Ending(self._assembler.answer(saw_done=False), error)

    async def _take(self, batch: list[bytes]) -> None:
        for data in batch:
            if self._ending is None:
                self._ending = self._step(data)
        if self._ending and self._ending.answer:
            self.begun = True
        parts, self._due = (self._due, []) if self.begun else ([], self._due)
        await self._listener.relay(parts)

    def _step(self, data: bytes) -> Ending | None:
        if data.strip() == sse.DONE:
            return self._end(saw_done=True)
        if (event := self._decoder.decode(data)) is None:
            return Ending(error=self._vague_error, unreadable=True)
        if (error := self._api.error_in(event)) is not None:
            self._vague_error = event
            return Ending(error=event) if error else None  # a later event may say what it was
        if self._vague_error:
            return None
        self.begun = self.begun or not self._api.is_preamble(event)
        self._due.append(self._assembler.feed(event))
        return self._end(saw_done=False) if self._assembler.ended else None

    def _end(self, *, saw_done: bool) -> Ending:
        if self._vague_error:
            return Ending(error=self._vague_error)
        if (last := self._assembler.flush()).events:
            self._due.append(last)
        return Ending(self._assembler.answer(saw_done=saw_done))
