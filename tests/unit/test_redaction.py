"""Redaction leaves JSON whole, and a mask gives back exactly what it hid."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.core import jsontext
from resay.protocol import redaction

secrets = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=12, max_size=60)
texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=30)


@given(secrets, texts, texts)
def test_a_masked_answer_comes_back_whole_for_its_request(secret, before, after):
    text, tokens = f"{before} {secret} {after}", redaction.tokens_of([secret])
    answer, request = jsontext.encode({"said": text}), jsontext.encode({"asked": text})
    masked, masks = redaction.mask(answer, request, tokens)
    assert secret not in jsontext.decode(masked)["said"]
    escaped = json.dumps({"asked": text}).replace("/", "\\/").encode()
    assert redaction.unmask(masked, masks, escaped) == answer


@given(st.lists(st.sampled_from(["://", "a:", "@", "?key=", "sk-", "x" * 20, '"', "\\", "\n"])))
def test_redacted_json_is_json_and_needs_no_second_pass(pieces):
    once = redaction.redact(jsontext.encode(["".join(pieces)]), [])
    assert len(jsontext.decode(once)) == 1
    assert redaction.redact(once, []) == once


@pytest.mark.parametrize(
    "text",
    [
        b"a task-with-a-long-and-hyphenated-name",
        b"http://host:8080/a@b?page=12345678",
        b"iVBOR/AIza" + b"a" * 35 + b"+w==",
    ],
)
def test_plain_text_stays(text):
    assert redaction.redact(text, []) == text
