"""What comes back for one request, until its caller reads it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from resay.core.errors import ResayError, ResultTimeout
from resay.core.jsontext import Json
from resay.core.memory import SMALL, BytePool
from resay.protocol.apis.base import Api
from resay.protocol.messages import CacheInfo, Chunk, RequestFailed, Result, StreamBroken

MAX_UNREAD_BYTES = 8 << 20  # of one stream


class Replies:
    """The chunks and the first result of one request. `advice` says why none may have come.

    The time is for the whole result, unless it is `live`. Each chunk then starts it again.
    """

    def __init__(
        self,
        timeout_s: float,
        advice: Callable[[], Awaitable[str]],
        unread: BytePool,
        *,
        live: bool,
    ) -> None:
        self._live = live
        self.overflowed = False  # whether chunks were dropped because nobody read them
        self.answered = False
        self.gave_answer = False  # whether its reader has had some of an answer, and no error
        self.answered_as: CacheInfo | None = None  # what the cache did, if the result is no error
        self.on_close: list[Callable[[], None]] = []
        self._advice = advice
        self._budget = unread
        self._timeout_s = timeout_s
        self._deadline = asyncio.get_running_loop().time() + timeout_s
        self._unread: deque[tuple[Chunk | Result, int]] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()
        self._wait: asyncio.Timeout | None = None
        self._failure: ResayError | None = None

    def put(self, reply: Chunk | Result, size: int) -> None:
        if isinstance(reply, Chunk):
            if self._live:
                self._deadline = asyncio.get_running_loop().time() + self._timeout_s
            allowed = MAX_UNREAD_BYTES if self._budget.has_room else SMALL
            self.overflowed = self.overflowed or self._unread_bytes > allowed
            if self.overflowed:
                return
        else:
            self.answered, size = True, 0
            self.answered_as = None if reply.error or reply.fallback else reply.cache
        self._unread.append((reply, size))
        self._unread_bytes += size
        self._budget.take(size)
        self._arrived.set()

    def fail(self, error: ResayError) -> None:
        """End the present wait, and any later one, with this error."""
        self._failure = self._failure or error
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    def close(self) -> None:
        self._budget.give_back(self._unread_bytes)
        self._unread.clear()
        self._unread_bytes = 0
        while self.on_close:
            self.on_close.pop()()

    async def arrives_within(self, seconds: float) -> bool:
        """Whether `next` has a reply to give by then."""
        if not self._unread:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._arrived.set)
            try:
                async with self.in_time():
                    await self._arrived.wait()
            finally:
                timer.cancel()
        return bool(self._unread)

    async def next(self) -> Chunk | Result:
        if not self._unread:
            self._arrived.clear()
            async with self.in_time():
                await self._arrived.wait()
        reply, size = self._unread.popleft()
        self._unread_bytes -= size
        self._budget.give_back(size)
        if isinstance(reply, Result):
            self.gave_answer = reply.error is None
        elif reply.events:
            self.gave_answer = True
        return reply

    async def result(self) -> Result:
        while isinstance(reply := await self.next(), Chunk):
            pass
        return reply

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        if self._failure:
            raise self._failure
        try:
            async with asyncio.timeout_at(self._deadline) as self._wait:
                try:
                    yield
                finally:
                    self._wait = None
        except TimeoutError:
            raise self._failure or ResultTimeout(
                f"No result within {self._timeout_s:g} s. {await self._advice()}"
            ) from None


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
