"""Ignore rules, the journal's pieces, recordings and suggestions, on generated requests."""

import copy
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.backends.store.journal import JournalScope, Pieces, parts_of
from resay.core import jsontext
from resay.core.errors import InputError
from resay.engine.explain.causes import Question, cause_of
from resay.engine.explain.nearest import Neighbours
from resay.gateway.run import recording
from resay.gateway.run.recording import RecordedStep, Recording, Step
from resay.protocol.ignore_rules import without_ignored
from tests.support.bodies import CHAT, ask

SCOPE = JournalScope(CHAT, "openai", "http://127.0.0.1/v1")
TEXT = st.text('ab1 \n\r"é', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(0, 3) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=8,
)
TURNS = st.lists(
    st.sampled_from("ab").map(lambda text: {"role": "user", "content": text}), max_size=3
)


@given(st.dictionaries(st.sampled_from("abc"), VALUES), st.sampled_from(["a", "a.b", "a[].b"]))
def test_ignoring_leaves_its_input_alone_and_says_what_it_changed(body, path):
    before = copy.deepcopy(body)
    kept, applied = without_ignored(body, (path,), ("1+",))
    assert body == before
    assert bool(applied) == (kept != body)
    assert without_ignored(kept, (path,), ("1+",)) == (kept, [])


@given(TEXT, TEXT)
def test_a_pattern_merges_only_texts_that_are_the_same_around_its_matches(a, b):
    keyed = [without_ignored({"text": each}, (), ("1+",))[0] for each in (a, b)]
    assert (keyed[0] == keyed[1]) == (re.split("1+", a) == re.split("1+", b))


@given(st.lists(st.tuples(TURNS, VALUES, VALUES), max_size=5))
def test_a_recording_reads_back_as_it_was_made(tmp_path_factory, steps):
    made = Recording()
    for turns, more, text in steps:
        said = RecordedStep(api=CHAT, answer={"text": text})
        made.steps.append(Step(said, made.hold(CHAT, ask(messages=turns, more=more))))
    (file := tmp_path_factory.getbasetemp() / "made.json").write_bytes(made.encode())
    read = recording.read(file)
    assert contents(read) == contents(made)
    assert read.encode() == made.encode()


def contents(held):
    return sorted(jsontext.encode((step.recorded, step.body())) for step in held.steps)


SAMPLE = Path(__file__).parents[1] / "data/format-1/recording.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_opens_as_windows_saves_it(tmp_path, encoding):
    (file := tmp_path / "a.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert contents(recording.read(file)) == contents(recording.read(SAMPLE))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:200], "is not JSON"),
        (lambda text: "[]", "it is not a recording"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "it has version 3"),
        (lambda text: text.replace('"request"', '"other"'), "step 1 has no request"),
        (lambda text: text.replace('"answer"', '"other"'), "missing required field `answer`"),
    ],
)
def test_a_bad_recording_is_named(tmp_path, change, words):
    (file := tmp_path / "a.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(InputError, match=words):
        recording.read(file)


def cause(earlier, asked):
    return cause_of(Question(SCOPE, 0, earlier), Question(SCOPE, 0, asked))


@given(TEXT, TEXT)
def test_a_change_shows_both_texts(a, b):
    changes = cause(ask(a), ask(b)).changes
    shown = [tuple(c.before + side + c.after for side in (c.was, c.now)) for c in changes]
    assert shown == ([] if a == b else [(a, b)])


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("2026-05-04T09:00:00.5+02:00", "2026-05-05T10:01:02.25+02:00"),
        ("Monday, May 4", "Tuesday, June 15"),
        ("4 May at 9:00 AM", "5 May at 1:15 PM"),
        ("5/4/2026", "12/25/2026"),
        ("1777885200.25", "1777971600.5"),
        ("0b9c7f52-6c1d-4a77-9d0e-3f1f0c5e2a10", "7d444840-9dc0-11d1-b245-5ffdce74fad2"),
        ("/tmp/tmpa1b2/x.py", "/tmp/tmpz9y8/x.py"),
    ],
)
def test_a_time_or_an_id_gets_a_rule(was, now):
    assert cause(ask(f"It is {was}."), ask(f"It is {now}.")).suggestion.ignore_text


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (ask("2+2?"), ask("2+3?")),
        (ask("Brest on 2026-05-04"), ask("Oban on 2026-05-05")),
        (ask(model="gpt-4o-2024-05-13"), ask(model="gpt-4o-2024-08-06")),
        (ask(seed=1), ask(seed=2)),
        (ask(previous_response_id="a"), ask(previous_response_id="b")),
    ],
)
def test_what_may_be_the_question_gets_no_rule(was, now):
    assert cause(was, now).suggestion is None


def parts(body):
    outline = (pieces := Pieces()).outline(SCOPE, body, "messages")
    return parts_of(outline, [jsontext.decode(pieces.by_name[each]) for each in outline.blocks], 0)


def test_among_many_the_same_question_on_another_day_is_the_nearest():
    questions = [
        json.dumps(n).translate(str.maketrans("0123456789", "ghijklmnop")) for n in range(500)
    ]
    earlier = Neighbours()
    for each in questions:
        earlier.add(parts(ask(f"On 2026-05-04: {each}")))
    found = [earlier.nearest(parts(ask(f"On 2026-05-05: {each}"))) for each in questions]
    assert found == [[number] for number in range(500)]
