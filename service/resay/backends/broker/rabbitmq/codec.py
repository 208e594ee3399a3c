"""Encodes and decodes the AMQP frames that each message needs, faster than the library.

pamqp raises on much that RabbitMQ accepts: a timestamp in microseconds, a name that is not UTF-8,
a deep table. aiormq then ends the connection, the message is redelivered, and it ends the next
worker's too. So only the properties that resay uses are decoded, and the rest are stepped over.

Building a publish from pamqp's objects, and writing each with a system call of its own, costs as
much as all the rest of a hit.
"""

import asyncio
import struct
from contextlib import suppress
from typing import Any, cast

from aiormq import Channel
from aiormq.abc import ChannelFrame
from msgspec import Struct, field
from pamqp import commands, decode, encode
from pamqp.base import Frame

from resay.backends.broker.base import Outgoing

Headers = dict[str, str | int]

# The size of each type of table value. All others begin with their own length.
_WIDTHS = {
    ord(mark): width
    for marks, width in {"V": 0, "tbB": 1, "su": 2, "Iif": 4, "D": 5, "lLdT": 8}.items()
    for mark in marks
}
_SIGNED, _UNSIGNED, _STRING = b"bsIlL", b"Bui", ord("S")
_content_head = struct.Struct(">4xQH").unpack_from
_length = struct.Struct(">I").unpack_from

METHOD, HEADER, BODY = 1, 2, 3
_BASIC, _PUBLISH, _ACK, _NACK = 60, 40, 80, 120
_CHANNEL_OPEN, _CHANNEL_CLOSE, _CHANNEL_CLOSE_OK = (struct.pack(">HH", 20, n) for n in (10, 40, 41))
# The flags of the properties, in the order in which their values follow.
_CONTENT_TYPE, _HEADERS, _DELIVERY_MODE, _PRIORITY = 0x8000, 0x2000, 0x1000, 0x0800
_CORRELATION_ID, _REPLY_TO, _MESSAGE_ID, _USER_ID = 0x0400, 0x0200, 0x0080, 0x0010

_frame_head = struct.Struct(">BHI").pack
_pack_content_head = struct.Struct(">HHQH").pack
_settlement = struct.Struct(">HHQB").pack
_PUBLISH_HEAD = struct.pack(">HHH", _BASIC, _PUBLISH, 0)
_MANDATORY, _PERSISTENT, _END = b"\x01", b"\x02", b"\xce"


class ContentHeader(Struct):
    """What resay reads of a message's properties. Only text and whole numbers are in `headers`."""

    body_size: int
    headers: Headers = field(default_factory=dict)
    priority: int | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    message_id: str | None = None
    timestamp: int | None = None
    user_id: str | None = None


def read_header(payload: bytes) -> ContentHeader:
    """Of a header that is cut short, this gives what came before the cut."""
    body_size, flags = _content_head(payload)
    header = ContentHeader(body_size)
    with suppress(IndexError, struct.error):
        _read_properties(header, payload, flags)
    return header


def _read_properties(header: ContentHeader, payload: bytes, flags: int) -> None:
    """Each flag says that a property follows, in the order of the flags."""
    at = 14
    if flags & 0x8000:  # content type
        at += payload[at] + 1
    if flags & 0x4000:  # content encoding
        at += payload[at] + 1
    if flags & 0x2000:
        start, at = at + 4, at + 4 + _length(payload, at)[0]
        with suppress(IndexError, struct.error):
            _read_table(header.headers, payload[start:at])
    if flags & 0x1000:  # delivery mode
        at += 1
    if flags & 0x0800:
        header.priority, at = payload[at], at + 1
    if flags & 0x0400:
        header.correlation_id, at = _short(payload, at)
    if flags & 0x0200:
        header.reply_to, at = _short(payload, at)
    if flags & 0x0100:  # expiration
        at += payload[at] + 1
    if flags & 0x0080:
        header.message_id, at = _short(payload, at)
    if flags & 0x0040:
        header.timestamp, at = int.from_bytes(payload[at : at + 8]), at + 8
    if flags & 0x0020:  # type
        at += payload[at] + 1
    if flags & 0x0010:
        header.user_id, at = _short(payload, at)


def _read_table(headers: Headers, table: bytes) -> None:
    at = 0
    while at < len(table):
        name, at = _short(table, at)
        mark, start = table[at], at + 1
        if (width := _WIDTHS.get(mark)) is None:
            start, width = start + 4, _length(table, start)[0]
        at = start + width
        if mark == _STRING:
            headers[name] = table[start:at].decode(errors="replace")
        elif mark in _SIGNED or mark in _UNSIGNED:
            headers[name] = int.from_bytes(table[start:at], signed=mark in _SIGNED)


def _short(payload: bytes, at: int) -> tuple[str, int]:
    """A short string, which may hold any bytes and can be written back as it came, and its end."""
    end = at + 1 + payload[at]
    return payload[at + 1 : end].decode("utf-8", "surrogateescape"), end


def read_method(payload: bytes) -> Frame:
    """Decode a method frame, whose routing key comes from a publisher and may not be UTF-8."""
    method: Frame = commands.INDEX_MAPPING[int.from_bytes(payload[:4])]()
    at, bit = 4, 0
    value: Any
    for name in method.__slots__:
        kind = method.amqp_type(name)
        if kind == "bit":  # flags that follow each other share a byte
            at += bit == 0
            value, bit = bool(payload[at - 1] >> bit & 1), bit + 1
        elif kind == "shortstr":
            (value, at), bit = _short(payload, at), 0
        else:
            size, value = decode.by_type(payload[at:], kind)
            at, bit = at + size, 0
        setattr(method, name, value)
    return method


def _short_string(text: str) -> bytes:
    raw = str.encode(text, "utf-8", "surrogateescape")
    if len(raw) > 255:
        raise TypeError("an AMQP short string holds at most 255 bytes")
    return b"%c%b" % (len(raw), raw)


_JSON = _short_string("application/json")


def _frame(kind: int, number: int, payload: bytes) -> bytes:
    return b"".join((_frame_head(kind, number, len(payload)), payload, _END))


def publish(
    number: int,
    frame_bytes: int,
    exchange: str,
    routing_key: str,
    message: Outgoing,
    id: str,
    user: str = "",
) -> bytes:
    """A mandatory, persistent JSON message for the channel of this number."""
    body, correlation_id, reply_to, priority, headers, signed = message
    flags, values = _CONTENT_TYPE | _DELIVERY_MODE | _MESSAGE_ID, _JSON
    if headers:
        flags, values = flags | _HEADERS, values + encode.field_table(headers)
    values += _PERSISTENT
    if priority is not None:
        flags, values = flags | _PRIORITY, values + priority.to_bytes()
    if correlation_id:
        flags, values = flags | _CORRELATION_ID, values + _short_string(correlation_id)
    if reply_to:
        flags, values = flags | _REPLY_TO, values + _short_string(reply_to)
    values += _short_string(id)
    if signed:
        flags, values = flags | _USER_ID, values + _short_string(user)
    pieces: list[bytes | memoryview] = [
        _frame(
            METHOD,
            number,
            _PUBLISH_HEAD + _short_string(exchange) + _short_string(routing_key) + _MANDATORY,
        ),
        _frame(HEADER, number, _pack_content_head(_BASIC, 0, len(body), flags) + values),
    ]
    for start in range(0, len(body), frame_bytes):
        part = memoryview(body)[start : start + frame_bytes]
        pieces += (_frame_head(BODY, number, len(part)), part, _END)
    return b"".join(pieces)


def ack(number: int, tag: int, *, and_earlier: bool = False) -> bytes:
    return _frame(METHOD, number, _settlement(_BASIC, _ACK, tag, and_earlier))


def requeue(number: int, tag: int) -> bytes:
    return _frame(METHOD, number, _settlement(_BASIC, _NACK, tag, 0b10))


class WriteQueue(asyncio.Queue[ChannelFrame]):
    """A connection's outgoing frames. It sees each channel close, whoever closes it.

    It has no bound, so that a frame takes its place in the same instant as `write` checks it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.open_channels: set[int] = set()

    def put_nowait(self, item: ChannelFrame) -> None:
        method = item.payload[7:11]
        if method == _CHANNEL_OPEN:
            self.open_channels.add(int.from_bytes(item.payload[1:3]))
        elif method in (_CHANNEL_CLOSE, _CHANNEL_CLOSE_OK):
            self.open_channels.discard(int.from_bytes(item.payload[1:3]))
        super().put_nowait(item)


def is_open(channel: Channel) -> bool:
    """False from the moment that either side begins to close it. aiormq says so only later."""
    return (
        channel.number in cast(WriteQueue, channel.write_queue).open_channels
        and channel.connection.channels.get(channel.number) is channel
        and not channel.is_closed
    )


def write(channel: Channel, frames: list[bytes]) -> None:
    """Send frames in one write. After their channel's close they would end the connection."""
    if is_open(channel):
        channel.write_queue.put_nowait(ChannelFrame(b"".join(frames), should_close=False))
