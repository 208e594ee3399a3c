"""What `resay diff` and `resay explain` name."""

import json
from pathlib import Path

import pytest

from resay.backends.store.records import Digest
from resay.engine.explain.differences import PartChange, changed_parts, compare, views_of
from resay.engine.explain.nearest import nearest_entry
from resay.engine.plan import make_keyed_plan
from resay.protocol.checksums import checksums_of
from tests.support.bodies import MESSAGES, ask, tool
from tests.support.keys import DEFAULTS

PAIRS = (Path(__file__).parents[1] / "data/key-pairs.jsonl").read_text().splitlines()


def message(body, **members):
    return json.dumps({"id": "1", "body": body, **members}).encode()


def paths(a, b):
    found = compare(views_of(a, DEFAULTS), views_of(b, DEFAULTS))
    return [each.path for each in found.in_key], [each.path for each in found.ignored]


def checksums(raw):
    plan, encoded = make_keyed_plan(raw, DEFAULTS)
    return checksums_of(encoded, plan.api.history_field)


def schema(*names):
    return {"response_format": {"schema": {"properties": {name: {} for name in names}}}}


def test_a_difference_is_named_exactly_when_the_keys_differ():
    outcomes = set()
    for pair in map(json.loads, PAIRS):
        a, b = (message(pair[side], api=pair["api"]) for side in "ab")
        found = compare(views_of(a, DEFAULTS), views_of(b, DEFAULTS))
        assert bool(found.in_key) != found.same_key, pair
        assert bool(changed_parts(checksums(a), checksums(b))) != found.same_key, pair
        outcomes.add(found.same_key)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("a", "b", "in_key", "ignored"),
    [
        ({"seed": 1}, {"seed": True}, ["seed"], []),
        ({"seed": 1}, {"seed": 1.0, "n": 1}, [], ["n"]),
        ({"stop": ["a", "b"]}, {"stop": ["b", "a"]}, [], ["stop"]),
        ({"metadata": {"a": "1"}}, {"metadata": {"a": "2"}}, [], ["metadata.a"]),
        ({}, {"tools": [tool()]}, ["tools[get_tide]"], []),
        ({"tools": [tool("a"), tool("b")]}, {"tools": [tool("b")]}, ["tools[a]"], []),
        ({"tools": [tool("a"), tool()]}, {"tools": [tool(), tool("a")]}, [], ["tools (order)"]),
        (schema("a", "b"), schema("b", "a"), ["response_format.schema.properties (order)"], []),
        (
            schema(*"bcdefghijkl"),
            schema(*"abcdefghijkl"),
            ["response_format.schema.properties.a"],
            [],
        ),
        ({"provider": "x"}, {"a.b": 1}, ["provider", '"a.b"'], []),
    ],
)
def test_paths_in_the_body(a, b, in_key, ignored):
    assert paths(message(ask(**a)), message(ask(**b))) == (in_key, ignored)


def test_paths_in_the_envelope():
    other = message(ask(), namespace="b", cache={"sample": 2, "mode": "only"})
    in_key = ["envelope.namespace", "envelope.cache.sample"]
    assert paths(message(ask()), other) == (in_key, ["envelope.cache.mode"])


def test_a_cache_hint_beside_changed_text_is_still_ignored():
    hinted = [{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]
    plain = [{"type": "text", "text": "a"}]
    a, b = (message(ask(each, MESSAGES), api=MESSAGES) for each in (plain, hinted))
    assert paths(a, b) == (["messages[0].content"], ["messages[0].content[0].cache_control"])


def test_the_nearest_entry_is_the_same_question_under_the_old_system_prompt():
    def sums(system, question):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return checksums(message(ask(messages=messages)))

    stored = [("new", "q1"), ("new", "q2"), ("old", "q3"), ("old", "q1")]
    recent = [Digest(" ".join(each), 0, sums(*each)) for each in stored]
    assert nearest_entry(sums("new", "q3"), recent)[0].key == "old q3"


def test_a_huge_request_has_a_bounded_digest_that_still_sees_every_change():
    def sums(last):
        messages = [{"role": "user", "content": text} for text in [*map(str, range(5000)), last]]
        return checksums(message(ask(messages=messages) | {f"x{n}" * 50: n for n in range(2000)}))

    assert len(json.dumps(sums("a"))) < 50_000
    assert changed_parts(sums("a"), sums("b")) == [PartChange("messages[200:]", "changed")]
