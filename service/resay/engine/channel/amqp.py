"""The channel over RabbitMQ: publish a request, and get the replies that belong to it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from resay.backends import make_broker
from resay.backends.broker.base import (
    BrokerProblem,
    Delivery,
    NotAllowed,
    Outgoing,
    QueueState,
    TooLarge,
    repeat,
)
from resay.backends.broker.headers import (
    ARRIVED_AT,
    FAIL_FAST,
    GATEWAY,
    KEEP_ALIVE,
    KEYED,
    NO_REPLY,
    NO_WAIT,
    ON_BEHALF_OF,
    SAMPLE,
    SENT_AT,
    job_header,
    stamp,
)
from resay.backends.broker.queues import Queue, Queues
from resay.core import jsontext
from resay.core.clock import Clock
from resay.core.errors import BrokerDown, ClientClosed, Code, Refused
from resay.core.memory import SMALL, BytePools, unlimited
from resay.core.settings import Settings
from resay.core.tasks import Tasks, cancel_all, until_first
from resay.core.telemetry.logs import Logger
from resay.core.telemetry.traces import Tracer
from resay.engine.channel.base import CLOSED, INTERACTIVE, Channel, GatewayMiss, Submission
from resay.engine.channel.replies import Replies
from resay.engine.channel.shortcuts import Shortcuts
from resay.engine.plan import with_checksums
from resay.protocol.messages import Chunk, Result, decode_reply

_MOST_LATE = 64  # well below a reply queue's prefetch
_LATEST_S = 1

log = Logger(__name__)

_PREFETCH = 256
_POSTED = "posted "  # before a tag, as a correlation id
_LARGEST_ACKED_LATE = 8 << 10


class LateAcks:
    """Acks a stream's chunks many at a time, since each ack costs the broker a write to disk.

    A chunk that is delivered again is known by its number, so a late ack risks nothing.
    """

    def __init__(self) -> None:
        self._waiting: list[Delivery] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        if len(self._waiting) >= _MOST_LATE:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LATEST_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for delivery in waiting:
            delivery.ack()


class AmqpChannel(Channel):
    """Reaches the workers through RabbitMQ. Make it inside a running event loop.

    A gateway gives its `pools`, and then vouches for its callers, whom it has let into their
    namespaces. With `fail_fast`, a request that meets a broker's alarm raises BrokerDown.
    """

    def __init__(
        self,
        settings: Settings,
        tracer: Tracer,
        clock: Clock,
        pools: BytePools | None,
        *,
        fail_fast: bool,
    ) -> None:
        self._tracer, self._now = tracer, clock.now
        self._is_gateway = pools is not None
        self._pools = pools or BytePools(*(unlimited() for _ in BytePools._fields))
        self._broker = broker = make_broker(settings, "client")
        self._queues = queues = Queues(settings.prefix)
        self._has_bucket = bool(settings.bucket_url)  # then intake may yet find the answer
        self._shortcuts = Shortcuts(queues, self._is_consumed, clock.monotonic)
        self._consumer = broker.consume(
            queues.new_replies(),
            self._receive,
            _PREFETCH,
            self._pools.answers,
            only_consumer=True,
        )
        self._consumer.on_stuck = self._move_to_new_queue
        self._headers = {FAIL_FAST: "true"} if fail_fast else {}
        if self._is_gateway:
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
        self._consuming = asyncio.create_task(self._consumer.run())  # ends only with a ConfigError

    @property
    def connected(self) -> bool:
        return self._consumer.connected

    def problems(self) -> Mapping[BrokerProblem, str]:
        return self._broker.problems()

    async def watch(self) -> None:
        async def refused() -> None:
            await asyncio.shield(self._consuming)

        await until_first(repeat(self._broker.try_publishing), refused())

    async def wait_connected(self, seconds: float) -> None:
        attached = asyncio.create_task(self._consumer.attached.wait())
        try:
            both = (attached, self._consuming)
            await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            attached.cancel()
        if self._consuming.done():
            self._consuming.result()
        if not self.connected:
            raise BrokerDown(self._broker_problem())

    @asynccontextmanager
    async def send(self, submission: Submission) -> AsyncIterator[Replies]:
        headers, queue, plan = self._headers_of(submission), self._queues.requests, None
        if miss := submission.miss:
            plan = miss.plan.without_text()
            if not self._has_bucket and (shortcut := await self._shortcuts.queue_for(plan)):
                queue, headers = shortcut, headers | _handed_over(miss)
        message = Outgoing(submission.message, priority=submission.priority, headers=headers)
        asking = self._ask(queue, message, submission.timeout_s, live=submission.live)
        del submission, miss, message
        async with asking as replies:
            try:
                yield replies
            finally:
                if plan and replies.answered:
                    self._shortcuts.note(plan, replies.answered_as)

    async def submit(self, submission: Submission) -> None:
        message = Outgoing(submission.message, priority=submission.priority)
        await self._post(self._queues.requests, message, submission.timeout_s)

    async def post(self, submission: Submission, tag: str) -> None:
        if self._closed:
            raise ClientClosed(CLOSED)
        await self._consumer.attached.wait()
        headers, reply_to = self._new_headers() | self._headers_of(submission), self._consumer.queue
        message = Outgoing(
            submission.message, _POSTED + tag, reply_to.name, submission.priority, headers
        )
        await self._put(self._queues.requests, message)

    async def control(self, message: bytes, timeout_s: float) -> Result:
        sent = Outgoing(message, priority=INTERACTIVE)
        async with self._ask(self._queues.control, sent, timeout_s) as replies:
            return await replies.result()

    async def post_control(self, message: bytes, timeout_s: float) -> None:
        await self._post(self._queues.control, Outgoing(message, priority=INTERACTIVE), timeout_s)

    def _headers_of(self, submission: Submission) -> dict[str, str]:
        headers = job_header(submission.job) if submission.job else {}
        if submission.live:
            headers[KEEP_ALIVE] = "true"
        if submission.no_wait:
            headers[NO_WAIT] = "true"
        if submission.sample is not None:
            headers[SAMPLE] = str(submission.sample)
        return headers

    @asynccontextmanager
    async def _ask(
        self, queue: Queue, message: Outgoing, timeout_s: float, *, live: bool = False
    ) -> AsyncIterator[Replies]:
        if self._closed:
            raise ClientClosed(CLOSED)
        correlation_id = secrets.token_hex(12)  # not the request's id, which may be sent twice
        replies = Replies(timeout_s, self._advice, self._pools.backlog, live=live)
        self._waiting[correlation_id], self._targets[correlation_id] = replies, queue
        try:
            with self._tracer.span(f"send {queue.name}", "PRODUCER"):
                headers = self._new_headers() | (message.headers or {})
                async with replies.in_time():
                    await self._publish(
                        message._replace(correlation_id=correlation_id, headers=headers)
                    )
            self._keep_if_room(correlation_id, len(message.body), replies)
            del message, headers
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

    async def _post(self, queue: Queue, message: Outgoing, timeout_s: float) -> None:
        """Publish what nobody waits for. It returns once the broker has it."""
        if self._closed:
            raise ClientClosed(CLOSED)
        with self._tracer.span(f"send {queue.name}", "PRODUCER"):
            headers = self._new_headers() | {NO_REPLY: "true"}
            try:
                async with asyncio.timeout(timeout_s):
                    await self._put(queue, message._replace(headers=headers))
            except TimeoutError:
                raise BrokerDown(self._broker_problem()) from None

    async def _put(self, queue: Queue, message: Outgoing) -> None:
        message = message._replace(signed=True)
        try:
            if self._is_gateway:
                await self._broker.put(queue, message)
            else:
                await self._broker.submit(self._queues.inbox, queue, message)
        except TooLarge as error:
            raise Refused(Code.TOO_LARGE, f"The request cannot be published: {error}") from None

    def _new_headers(self) -> dict[str, str]:
        return self._headers | self._tracer.headers() | {SENT_AT: stamp(self._now())}

    def _keep_if_room(self, correlation_id: str, size: int, replies: Replies) -> None:
        """A confirmed request is needed again only if the reply queue is lost."""
        pool = self._pools.misses
        if pool.used + size <= pool.limit:
            pool.take(size)
            replies.on_close.append(lambda: pool.give_back(size))
        elif correlation_id in self._published:
            self._published[correlation_id] = None

    def _fail_unconfirmed(self) -> None:
        for replies in self._unconfirmed:
            replies.fail(BrokerDown(self._broker_problem()))

    def _move_to_new_queue(self) -> None:
        """Ask again for what is outstanding. A request that keeps its id is not paid twice."""
        self._consumer.queue = self._queues.new_replies()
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
        if (named := delivery.correlation_id or "").startswith(_POSTED):
            if isinstance(result := self._decoded(delivery), Result):
                self._give_posted(named.removeprefix(_POSTED), result)
            return delivery.ack()
        if not (replies and (reply := self._decoded(delivery))):
            return delivery.ack()
        replies.put(reply, size)
        if isinstance(reply, Chunk) and size <= _LARGEST_ACKED_LATE:
            return self._late_acks.add(delivery)
        self._late_acks.flush()
        if self._is_gateway and isinstance(reply, Result) and size > SMALL:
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
        """It asks the broker at most once a second."""
        if not self.connected or self._broker.alarm:
            return self._broker_problem()
        queue, clock = self._queues.requests, asyncio.get_running_loop().time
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
        return await self._is_consumed(self._queues.control) is not False

    async def _is_consumed(self, queue: Queue) -> bool | None:
        """None if this user may not ask. Raises BrokerDown."""
        with suppress(NotAllowed):
            state = await self._broker.depth(queue)
            return bool(state and state.consumers)
        return None

    async def _advice(self) -> str:
        return await self.why_no_worker() or (
            f"Workers are consuming {self._queues.requests.name}, so the provider may be slow, "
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
            replies.fail(ClientClosed(CLOSED))
        self._late_acks.flush()
        await self._resending.cancel()
        await cancel_all([self._consuming])
        if finished:
            with suppress(BrokerDown):
                await self._broker.delete(self._consumer.queue)
        await self._broker.close()


def _handed_over(miss: GatewayMiss) -> dict[str, str]:
    """The headers that spare a worker what the gateway has done."""
    handover = with_checksums(miss.plan, miss.keyed).handover() if miss.keyed else None
    keyed = handover.as_header() if handover else None
    return {ARRIVED_AT: stamp(miss.arrived_at)} | ({KEYED: keyed} if keyed else {})
