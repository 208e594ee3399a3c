"""A client's channel to the workers: publish a request, and get the replies that belong to it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from resay import jsontext
from resay.broker.rabbitmq import probes
from resay.broker.rabbitmq.connection import AmqpConnection, problems_of
from resay.broker.rabbitmq.consumer import Consumer
from resay.broker.rabbitmq.delivery import Delivery
from resay.broker.rabbitmq.faults import NotAllowed
from resay.broker.rabbitmq.publisher import Publisher, TooLarge
from resay.broker.rabbitmq.queues import FAIL_FAST, Queues
from resay.broker.rabbitmq.window import ReplyWindow
from resay.broker.rabbitmq.wire import Outgoing
from resay.errors import BrokerDown, ClientClosed, Refused
from resay.memory import SMALL, Budgets, unlimited
from resay.messages import Result, decode_reply
from resay.relay.replies import Replies
from resay.tasks import Tasks, cancel_all
from resay.telemetry.logs import get_logger
from resay.telemetry.traces import Tracer

log = get_logger(__name__)

INTERACTIVE, BULK = 5, 1  # RabbitMQ 4.2 has two levels: up to 4, and from 5
_PREFETCH = 256
_CLOSED = "The client is closed. Use it inside its `async with resay.connect()` block"


class RequestChannel:
    """Make it inside a running event loop. It connects, and reconnects, by itself.

    With `fail_fast`, a request that meets a broker's alarm raises BrokerDown, and does not wait.
    """

    def __init__(
        self,
        url: str,
        prefix: str,
        tracer: Tracer,
        budgets: Budgets | None = None,
        *,
        fail_fast: bool = False,
    ) -> None:
        self._tracer = tracer
        self._bounded = budgets is not None
        self._budgets = budgets or Budgets(*(unlimited() for _ in Budgets._fields))
        self._queues = Queues(prefix)
        self._consuming = AmqpConnection(url, "client consuming")
        self._publisher = Publisher(AmqpConnection(url, "client publishing"))
        window = ReplyWindow(_PREFETCH, self._budgets.answers)
        self._consumer = Consumer(
            self._consuming, self._queues.new_replies(), window, self._receive
        )
        self._consumer.on_stuck = self._move_to_new_queue
        self._headers = {FAIL_FAST: "true"} if fail_fast else {}
        if fail_fast:
            self._publisher.amqp.on_alarm = self._fail_unconfirmed
        self._waiting: dict[str, Replies] = {}
        self._unconfirmed: set[Replies] = set()
        self._published: dict[str, Outgoing | None] = {}  # None if there is no room to keep it
        self._resending = Tasks()
        self._abandoned = False  # whether a result may still come that nobody waits for
        self._closed = False
        self._asking = asyncio.Lock()
        self._workers_seen_at = float("-inf")
        self.consuming = asyncio.create_task(self._consumer.run())  # ends only with a ConfigError

    @property
    def connected(self) -> bool:
        return self._consumer.attached.is_set() and self._consuming.connected

    def problems(self) -> dict[str, str]:
        return problems_of(self._publisher.amqp, self._consuming)

    async def watch(self) -> None:
        """Keep `problems` current while nothing is sent. Runs until it is cancelled."""
        await probes.repeat(lambda: probes.try_publishing(self._publisher.amqp))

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
        if self._closed:
            raise ClientClosed(_CLOSED)
        correlation_id = secrets.token_hex(12)  # not the request's id, which may be sent twice
        replies = Replies(timeout_s, self._advice, self._budgets.backlog)
        self._waiting[correlation_id] = replies
        try:
            with self._tracer.span(f"send {self._queues.requests.name}", "PRODUCER"):
                headers = self._headers | self._tracer.headers()
                async with replies.in_time():
                    await self._publish(Outgoing(request, correlation_id, None, priority, headers))
            self._keep_if_room(correlation_id, len(request), replies)
            del request
            yield replies
        finally:
            del self._waiting[correlation_id]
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
            await self._publisher.put(self._queues.requests, addressed)
        except TooLarge as error:
            raise Refused("too_large", f"The request cannot be published: {error}") from None
        finally:
            self._unconfirmed.discard(replies)

    def _keep_if_room(self, correlation_id: str, size: int, replies: Replies) -> None:
        """A confirmed request is needed again only if the reply queue is lost."""
        budget = self._budgets.misses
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
        if replies := self._waiting.get(delivery.correlation_id or ""):
            try:
                replies.put(reply := decode_reply(delivery.body), len(delivery.body))
            except jsontext.UNREADABLE:
                log.warning("unreadable reply", queue=self._consumer.queue.name)
            else:
                if self._bounded and isinstance(reply, Result) and len(delivery.body) > SMALL:
                    # Until it is acked it counts as held, and holds back other large ones.
                    replies.on_close.append(delivery.ack)
                    return
        delivery.ack()

    async def why_no_worker(self) -> str | None:
        """Why nothing would take a request now, if that is so. Asks at most once a second."""
        if not self.connected or self._publisher.amqp.alarm:
            return self._broker_problem()
        queue = self._queues.requests.name
        async with self._asking:
            if time.monotonic() - self._workers_seen_at < 1:
                return None
            try:
                async with asyncio.timeout(3):
                    state = await self._consuming.queue_state(queue)
            except (BrokerDown, TimeoutError):
                return self._broker_problem()
            if not (state and state.consumers):
                return self.problems().get("permission") or (
                    f"No worker is consuming {queue}. Start one with `resay worker`"
                )
            self._workers_seen_at = time.monotonic()
        return None

    async def _advice(self) -> str:
        return await self.why_no_worker() or (
            f"Workers are consuming {self._queues.requests.name}, so the provider may be slow, "
            "paused or behind a backlog. Run `resay doctor`, or allow more time"
        )

    def _broker_problem(self) -> str:
        if named := list(self.problems().values()):
            return named[0]
        problem = (
            self._consuming.problem or f"RabbitMQ at {self._consuming.address} does not answer"
        )
        return f"{problem}. Check RESAY_AMQP_URL, or start a broker with `resay up`"

    async def close(self) -> None:
        # A queue that is left expires by itself. Without it, late results would be dead letters.
        finished = self.connected and not (self._abandoned or self._published)
        self._closed = True
        for replies in self._waiting.values():
            replies.fail(ClientClosed(_CLOSED))
        await self._resending.cancel()
        await cancel_all([self.consuming])
        if finished:
            with suppress(BrokerDown):
                async with self._consuming.own_channel() as channel:
                    await channel.queue_delete(self._consumer.queue.name, timeout=5)
        await self._publisher.amqp.close()
        await self._consuming.close()
