"""The channel over RabbitMQ: publish a request, and get the replies that belong to it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from resay.backends.broker import base
from resay.backends.broker.base import (
    Broker,
    BrokerProblem,
    Delivery,
    NotAllowed,
    Outgoing,
    QueueState,
    TooLarge,
)
from resay.backends.broker.headers import (
    FAIL_FAST,
    GATEWAY,
    KEEP_ALIVE,
    NO_REPLY,
    ON_BEHALF_OF,
    SAMPLE,
    SENT_AT,
    stamp,
)
from resay.backends.broker.queues import Queue, Queues
from resay.core import jsontext
from resay.core.errors import BrokerDown, ClientClosed, Code, Refused
from resay.core.memory import SMALL, BytePools, unlimited
from resay.core.tasks import Tasks, cancel_all
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.replies import Replies
from resay.protocol.messages import Chunk, Result, decode_reply

_MOST = 64  # well below a reply queue's prefetch
_LONGEST_S = 1

log = Logger(__name__)

INTERACTIVE, BULK = 5, 1  # RabbitMQ 4.2 has two levels: up to 4, and from 5
_PREFETCH = 256
_LARGEST_ACKED_LATE = 8 << 10
_CLOSED = "The client is closed. Use it inside its `async with resay.connect()` block"


class LateAcks:
    """A chunk that is delivered again is known by its number, so a late ack risks nothing."""

    def __init__(self) -> None:
        self._waiting: list[Delivery] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        if len(self._waiting) >= _MOST:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for delivery in waiting:
            delivery.ack()


class RequestChannel:
    """Make it inside a running event loop. It owns the broker that it is given, and closes it.

    With `fail_fast`, a request that meets a broker's alarm raises BrokerDown, and does not wait.
    A gateway's `vouches` for its callers, whom it has let into their namespaces.
    """

    def __init__(
        self,
        broker: Broker,
        queues: Queues,
        tracer: Tracer,
        pools: BytePools | None = None,
        *,
        fail_fast: bool = False,
        vouches: bool = False,
    ) -> None:
        self._tracer = tracer
        self._bounded = pools is not None
        self._pools = pools or BytePools(*(unlimited() for _ in BytePools._fields))
        self.embedded = not broker.durable  # whether its worker is in this process
        self.submitted = 0  # requests that were posted
        self._broker = broker
        self.queues = queues
        self._consumer = broker.consume(
            queues.new_replies(),
            self._receive,
            _PREFETCH,
            self._pools.answers,
            only_consumer=True,
        )
        self._consumer.on_stuck = self._move_to_new_queue
        self._headers = {FAIL_FAST: "true"} if fail_fast else {}
        self._vouches = vouches
        if vouches:
            self._headers[ON_BEHALF_OF] = GATEWAY
        if fail_fast:
            broker.on_alarm = self._fail_unconfirmed
        self._waiting: dict[str, Replies] = {}
        self._targets: dict[str, Queue] = {}
        self._unconfirmed: set[Replies] = set()
        self._published: dict[str, Outgoing | None] = {}  # None if there is no room to keep it
        self._resending = Tasks()
        self._late_acks = LateAcks()
        self._abandoned = False  # whether a result may still come that nobody waits for
        self._closed = False
        self._asking = asyncio.Lock()
        self._workers_seen_at = float("-inf")
        self.consuming = asyncio.create_task(self._consumer.run())  # ends only with a ConfigError

    @property
    def connected(self) -> bool:
        return self._consumer.connected

    def problems(self) -> dict[BrokerProblem, str]:
        return self._broker.problems()

    async def watch(self) -> None:
        """Keep `problems` current while nothing is sent. Runs until it is cancelled."""
        await base.repeat(self._broker.try_publishing)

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
    async def send(
        self,
        request: bytes,
        priority: int,
        timeout_s: float,
        *,
        live: bool = False,
        sample: int | None = None,
        headers: Mapping[str, object] = {},
        queue: Queue | None = None,
    ) -> AsyncIterator[Replies]:
        """Publish a request. Replies that come after the block has ended are dropped.

        A `live` stream gets keep-alives, and times out only when nothing has come for `timeout_s`.
        """
        if self._closed:
            raise ClientClosed(_CLOSED)
        correlation_id = secrets.token_hex(12)  # not the request's id, which may be sent twice
        replies = Replies(timeout_s, self._advice, self._pools.backlog, live=live)
        self._waiting[correlation_id] = replies
        self._targets[correlation_id] = queue = queue or self.queues.requests
        try:
            with self._tracer.span(f"send {queue.name}", "PRODUCER"):
                said = {**self._new_headers(), **headers}
                if live:
                    said[KEEP_ALIVE] = "true"
                if sample is not None:
                    said[SAMPLE] = str(sample)
                async with replies.in_time():
                    await self._publish(Outgoing(request, correlation_id, None, priority, said))
            self._keep_if_room(correlation_id, len(request), replies)
            del request, headers, said
            yield replies
        finally:
            del self._waiting[correlation_id], self._targets[correlation_id]
            replies.close()
            if correlation_id in self._published:
                del self._published[correlation_id]
                self._abandoned = self._abandoned or not replies.answered

    async def _publish(self, message: Outgoing) -> None:
        await self._consumer.attached.wait()
        correlation_id = message.correlation_id or ""
        if (replies := self._waiting.get(correlation_id)) is None:
            return
        self._published[correlation_id] = message
        self._unconfirmed.add(replies)
        try:
            addressed = message._replace(reply_to=self._consumer.queue.name)
            await self._put(self._targets[correlation_id], addressed)
        finally:
            self._unconfirmed.discard(replies)

    async def post(
        self, message: bytes, priority: int, timeout_s: float, queue: Queue | None = None
    ) -> None:
        """Publish what nobody waits for. It returns once the broker has it."""
        if self._closed:
            raise ClientClosed(_CLOSED)
        queue = queue or self.queues.requests
        with self._tracer.span(f"send {queue.name}", "PRODUCER"):
            headers = self._new_headers() | {NO_REPLY: "true"}
            try:
                async with asyncio.timeout(timeout_s):
                    await self._put(queue, Outgoing(message, None, None, priority, headers))
            except TimeoutError:
                raise BrokerDown(self._broker_problem()) from None
        self.submitted += queue == self.queues.requests

    async def _put(self, queue: Queue, message: Outgoing) -> None:
        message = message._replace(signed=True)
        try:
            if self._vouches:
                await self._broker.put(queue, message)
            else:
                await self._broker.submit(self.queues.inbox, queue, message)
        except TooLarge as error:
            raise Refused(Code.TOO_LARGE, f"The request cannot be published: {error}") from None

    def _new_headers(self) -> dict[str, str]:
        return self._headers | self._tracer.headers() | {SENT_AT: stamp(time.time())}

    def _keep_if_room(self, correlation_id: str, size: int, replies: Replies) -> None:
        """A confirmed request is needed again only if the reply queue is lost."""
        budget = self._pools.misses
        if budget.used + size <= budget.limit:
            budget.take(size)
            replies.on_close.append(lambda: budget.give_back(size))
        elif correlation_id in self._published:
            self._published[correlation_id] = None

    def _fail_unconfirmed(self) -> None:
        for replies in self._unconfirmed:
            replies.fail(BrokerDown(self._broker_problem()))

    def _move_to_new_queue(self) -> None:
        """Ask again for what is outstanding. A request that keeps its id is not paid twice."""
        self._consumer.queue = self.queues.new_replies()
        while self._published:
            correlation_id, message = self._published.popitem()
            self._resending.start(self._resend(self._waiting[correlation_id], message))

    async def _resend(self, replies: Replies, message: Outgoing | None) -> None:
        if message is None:
            replies.fail(BrokerDown("The reply queue stopped answering. Ask again"))
            return
        try:
            await self._publish(message)
        except (NotAllowed, Refused) as error:
            replies.fail(error)

    def _receive(self, delivery: Delivery) -> None:
        replies, size = self._waiting.get(delivery.correlation_id or ""), len(delivery.body)
        if not (replies and (reply := self._decoded(delivery))):
            return delivery.ack()
        replies.put(reply, size)
        if isinstance(reply, Chunk) and size <= _LARGEST_ACKED_LATE:
            return self._late_acks.add(delivery)
        self._late_acks.flush()
        if self._bounded and isinstance(reply, Result) and size > SMALL:
            # Until it is acked it counts as held, and holds back other large ones.
            return replies.on_close.append(delivery.ack)
        return delivery.ack()

    def _decoded(self, delivery: Delivery) -> Chunk | Result | None:
        try:
            return decode_reply(delivery.body)
        except jsontext.UNREADABLE:
            log.warning("unreadable reply", queue=self._consumer.queue.name)
            return None

    async def why_no_worker(self) -> str | None:
        """Why nothing would take a request now, if that is so. Asks at most once a second."""
        if not self.connected or self._broker.alarm:
            return self._broker_problem()
        queue, clock = self.queues.requests, asyncio.get_running_loop().time
        if clock() - self._workers_seen_at < 1:
            return None
        async with self._asking:
            if clock() - self._workers_seen_at < 1:
                return None
            try:
                async with asyncio.timeout(3):
                    state = await self._broker.depth(queue)
            except NotAllowed:  # a publisher need not be allowed to look at the queue
                state = QueueState(0, 1)
            except (BrokerDown, TimeoutError):
                return self._broker_problem()
            if not (state and state.consumers):
                return self.problems().get("permission") or (
                    f"No worker is consuming {queue.name}. Start one with `resay worker`"
                )
            self._workers_seen_at = clock()
        return None

    async def has_control(self) -> bool:
        """False if no worker is known to take cancels and fetches."""
        return await self.is_consumed(self.queues.control) is not False

    async def is_consumed(self, queue: Queue) -> bool | None:
        """None if this user may not ask. Raises BrokerDown."""
        with suppress(NotAllowed):
            state = await self._broker.depth(queue)
            return bool(state and state.consumers)
        return None

    async def _advice(self) -> str:
        return await self.why_no_worker() or (
            f"Workers are consuming {self.queues.requests.name}, so the provider may be slow, "
            "paused or behind a backlog. Run `resay doctor`, or allow more time"
        )

    def _broker_problem(self) -> str:
        if named := list(self.problems().values()):
            return named[0]
        problem = self._broker.outage or f"RabbitMQ at {self._broker.address} does not answer"
        return f"{problem}. Check RESAY_AMQP_URL, or start a broker with `resay up`"

    async def close(self) -> None:
        # A queue that is left expires by itself. Without it, late results would be dead letters.
        finished = self.connected and not (self._abandoned or self._published)
        self._closed = True
        for replies in self._waiting.values():
            replies.fail(ClientClosed(_CLOSED))
        self._late_acks.flush()
        await self._resending.cancel()
        await cancel_all([self.consuming])
        if finished:
            with suppress(BrokerDown):
                await self._broker.delete(self._consumer.queue)
        await self._broker.close()
