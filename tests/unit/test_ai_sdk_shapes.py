"""The AI SDK's call options against the chat request that they mean, and the way back."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay import Refused
from resay.protocol.apis.ai_sdk import chat_request, generate_result
from tests.support.bodies import PORT, ask, completion, function_call, tool
from tests.support.keys import key_of, plan_of

LINES = (Path(__file__).parent.parent / "data/ai-sdk-call-options.jsonl").read_text().splitlines()
RECORDED = {(row["version"], row["scenario"]): row["body"] for row in map(json.loads, LINES)}
TIDE = {"type": "function", "name": "get_tide", "description": "The next high tide"}
TIDE["inputSchema"] = PORT
CALL = {"type": "tool-call", "toolCallId": "c1", "toolName": "get_tide", "input": {"port": "Å"}}


def text(words):
    return {"type": "text", "text": words}


def options(*prompt, **more):
    prompt = prompt or [{"role": "user", "content": [text("ping")]}]
    return {"model": "gpt-4o-mini", "prompt": list(prompt), **more}


def said(role, *parts):
    return options({"role": role, "content": list(parts)})


def result(output):
    return {"type": "tool-result", "toolCallId": "c1", "toolName": "get_tide", "output": output}


def file(data, media_type, **more):
    return {"type": "file", "data": data, "mediaType": media_type, **more}


def openai(**given):
    return {"providerOptions": {"openai": given}}


def schema_format(**members):
    described = {"name": "response", "schema": PORT, "strict": True} | members
    return {"response_format": {"type": "json_schema", "json_schema": described}}


TRANSLATED = [
    ({"seed": 0}, {"seed": 0}),
    ({"temperature": 0}, {"temperature": 0}),
    ({"topP": 0.5}, {"top_p": 0.5}),
    ({"topK": 4}, {"top_k": 4}),
    ({"presencePenalty": 1}, {"presence_penalty": 1}),
    ({"frequencyPenalty": 1}, {"frequency_penalty": 1}),
    ({"maxOutputTokens": 9}, {"max_completion_tokens": 9}),
    ({"stopSequences": ["END"]}, {"stop": ["END"]}),
    ({"reasoning": "low"}, {"reasoning_effort": "low"}),
    ({"responseFormat": {"type": "json"}}, {"response_format": {"type": "json_object"}}),
    ({"responseFormat": {"type": "json", "schema": PORT}}, schema_format()),
    (
        {"responseFormat": {"type": "json", "schema": PORT, "name": "n", "description": "d"}}
        | openai(strictJsonSchema=False),
        schema_format(name="n", description="d", strict=False),
    ),
    ({"tools": [TIDE]}, {"tools": [tool()]}),
    (
        {"tools": [TIDE | {"strict": True}]},
        {"tools": [{"type": "function", "function": tool()["function"] | {"strict": True}}]},
    ),
    *(
        ({"tools": [TIDE], "toolChoice": {"type": kind}}, {"tools": [tool()], "tool_choice": kind})
        for kind in ("none", "required")
    ),
    (
        {"tools": [TIDE], "toolChoice": {"type": "tool", "toolName": "get_tide"}},
        {"tools": [tool()], "tool_choice": {"type": "function", "function": {"name": "get_tide"}}},
    ),
    (openai(parallelToolCalls=False), {"parallel_tool_calls": False}),
    (openai(logprobs=2), {"logprobs": True, "top_logprobs": 2}),
    ({"providerOptions": {"openaiCompatible": {"min_p": 0.1}}}, {"min_p": 0.1}),
    ({"providerOptions": {"openaiCompatible": {"textVerbosity": "low"}}}, {"verbosity": "low"}),
    (
        {"prompt": [{"role": "system", "content": "s"}]} | openai(systemMessageMode="developer"),
        {"messages": [{"role": "developer", "content": "s"}]},
    ),
]


@pytest.mark.parametrize(("flat", "chat"), TRANSLATED)
def test_an_option_is_sent_and_keyed_as_its_chat_member(flat, chat):
    plan = plan_of(options(**flat), "ai-sdk")
    assert plan.upstream_body() == ask(**chat)
    assert plan.key == key_of(ask(**chat))


def test_each_option_moves_the_key():
    keys = [key_of(options(**flat), "ai-sdk") for flat, _ in [({}, {}), *TRANSLATED]]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "same",
    [
        {"headers": {"User-Agent": "ai/7.1.5", "x-unset": None}},
        {"abortSignal": {}, "includeRawChunks": False},
        {"toolChoice": {"type": "auto"}, "tools": [], "stopSequences": [], "seed": None},
        {"reasoning": "provider-default", "responseFormat": {"type": "text"}},
        {"providerOptions": {"anthropic": {"cacheControl": {"type": "ephemeral"}}, "other": {}}},
    ],
)
def test_what_changes_no_answer_is_neither_sent_nor_keyed(same):
    assert chat_request(options(**same)) == ask()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (options(maxTokens=5), "maxTokens"),
        (options(stream=True), "stream"),
        (options(seed="1"), "body.seed"),
        (options(temperature=True), "body.temperature"),
        ({"prompt": []}, "model"),
        (options(headers={"authorization": "secret"}), "headers.authorization"),
        (options(**openai(reasoningSummary="auto")), "openai.reasoningSummary"),
        (options(**openai(systemMessageMode="remove")), "systemMessageMode"),
        (options(**openai(logprobs="yes")), "logprobs"),
        (options(reasoning="low", **openai(reasoningEffort="high")), "reasoning_effort"),
        (options(providerOptions={"anthropic": {"thinking": {}}}), "anthropic.thinking"),
        (options(providerOptions={"openaiCompatible": {"stream": True}}), "stream"),
        (options(providerOptions={"openaiCompatible": {"model": "other"}}), "model"),
        (options(tools=[{"type": "provider", "id": "openai.web_search"}]), "'provider'"),
        (options(tools=[tool()]), "`function`"),
        (options(tools=[TIDE | {"inputExamples": [{"input": {}}]}]), "inputExamples"),
        (options(tools=[TIDE | openai(deferLoading=True)]), "deferLoading"),
        (options(toolChoice={"type": "required"}), "toolChoice"),
        (options(tools=[TIDE], toolChoice={"type": "tool"}), "toolName"),
        (options(responseFormat={"type": "json", "description": "d"}), "responseFormat"),
        (said("user", text("a") | openai(novel=1)), "openai.novel"),
        (said("user", file("AAAA", "video/mp4")), "video/mp4"),
        (said("user", file("AAAA", "image/*")), "image/*"),
        (said("user", file("https://example.com/a.pdf", "application/pdf")), "application/pdf"),
        (said("assistant", {"type": "custom", "kind": "a.b"}), "'custom'"),
        (said("assistant", CALL | {"providerExecuted": True}), "providerExecuted"),
        (said("tool", result({"type": "content", "value": [{"type": "file"}]})), "'file'"),
        (RECORDED[7, "agent_store_false"], "reasoningEncryptedContent"),
    ],
)
def test_what_chat_cannot_say_is_refused_by_name(body, named):
    with pytest.raises(Refused) as refusal:
        plan_of(body, "ai-sdk")
    assert named in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("scenario", ["agent_chat", "agent_reasoning", "structured", "stream"])
def test_recorded_options_of_both_versions_have_one_key(scenario):
    assert key_of(RECORDED[6, scenario], "ai-sdk") == key_of(RECORDED[7, scenario], "ai-sdk")


def test_a_history_becomes_chat_messages():
    body = options(
        {"role": "user", "content": [text("a"), text("b")], **openai(name="ann")},
        {"role": "assistant", "content": [{"type": "reasoning", "text": "hm"}, CALL]},
        {"role": "tool", "content": [result({"type": "json", "value": {"z": 1, "a": None}})]},
        {"role": "assistant", "content": [text("14"), text(":10")]},
    )
    call = function_call(arguments='{"port":"Å"}', id="c1")
    assert chat_request(body)["messages"] == [
        {"role": "user", "content": [text("a"), text("b")], "name": "ann"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"z":1,"a":null}'},
        {"role": "assistant", "content": "14:10"},
    ]


@pytest.mark.parametrize(
    ("output", "content"),
    [
        ({"type": "text", "value": "14:10"}, "14:10"),
        ({"type": "json", "value": "14:10"}, '"14:10"'),
        ({"type": "error-text", "value": "no"}, '{"error":"no"}'),
        ({"type": "error-json", "value": [1]}, '{"error":[1]}'),
        ({"type": "execution-denied", "reason": "not now"}, "not now"),
        ({"type": "content", "value": [text("a")]}, [text("a")]),
    ],
)
def test_each_kind_of_tool_output(output, content):
    assert chat_request(said("tool", result(output)))["messages"][0]["content"] == content


PNG, PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"
URL = "https://example.com/a.png"


@pytest.mark.parametrize(
    ("part", "kind", "value"),
    [
        (file("AAAA", "image/png"), "image_url", {"url": PNG}),
        (file({"type": "data", "data": "AAAA"}, "image/png"), "image_url", {"url": PNG}),
        (file(URL, "image/*"), "image_url", {"url": URL}),
        (
            file({"type": "url", "url": URL}, "image", **openai(imageDetail="low")),
            "image_url",
            {"url": URL, "detail": "low"},
        ),
        (file("AAAA", "audio/mpeg"), "input_audio", {"data": "AAAA", "format": "mp3"}),
        (
            file("AAAA", "application/pdf", filename="a"),
            "file",
            {"filename": "a", "file_data": PDF},
        ),
        (file({"type": "reference", "reference": {"openai": "f"}}, "x"), "file", {"file_id": "f"}),
        (file({"type": "text", "text": "notes"}, "text/plain"), "text", "notes"),
    ],
)
def test_files_of_both_versions(part, kind, value):
    assert chat_request(said("user", part))["messages"][0]["content"] == [
        {"type": kind, kind: value}
    ]


def test_bodies_that_share_a_key_send_the_same_text():
    whole, written = (
        plan_of(said("assistant", CALL | {"input": {"n": n}}) | {"seed": n}, "ai-sdk")
        for n in (1, 1.0)
    )
    assert whole.key == written.key
    assert json.dumps(whole.upstream_body()) == json.dumps(written.upstream_body())


def test_an_answer_becomes_a_generate_result():
    cited = {"type": "url_citation", "url_citation": {"url": URL, "title": "t"}}
    message = {"content": "so", "reasoning_content": "hm", "annotations": [cited]}
    usage = {
        "prompt_tokens": 20,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 5},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    answer = completion(message | {"tool_calls": [function_call(id="c1")]}, usage=usage, id="a")
    assert generate_result(answer) == {
        "content": [
            {"type": "reasoning", "text": "hm"},
            text("so"),
            CALL | {"input": "{}"},
            {"type": "source", "sourceType": "url", "id": "source-0", "url": URL, "title": "t"},
        ],
        "finishReason": {"unified": "tool-calls", "raw": "stop"},
        "usage": {
            "inputTokens": {"total": 20, "noCache": 15, "cacheRead": 5, "cacheWrite": 0},
            "outputTokens": {"total": 10, "text": 7, "reasoning": 3},
            "raw": usage,
        },
        "response": {"id": "a"},
        "warnings": [],
    }


@pytest.mark.parametrize(
    ("answer", "unified"),
    [
        (completion({"content": "a"}, "length"), "length"),
        (completion({"refusal": "no"}), "content-filter"),
        (completion({"content": "a"}, "novel"), "other"),
    ],
)
def test_finish_reasons(answer, unified):
    assert generate_result(answer)["finishReason"]["unified"] == unified


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([1.0, 0.5, "", "text", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "openai", "value"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(data, value):
    value = copy.deepcopy(value)
    found = list(places(value))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = data.draw(VALUES)
    return value


@given(st.data())
def test_a_damaged_request_is_refused_or_keyed_as_what_is_sent(data):
    body = damaged(data, RECORDED[7, "agent_reasoning"] | {"seed": 1} | openai(logprobs=1))
    try:
        plan = plan_of(body, "ai-sdk")
    except Refused as refusal:
        assert refusal.code == "invalid_request"
    else:
        assert plan.key == key_of(plan.upstream_body())


@given(st.data())
def test_a_damaged_answer_still_gives_a_result(data):
    message = {"content": "a", "tool_calls": [function_call(id="c1")], "annotations": [{}]}
    made = generate_result(damaged(data, completion(message, usage={"prompt_tokens": 1})))
    assert all(type(part.get("text", part.get("input"))) is str for part in made["content"])
    assert made["finishReason"]["unified"] in ("stop", "tool-calls", "other")
