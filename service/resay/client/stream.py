"""A streamed answer, as the Python client gives it."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from resay.core.jsontext import Json
from resay.engine.channel.replies import ChunkReader, Replies
from resay.protocol.apis.base import Api
from resay.protocol.messages import Result


class Stream:
    """The events of a streamed answer. Iterate over it once; then `result` is there."""

    def __init__(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> None:
        self._reader: ChunkReader | None = None
        self._events = self._run(api, body, send)

    def __aiter__(self) -> AsyncIterator[Json]:
        return self._events

    @property
    def result(self) -> Result:
        if self._reader is None or self._reader.result is None:
            raise RuntimeError("A stream has its result only when its events have all been read")
        return self._reader.result

    async def aclose(self) -> None:
        """Stop reading. The call goes on, and its answer is stored."""
        await self._events.aclose()

    async def _run(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> AsyncGenerator[Json]:
        async with send() as replies:
            self._reader = ChunkReader(api, body, replies)
            async for events in self._reader.batches():
                for event in events:
                    yield event
