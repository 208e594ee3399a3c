"""The frames that resay writes and reads itself agree with pamqp's."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import body, commands, frame, header

from resay.backends.broker.base import Outgoing
from resay.backends.broker.rabbitmq import codec
from tests.support.raw_amqp import ODD, content_header, short

names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=60)
messages = st.builds(
    Outgoing,
    st.binary(max_size=40),
    st.none() | names,
    st.none() | names,
    st.none() | st.integers(0, 255),
    st.none() | st.dictionaries(st.sampled_from("abc"), names | st.integers(0, 9), min_size=1),
    st.booleans(),
)


@given(messages, st.sampled_from(["", "resay.tool_calls"]), names, st.integers(1, 2047))
def test_a_publish(message, exchange, routing_key, number):
    given = {name: value for name, value in message._asdict().items() if name != "body"}
    given["user_id"] = "worker" if given.pop("signed") else None
    properties = commands.Basic.Properties(
        content_type="application/json", delivery_mode=2, message_id="7", **given
    )
    parts = [
        commands.Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=True),
        header.ContentHeader(body_size=len(message.body), properties=properties),
        *(body.ContentBody(message.body[at : at + 16]) for at in range(0, len(message.body), 16)),
    ]
    expected = b"".join(frame.marshal(part, number) for part in parts)
    assert codec.publish(number, 16, exchange, routing_key, message, "7", "worker") == expected


@given(st.integers(1, 2047), st.integers(1, 2**62), st.booleans())
def test_settlements(number, tag, multiple):
    assert codec.ack(number, tag, and_earlier=multiple) == frame.marshal(
        commands.Basic.Ack(tag, multiple), number
    )
    assert codec.requeue(number, tag) == frame.marshal(
        commands.Basic.Nack(tag, requeue=True), number
    )


@given(st.lists(st.sampled_from(list(ODD.values())), max_size=4), st.binary(min_size=1, max_size=9))
def test_what_resay_uses_is_read_among_any_other_properties(others, correlation_id):
    odd = {name: value for each in others for name, value in each.items()}
    ours = {"correlation_id": short(correlation_id), "reply_to": short(b"r"), "priority": b"\x05"}
    read = codec.read_header(content_header(7, odd | ours))
    assert read.correlation_id.encode(errors="surrogateescape") == correlation_id
    assert (read.body_size, read.reply_to, read.priority) == (7, "r", 5)


@given(st.dictionaries(st.text("abc", max_size=3), names | st.integers(-(2**63), 2**63 - 1)))
def test_text_and_numbers_in_headers_are_read_as_pamqp_wrote_them(headers):
    others = {"!float": 1.5, "!list": [{"a": None}], "!flag": True, "!bytes": bytearray(b"x")}
    properties = commands.Basic.Properties(headers=others | headers)
    assert codec.read_header(header.ContentHeader(0, 1, properties).marshal()).headers == headers


@given(st.integers(0, 0xFFFF), st.binary(max_size=60))
def test_no_bytes_make_the_reading_of_a_header_raise(flags, rest):
    assert codec.read_header(struct.pack(">HHQH", 60, 0, 3, flags) + rest).body_size == 3


@pytest.mark.parametrize(
    "method",
    [
        commands.Basic.Deliver("tag", 9, True, "amq.topic", "é"),
        commands.Basic.Nack(9, multiple=False, requeue=True),
        commands.Queue.Declare(0, "q", False, True, False, True, False, {"a": 1}),
        commands.Connection.Start(0, 9, {"version": "4.2"}, "PLAIN", "en"),
    ],
    ids=lambda method: method.name,
)
def test_a_method_is_read_as_pamqp_wrote_it(method):
    assert dict(codec.read_method(frame.marshal(method, 1)[7:-1])) == dict(method)
