"""From a request's chunks to one unbroken run of events."""

from collections.abc import AsyncIterator

from resay.core.jsontext import Json
from resay.protocol.apis.base import Api
from resay.protocol.messages import Chunk, RequestFailed, Result, StreamBroken
from resay.relay.replies import Replies


class ChunkReader:
    """Follows the first stream that a request gets. A redelivery may start others."""

    def __init__(self, api: Api, body: Json, replies: Replies) -> None:
        self.result: Result | None = None
        self._api = api
        self._body = body
        self._replies = replies
        self._answer: str | None = None
        self._seq = 0
        self._whole = False

    async def batches(
        self, reply: Chunk | Result | None = None, quiet_s: float | None = None
    ) -> AsyncIterator[list[Json]]:
        """Raises RequestFailed, StreamBroken or ResultTimeout.

        `reply` is the first, if that has been read. An empty batch comes after each `quiet_s`.
        """
        while not isinstance(reply, Result):
            if reply and self._follows(reply):
                self._answer, self._seq, self._whole = reply.answer, self._seq + 1, reply.last
                if reply.events:
                    yield reply.events
            elif reply:
                yield []
            while quiet_s and not await self._replies.arrives_within(quiet_s):
                yield []
            reply = await self._replies.next()
        self.result = reply
        if reply.error:
            raise RequestFailed(reply)
        if self._answer is None:
            yield self._api.replay(self._body, reply.body or {})
        elif not self._whole:
            slow = self._replies.overflowed
            cause = "it was not read fast enough" if slow else "a worker or its connection was lost"
            raise StreamBroken(
                f"The stream broke off: {cause}. Ask again for the whole answer", reply
            )

    def _follows(self, chunk: Chunk) -> bool:
        keep_alive = not (chunk.events or chunk.last)
        return not keep_alive and chunk.seq == self._seq and self._answer in (None, chunk.answer)
