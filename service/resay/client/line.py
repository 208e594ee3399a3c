"""A client's line to the workers: publish a request, and get the replies that belong to it."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from resay import jsontext
from resay.broker.consumer import Consumer
from resay.broker.delivery import Delivery
from resay.broker.link import Link
from resay.broker.publisher import Publisher, TooLarge
from resay.broker.queues import Queues
from resay.broker.wire import Outgoing
from resay.errors import BrokerDown, Refused, ResultTimeout
from resay.logs import get_logger
from resay.messages import Chunk, Result, decode_reply
from resay.tasks import Tasks, cancel_all
from resay.tracing import Tracer

log = get_logger(__name__)

INTERACTIVE, BULK = 5, 1  # RabbitMQ 4.2 has two levels: up to 4, and from 5
MAX_UNREAD_BYTES = 8 << 20  # of one stream
_PREFETCH = 256


class Replies:
    """The chunks and the first result of one request."""

    def __init__(self, line: "Line", timeout_s: float) -> None:
        self.overflowed = False  # whether chunks were dropped because nobody read them
        self.answered = False
        self._line = line
        self._timeout_s = timeout_s
        self._deadline = asyncio.get_running_loop().time() + timeout_s
        self._unread: deque[tuple[Chunk | Result, int]] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()

    def put(self, reply: Chunk | Result, size: int) -> None:
        if isinstance(reply, Chunk):
            self.overflowed = self.overflowed or self._unread_bytes > MAX_UNREAD_BYTES
            if self.overflowed:
                return
        else:
            self.answered = True
        self._unread.append((reply, size))
        self._unread_bytes += size
        self._arrived.set()

    async def next(self) -> Chunk | Result:
        if not self._unread:
            self._arrived.clear()
            async with self.in_time():
                await self._arrived.wait()
        reply, size = self._unread.popleft()
        self._unread_bytes -= size
        return reply

    async def result(self) -> Result:
        while isinstance(reply := await self.next(), Chunk):
            pass
        return reply

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(self._deadline):
                yield
        except TimeoutError:
            advice = await self._line.why_no_worker() or self._line.advice_when_slow()
            raise ResultTimeout(f"No result within {self._timeout_s:g} s. {advice}") from None


class Line:
    """Make it inside a running event loop. It connects, and reconnects, by itself."""

    def __init__(self, url: str, prefix: str, tracer: Tracer) -> None:
        self._tracer = tracer
        self._queues = Queues(prefix)
        self._link = Link(url, "client consuming")
        self._publisher = Publisher(Link(url, "client publishing"))
        self._consumer = Consumer(self._link, self._queues.new_replies(), _PREFETCH, self._receive)
        self._consumer.on_stuck = self._move_to_new_queue
        self._waiting: dict[str, Replies] = {}
        self._published: dict[str, Outgoing] = {}
        self._resending = Tasks()
        self._abandoned = False  # whether a result may still come that nobody waits for
        self._asking = asyncio.Lock()
        self._workers_seen_at = float("-inf")
        self.consuming = asyncio.create_task(self._consumer.run())  # ends only with a ConfigError

    @property
    def connected(self) -> bool:
        return self._consumer.attached.is_set() and self._link.connected

    async def wait_connected(self, seconds: float) -> None:
        """Raises BrokerDown, or ConfigError if the broker refuses this user."""
        attached = asyncio.create_task(self._consumer.attached.wait())
        try:
            both = (attached, self.consuming)
            await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            attached.cancel()
        if self.consuming.done():
            self.consuming.result()
        if not self.connected:
            raise BrokerDown(self._broker_problem())

    @asynccontextmanager
    async def send(self, request: bytes, priority: int, timeout_s: float) -> AsyncIterator[Replies]:
        """Publish a request. Replies that come after the block has ended are dropped."""
        correlation_id = secrets.token_hex(12)  # not the request's id, which may be sent twice
        replies = self._waiting[correlation_id] = Replies(self, timeout_s)
        try:
            with self._tracer.span(f"send {self._queues.requests.name}", "PRODUCER"):
                message = Outgoing(request, correlation_id, None, priority, self._tracer.headers())
                async with replies.in_time():
                    await self._publish(correlation_id, message)
            yield replies
        finally:
            del self._waiting[correlation_id]
            if self._published.pop(correlation_id, None) and not replies.answered:
                self._abandoned = True

    async def _publish(self, correlation_id: str, message: Outgoing) -> None:
        await self._consumer.attached.wait()
        if correlation_id not in self._waiting:
            return
        self._published[correlation_id] = message
        try:
            addressed = message._replace(reply_to=self._consumer.queue.name)
            await self._publisher.put(self._queues.requests, addressed)
        except TooLarge as error:
            raise Refused("too_large", f"The request cannot be published: {error}") from None

    def _move_to_new_queue(self) -> None:
        """Ask again for what is outstanding. A request that keeps its id is not paid twice."""
        self._consumer.queue = self._queues.new_replies()
        while self._published:
            self._resending.start(self._publish(*self._published.popitem()))

    def _receive(self, delivery: Delivery) -> None:
        delivery.ack()
        if replies := self._waiting.get(delivery.correlation_id or ""):
            try:
                replies.put(decode_reply(delivery.body), len(delivery.body))
            except jsontext.UNREADABLE:
                log.warning("unreadable reply", queue=self._consumer.queue.name)

    async def why_no_worker(self) -> str | None:
        """Why nothing would take a request now, if that is so. Asks at most once a second."""
        if not self.connected:
            return self._broker_problem()
        queue = self._queues.requests.name
        async with self._asking:
            if time.monotonic() - self._workers_seen_at < 1:
                return None
            try:
                async with asyncio.timeout(3):
                    state = await self._link.queue_state(queue)
            except (BrokerDown, TimeoutError):
                return self._broker_problem()
            if not (state and state.consumers):
                return f"No worker is consuming {queue}. Start one with `resay worker`"
            self._workers_seen_at = time.monotonic()
        return None

    def advice_when_slow(self) -> str:
        return (
            f"Workers are consuming {self._queues.requests.name}, so the provider may be slow, "
            "paused or behind a backlog. Run `resay doctor`, or allow more time"
        )

    def _broker_problem(self) -> str:
        problem = self._link.problem or f"RabbitMQ at {self._link.address} does not answer"
        return f"{problem}. Check RESAY_AMQP_URL, or start a broker with `resay up`"

    async def close(self) -> None:
        # A queue that is left expires by itself. Without it, late results would be dead letters.
        finished = self.connected and not (self._abandoned or self._published)
        await self._resending.cancel()
        await cancel_all([self.consuming])
        if finished:
            with suppress(BrokerDown):
                async with self._link.own_channel() as channel:
                    await channel.queue_delete(self._consumer.queue.name, timeout=5)
        await self._publisher.link.close()
        await self._link.close()
