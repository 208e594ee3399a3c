"""Publishes to RabbitMQ, and waits for the broker's confirms."""

import asyncio
from typing import Any, cast

from aiormq import Channel
from aiormq.exceptions import ChannelClosed, DeliveryError

from resay.backends.broker.base import NotAllowed, NotTaken, Outgoing, TooLarge, pause_before_retry
from resay.backends.broker.queues import Queue, Topic
from resay.backends.broker.rabbitmq import codec, topology
from resay.backends.broker.rabbitmq.connection import AmqpConnection, as_broker_down
from resay.backends.broker.rabbitmq.tolerant import TolerantConnection
from resay.core.errors import BrokerDown

# A reply queue with no leader never confirms, and must not hold a worker's messages for ever.
_CONFIRM_TIMEOUT_S = 120
_CHECK_EVERY_S = 5

# A message over the broker's limit closes its channel, so a large one gets a channel of its own.
_LARGE = 1 << 20
_MOST_PROVEN = 10_000


class Confirms:
    """Publishes on one channel, in place of `basic_publish`. aiormq still matches the confirms."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._loop = asyncio.get_running_loop()
        self.proven: set[str] = set()  # the queues that have taken a message since it was opened
        self._frames: list[bytes] = []
        self._waiting: dict[asyncio.Future[Any], float] = {}  # since when
        self._check = self._loop.call_later(_CHECK_EVERY_S, self._end_overdue)
        channel.closing.add_done_callback(self._end_all)

    async def publish(self, exchange: str, routing_key: str, message: Outgoing, user: str) -> None:
        """Raises what aiormq would, BrokerDown, or TimeoutError."""
        channel = self.channel
        if channel.is_closed:
            raise BrokerDown("The channel to RabbitMQ has closed")
        # A returned message is matched to its publish by message id, so none may repeat.
        tag = channel.delivery_tag + 1
        size, message_id = channel.max_content_size, str(tag)
        if not self._frames:
            self._loop.call_soon(self._write)
        self._frames.append(
            codec.publish(channel.number, size, exchange, routing_key, message, message_id, user)
        )
        confirmed = channel.confirmations[tag] = self._loop.create_future()
        channel.delivery_tag = channel.message_id_delivery_tag[message_id] = tag
        self._waiting[confirmed] = self._loop.time()
        try:
            await confirmed
        finally:
            del self._waiting[confirmed], channel.message_id_delivery_tag[message_id]

    def _write(self) -> None:
        frames, self._frames = self._frames, []
        codec.write(self.channel, frames)

    def _end_overdue(self) -> None:
        self._check = self._loop.call_later(_CHECK_EVERY_S, self._end_overdue)
        connection = cast(TolerantConnection, self.channel.connection)
        if connection.alarm is not None:  # no queue is to blame
            self._waiting = dict.fromkeys(self._waiting, self._loop.time())
        for confirmed, since in self._waiting.items():
            if self._loop.time() - since > _CONFIRM_TIMEOUT_S and not confirmed.done():
                confirmed.set_exception(TimeoutError())

    def _end_all(self, closing: asyncio.Future[Any]) -> None:
        self._check.cancel()
        cause = None if closing.cancelled() else closing.exception()
        # Not a TimeoutError, which would say that the queue is at fault.
        error = cause if isinstance(cause, ChannelClosed) else BrokerDown("RabbitMQ has gone")
        for confirmed in self._waiting:
            if not confirmed.done():
                confirmed.set_exception(error)


class Publisher:
    """Publishes on one connection, and tries again after a fault."""

    def __init__(self, amqp: AmqpConnection, *, wait_for_rights: bool = False) -> None:
        """Unless it is to `wait_for_rights`, each method may raise NotAllowed."""
        self.amqp = amqp
        self._wait_for_rights = wait_for_rights
        # A channel for each exchange: a refusal closes it, and fails all that is in flight there.
        self._shared: dict[str, Confirms] = {}
        self._opening = asyncio.Lock()
        self._trials: dict[str, asyncio.Future[bool]] = {}  # by queue. False if it took nothing
        self._safe: set[Queue] = set()  # the queues that are known to be on the broker's disk
        self._refusal: str | None = None  # why it uses the inbox, if it does

    async def put(self, queue: Queue, message: Outgoing) -> None:
        """Publish to one of resay's own queues, however long that takes. Raises TooLarge."""
        declared = False
        while True:
            try:
                return await self.send(queue.name, message)
            except NotTaken:
                if declared:  # so it is full
                    await pause_before_retry()
                await self.declare(queue)
                declared = True

    async def submit(self, inbox: Topic, queue: Queue, message: Outgoing) -> None:
        """Try the default exchange and then the inbox, which exists only once a worker has run."""
        self.amqp.has_inbox = True
        if self._refusal is None:
            try:
                return await self.put(queue, message)
            except NotAllowed as refusal:
                self._refusal = str(refusal)
        try:
            await self._send_through(inbox, queue, message)
        except (NotAllowed, NotTaken):
            why, self._refusal = self._refusal, None
            raise NotAllowed(
                f"{why or 'RabbitMQ refuses this user'}, or the right to write to {inbox.name} "
                "once a worker has made that"
            ) from None

    async def _send_through(self, inbox: Topic, queue: Queue, message: Outgoing) -> None:
        while True:
            try:
                return await self.send_once(queue.routing_key, message, inbox.name)
            except BrokerDown as down:
                if "NOT_FOUND" in str(down):
                    raise NotTaken from None
                await self._pause_after(down)

    async def send(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        """Publish, waiting for the broker if it is away. Raises NotTaken or TooLarge."""
        while True:
            try:
                return await self.send_once(routing_key, message, exchange)
            except BrokerDown as down:
                if exchange and isinstance(down, NotAllowed):  # one request's wish must not wait
                    raise
                await self._pause_after(down)
                if exchange:  # a missing exchange closes the channel
                    await self.declare(Topic(exchange))

    async def send_once(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        """Raises BrokerDown, NotTaken or TooLarge."""
        if len(message.body) > _LARGE:
            return await self._send_alone(routing_key, message, exchange)
        while True:
            shared = self._shared.get(exchange)
            if shared is None or shared.channel.is_closed:
                shared = await self._reopen(exchange)
            # A name that RabbitMQ has chosen is never a quorum queue's.
            if exchange or routing_key in shared.proven or routing_key.startswith("amq."):
                break
            if (trial := self._trials.get(routing_key)) is None:
                return await self._try_queue(routing_key, message, shared.proven)
            if not await asyncio.shield(trial):
                raise _not_taken(routing_key)
        try:
            return await _publish(shared, exchange, routing_key, message, self.amqp.user)
        except NotAllowed as refusal:
            self.amqp.note_refusal(refusal)
            raise
        except BrokerDown as down:
            self.amqp.note_user(down)
            raise

    async def _try_queue(self, name: str, message: Outgoing, proven: set[str]) -> None:
        """Send a queue's first message alone, while any others for that queue wait.

        The first message to a quorum queue with no leader stops its channel for a minute.
        """
        self._trials[name], may_take = asyncio.get_running_loop().create_future(), True
        try:
            await self._send_alone(name, message)
            if len(proven) >= _MOST_PROVEN:
                proven.clear()
            proven.add(name)
        except NotTaken:
            may_take = False
            raise
        finally:
            self._trials.pop(name).set_result(may_take)

    async def _send_alone(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        async with self.amqp.own_channel(confirms=True) as own:
            await _publish(Confirms(own), exchange, routing_key, message, self.amqp.user)

    async def declare(self, *places: Queue | Topic) -> None:
        """Declare queues and topics, waiting for the broker if it is away."""
        while True:
            try:
                async with self._opening, self.amqp.own_channel() as channel:
                    for place in places:
                        await topology.declare(channel, place)
                    if new := [p for p in places if isinstance(p, Queue) and p not in self._safe]:
                        await topology.flush_to_disk(channel, new[-1])
                        self._safe.update(new)
                return
            except BrokerDown as down:
                await self._pause_after(down)

    async def make_ready(self, queue: Queue) -> bool:
        """Declare a queue and say whether it has a leader, waiting for the broker if it is away."""
        while True:
            await self.declare(queue)
            try:
                return await self.amqp.has_leader(queue.name)
            except BrokerDown as down:
                await self._pause_after(down)

    async def _pause_after(self, down: BrokerDown) -> None:
        if isinstance(down, NotAllowed) and not self._wait_for_rights:
            raise down
        await pause_before_retry()

    async def _reopen(self, exchange: str) -> Confirms:
        async with self._opening:
            shared = self._shared.get(exchange)
            if shared is None or shared.channel.is_closed:
                shared = self._shared[exchange] = Confirms(await self.amqp.channel(confirms=True))
            return shared


async def _publish(
    confirms: Confirms, exchange: str, routing_key: str, message: Outgoing, user: str
) -> None:
    try:
        await confirms.publish(exchange, routing_key, message, user)
    except (DeliveryError, TimeoutError):
        raise _not_taken(routing_key) from None
    except ChannelClosed as error:
        # Every publish in flight on a channel gets the error that closed it.
        if f"message size {len(message.body)} is larger" in str(error):
            size = f"{len(message.body):,} bytes"
            raise TooLarge(f"{size} is over RabbitMQ's max_message_size; raise that") from None
        raise as_broker_down(error) from None


def _not_taken(routing_key: str) -> NotTaken:
    return NotTaken(f"No queue took the message for {routing_key!r}")
