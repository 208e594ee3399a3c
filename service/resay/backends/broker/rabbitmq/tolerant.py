"""aiormq's connection, with resay's own reading of frames.

Nothing here changes aiormq or pamqp for the rest of the program.
"""

import asyncio
import io
import struct
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import aiormq
import pamqp.header
from aiormq.connection import FrameReceiver
from pamqp import commands
from pamqp.body import ContentBody
from pamqp.frame import FrameTypes
from pamqp.heartbeat import Heartbeat
from yarl import URL

from resay.backends.broker.rabbitmq import codec
from resay.backends.broker.rabbitmq.codec import ContentHeader

_frame_head = struct.Struct(">BHI").unpack
# aiormq is given this for each frame that it need not see, so it knows that the broker is alive.
_SIGN_OF_LIFE = (0, 0, Heartbeat())

_Received = tuple[int, int, FrameTypes]


class Receiver(Protocol):
    """Takes the deliveries of one channel. Neither method may raise."""

    def admits(self, size: int) -> bool:
        """Whether to keep a body that is about to arrive."""

    def receive(
        self, method: commands.Basic.Deliver, header: ContentHeader, body: bytes | None
    ) -> None:
        """`body` is None if it was not admitted."""


class _Arrival:
    """A delivery whose frames are still coming."""

    __slots__ = ("body", "header", "left", "method", "receiver")

    def __init__(self, method: commands.Basic.Deliver, receiver: Receiver | None) -> None:
        self.method = method
        self.receiver = receiver

    def begin(self, header: ContentHeader) -> None:
        self.header, self.left = header, header.body_size
        admitted = self.receiver and self.receiver.admits(header.body_size)
        self.body = io.BytesIO() if admitted else None

    def add(self, part: bytes) -> None:
        self.left -= len(part)
        if self.body:
            self.body.write(part)

    def hand_over(self) -> None:
        if self.receiver:
            body = self.body.getvalue() if self.body else None
            self.receiver.receive(self.method, self.header, body)


class TolerantConnection(aiormq.Connection):
    """A connection that a malformed message does not close."""

    def __init__(self, url: URL, on_alarm: Callable[[str | None], None], **options: Any) -> None:
        """`on_alarm` is told why the broker blocks this connection, and None when that ends."""
        super().__init__(url, **options)
        self.write_queue = codec.WriteQueue()
        self.receivers: dict[int, Receiver] = {}  # by channel number
        self.alarm: str | None = None
        self._on_alarm = on_alarm
        self._arriving: dict[int, _Arrival] = {}

    async def _Connection__reader(self, theirs: FrameReceiver) -> None:
        """Overrides aiormq's private `__reader`, only to give it another source of frames."""
        await super()._Connection__reader(self._frames(theirs.reader))  # type: ignore[misc]

    async def _frames(self, reader: asyncio.StreamReader) -> AsyncIterator[_Received]:
        while True:
            try:
                kind, number, size = _frame_head(await reader.readexactly(7))
                payload = (await reader.readexactly(size + 1))[:-1]
            except asyncio.IncompleteReadError:
                raise aiormq.AMQPConnectionError("the socket was closed") from None
            frame = self._take(kind, number, payload)
            yield _SIGN_OF_LIFE if frame is None else (size, number, frame)

    def _take(self, kind: int, number: int, payload: bytes) -> FrameTypes | None:
        """Deal with a frame, or give it in the form in which aiormq is to have it."""
        if kind == codec.METHOD:
            return self._take_method(number, codec.read_method(payload))
        if kind not in (codec.HEADER, codec.BODY):
            return None
        if (arrival := self._arriving.get(number)) is None:  # it follows a return, or a get
            return ContentBody(payload) if kind == codec.BODY else _for_aiormq(payload)
        if kind == codec.HEADER:
            arrival.begin(codec.read_header(payload))
        else:
            arrival.add(payload)
        if arrival.left <= 0:
            self._arriving.pop(number).hand_over()
        return None

    def _take_method(self, number: int, method: FrameTypes) -> FrameTypes | None:
        match method:
            case commands.Basic.Deliver():
                self._arriving[number] = _Arrival(method, self.receivers.get(number))
                return None
            case commands.Connection.Blocked() | commands.Connection.Unblocked():
                self.alarm = getattr(method, "reason", None)
                self._on_alarm(self.alarm)
        return method


def _for_aiormq(payload: bytes) -> pamqp.header.ContentHeader:
    """Of the properties, aiormq reads only `message_id`."""
    header: Any = codec.read_header(payload)
    return pamqp.header.ContentHeader(0, header.body_size, header)
