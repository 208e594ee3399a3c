"""The Broker protocol: queues that deliver each message at least once.

tests/conformance/test_broker.py states what a backend must do.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Literal, NamedTuple, Protocol

from resay.backends.broker.queues import Queue, Queues, Topic
from resay.core.errors import BrokerDown, ResayError
from resay.core.memory import BytePool
from resay.core.tasks import until_first
from resay.core.telemetry.findings import Finding

# What keeps a broker that is up from serving.
BrokerProblem = Literal["alarm", "permission"]

DEFAULT_PRIORITY = 4  # RabbitMQ's, for a message without one
_OWN_SHARE = 1 / 16  # of a budget that other queues have spent, so that they cannot stop this one

_WATCH_EVERY_S = 5


class NotAllowed(BrokerDown):
    """The broker's user lacks a right."""


class NotTaken(ResayError):
    """No queue took a message: there is none, it is full, or it does not answer."""


class TooLarge(ResayError):
    """A message is over the broker's limit."""


class Outgoing(NamedTuple):
    """A message to publish."""

    body: bytes
    correlation_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    headers: dict[str, Any] | None = None
    signed: bool = False  # whether it names the broker's `user`, which the broker checks


class QueueState(NamedTuple):
    """How many messages and consumers a queue has."""

    messages: int  # ready ones: those that a consumer holds are not counted
    consumers: int


class Delivery(Protocol):
    """A message that a consumer holds until it settles it. Only the first settling counts."""

    body: bytes
    correlation_id: str | None
    reply_to: str | None
    priority: int | None
    redeliveries: int
    user_id: str | None  # the broker has checked it
    timestamp: int | None

    @property
    def headers(self) -> Mapping[str, str | int]: ...

    @property
    def held(self) -> bool:
        """False once the broker has taken the message back."""

    def ack(self) -> None: ...

    def requeue(self) -> None: ...


def as_it_came(delivery: Delivery) -> Outgoing:
    """The message to publish again. It has no headers, and so no old delivery count."""
    return Outgoing(delivery.body, delivery.correlation_id, delivery.reply_to, delivery.priority)


def has_room(budget: BytePool, held_bytes: int) -> bool:
    """Whether a consumer that holds this much of a budget may take another message."""
    return budget.has_room or held_bytes < budget.limit * _OWN_SHARE


class Consumer(Protocol):
    """Takes the messages of one queue."""

    queue: Queue
    attached: asyncio.Event  # set while the broker delivers what is wanted
    on_stuck: Callable[[], None]  # is called if the queue stops answering, and may replace `queue`

    @property
    def connected(self) -> bool:
        """Whether it is attached, as far as can be known in this instant."""

    async def run(self) -> None:
        """Declare and consume the queue until cancelled. Raises ConfigError if that is refused."""

    def want(self, prefetches: list[int]) -> None:
        """Hold up to the sum of these at once. With none, no more messages come."""

    async def idle(self) -> None:
        """After `want([])`, wait until the broker has stopped delivering."""

    def flush(self) -> None:
        """Send the acks so far."""


class Broker(Protocol):
    """A message broker.

    It connects when it is first used. Publishing returns once the broker has the message.
    """

    address: str  # for messages, so it holds no credentials
    on_alarm: Callable[[], None]

    @property
    def user(self) -> str:
        """The user as whom the broker has authenticated this process."""

    @property
    def alarm(self) -> str | None:
        """Why the broker takes no messages for now, if it takes none."""

    @property
    def outage(self) -> str | None:
        """Why the latest try to reach the broker failed, if it did."""

    def problems(self) -> dict[BrokerProblem, str]:
        """Each present problem, with its words for an operator."""

    def consume(
        self,
        queue: Queue,
        receive: Callable[[Delivery], None],
        prefetch: int,
        budget: BytePool,
        *,
        only_consumer: bool = False,
    ) -> Consumer:
        """`receive` must not block. The unsettled messages count toward `budget`.

        What there is no room for is left to other consumers. The `only_consumer` of a queue still
        gets its small messages.
        """

    async def put(self, queue: Queue, message: Outgoing) -> None:
        """Publish to one of resay's own queues, however long that takes. Raises TooLarge."""

    async def submit(self, inbox: Topic, queue: Queue, message: Outgoing) -> None:
        """As `put`, but through the inbox if its user may not publish to queues."""

    async def bind(self, inbox: Topic, *queues: Queue) -> None:
        """Make the inbox lead to these. It tries once, and raises BrokerDown or ConfigError."""

    async def send(self, reply_to: str, message: Outgoing, *, wait: bool = True) -> None:
        """Publish to a caller's queue. Raises NotTaken or TooLarge.

        Without `wait`, it tries once and raises BrokerDown if the broker is away.
        """

    async def announce(self, topic: Topic, routing_key: str, message: Outgoing) -> None:
        """Publish to whoever subscribes. Raises NotAllowed, NotTaken or TooLarge."""

    async def declare(self, *places: Queue | Topic) -> None:
        """Make those that do not exist, waiting for the broker if it is away."""

    async def make_ready(self, queue: Queue) -> bool:
        """Declare a queue. False if it has no leader, so that nothing may be put there."""

    async def delete(self, queue: Queue) -> None: ...

    async def depth(self, queue: Queue) -> QueueState | None:
        """None if there is no such queue."""

    async def may_have_queue(self, reply_to: str) -> bool:
        """False if a caller's queue is known to be gone."""

    def browse(self, queue: Queue) -> AbstractAsyncContextManager[AsyncIterator[Delivery]]:
        """The messages that are there now, once each. Those not acked are back afterwards."""

    async def try_publishing(self) -> None:
        """Bring `problems` up to date, and route nothing. During an alarm it waits."""

    async def examine(self, queues: Queues, providers: Iterable[str]) -> list[Finding]:
        """What `resay doctor` says of the broker and the queues."""

    async def close(self) -> None: ...


async def numbered(
    broker: Broker, queue_of: Callable[[str, int], Queue], provider: str
) -> dict[Queue, QueueState]:
    """Find a provider's lanes or slots, from 1 up to the first gap. Raises BrokerDown."""
    found: dict[Queue, QueueState] = {}
    while state := await broker.depth(queue := queue_of(provider, len(found) + 1)):
        found[queue] = state
    return found


class Alarmed(Protocol):
    """Whatever can report a broker's memory or disk alarm."""

    on_alarm: Callable[[], None]

    @property
    def alarm(self) -> str | None: ...


async def pause_before_retry() -> None:
    await asyncio.sleep(random.uniform(0.4, 0.8))


async def unless_alarm(broker: Alarmed, publishing: Coroutine[Any, Any, object]) -> None:
    """Raise BrokerDown in place of waiting for an alarm to end."""
    blocked = asyncio.Event()
    broker.on_alarm = blocked.set
    await until_first(publishing, blocked.wait())
    if alarm := broker.alarm:
        raise BrokerDown(alarm)


async def repeat(probe: Callable[[], Awaitable[object]]) -> None:
    """Runs until it is cancelled, so that an idle process also learns of an alarm or a refusal."""
    while True:
        with suppress(BrokerDown):
            await probe()
        await asyncio.sleep(_WATCH_EVERY_S)
