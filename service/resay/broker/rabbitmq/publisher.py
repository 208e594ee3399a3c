"""Publishing that returns only when the broker has confirmed."""

import asyncio

from aiormq.exceptions import ChannelClosed, DeliveryError

from resay.broker.rabbitmq.confirms import Confirms
from resay.broker.rabbitmq.connection import AmqpConnection, pause_before_retry
from resay.broker.rabbitmq.faults import NotAllowed, as_broker_down
from resay.broker.rabbitmq.queues import Queue
from resay.broker.rabbitmq.wire import Outgoing
from resay.errors import BrokerDown, ResayError

# A message over the broker's limit closes its channel, so a large one gets a channel of its own.
_LARGE = 1 << 20


class NotTaken(ResayError):
    """No queue took a message: there is none, it is full, or it does not answer."""


class TooLarge(ResayError):
    """A message is over the broker's max_message_size."""


class Publisher:
    """Give it a connection of its own: a broker short of memory blocks all of a publisher's."""

    def __init__(self, amqp: AmqpConnection, *, wait_for_rights: bool = False) -> None:
        """Unless it is to `wait_for_rights`, each method may raise NotAllowed."""
        self.amqp = amqp
        self._wait_for_rights = wait_for_rights
        # A channel for each exchange: a refusal closes it, and fails all that is in flight there.
        self._shared: dict[str, Confirms] = {}
        self._opening = asyncio.Lock()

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
                    await self.declare(exchange)

    async def send_once(self, routing_key: str, message: Outgoing, exchange: str = "") -> None:
        """Raises BrokerDown, NotTaken or TooLarge."""
        if len(message.body) > _LARGE:
            async with self.amqp.own_channel(confirms=True) as own:
                return await _publish(Confirms(own), exchange, routing_key, message)
        shared = self._shared.get(exchange)
        if shared is None or shared.channel.is_closed:
            shared = await self._reopen(exchange)
        try:
            return await _publish(shared, exchange, routing_key, message)
        except NotAllowed as refusal:
            self.amqp.note_refusal(refusal)
            raise

    async def declare(self, *places: Queue | str) -> None:
        """Declare queues, and topic exchanges by name, waiting for the broker if it is away."""
        while True:
            try:
                async with self._opening, self.amqp.own_channel() as channel:
                    for place in places:
                        if isinstance(place, Queue):
                            await place.declare(channel)
                        else:
                            await channel.exchange_declare(
                                place, exchange_type="topic", durable=True
                            )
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


async def _publish(confirms: Confirms, exchange: str, routing_key: str, message: Outgoing) -> None:
    try:
        await confirms.publish(exchange, routing_key, message)
    except (DeliveryError, TimeoutError):
        raise NotTaken(f"No queue took the message for {routing_key!r}") from None
    except ChannelClosed as error:
        # Every publish in flight on a channel gets the error that closed it.
        if f"message size {len(message.body)} is larger" in str(error):
            size = f"{len(message.body):,} bytes"
            raise TooLarge(f"{size} is over RabbitMQ's max_message_size; raise that") from None
        raise as_broker_down(error) from None
