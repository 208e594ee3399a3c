"""Ids that text quotes, ids that a hit renews, and characters that a stream cuts."""

import json
import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.core.settings import load_settings
from resay.engine.pending import Revealer
from resay.protocol import aliases
from resay.protocol.apis.texts import EventDecoder
from resay.protocol.tool_ids import Origin, original_id, path_id, renewed_id, tagged_id
from tests.support.bodies import ask, function_call
from tests.support.keys import key_of, plan_of
from tests.support.stream_helpers import chunk

fillers = st.text('ab Q/.-"é', max_size=4).map(lambda text: f"{text}.")
# Each number stands for the id of that call.
templates = st.lists(fillers | st.integers(0, 11), max_size=8)
forms = st.sampled_from(["call_{}", "", "functions.f:{}", "call_same", "path"])


def ids_of(run, form):
    if form == "path":
        return [path_id(run, "turn", 1, "tide", index) for index in range(12)]
    return [tagged_id(Origin("n", run, "a"), 0, index, form.format(index)) for index in range(12)]


def filled(template, ids):
    return "".join(part if isinstance(part, str) else f"{ids[part]} " for part in template)


def history(template, ids):
    calls = {"role": "assistant", "tool_calls": [function_call(id=id) for id in ids]}
    results = [{"role": "tool", "tool_call_id": id, "content": "done"} for id in ids]
    return ask(messages=[calls, *results, {"role": "user", "content": filled(template, ids)}])


@given(templates, forms)
def test_every_run_sends_the_same_and_reads_back_its_own_ids(template, form):
    runs = [ids_of(run, form) for run in ("one", "two")]
    plans = [plan_of(history(template, ids)) for ids in runs]
    assert plans[0].key == plans[1].key
    assert (sent := plans[0].upstream_body()) == plans[1].upstream_body()
    for plan, ids in zip(plans, runs, strict=True):
        assert aliases.reveal(sent["messages"][-1], plan.aliases)["content"] == filled(
            template, ids
        )


@given(templates, templates, forms.filter(lambda form: form != "path"))
def test_an_id_is_known_in_a_text_that_has_no_tool_call(first, second, form):
    def told(template, run):
        return ask(filled(template, ids_of(run, form)).replace(".r", ". r"))

    one, two = plan_of(told(first, "one")), plan_of(told(first, "two"))
    assert one.key == two.key
    assert aliases.reveal(one.upstream_body(), two.aliases) == told(first, "two")
    if form == "call_{}":
        same = told(first, "one") == told(second, "one")
        assert (key_of(told(second, "one")) == one.key) == same


@pytest.mark.parametrize(
    "text", ["rc-20261230T1200Z", "src-AbCdEfGhIjKlM", "v1.0-rc-AbCdEfGhIjKlM", "rt-0a1b2c3d4e5f6"]
)
def test_a_text_that_only_resembles_an_id_is_sent_as_it_is(text):
    assert plan_of(ask(text)).upstream_body() == ask(text)


@given(templates, templates, forms)
def test_texts_that_quote_different_calls_have_different_keys(first, second, form):
    ids = ids_of("one", form)
    same = filled(first, ids) == filled(second, ids)
    assert (key_of(history(first, ids)) == key_of(history(second, ids))) == same


@pytest.mark.parametrize("length", [16, 17, 32])
def test_an_id_that_is_cut_short_is_hidden_too(length):
    runs = [ids_of(run, "call_{:024}") for run in ("one", "two")]
    plans = [plan_of(history([f"{ids[1][:length]}... at /", 1], ids)) for ids in runs]
    assert plans[0].key == plans[1].key
    assert list(plans[1].aliases.values()) == [runs[1][1][:length], runs[1][1]]


def test_an_id_that_the_history_does_not_hold_is_not_taken_for_one_that_it_does():
    quoting = [history([ids_of(run, "call_{}")[0]], ids_of("held", "call_{}")) for run in "ab"]
    assert key_of(quoting[0]) == key_of(quoting[1])
    assert key_of(quoting[0]) != key_of(history([0], ids_of("one", "call_{}")))


def test_signed_blocks_are_left_as_they_are():
    [ours, *_] = ids_of("one", "call_{}")
    hidden, ids = aliases.hide({"text": ours}, {ours: "call_0"})
    signed = [
        {"type": "thinking", "thinking": hidden["text"]},
        {"type": "reasoning", "x": [hidden]},
    ]
    assert aliases.reveal({"content": signed}, ids) == {"content": signed}


def cut(text, places):
    return [text[start:end] for start, end in pairwise([0, *sorted(places), None])]


@given(templates, st.lists(st.integers(0, 80), max_size=30))
def test_an_alias_is_revealed_however_two_interleaved_choices_cut_it(template, places):
    ids = ids_of("one", "call_{}")
    hidden, by_alias = aliases.hide({"text": filled(template, ids)}, dict.fromkeys(ids, "call_0"))
    events = [
        chunk({"content": piece}, index=index)
        for piece in cut(hidden["text"] + "Qi", places)
        for index in (0, 1)
    ]
    revealer = Revealer(by_alias)
    sent = [each for event in events for each in revealer.take([event])] + revealer.rest()
    for index in (0, 1):
        said = "".join(event["choices"][0]["delta"]["content"] for event in sent[index::2])
        assert said == filled(template, ids) + "Qi"


def test_text_waits_only_while_an_alias_may_be_under_way():
    revealer = Revealer({"Qid-0123456789abc": "ours"})
    taken = [revealer.take([chunk({"content": text})]) for text in ("a", "Qi", "t", "b")]
    assert list(map(len, taken)) == [1, 0, 2, 1]


@given(
    st.sampled_from(["", "msg_", "fc_", "a_b_"]),
    st.text("ri-_0\\\né", min_size=1),
    st.integers(0, 20),
)
def test_a_renewed_id_keeps_its_kind_and_gives_back_the_original(kind, rest, repeat):
    first, second = (renewed_id(Origin("n", request, "a"), kind + rest, repeat) for request in "12")
    assert first != second
    assert first.startswith(kind.partition("_")[0])
    assert original_id(first)[0] == kind + rest


@pytest.mark.parametrize(
    ("base_url", "given", "sent"),
    [
        ("https://api.openai.com/v1", "a" * 40, "a" * 40),
        ("https://api.openai.com/v1", "a" * 41, "rs0000000"),
        ("https://api.mistral.ai/v1", "call_1", "rs0000000"),
        ("http://vllm:8000/v1", "a" * 46, "a" * 46),
    ],
)
def test_a_chat_provider_is_sent_only_ids_that_it_accepts(base_url, given, sent):
    settings = load_settings({"RESAY_CONFIG": os.devnull, "RESAY_OPENAI_BASE_URL": base_url})
    body = history([], [tagged_id(Origin("n", "r", "a"), 0, 0, given)])
    assert plan_of(body, settings=settings).upstream_body()["messages"][1]["tool_call_id"] == sent


@given(st.text("aé潮🌊", max_size=6), st.lists(st.integers(0, 24)), st.booleans())
def test_characters_are_joined_wherever_two_interleaved_choices_cut_them(text, places, as_utf_8):
    if as_utf_8:
        pieces = cut(text.encode(), places)
    else:
        units = [b"\\u" + unit.encode() for unit in text.encode("utf-16-be").hex(" ", 2).split()]
        pieces = [b"".join(piece) for piece in cut(units, places)]
    decoder, said = EventDecoder(), ["", ""]
    for piece in pieces:
        for index in (0, 1):
            data = json.dumps(chunk({"content": "@"}, index=index)).encode().replace(b"@", piece)
            said[index] += decoder.decode(data)["choices"][0]["delta"]["content"]
    assert said == [text, text]
