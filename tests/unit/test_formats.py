"""What is stored or queued today must open in every later release."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.backends.store.entries import Corrupt, Entry, UnknownFormat, pack, unpack
from resay.core import jsontext
from resay.protocol.apis import APIS
from resay.protocol.messages import Usage
from tests.support.bodies import CHAT, RESPONSES, ask, completion

ROOT = Path(__file__).parents[2]
SMALL = Entry("a1", CHAT, "m", b'{"x":1}', 1.0, 2.0, Usage(3, 4, 0.5), True, b'{"user":"u"}')
LARGE = Entry("a2", CHAT, "m", b'{"x":"%b"}' % (b"tide " * 1000), 1.0, 2.0)
NOTED = Entry("a3", CHAT, "m", b"{}", 1.0, 2.0, habit="usage_alone", payer="1", request_id="req_7")


def test_entries_of_format_1_open():
    stored = (ROOT / "tests/data/entries-format-1.hex").read_text().split()
    assert [unpack(bytes.fromhex(each)) for each in stored] == [SMALL, LARGE, NOTED]


@given(st.sampled_from([SMALL, LARGE]), st.data())
def test_a_damaged_entry_is_never_read_as_an_answer(entry, data):
    packed = bytearray(pack(entry))
    assert unpack(bytes(packed)) == entry
    at = data.draw(st.integers(0, len(packed) - 1))
    error = UnknownFormat if at < 2 else Corrupt  # the first two bytes name the format
    with pytest.raises(error):
        unpack(bytes(packed[:at]))
    packed[at] ^= data.draw(st.integers(1, 255))
    with pytest.raises(error):
        unpack(bytes(packed))


def test_the_committed_schema_refuses_an_unknown_field():
    schema = json.loads((ROOT / "docs/reference/messages.schema.json").read_text())
    jsonschema.validate({"id": "1", "body": ask(), "cache": {"mode": "off"}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"id": "1", "body": ask(), "tools": []}, schema)


def test_a_paid_reply_is_read_even_if_it_is_not_quite_json():
    raw = b'{"logprob": -Infinity, "text": "cut \\ud83d"}'
    assert jsontext.decode_reply(raw) == {"logprob": None, "text": "cut ?"}


@pytest.mark.parametrize(
    ("sample", "api", "flaw"),
    [
        ("chat", CHAT, None),  # plain text that ran into its limit
        ("structured", CHAT, None),
        ("tool-call", CHAT, None),
        ("tool-call-truncated", CHAT, "bad_arguments"),
        ("responses-tool-call", RESPONSES, "bad_arguments"),  # cut, yet reported as completed
        ("messages-tool-call", "anthropic.messages", None),
    ],
)
def test_which_recorded_answers_of_a_real_server_are_stored(sample, api, flaw):
    recorded = json.loads((ROOT / f"tests/data/llama-cpp/{sample}.json").read_text())
    assert APIS[api].uncacheable_reason(recorded["request"], recorded["response"]) == flaw


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_truncated_structured_output_is_not_stored(reason):
    body = ask(response_format={"type": "json_object"})
    assert (
        APIS[CHAT].uncacheable_reason(body, completion({"content": '{"a": '}, reason))
        == "truncated"
    )
