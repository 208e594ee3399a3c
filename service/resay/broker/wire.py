"""AMQP frames for the hot path, and a correction to pamqp, the codec under aio-pika.

Building a publish from pamqp's objects, and writing each with a system call of its own, costs as
much as all the rest of a hit.
"""

import struct
from typing import Any, NamedTuple

from aiormq import Channel
from aiormq.abc import ChannelFrame
from pamqp import decode, encode

_METHOD, _HEADER, _BODY = 1, 2, 3
_BASIC, _PUBLISH, _ACK, _NACK = 60, 40, 80, 120
# The flags of the properties, in the order in which their values follow.
_CONTENT_TYPE, _HEADERS, _DELIVERY_MODE, _PRIORITY = 0x8000, 0x2000, 0x1000, 0x0800
_CORRELATION_ID, _REPLY_TO, _MESSAGE_ID = 0x0400, 0x0200, 0x0080

_frame_head = struct.Struct(">BHI").pack
_content_head = struct.Struct(">HHQH").pack
_settlement = struct.Struct(">HHQB").pack
_PUBLISH_HEAD = struct.pack(">HHH", _BASIC, _PUBLISH, 0)
_MANDATORY, _PERSISTENT, _END = b"\x01", b"\x02", b"\xce"


class Outgoing(NamedTuple):
    body: bytes
    correlation_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    headers: dict[str, Any] | None = None


def _read_short(data: bytes) -> tuple[int, str]:
    end = data[0] + 1
    return end, data[1:end].decode("utf-8", "surrogateescape")


def _short(text: str) -> bytes:
    raw = str.encode(text, "utf-8", "surrogateescape")
    if len(raw) > 255:
        raise TypeError("an AMQP short string holds at most 255 bytes")
    return b"%c%b" % (len(raw), raw)


_JSON = _short("application/json")


def accept_any_bytes_in_properties() -> None:
    """AMQP allows a binary correlation id, but pamqp ends the connection on one.

    The message would then be redelivered, and end every worker's connection for ever.
    """
    decode.METHODS["shortstr"] = _read_short
    encode.METHODS["shortstr"] = _short


def _frame(kind: int, number: int, payload: bytes) -> bytes:
    return b"".join((_frame_head(kind, number, len(payload)), payload, _END))


def publish(
    number: int, frame_bytes: int, exchange: str, routing_key: str, message: Outgoing, id: str
) -> bytes:
    """A mandatory, persistent JSON message for the channel of this number."""
    body, correlation_id, reply_to, priority, headers = message
    flags, values = _CONTENT_TYPE | _DELIVERY_MODE | _MESSAGE_ID, _JSON
    if headers:
        flags, values = flags | _HEADERS, values + encode.field_table(headers)
    values += _PERSISTENT
    if priority is not None:
        flags, values = flags | _PRIORITY, values + priority.to_bytes()
    if correlation_id:
        flags, values = flags | _CORRELATION_ID, values + _short(correlation_id)
    if reply_to:
        flags, values = flags | _REPLY_TO, values + _short(reply_to)
    frames = [
        _frame(
            _METHOD, number, _PUBLISH_HEAD + _short(exchange) + _short(routing_key) + _MANDATORY
        ),
        _frame(_HEADER, number, _content_head(_BASIC, 0, len(body), flags) + values + _short(id)),
    ]
    for start in range(0, len(body), frame_bytes):
        frames.append(_frame(_BODY, number, body[start : start + frame_bytes]))
    return b"".join(frames)


def ack(number: int, tag: int, *, and_earlier: bool = False) -> bytes:
    return _frame(_METHOD, number, _settlement(_BASIC, _ACK, tag, and_earlier))


def requeue(number: int, tag: int) -> bytes:
    return _frame(_METHOD, number, _settlement(_BASIC, _NACK, tag, 0b10))


async def write(channel: Channel, frames: list[bytes]) -> None:
    """Send frames in one write. On a channel that has closed they would end the connection."""
    if channel.connection.channels.get(channel.number) is channel and not channel.is_closed:
        await channel.write_queue.put(ChannelFrame(b"".join(frames), should_close=False))
