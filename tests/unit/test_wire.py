"""The frames that resay writes itself are those that pamqp would write."""

from hypothesis import given
from hypothesis import strategies as st
from pamqp import body, commands, frame, header

from resay.broker import wire

names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=60)
messages = st.builds(
    wire.Outgoing,
    st.binary(max_size=40),
    st.none() | names,
    st.none() | names,
    st.none() | st.integers(0, 255),
    st.none() | st.dictionaries(st.sampled_from("abc"), names | st.integers(0, 9), min_size=1),
)


@given(messages, st.sampled_from(["", "resay.tool_calls"]), names, st.integers(1, 2047))
def test_a_publish(message, exchange, routing_key, number):
    given = {name: value for name, value in message._asdict().items() if name != "body"}
    properties = commands.Basic.Properties(
        content_type="application/json", delivery_mode=2, message_id="7", **given
    )
    parts = [
        commands.Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=True),
        header.ContentHeader(body_size=len(message.body), properties=properties),
        *(body.ContentBody(message.body[at : at + 16]) for at in range(0, len(message.body), 16)),
    ]
    expected = b"".join(frame.marshal(part, number) for part in parts)
    assert wire.publish(number, 16, exchange, routing_key, message, "7") == expected


@given(st.integers(1, 2047), st.integers(1, 2**62), st.booleans())
def test_settlements(number, tag, multiple):
    assert wire.ack(number, tag, and_earlier=multiple) == frame.marshal(
        commands.Basic.Ack(tag, multiple), number
    )
    assert wire.requeue(number, tag) == frame.marshal(
        commands.Basic.Nack(tag, requeue=True), number
    )
