"""Assembling streams, replaying answers, and parsing SSE."""

import copy
import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resay.backends.providers.costs import usage_of
from resay.core.settings import Provider
from resay.protocol.apis import APIS, sse
from resay.protocol.messages import Usage
from tests.support.bodies import CHAT, CONVERSATIONAL, GEMINI, MESSAGES, RESPONSES

RECORDED = Path(__file__).parents[1] / "data/llama-cpp"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
quick = settings(max_examples=40)

texts = st.text('ab é🌊"\\\n\r\u2028', max_size=12)
words = st.text("abc_1", min_size=1, max_size=4)
values = st.sampled_from([None, 0, False, "", "new", 1.5, [], [{"index": 0}], {"a": {"b": "c"}}])
inputs = st.dictionaries(words, values | texts, max_size=2)
counts = st.integers(0, 999)


def shaped(optional=None, **members):
    """An object with these members, and perhaps one that no API has yet."""
    drawn = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for name, value in members.items()
    }
    return st.fixed_dictionaries(drawn, optional={"invented": values, **(optional or {})})


def some(items, min_size=0):
    return st.lists(items, min_size=min_size, max_size=3)


def numbered(choices):
    return [choice | {"index": index} for index, choice in enumerate(choices)]


chat_call = shaped(
    {"extra_content": shaped(thought_signature=words)},
    id=st.just("") | words,
    type="function",
    function=shaped(name=words, arguments=inputs.map(json.dumps)),
) | shaped(id=words, type="custom", custom=shaped(name=words, input=texts))
chat_message = shaped(
    {
        "reasoning_content": texts,
        "reasoning_details": some(shaped(type="reasoning.text", index=0, signature=words)),
        "refusal": st.none() | texts,
        "tool_calls": some(chat_call, 1),
    },
    role="assistant",
    content=st.none() | texts,
)
chat_choice = shaped(
    {"logprobs": st.none() | shaped(content=some(shaped(token=words, logprob=-0.5)))},
    message=chat_message,
    finish_reason=st.sampled_from(["stop", "length", "tool_calls"]),
)
chat_answer = shaped(
    {"usage": shaped(prompt_tokens=counts, prompt_tokens_details=shaped(cached_tokens=counts))},
    id=words,
    object="chat.completion",
    choices=some(chat_choice, 1).map(numbered),
)

part = shaped(type="output_text", text=texts, annotations=some(shaped(type="url_citation")))
item = st.one_of(
    shaped(type="message", id=words, content=some(part | shaped(type="refusal", refusal=texts))),
    shaped(
        {"content": some(shaped(type="reasoning_text", text=texts)), "encrypted_content": words},
        type="reasoning",
        id=words,
        summary=some(shaped(type="summary_text", text=texts)),
    ),
    shaped({"id": words}, type="function_call", call_id=words, name=words, arguments=texts),
    shaped(type="custom_tool_call", id=words, call_id=words, name=words, input=texts),
    shaped(type="invented_item", id=words),
)
response = shaped(
    id=words,
    status=st.sampled_from(["completed", "incomplete"]),
    output=some(item),
    usage=shaped(input_tokens=counts, output_tokens_details=shaped(reasoning_tokens=counts)),
)

block = st.one_of(
    shaped({"citations": st.none() | some(shaped(cited_text=texts))}, type="text", text=texts),
    shaped(type="thinking", thinking=texts, signature=words),
    shaped(type="redacted_thinking", data=words),
    shaped(type=st.sampled_from(["tool_use", "server_tool_use"]), id=words, input=inputs),
    shaped(type="invented_block"),
)
message = shaped(
    id=words,
    type="message",
    content=some(block),
    stop_reason=st.sampled_from(["end_turn", "tool_use"]),
    stop_sequence=st.none() | words,
    usage=shaped({"cache_read_input_tokens": st.none()}, input_tokens=counts, output_tokens=counts),
)
ANSWERS = {CHAT: chat_answer, RESPONSES: response, MESSAGES: message}


def cutter(size):
    return lambda text: [text[at : at + size] for at in range(0, len(text), size)]


def parse(*blocks):
    parser = sse.Parser()
    return [data for block in blocks for data in parser.feed(block)] + parser.close()


def over_the_wire(events):
    return [json.loads(data) for data in parse(b"".join(map(sse.write, events)))]


def assemble(api, events, saw_done=True):
    """The answer, the events to relay, and the calls that need ids."""
    assembler = APIS[api].assembler(STREAMED)
    steps = [assembler.feed(event) for event in over_the_wire(events)]
    relayed = [event for step in steps for event in step.events]
    calls = [call for step in steps for call in step.calls]
    return assembler.answer(saw_done=saw_done), relayed, calls


def places(calls):
    return {(call.choice, call.position, call.provider_id) for call in calls}


@pytest.mark.parametrize("api", CONVERSATIONAL)
@quick
@given(data=st.data(), size=st.integers(1, 9))
def test_an_answer_that_is_replayed_assembles_to_itself(api, data, size):
    answer = data.draw(ANSWERS[api])
    before = copy.deepcopy(answer)
    assembled, relayed, calls = assemble(api, APIS[api].replay(STREAMED, answer, cutter(size)))
    assert assembled == answer == before
    assert assemble(api, relayed)[0] == answer
    # Ids are made from these, so the stream and the result agree on them.
    assert places(calls) == places(APIS[api].calls(answer))


gemini_part = st.one_of(
    st.fixed_dictionaries({"text": texts}, optional={"thought": st.just(True)}),
    shaped(text=texts, thoughtSignature=words),
    shaped(functionCall=shaped({"id": words}, name=words, args=inputs)),
)


def parts_in(event):
    return event["candidates"][0]["content"].get("parts", [])


@settings(max_examples=150)
@given(pieces=st.lists(some(gemini_part, 1), min_size=1, max_size=5))
def test_a_gemini_stream_is_replayed_with_the_parts_of_each_event(pieces):
    events = [{"candidates": [{"content": {"role": "model", "parts": each}}]} for each in pieces]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    assembler = APIS[GEMINI].assembler(STREAMED)
    calls = [call for event in over_the_wire(events) for call in assembler.feed(event).calls]
    answer = assembler.answer(saw_done=False)

    assert APIS[GEMINI].replay(STREAMED, answer, habit=assembler.habit) == events
    assert places(calls) == places(APIS[GEMINI].calls(answer))
    assert assemble(GEMINI, APIS[GEMINI].replay(STREAMED, answer, cutter(2)))[0] == answer
    assert assemble(GEMINI, events[:-1])[0] is None


@quick
@given(answer=response, size=st.integers(1, 9))
def test_the_deltas_of_a_replayed_response_add_up_to_its_texts(answer, size):
    pieces = []
    for event in APIS[RESPONSES].replay(STREAMED, answer, cutter(size)):
        whole = [event[name] for name in ("text", "refusal", "arguments", "input") if name in event]
        pieces.append(event.get("delta", ""))
        if whole:
            assert ["".join(pieces)] == whole
            pieces.clear()
    assert not any(pieces)


@pytest.mark.parametrize("api", CONVERSATIONAL)
@settings(max_examples=15)
@given(data=st.data())
def test_a_stream_without_its_last_event_has_no_answer(api, data):
    events = APIS[api].replay(STREAMED, data.draw(ANSWERS[api]))
    kept = data.draw(st.integers(0, len(events) - 1))
    assert assemble(api, events[:kept], saw_done=False)[0] is None


@settings(max_examples=150)
@given(
    events=some(some(st.text("a :é🌊\u2028\x0b", min_size=1, max_size=5), 1)),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    start=st.sampled_from(["", "\ufeff"]),
    cuts=st.lists(st.integers(0, 150)),
    ends_well=st.booleans(),
)
def test_sse_parses_however_the_bytes_are_cut(events, newline, start, cuts, ends_well):
    lines = []
    for event in events:
        lines += [*(f"data: {line}" for line in event), "event: x", "", ": comment", ""]
    raw = (start + newline.join(lines if ends_well else lines[:-4])).encode()
    expected = ["\n".join(event).encode() for event in events]
    assert parse(*(raw[a:b] for a, b in pairwise([0, *sorted(cuts), None]))) == expected
    assert parse(*(raw[at : at + 1] for at in range(len(raw)))) == expected


def recorded(name):
    raw = "\n\n".join(json.loads((RECORDED / f"{name}.json").read_text())["sse"]).encode()
    return [json.loads(data) for data in parse(raw) if data != sse.DONE]


@pytest.mark.parametrize(
    ("api", "name"),
    [(CHAT, "chat-stream"), (RESPONSES, "responses-stream"), (MESSAGES, "messages-stream")],
)
def test_llama_cpp_text_assembles_and_replays(api, name):
    answer, _, _ = assemble(api, recorded(name))
    assert APIS[api].text(answer).startswith("The capital of France is Paris. Paris is a city")
    assert usage_of(Provider("http://127.0.0.1"), APIS[api], "", answer) == Usage(16, 50)
    assert assemble(api, APIS[api].replay(STREAMED, answer))[0] == answer


def test_a_llama_cpp_tool_call_assembles():
    answer, _, opened = assemble(CHAT, recorded("tool-call-stream"))
    (call,) = APIS[CHAT].calls(answer)
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris"})
    assert places(opened) == {(0, 0, "VTNJS4Lr3WUpv2yGLNmV02KxCCOLJsZ8")}


def test_llama_cpp_responses_events_get_the_indexes_that_sdks_need():
    _, relayed, _ = assemble(RESPONSES, recorded("responses-stream"))
    deltas = [event for event in relayed if "delta" in event]
    assert {(event["output_index"], event["content_index"]) for event in deltas} == {(0, 0)}
    assert [event["sequence_number"] for event in relayed] == list(range(len(relayed)))


@quick
@given(answer=response)
def test_indexes_that_a_server_leaves_out_are_filled_in(answer):
    events = over_the_wire(APIS[RESPONSES].replay(STREAMED, answer))
    left_out = ("sequence_number", "output_index", "content_index", "summary_index")
    bare = [{name: event[name] for name in event if name not in left_out} for event in events]
    assert assemble(RESPONSES, bare)[1] == events


def test_a_response_that_ends_without_its_output_has_its_items_in_order():
    calls = [
        {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in "ab"
    ]
    events = [
        {"type": f"response.output_item.{phase}", "output_index": index, "item": calls[index]}
        for phase, index in [("added", 0), ("added", 1), ("done", 1), ("done", 0)]
    ]
    ending = {"type": "response.completed", "response": {"output": []}}
    answer, _, opened = assemble(RESPONSES, [*events, ending])
    assert answer["output"] == calls
    assert places(opened) == {(0, 0, "a"), (0, 1, "b")}


def piece(index, arguments="", name=None, **more):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return ({} if index is None else {"index": index}) | {"function": function} | more


def opening(index, name, arguments="", **more):
    return piece(index, arguments, name, type="function", **more)


TWO_CALLS = {
    "interleaved": [
        *(opening(0, "tide", id="a"), opening(1, "wind", id="b")),
        *(piece(1, '{"n":'), piece(0, '{"n":'), piece(0, "1}"), piece(1, "2}")),
    ],
    "all index 0": [
        *(opening(0, "tide", '{"n":', id="a"), piece(0, "1}")),
        *(opening(0, "wind", '{"n":', id="b"), piece(0, "2}")),
    ],
    "all index 0, interleaved": [
        *(opening(0, "tide", '{"n":', id="a"), opening(0, "wind", '{"n":', id="b")),
        *(piece(0, "1}", id="a"), piece(0, "2}", id="b")),
    ],
    "all index 0, no ids": [opening(0, "tide", '{"n":1}'), opening(0, "wind", '{"n":2}')],
    "all index 0, one id": [
        opening(0, "tide", '{"n":1}', id="a"),
        opening(0, "wind", '{"n":2}', id="a"),
    ],
    "no index": [
        *(opening(None, "tide", id="a"), piece(None, '{"n":1}')),
        *(opening(None, "wind", id="b"), piece(None, '{"n":2}')),
    ],
    "from index 1": [opening(1, "tide", '{"n":1}', id="a"), opening(2, "wind", '{"n":2}', id="b")],
    "all repeated in each piece": [
        *(opening(0, "tide", '{"n":', id="a"), opening(0, "tide", "1}", id="a")),
        *(opening(1, "wind", '{"n":', id="b"), opening(1, "wind", "2}", id="b")),
    ],
    "names in pieces": [
        *(opening(0, "ti", id="a"), piece(0, name="de"), piece(0, '{"n":1}')),
        *(opening(1, "wi"), piece(1, name="nd"), piece(1, '{"n":2}')),
    ],
}


def as_an_sdk_joins(relayed):
    calls = []
    for event in relayed:
        for each in event["choices"][0]["delta"].get("tool_calls", []):
            if each["index"] == len(calls):
                calls.append({"name": "", "arguments": ""})
            for name, text in each["function"].items():
                calls[each["index"]][name] += text
    return calls


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS)
@pytest.mark.parametrize("in_one_chunk", [False, True])
def test_two_streamed_calls_come_out_whole(pieces, in_one_chunk):
    groups = [pieces] if in_one_chunk else [[each] for each in pieces]
    events = [{"choices": [{"index": 0, "delta": {"tool_calls": group}}]} for group in groups]
    ending = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
    answer, relayed, opened = assemble(CHAT, [*events, ending])
    whole = [{"name": "tide", "arguments": '{"n":1}'}, {"name": "wind", "arguments": '{"n":2}'}]
    assert [call["function"] for call in answer["choices"][0]["message"]["tool_calls"]] == whole
    assert as_an_sdk_joins(relayed) == whole
    assert places(opened) == places(APIS[CHAT].calls(answer))
