"""Publishing that returns only when the broker has confirmed."""

import asyncio

from aiormq.exceptions import ChannelClosed, DeliveryError

from resay.broker.base import NotAllowed, NotTaken, Outgoing, TooLarge
from resay.broker.queues import Queue, Topic
from resay.broker.rabbitmq import topology
from resay.broker.rabbitmq.confirms import Confirms
from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.faults import as_broker_down
from resay.broker.watching import pause_before_retry
from resay.core.errors import BrokerDown

# A message over the broker's limit closes its channel, so a large one gets a channel of its own.
_LARGE = 1 << 20


class Publisher:
    def __init__(self, amqp: AmqpConnection, *, wait_for_rights: bool = False) -> None:
        """Unless it is to `wait_for_rights`, each method may raise NotAllowed."""
        self.amqp = amqp
        self._wait_for_rights = wait_for_rights
        # A channel for each exchange: a refusal closes it, and fails all that is in flight there.
        self._shared: dict[str, Confirms] = {}
        self._opening = asyncio.Lock()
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
        """The default exchange comes first, since there is no inbox until a worker has run."""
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
            async with self.amqp.own_channel(confirms=True) as own:
                return await _publish(Confirms(own), exchange, routing_key, message, self.amqp.user)
        shared = self._shared.get(exchange)
        if shared is None or shared.channel.is_closed:
            shared = await self._reopen(exchange)
        try:
            return await _publish(shared, exchange, routing_key, message, self.amqp.user)
        except NotAllowed as refusal:
            self.amqp.note_refusal(refusal)
            raise
        except BrokerDown as down:
            self.amqp.note_user(down)
            raise

    async def declare(self, *places: Queue | Topic) -> None:
        """Declare queues and topics, waiting for the broker if it is away."""
        while True:
            try:
                async with self._opening, self.amqp.own_channel() as channel:
                    for place in places:
                        await topology.declare(channel, place)
                return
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
        raise NotTaken(f"No queue took the message for {routing_key!r}") from None
    except ChannelClosed as error:
        # Every publish in flight on a channel gets the error that closed it.
        if f"message size {len(message.body)} is larger" in str(error):
            size = f"{len(message.body):,} bytes"
            raise TooLarge(f"{size} is over RabbitMQ's max_message_size; raise that") from None
        raise as_broker_down(error) from None
