"""Converse's key and streams, and Bedrock's frames."""

import json
from itertools import pairwise

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from resay.core.settings import load_settings
from resay.engine.plan import make_plan
from resay.protocol.apis import APIS
from tests.support.bodies import CONVERSE, ask, tool

API, POINT = APIS[CONVERSE], {"cachePoint": {"type": "default"}}
TOOLS = [tool(name, api=CONVERSE) for name in "ab"]


def plan_of(**fields):
    message = {
        "id": "1",
        "api": CONVERSE,
        "provider": "openai",
        "body": ask(api=CONVERSE, **fields),
    }
    return make_plan(json.dumps(message).encode(), load_settings())


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"system": [], "inferenceConfig": {}, "stream": True, "requestMetadata": {"a": "b"}}),
        (saying({"text": "a"}), saying({"text": "a"}, POINT)),
        (
            {"toolConfig": {"tools": TOOLS}},
            {"toolConfig": {"tools": [*TOOLS[::-1], POINT], "toolChoice": {"auto": {}}}},
        ),
    ],
)
def test_what_cannot_change_an_answer_is_not_in_the_key(one, other):
    assert plan_of(**one).key == plan_of(**other).key


def test_all_else_is():
    changes = [
        *({}, {"model": "other"}, {"system": [{"text": "a"}]}, {"unknown": None}),
        *({"inferenceConfig": {name: 1}} for name in ("maxTokens", "temperature", "topP")),
        *({"toolConfig": {"tools": TOOLS[:count]}} for count in (1, 2)),
        {"toolConfig": {"tools": TOOLS, "toolChoice": {"any": {}}}},
        *(
            {"additionalModelRequestFields": {"top_k": 1}},
            {"guardrailConfig": {"trace": "enabled"}},
        ),
        *(saying({"toolUse": {"input": given}}) for given in ({}, POINT)),
        saying({"text": "ping"} | POINT | {"more": 1}),
    ]
    assert len({plan_of(**each).key for each in changes}) == len(changes)


def test_what_can_change_outside_a_request_is_not_cached():
    in_s3 = {"document": {"source": {"s3Location": {"uri": "s3://bucket/a.pdf"}}}}
    assert plan_of(**saying(in_s3)).bypass == "remote_content"
    assert plan_of(toolConfig={"tools": [{"systemTool": {"name": "x"}}]}).bypass == "provider_tools"
    assert plan_of(guardrailConfig={"guardrailVersion": "DRAFT"}).bypass == "provider_state"


text = st.text(max_size=9)
blocks = st.one_of(
    text.map(lambda said: {"text": said}),
    text.map(lambda said: {"toolUse": {"toolUseId": "t", "name": "f", "input": {"a": said}}}),
    text.map(
        lambda said: {"reasoningContent": {"reasoningText": {"text": said, "signature": "s"}}}
    ),
    st.just({"reasoningContent": {"redactedContent": "c2VhbGVk"}}),
    text.map(
        lambda said: {
            "citationsContent": {"citations": [{"title": "t"}], "content": [{"text": said}]}
        }
    ),
)


@given(st.lists(blocks, max_size=4), st.lists(st.integers(0, 2000), max_size=6))
def test_an_answer_survives_its_frames_however_they_are_cut(content, cuts):
    answer = {"output": {"message": {"role": "assistant", "content": content}}}
    answer |= {"stopReason": "end_turn", "usage": {"inputTokens": 1}}
    raw = API.write_events(events := API.replay({}, answer, list), first=True)
    (theirs := EventStreamBuffer()).add_data(raw)
    assert [{e.headers[":event-type"]: json.loads(e.payload)} for e in theirs] == events
    parser, assembler = API.parser(), API.assembler({})
    for start, end in pairwise([0, *sorted(cuts), None]):
        for data in parser.feed(raw[start:end]):
            assembler.feed(json.loads(data))
    assert assembler.answer(saw_done=False) == answer


@given(st.integers(0, 100), st.integers(1, 255))
def test_no_damaged_frame_gives_an_event(at, change):
    raw = bytearray(API.write_events([{"messageStart": {"role": "assistant"}}], first=True))
    raw[at] ^= change
    assert API.parser().feed(bytes(raw)) == [b"damaged"]
