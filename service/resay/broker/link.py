"""One connection to RabbitMQ, made again whenever it is needed and gone.

aio-pika's robust connection is not used: it gives up on a broker that is not up yet, and it
restores consumers that a paused or draining worker must not have.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple, cast

import aio_pika
from aiormq import Channel
from aiormq.abc import AbstractConnection
from aiormq.exceptions import (
    AuthenticationError,
    ChannelLockedResource,
    ChannelNotFoundEntity,
    ConnectionNotAllowed,
    ProbableAuthenticationError,
)
from yarl import URL

from resay.broker import wire
from resay.errors import BrokerDown, ConfigError, ResayError
from resay.logs import get_logger
from resay.settings import shown_url

log = get_logger(__name__)

_HEARTBEAT_S = 15
_CONNECT_TIMEOUT_S = 10
_REFUSALS = (AuthenticationError, ProbableAuthenticationError, ConnectionNotAllowed)


class QueueState(NamedTuple):
    messages: int  # ready ones: those that a worker holds are not counted
    consumers: int


def as_broker_down(error: BaseException) -> BaseException:
    """What to raise for an error from aiormq, which ends a lost channel's waits with any type."""
    task = asyncio.current_task()
    cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
    if cancelled or isinstance(error, ResayError):
        return error
    return BrokerDown(f"The connection to RabbitMQ failed ({type(error).__name__})")


@contextmanager
def broker_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        raise as_broker_down(error) from error.__cause__


class Link:
    def __init__(self, url: str, purpose: str) -> None:
        wire.accept_any_bytes_in_properties()
        given = URL(url)
        self._url = given.with_query({"heartbeat": _HEARTBEAT_S, **given.query})
        self._purpose = purpose
        self.address = shown_url(url)
        self.problem: str | None = None  # why the latest try to connect failed
        self._owner: aio_pika.abc.AbstractConnection | None = None
        self._connection: AbstractConnection | None = None
        self._connecting = asyncio.Lock()

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.is_opened

    async def connect(self) -> AbstractConnection:
        """Try once. Raises BrokerDown, or ConfigError if the first login is refused."""
        async with self._connecting:
            if not (self._connection and self.connected):
                self._connection = await self._open()
            return self._connection

    async def _open(self) -> AbstractConnection:
        await self.close()
        name = {"connection_name": f"resay {self._purpose}"}
        owner = aio_pika.Connection(self._url, client_properties=dict(name))
        self._owner = owner
        try:
            await owner.connect(timeout=_CONNECT_TIMEOUT_S)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, _REFUSALS) and self._connection is None:
                raise ConfigError(
                    f"RabbitMQ at {self.address} refuses the user, password or virtual host. "
                    "Correct them in RESAY_AMQP_URL"
                ) from None
            if not isinstance(as_broker_down(error), BrokerDown):
                raise
            raise BrokerDown(self._note_down(error)) from None
        if self.problem:
            log.info("broker up", broker=self.address, connection=self._purpose)
        self.problem = None
        assert owner.transport is not None
        return owner.transport.connection

    def _note_down(self, error: BaseException) -> str:
        cause = type(error.__cause__ or error).__name__
        if not self.problem:
            log.warning("broker down", broker=self.address, connection=self._purpose, cause=cause)
        self.problem = f"RabbitMQ at {self.address} cannot be reached ({cause})"
        return self.problem

    async def channel(self, *, confirms: bool = False) -> Channel:
        connection = await self.connect()
        with broker_errors():
            channel = await connection.channel(publisher_confirms=confirms, frame_buffer_size=0)
        return cast(Channel, channel)

    @asynccontextmanager
    async def own_channel(self, *, confirms: bool = False) -> AsyncIterator[Channel]:
        """A channel for one job. Any failure inside the block is raised as BrokerDown."""
        channel = await self.channel(confirms=confirms)
        try:
            with broker_errors():
                yield channel
        finally:
            await close_channel(channel)

    async def queue_state(self, name: str) -> QueueState | None:
        """None if there is no such queue."""
        async with self.own_channel() as channel:
            try:
                found = await channel.queue_declare(name, passive=True, timeout=10)
            except ChannelNotFoundEntity:
                return None
        return QueueState(found.message_count or 0, found.consumer_count or 0)

    async def has_queue(self, name: str) -> bool:
        async with self.own_channel() as channel:
            try:
                await channel.queue_declare(name, passive=True, timeout=10)
            except ChannelLockedResource:  # it is exclusive to another connection
                return True
            except (ChannelNotFoundEntity, ValueError):
                return False
        return True

    async def close(self) -> None:
        owner, self._owner = self._owner, None
        if owner:
            with suppress(BrokerDown), broker_errors():
                async with asyncio.timeout(3):
                    await owner.close()


async def pause_before_retry() -> None:
    await asyncio.sleep(random.uniform(0.4, 0.8))


async def close_channel(channel: Channel) -> None:
    with suppress(BrokerDown), broker_errors():
        await channel.close(timeout=2)
