"""Messages with properties that RabbitMQ accepts and that pamqp can neither write nor read."""

import struct

from aiormq.abc import ChannelFrame

FLAGS = {
    "content_type": 15,
    "content_encoding": 14,
    "headers": 13,
    "delivery_mode": 12,
    "priority": 11,
    "correlation_id": 10,
    "reply_to": 9,
    "expiration": 8,
    "message_id": 7,
    "timestamp": 6,
    "type": 5,
    "user_id": 4,
    "app_id": 3,
    "cluster_id": 2,
}
NOT_UTF_8 = b"\xff\xfe\x00\x01"


def short(raw):
    return bytes([len(raw)]) + raw


def long(raw):
    return struct.pack(">I", len(raw)) + raw


def table(*members):
    """From pairs of a name and a value that begins with its type's letter."""
    return long(b"".join(short(name) + value for name, value in members))


def nested(depth):
    value = b"V"
    for _ in range(depth):
        value = b"A" + long(value)
    return value


def header(value, name=b"odd"):
    return {"headers": table((name, value))}


ODD = {
    "a timestamp in microseconds": {"timestamp": struct.pack(">Q", 1_798_000_000_000_000)},
    "the last timestamp": {"timestamp": b"\xff" * 8},
    "a header name that is not UTF-8": header(b"S" + long(b"x"), NOT_UTF_8),
    "a header value that is not UTF-8": header(b"S" + long(NOT_UTF_8), b"traceparent"),
    "a timestamp in a header": header(b"T" + b"\x7f" * 8),
    "a table with an odd name": header(b"F" + table((NOT_UTF_8, b"t\x01"))),
    "a very deep header": header(nested(3000)),
    "a large header": header(b"x" + long(b"\0" * 120_000)),
    "a decimal": header(b"D\xff\xff\xff\xff\xff"),
    "the largest float": header(b"d\x7f\xef" + b"\xff" * 6),
    "a delivery count that is text": header(b"S" + long(b"many"), b"x-delivery-count"),
    "an arrival that is a table": header(b"F" + table(), b"resay-arrived-at"),
    "binary text": dict.fromkeys(
        ("content_type", "content_encoding", "message_id", "type", "app_id"), short(NOT_UTF_8)
    ),
    "a cluster id": {"cluster_id": short(b"east")},
    "the highest priority": {"priority": b"\xff"},
}


def content_header(size, properties):
    flags = sum(1 << FLAGS[name] for name in properties)
    values = b"".join(properties[name] for name in FLAGS if name in properties)
    return struct.pack(">HHQH", 60, 0, size, flags) + values


def frames(number, routing_key, body, properties, exchange=b""):
    def frame(kind, payload):
        return struct.pack(">BHI", kind, number, len(payload)) + payload + b"\xce"

    method = struct.pack(">HHH", 60, 40, 0) + short(exchange) + short(routing_key) + b"\0"
    parts = [frame(3, body[at : at + 100_000]) for at in range(0, len(body), 100_000)]
    return b"".join([frame(1, method), frame(2, content_header(len(body), properties)), *parts])


async def publish(channel, routing_key, body, properties, exchange=b""):
    """On an aiormq channel without confirms. It returns once RabbitMQ has accepted the message."""
    payload = frames(channel.number, routing_key, body, properties, exchange)
    await channel.tx_select()
    await channel.write_queue.put(ChannelFrame(payload, should_close=False))
    await channel.tx_commit()
