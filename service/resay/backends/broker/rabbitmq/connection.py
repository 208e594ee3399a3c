"""One connection to RabbitMQ, and what each of its errors means.

aio-pika's robust connection is not used: it gives up on a broker that is not up yet, and it
restores consumers that a paused or draining worker must not have.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, cast

import aio_pika
from aiormq import Channel
from aiormq.exceptions import (
    AMQPError,
    AuthenticationError,
    ChannelAccessRefused,
    ChannelLockedResource,
    ChannelNotFoundEntity,
    ConnectionNotAllowed,
    ProbableAuthenticationError,
)
from yarl import URL

from resay.backends.broker.base import NotAllowed, QueueState
from resay.backends.broker.rabbitmq.tolerant import TolerantConnection
from resay.core.errors import BrokerDown, ConfigError, ResayError
from resay.core.settings import shown_url
from resay.core.telemetry.logs import Logger, Throttled

_USER = re.compile(r" for user '.*", re.S)

_HEARTBEAT_S = 15
_CONNECT_TIMEOUT_S = 10
_LEADER_TIMEOUT_S = 5
_REFUSALS = (AuthenticationError, ProbableAuthenticationError, ConnectionNotAllowed)
_TRUE_USER = re.compile(r"but authenticated user was '(.*)'", re.S)
_REFUSAL_STANDS_S = 8  # what is refused is tried again sooner than this


def cause_of(error: BaseException) -> str:
    """The broker's own words where it gave some, without the user's name."""
    name = type(error).__name__
    said = str(error.args[-1] or "") if isinstance(error, AMQPError) and error.args else ""
    text = _USER.sub("", said).encode(errors="replace").decode()
    return f"{name}: {text}" if text else name


def as_broker_down(error: BaseException) -> BaseException:
    """What to raise for an error from aiormq, which ends a lost channel's waits with any type."""
    task = asyncio.current_task()
    cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
    if cancelled or isinstance(error, ResayError):
        return error
    if isinstance(error, ChannelAccessRefused):
        what = cause_of(error).partition(" - ")[2].removesuffix(" refused")
        return NotAllowed(
            f"RabbitMQ refuses {what}. Give the user in RESAY_AMQP_URL that permission"
        )
    return BrokerDown(f"The connection to RabbitMQ failed ({cause_of(error)})")


@contextmanager
def broker_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        raise as_broker_down(error) from error.__cause__


def alarm_text(reason: str) -> str:
    """`reason` is the broker's, such as "low on memory"."""
    return (
        f"RabbitMQ has an alarm ({reason}), and takes no messages until it ends. "
        "Give it more memory or disk, or empty the queues that nobody reads"
    )


def too_old(version: str) -> str | None:
    """Why a worker must not use this version of RabbitMQ, if it must not."""
    if not version.startswith(("1.", "2.", "3.")):
        return None
    return (
        f"RabbitMQ is version {version}. Before 4.0 it drops a request that a worker hands back, "
        "so upgrade it to 4.0 or later"
    )


class AmqpConnection:
    """A connection that opens again when it is lost, and knows why it was."""

    def __init__(self, url: str, purpose: str, *, refuse_old: bool = False) -> None:
        """With `refuse_old`, a RabbitMQ before 4.0 is a ConfigError."""
        given = URL(url)
        self._url = given.with_query({"heartbeat": _HEARTBEAT_S, **given.query})
        self._purpose = purpose
        self._refuse_old = refuse_old
        self.address = shown_url(url)
        self.user = given.user or "guest"
        self.has_inbox = False  # if so, a refusal of the default exchange is no problem
        self.problem: str | None = None  # why the latest try to connect failed
        self.on_alarm: Callable[[], None] = lambda: None
        self._connection: TolerantConnection | None = None
        self._closed_here: TolerantConnection | None = None
        self._connecting = asyncio.Lock()
        self._has_logged_in = False
        self._refused = ("", float("-inf"))  # the latest refusal, and when it came
        self._log = Logger(__name__, broker=self.address, connection=purpose)
        self._repeated = Throttled(self._log)

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.is_opened

    @property
    def alarm(self) -> str | None:
        """Why the broker blocks this connection. It tells only those that have published."""
        reason = self._connection.alarm if self._connection and self.connected else None
        return None if reason is None else alarm_text(reason)

    @property
    def refusal(self) -> str | None:
        """The permission that was lately found missing, if one was."""
        message, at = self._refused
        return message if time.monotonic() - at < _REFUSAL_STANDS_S else None

    def note_refusal(self, refusal: NotAllowed) -> None:
        if self.has_inbox and "'amq.default'" in str(refusal):
            return
        self._refused = (str(refusal), time.monotonic())
        self._repeated.warning("broker refuses", cause=str(refusal))

    def note_user(self, down: BrokerDown) -> None:
        """A token or a certificate may name another user than the URL, which a refusal reveals."""
        if said := _TRUE_USER.search(str(down)):
            self.user = said[1]

    async def connect(self) -> TolerantConnection:
        """Try once. Raises BrokerDown, or ConfigError if the first login is refused."""
        async with self._connecting:
            if not (self._connection and self.connected):
                await self.close()
                self._connection = await self._open()
                self._connection.closing.add_done_callback(
                    partial(self._note_closed, self._connection)
                )
            if self._refuse_old and (why := too_old(version_of(self._connection))):
                raise ConfigError(why)
            return self._connection

    async def _open(self) -> TolerantConnection:
        name: dict[str, Any] = {"connection_name": f"resay {self._purpose}"}
        options = aio_pika.Connection(self._url, client_properties=name).kwargs  # from the URL
        connection = TolerantConnection(self._url, self._note_alarm, **options)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await connection.connect()
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, _REFUSALS) and not self._has_logged_in:
                raise ConfigError(
                    f"RabbitMQ at {self.address} refuses the user, password or virtual host. "
                    "Correct them in RESAY_AMQP_URL"
                ) from None
            if not isinstance(as_broker_down(error), BrokerDown):
                raise
            raise BrokerDown(self._note_down(error)) from None
        if self.problem:
            self._log.info("broker up")
        self.problem, self._has_logged_in = None, True
        return connection

    def _note_down(self, error: BaseException) -> str:
        cause = type(error.__cause__ or error).__name__
        if not self.problem:
            self._log.warning("broker down", cause=cause)
        self.problem = f"RabbitMQ at {self.address} cannot be reached ({cause})"
        return self.problem

    def _note_closed(self, connection: TolerantConnection, closing: asyncio.Future[Any]) -> None:
        error = None if closing.cancelled() else closing.exception()
        if connection is not self._closed_here:
            cause = cause_of(error) if isinstance(error, Exception) else "no heartbeat"
            self._repeated.warning("broker connection lost", cause=cause)

    def _note_alarm(self, reason: str | None) -> None:
        if reason is None:
            self._log.info("broker alarm over")
        else:
            self._log.warning("broker alarm", cause=alarm_text(reason))
            self.on_alarm()

    async def channel(self, *, confirms: bool = False) -> Channel:
        connection = await self.connect()
        with broker_errors():
            channel = await connection.channel(publisher_confirms=confirms, frame_buffer_size=0)
        return cast(Channel, channel)

    @asynccontextmanager
    async def own_channel(
        self, *, confirms: bool = False, optional: bool = False
    ) -> AsyncIterator[Channel]:
        """A channel for one job. Any failure inside the block is raised as BrokerDown.

        The refusal of an `optional` job is not among the connection's problems.
        """
        channel = await self.channel(confirms=confirms)
        try:
            with broker_errors():
                yield channel
        except NotAllowed as refusal:
            if not optional:
                self.note_refusal(refusal)
            raise
        except BrokerDown as down:
            self.note_user(down)
            raise
        finally:
            await close_channel(channel)

    async def queue_state(self, name: str) -> QueueState | None:
        """None if there is no such queue."""
        async with self.own_channel(optional=True) as channel:
            try:
                found = await channel.queue_declare(name, passive=True, timeout=10)
            except ChannelNotFoundEntity:
                return None
        return QueueState(found.message_count or 0, found.consumer_count or 0)

    async def has_leader(self, name: str) -> bool:
        """A queue with no leader looks empty and unused, and answers no get."""
        if (state := await self.queue_state(name)) and (state.messages or state.consumers):
            return True
        async with self.own_channel() as channel:
            with suppress(TimeoutError):
                return bool(await channel.basic_get(name, timeout=_LEADER_TIMEOUT_S))
        return False

    async def may_have_queue(self, name: str) -> bool:
        """False if a queue is known to be gone, or can have no such name."""
        # Direct reply-to loses a message in silence, and asking about a malformed one makes
        # RabbitMQ end the connection.
        if name.startswith("amq.rabbitmq.reply-to"):
            return False
        async with self.own_channel() as channel:
            try:
                await channel.queue_declare(name, passive=True, timeout=10)
            except (ChannelLockedResource, ChannelAccessRefused):  # it is not ours to look at
                return True
            except (ChannelNotFoundEntity, ValueError):
                return False
        return True

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and connection.is_opened:
            self._closed_here = connection
            with suppress(BrokerDown), broker_errors():
                async with asyncio.timeout(3):
                    await connection.close(ConnectionError("resay closed it"))


def version_of(connection: TolerantConnection) -> str:
    return str(connection.server_properties.get("version"))


async def close_channel(channel: Channel) -> None:
    with suppress(BrokerDown), broker_errors():
        await channel.close(timeout=2)
