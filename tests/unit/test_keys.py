"""The rules of the key, beyond the listed pairs."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from openai.types import embedding_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from resay.core.errors import Refused
from resay.engine.plan import make_keyed_plan, make_plan, with_checksums
from resay.protocol import keys
from resay.protocol.apis import APIS
from resay.protocol.apis.chat import request as chat_request
from resay.protocol.keys import read_handover
from resay.protocol.tool_ids import Origin, tagged_id
from tests.support.bodies import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, ask, function_call, tool
from tests.support.keys import DEFAULTS, key_of, plan_of

VECTORS = Path(__file__).parents[1] / "data/key-vectors.jsonl"
SDK_REQUESTS = [
    (CHAT, completion_create_params.CompletionCreateParamsStreaming),
    (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
    (EMBEDDINGS, embedding_create_params.EmbeddingCreateParams),
    (MESSAGES, message_create_params.MessageCreateParamsStreaming),
    (MESSAGES, beta_message_create_params.MessageCreateParamsStreaming),
]
FIELDS = sorted({(api, name) for api, kind in SDK_REQUESTS for name in kind.__annotations__})

texts = st.text(st.characters(codec="utf-8"), max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, -2.25]) | texts


def json_values(names):
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    )


WORDS = """role content type text tool_calls tool_call_id id function name arguments tools call_id
output input messages tool_use_id properties user assistant tool tool_use tool_result message
function_call function_call_output stop system prompt environment format model"""
api_words = st.sampled_from(WORDS.split())
api_like = st.recursive(
    scalars | api_words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(api_words, inner, max_size=4),
)


@pytest.mark.parametrize(("api", "name"), FIELDS)
def test_each_sdk_field_moves_the_key_or_is_listed_with_a_reason(api, name):
    values = ["one", "two", 7, {"new_option": 1}, [{"new_option": 2}]]
    found = {key_of(ask(api=api) | {name: value}, api) for value in values} | {
        key_of(ask(api=api), api)
    }
    if reason := APIS[api].not_in_key.get(name):
        assert len(found) == 1
        assert len(reason) > 20
    else:
        assert len(found) == len(values) + 1


def test_committed_keys_do_not_change():
    for vector in map(json.loads, VECTORS.read_text().splitlines()):
        assert make_plan(json.dumps(vector["request"]).encode(), DEFAULTS).key == vector["key"]


def test_one_request_has_one_key_in_every_process_however_it_is_written():
    body = ask(tools=[tool("a"), tool("b")], stop=["x", "y"])
    plain = json.dumps({"id": "1", "body": body})
    reversed_ = json.dumps({"body": dict(reversed(body.items())), "id": "2"})
    lines = "\n".join([plain, reversed_, plain.replace("ping", "\\u0070ing")])
    command = [sys.executable, "-m", "resay", "key", "-"]
    keys = [
        key
        for seed in "12"
        for key in subprocess.check_output(
            command, input=lines, text=True, env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
    ]
    assert keys == [key_of(body)] * 6


def reordered(value):
    if isinstance(value, dict):
        return {name: reordered(value[name]) for name in reversed(value)}
    return [reordered(each) for each in value] if isinstance(value, list) else value


@given(json_values(texts))
def test_member_order_never_counts(value):
    body = ask(invented=value, tools=[{"type": "function", "function": {"parameters": value}}])
    assert key_of(body) == key_of(reordered(body))


@given(json_values(texts | api_words), json_values(texts | api_words), st.sampled_from(list(APIS)))
def test_any_difference_in_an_unknown_field_or_a_schema_counts(one, other, api):
    if json.dumps(one, sort_keys=True) != json.dumps(other, sort_keys=True):
        assert key_of(ask(api=api, invented=one), api) != key_of(ask(api=api, invented=other), api)
        schemas = [[{"type": "function", "parameters": {"x": each}}] for each in (one, other)]
        assert len({key_of(ask(api=api, tools=tools), api) for tools in schemas}) == 2


@given(st.dictionaries(api_words, api_like, max_size=5), st.sampled_from(list(APIS)))
def test_a_body_of_any_shape_has_a_key_and_an_answer_of_any_shape_a_verdict(body, api):
    plan = plan_of(body, api)
    assert plan.key == key_of(copy.deepcopy(body), api)
    for member in ("choices", "output", "content", "data"):
        answer = {**body, member: [body]}
        assert plan.api.uncacheable_reason(plan.upstream_body(), answer) != ""
        assert isinstance(plan.api.text(answer), str)


calls = st.fixed_dictionaries(
    {
        "id": st.integers(0, 2) | texts,
        "function": st.fixed_dictionaries({"name": scalars, "arguments": scalars}),
    },
    optional={"type": st.sampled_from(["function", None]), "more": scalars},
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"])},
    optional={
        "content": scalars | st.just([{"type": "text", "text": "a"}]),
        "tool_call_id": st.integers(0, 2) | texts,
        "tool_calls": st.lists(calls | st.just(function_call(id=1)), max_size=2),
        "name": scalars,
    },
)


@given(st.lists(messages, max_size=5))
def test_the_fast_path_for_chat_messages_agrees_with_the_rules(history):
    by_the_rules = [chat_request._MESSAGE(message) for message in copy.deepcopy(history)]
    assert chat_request._messages(history) == by_the_rules


@given(st.binary(max_size=40) | api_like.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_are_a_request_or_a_refusal(raw):
    for message in (raw, b'{"id": "1", "body": %b}' % raw):
        try:
            assert make_plan(message, DEFAULTS).key.startswith("v1:")
        except Refused as refusal:
            assert refusal.code == "invalid_request"


@pytest.mark.parametrize(
    ("api", "members"),
    [
        (CHAT, {"n": 1, "logprobs": False, "tool_choice": "auto", "stop": [], "seed": None}),
        (CHAT, {"store": True, "prediction": {"type": "content", "content": "x"}}),
        (RESPONSES, {"include": [], "background": False, "text": {"verbosity": None}}),
        (RESPONSES, {"prompt_cache_options": {"comparison_response_id": "resp_1"}}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": False}}),
        (EMBEDDINGS, {"encoding_format": "float", "input": ["ping"]}),
    ],
)
def test_defaults_and_hints_merge(api, members):
    assert key_of(ask(api=api) | members, api) == key_of(ask(api=api), api)


def properties(*names):
    return {"type": "object", "properties": {name: {} for name in names}}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"n": True}, {}),
        ({"seed": True}, {"seed": 1}),
        ({"logprobs": 0}, {}),
        ({"invented": None}, {}),
        ({"parallel_tool_calls": True}, {}),
        ({"web_search_options": {}}, {}),
        ({"seed": 2**53}, {"seed": 2**53 + 1}),
        ({"guided_json": properties("a", "b")}, {"guided_json": properties("b", "a")}),
        ({"tools": [tool("a", "1"), tool("a", "2")]}, {"tools": [tool("a", "2"), tool("a", "1")]}),
    ],
)
def test_near_misses_stay_apart(one, other):
    assert key_of(ask(**one)) != key_of(ask(**other))


def history(ids, said="14:10"):
    turn = [{"role": "assistant", "tool_calls": [function_call(id=id) for id in ids]}]
    turn += [{"role": "tool", "tool_call_id": id, "content": said} for id in ids]
    return ask() | {"messages": ask()["messages"] + turn}


@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("form", ["call_%024d", "c%d", "functions.f:%d"])
def test_ids_count_only_when_the_text_quotes_one(count, form):
    ids, others = [form % (100 + n) for n in range(count)], [form % (200 + n) for n in range(count)]
    ours = [tagged_id(Origin("n", "r", "a"), 0, n, id) for n, id in enumerate(ids)]
    assert key_of(history(ids)) == key_of(history(others)) == key_of(history(ours))
    for padding in ("padding ", "a_word_that_is_as_long_as_any_id "):
        quote = f"{padding * 5000}see x{ids[-1]}."
        assert key_of(history(ids, quote)) != key_of(history(others, quote))
        assert key_of(history(ids, quote)) == key_of(history(ours, quote))


def test_an_id_that_is_a_number_is_not_a_position():
    assert key_of(history([0])) != key_of(history(["a"]))


@pytest.mark.parametrize(
    ("api", "members", "reason"),
    [
        (RESPONSES, {"conversation": "conv_1"}, "provider_state"),
        (RESPONSES, {"prompt": {"id": "p"}}, "provider_state"),
        (RESPONSES, {"prompt": {"id": "p", "version": "2"}}, None),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "provider_tools"),
        (RESPONSES, {"tools": [{"type": "invented_next_year"}]}, "provider_tools"),
        (RESPONSES, {"tools": [{"type": "shell"}, {"type": "apply_patch"}]}, None),
        (
            RESPONSES,
            {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]},
            "provider_tools",
        ),
        (CHAT, {"web_search_options": {}}, "provider_tools"),
        (MESSAGES, {"container": "c"}, "provider_state"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305"}]}, "provider_tools"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, None),
    ],
)
def test_what_is_bypassed(api, members, reason):
    body = ask(api=api, **members)
    assert plan_of(body, api).bypass == reason
    with_ttl = plan_of(body, api, cache={"ttl_s": 60})
    assert with_ttl.bypass == (reason if reason == "provider_state" else None)
    assert with_ttl.max_age_s == (60 if reason == "provider_tools" else None)


def test_an_answer_whose_ids_the_provider_keeps_lives_28_days_at_most():
    year = {"ttl_s": 365 * 86400}
    assert plan_of(ask(api=RESPONSES), RESPONSES, cache=year).ttl_s == 28 * 86400
    assert plan_of(ask(api=RESPONSES, store=False), RESPONSES, cache=year).ttl_s == 365 * 86400


@given(st.dictionaries(api_words, api_like, max_size=5), st.sampled_from(list(APIS)), st.data())
def test_a_worker_that_is_handed_a_key_plans_what_it_would_have_planned(body, api, data):
    ids = [tagged_id(Origin("n", "r", "a"), 0, n, f"call_{n}") for n in range(6)]
    said = data.draw(st.sampled_from(["14:10", ids[0], "call_1"]))
    for asked in ({"api": api, "body": body}, {"body": body | history(ids, said)}):
        raw = json.dumps({"id": "1", **asked}).encode()
        own = with_checksums(*make_keyed_plan(raw, DEFAULTS))
        handed = read_handover(handover.as_header()) if (handover := own.handover()) else None
        taken = with_checksums(*make_keyed_plan(raw, DEFAULTS, handed=handed))
        assert replace(taken, refusal=None) == replace(own, refusal=None)


id_texts = st.text("cal_-1x", max_size=8)


@given(st.lists(id_texts, min_size=5, max_size=8), st.sampled_from(["", "call_"]), st.data())
def test_narrowing_a_text_loses_no_id_that_it_quotes(ends, stem, data):
    ids = [stem + end for end in ends]
    pieces = st.lists(st.sampled_from([*ids, " ", "call_", "x", "é"]), max_size=8)
    text = f'"{"".join(data.draw(pieces))}"'.encode()
    assert keys._quoted(ids, keys._narrowed(ids, text)) == keys._quoted(ids, text)
