"""From a request's chunks to one unbroken run of events."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from resay.apis.base import Api
from resay.client.replies import Replies
from resay.jsontext import Json
from resay.messages import Chunk, RequestFailed, Result, StreamBroken


class Follower:
    """Follows the first stream that a request gets. A redelivery may start others."""

    def __init__(self, api: Api, body: Json, replies: Replies) -> None:
        self.result: Result | None = None
        self._api = api
        self._body = body
        self._replies = replies
        self._answer: str | None = None
        self._seq = 0
        self._whole = False

    async def batches(self, first: Chunk | Result) -> AsyncIterator[list[Json]]:
        """Raises RequestFailed, StreamBroken or ResultTimeout."""
        reply = first
        while isinstance(reply, Chunk):
            if reply.seq == self._seq and self._answer in (None, reply.answer):
                self._answer, self._seq, self._whole = reply.answer, self._seq + 1, reply.last
                yield reply.events
            reply = await self._replies.next()
        self.result = reply
        if reply.error:
            raise RequestFailed(reply)
        if self._answer is None:
            yield self._api.replay(self._body, reply.body)
        elif not self._whole:
            slow = self._replies.overflowed
            cause = "it was not read fast enough" if slow else "a worker or its connection was lost"
            raise StreamBroken(
                f"The stream broke off: {cause}. Ask again for the whole answer", reply
            )


class Stream:
    """The events of a streamed answer. Iterate over it once; then `result` is there."""

    def __init__(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> None:
        self._follower: Follower | None = None
        self._events = self._run(api, body, send)

    def __aiter__(self) -> AsyncIterator[Json]:
        return self._events

    @property
    def result(self) -> Result:
        if self._follower is None or self._follower.result is None:
            raise RuntimeError("A stream has its result only when its events have all been read")
        return self._follower.result

    async def aclose(self) -> None:
        """Stop reading. The call goes on, and its answer is stored."""
        await self._events.aclose()

    async def _run(
        self, api: Api, body: Json, send: Callable[[], AbstractAsyncContextManager[Replies]]
    ) -> AsyncGenerator[Json]:
        async with send() as replies:
            self._follower = Follower(api, body, replies)
            async for events in self._follower.batches(await replies.next()):
                for event in events:
                    yield event
