"""Which requests search the web, and which answers are fit to store."""

import json

import pytest

from resay.protocol.apis import APIS, judging
from tests.support.bodies import (
    CHAT,
    CONVERSATIONAL,
    MESSAGES,
    PORT,
    RESPONSES,
    ask,
    completion,
    function_call,
)
from tests.support.keys import plan_of


@pytest.mark.parametrize("api", CONVERSATIONAL)
@pytest.mark.parametrize(
    ("members", "searches"),
    [
        *(({"model": name}, True) for name in ("sonar-pro", "perplexity/sonar", "compound-beta")),
        ({"model": "gpt-4o-mini-search-preview"}, True),
        ({"plugins": [{"id": "web"}]}, True),
        ({"models": ["a", "b:online"]}, True),
        ({"search_parameters": {"mode": "auto"}}, True),
        ({"enable_search": True}, True),
        *(({"model": name}, False) for name in ("sonarqube-7b", "my-compound", "research-1", 7)),
        ({"model": "sonar", "disable_search": True}, False),
        ({"plugins": [{"id": "file-parser"}, {"id": "web", "enabled": False}]}, False),
        ({"search_parameters": {"mode": "off"}, "enable_search": False, "models": "a"}, False),
    ],
)
def test_a_search_by_the_provider_is_a_provider_tool(api, members, searches):
    assert plan_of(ask(api=api, **members), api).bypass == ("provider_tools" if searches else None)


@pytest.mark.parametrize(
    ("reason", "flaw"),
    [
        *((each, None) for each in ("stop", "STOP", "eos", "length", "model_length", "", None)),
        *((each, "incomplete") for each in ("error", "abort", "not_invented_yet")),
        ("content_filter", "filtered"),
    ],
)
def test_only_the_listed_finish_reasons_mean_finished(reason, flaw):
    assert APIS[CHAT].uncacheable_reason(ask(), completion({"content": "Yes"}, reason)) == flaw


@pytest.mark.parametrize("reason", ["pause_turn", "not_invented_yet", None])
def test_the_same_holds_for_stop_reasons(reason):
    answer = {"content": [{"type": "text", "text": "Yes"}], "stop_reason": reason}
    assert APIS[MESSAGES].uncacheable_reason(ask(api=MESSAGES), answer) == "incomplete"


@pytest.mark.parametrize(("content", "flaw"), [("4", None), ("", "empty")])
def test_members_that_hold_only_empty_text_are_not_there(content, flaw):
    blank = {"function_call": {"name": "", "arguments": ""}, "audio": {"id": "", "data": ""}}
    assert (
        APIS[CHAT].uncacheable_reason(ask(), completion(blank | {"content": content}, "")) == flaw
    )


def test_a_request_for_approval_is_an_answer():
    answer = {"status": "completed", "output": [{"type": "mcp_approval_request"}]}
    assert APIS[RESPONSES].uncacheable_reason(ask(api=RESPONSES), answer) is None


def in_format(**definition):
    return {"response_format": {"type": "json_schema", "json_schema": definition}}


@pytest.mark.parametrize(
    ("members", "text", "flaw"),
    [
        (in_format(schema=PORT), '{"port": 7}', None),
        (in_format(schema=PORT), "[1", "bad_json"),
        (in_format(schema=PORT, strict=True), "{}", "schema_mismatch"),
        (in_format(schema=PORT, strict=True), '```\n{"port": "a"}\n```\n', None),
        (in_format(schema=PORT, strict=True), 'Here: {"port": "a"}', "bad_json"),
        ({"structured_outputs": {"json": PORT}}, "{}", "schema_mismatch"),
        ({"response_format": {"type": "regex"}}, "not JSON", None),
    ],
)
def test_structured_output_must_parse_and_fit_a_strict_schema(members, text, flaw):
    assert APIS[CHAT].uncacheable_reason(ask(**members), completion({"content": text})) == flaw


def test_remarks_before_the_last_text_are_not_part_of_structured_output():
    blocks = [{"type": "text", "text": text} for text in ("Let me search.", '{"port": "a"}')]
    body = ask(api=MESSAGES, output_format={"type": "json_schema", "schema": PORT})
    answer = {"content": blocks, "stop_reason": "end_turn"}
    assert APIS[MESSAGES].uncacheable_reason(body, answer) is None


@pytest.mark.parametrize(
    ("strict", "arguments", "flaw"),
    [
        (True, '{"port": 7}', "bad_arguments"),
        (False, '{"port": 7}', None),
        (False, "", "bad_arguments"),
    ],
)
def test_arguments_must_fit_a_strict_tool_and_be_there_if_required(strict, arguments, flaw):
    function = {"name": "get_tide", "parameters": PORT, "strict": strict}
    answer = completion({"tool_calls": [function_call(arguments=arguments)]}, "tool_calls")
    body = ask(tools=[{"type": "function", "function": function}])
    assert APIS[CHAT].uncacheable_reason(body, answer) == flaw


DIALECT = {"$schema": "http://json-schema.org/draft-07/schema#"}
DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}


@pytest.mark.parametrize(
    ("schema", "value", "fits"),
    [
        ({"pattern": r"^\p{Lu}+$"}, "É", True),
        ({"pattern": r"^\p{Lu}+$"}, "é", False),
        ({"uniqueItems": True}, [{"a": 1, "b": 2}, {"b": 2, "a": 1}], False),
        (DIALECT | {"items": {"$ref": "#"}, "type": "array"}, [[[7]]], False),
        ({"type": "no such type"}, 1, True),
        ({"$ref": "#"}, 1, True),
        (DIALECT | {"pattern": "^(a|a|aa)+$"}, "a" * 200 + "!", True),
        (DIALECT | {"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d60": {"type": "null"}}}, 1, True),
    ],
)
def test_a_schema_that_cannot_be_applied_in_bounded_time_refuses_nothing(schema, value, fits):
    assert judging.fits(value, schema) == fits


def test_a_reference_in_a_schema_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "string"}))
    assert judging.fits(1, {"$ref": (tmp_path / "schema.json").as_uri()})
