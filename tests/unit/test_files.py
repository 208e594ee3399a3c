"""Files as people save them give the same records as clean ones."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resay.core import files
from resay.core.errors import InputError
from resay.core.files import read_records

TEXT = st.text(st.sampled_from('ab "\\{}[],:\n\r\té\u2028\x85\ufeff😀'), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
OBJECTS = st.lists(st.dictionaries(TEXT, VALUES, max_size=4), min_size=1, max_size=6)
ENCODINGS = {
    "utf-8": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
}
LAYOUTS = {  # before, between, after, and each value's indent
    "lines": ("", "\n", "\n", None),
    "no last newline": ("", "\n", "", None),
    "blank lines": ("\n \n", "\n\n\t\n", "\n\n\x1a", None),
    "array": ("[", ",", "]", None),
    "pretty array": ("[\n", ",\n", "\n]\n", 2),
    "documents": ("", "\n", "\n", 2),
    "wrapped": ('{"requests": [', ", ", "]}", None),
    "pretty wrapped": ('{\n  "requests": [\n', ",\n", "\n  ]\n}\n", 2),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "input"


def lay_out(values, layout):
    """The text, and the line on which each value starts."""
    text, between, after, indent = LAYOUTS[layout]
    lines = []
    for index, value in enumerate(values):
        text += between if index else ""
        lines.append(text.count("\n") + 1)
        text += json.dumps(value, indent=indent, ensure_ascii=False)
    return text + after, lines


def read(path, data):
    path.write_bytes(data)
    return list(read_records(path, wrapper="requests"))


@settings(max_examples=300)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    values=OBJECTS,
    encoding=st.sampled_from([*ENCODINGS, "utf-8-sig"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    block=st.integers(1, 40),
)
def test_every_form_gives_the_same_values_and_their_lines(
    path, layout, values, encoding, newline, block
):
    text, lines = lay_out(values, layout)
    data = ENCODINGS.get(encoding, b"") + text.replace("\n", newline).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK", block)
        patch.setattr(files, "_PEEK", 20 + block)
        records = read(path, data)
    assert [json.loads(record.raw) for record in records] == values
    assert [record.line for record in records] == lines


@given(values=OBJECTS, data=st.data())
def test_a_cut_line_costs_no_other_line(path, values, data):
    lines = [json.dumps(value) for value in values]
    which = data.draw(st.integers(0, len(lines) - 1))
    lines[which] = lines[which][: data.draw(st.integers(1, len(lines[which]) - 1))]
    records = read(path, "\n".join(lines).encode())
    assert records == [(number, line.strip().encode()) for number, line in enumerate(lines, 1)]


@given(values=OBJECTS, data=st.data())
def test_an_array_cut_anywhere_is_refused(path, values, data):
    text = json.dumps(values)
    with pytest.raises(InputError, match="line 1: the file's JSON array is not closed"):
        read(path, text[: data.draw(st.integers(1, len(text) - 1))].encode())


@given(data=st.binary(max_size=60))
def test_any_bytes_give_records_or_a_clear_error(path, data):
    try:
        assert all(record.raw and record.line > 0 for record in read(path, data))
    except InputError as error:
        assert "cut" in str(error) or "looks like" in str(error)


def test_a_broken_first_line_before_a_blank_or_a_word_is_one_bad_line(path):
    assert [line for line, _ in read(path, b'{"a": 1,\n\n{"b": 2}\n{"c": 3}')] == [1, 3, 4]
    assert [line for line, _ in read(path, b'{"a": 1,\noops\n{"b": 2}\n')] == [1, 2, 3]


def test_utf_16_without_a_bom_and_joined_files_are_read(path):
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read(path, '{"a": "é"}'.encode(encoding)) == [(1, '{"a": "é"}'.encode())]
    assert read(path, "{}\n".encode("utf-8-sig") * 2) == [(1, b"{}"), (2, b"{}")]


def test_cut_utf_16_is_named(path):
    with pytest.raises(InputError, match="begins as utf-16, but is cut"):
        read(path, '{"a": 1}'.encode("utf-16")[:-1])


def test_bytes_that_are_not_utf_8_stay_in_their_own_line(path):
    assert read(path, b'{"a": "\xe9"}\n{}') == [(1, b'{"a": "\xe9"}'), (2, b"{}")]
