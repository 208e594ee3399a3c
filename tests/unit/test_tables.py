"""Tables as people save them, templates, and the columns of a schema."""

import csv
import gzip
import io
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resay.client.tables.answers import AnswerReader, Column, object_schema
from resay.client.tables.question import Question
from resay.client.tables.reading import open_table
from resay.core.errors import InputError

CLEAN = "id,text\n007,\"one, two\nthree\"\n#8,'é'\n009,\n"
ROWS = [["007", "one, two\nthree"], ["#8", "'é'"], ["009", ""]]


def read(folder, content, name="in.csv", wanted=("text",)):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = open_table(str(path), wanted)
    return table.names, [list(row.cells.values()) for row in table.rows()]


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": "id;text\n007;\"one, two\nthree\"\n#8;'é'\n009;\n",
    "tabs": "id\ttext\n007\t\"one, two\nthree\"\n#8\t'é'\n009\n",
    "a hint": "sep=|\nid|text\n007|\"one, two\nthree\"\n#8|'é'\n009|\n",
    "a BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("#8", ",\n\n#8") + ",\n\n",
    "a title": "Tickets of May\n\n" + CLEAN,
    "a padded title": "Tickets of May,\n,\n" + CLEAN,
    "padded rows": "id, text ,,\n007,\"one, two\nthree\",,\n#8,'é',,\n009,,,",
    "a margin": ",,id,text\n,,007,\"one, two\nthree\"\n,,#8,'é'\n,,009,",
    "a Markdown fence": "```csv\n" + CLEAN + "\n```\n",
    "zipped": gzip.compress(CLEAN.encode()),
    "Excel": workbook(notes=[["x"]], tickets=[["May"], [], ["id", "text"], *ROWS[:2], [], ROWS[2]]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, content):
    assert read(tmp_path, content) == (["id", "text"], ROWS)


cell = st.text("ab ,;|\t\n\"'#é{=", max_size=6)


@given(st.lists(st.lists(cell, min_size=2, max_size=2), max_size=5), st.sampled_from(",;\t|"))
def test_no_cell_changes_how_a_file_is_read(tmp_path_factory, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([["id", "text"], *rows])
    filled = [row for row in rows if "".join(row).strip()]
    assert read(tmp_path_factory.mktemp("t"), text.getvalue()) == (["id", "text"], filled)


def test_excels_numbers_and_dates_become_text(tmp_path):
    content = workbook(one=[["n", "at", "text"], [7, datetime(2026, 5, 1), 1.5]])
    assert read(tmp_path, content, "in.xlsx")[1] == [["7", "2026-05-01", "1.5"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,Txet\n1,a\n", "no column 'text'. The nearest is {{ Txet }}"),
        ("id;Ticket text\n1;a\n", 'The nearest is {{ row["Ticket text"] }}'),
        ("id,txt\n1,a\n2,text\n3,b\n", "The nearest is {{ txt }}"),
        ("id,text\n1,a\n2,b,c\n", "line 3 has 3 cells, and the header has 2"),
        ("text\nhello, world\n", "line 2 has 2 cells"),
        ('id,text\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("text,text\n1,2\n", "two columns named 'text'"),
        ("id,text\n1,caf\xe9\n".encode("latin-1"), "line 2 is not UTF-8"),
        (workbook(a=[["text"], ["x"]], b=[["text"], ["y"]]), "sheets 'a' and 'b' both fit"),
        (b"%PDF-1.7\n\xff", "looks like a PDF"),
        (b"PAR1 cut", "begins as Parquet, but is cut"),
        (b"PK\x03\x04 cut", "no Excel workbook"),
        (gzip.compress(CLEAN.encode())[:-9], "begins as gzip, but is cut"),
    ],
    ids=lambda each: each if isinstance(each, str) else "bytes",
)
def test_an_ambiguous_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError) as raised:
        read(tmp_path, content)
    assert cause in str(raised.value)


def test_a_cell_is_never_a_template_and_a_template_has_a_sandbox():
    question = Question("gpt-5", prompt='{{ a }} {{ row["b c"] }}{{ row.d }}')
    assert question.columns == {"a", "b c", "d"}
    body = question.body_for({"a": "{{ 7 * 7 }}", "b c": "<{% x %}>", "d": None})
    assert body["messages"][0]["content"] == "{{ 7 * 7 }} <{% x %}>"
    with pytest.raises(InputError, match="unsafe"):
        Question("gpt-5", prompt="{{ a.__class__.__mro__ }}").body_for({"a": ""})


def test_a_schema_gives_typed_columns_and_a_form_that_each_provider_takes():
    fields = {
        "kind": {"$ref": "#/$defs/Kind"},
        "score": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "minimum": {"type": ["string", "number"]},
    }
    defined = {"Kind": {"enum": ["a", "b"]}, "Top": {"properties": fields, "required": [*fields]}}
    schema = object_schema({"$ref": "#/$defs/Top", "$defs": defined})
    claude, gpt = (Question(e, prompt="{{ a }}", schema=schema) for e in ("claude-x", "gpt-5"))
    assert AnswerReader(gpt).columns == [
        *(Column("kind", "string"), Column("score", "integer")),
        *(Column("tags", "string", is_list=True), Column("minimum", "json")),
    ]
    sent = claude.body_for({"a": 1})["output_config"]["format"]["schema"]
    assert (list(sent["properties"]), sent["additionalProperties"]) == (list(fields), False)
    assert sent["properties"]["score"]["anyOf"][0] == {
        "type": "integer",
        "description": '{"minimum":1}',
    }
    assert gpt.body_for({"a": 1})["response_format"]["json_schema"]["strict"] is True
    optional = Question("gpt-5", prompt="{{ a }}", schema=schema | {"required": []})
    assert optional.body_for({"a": 1})["response_format"]["json_schema"]["strict"] is False


@pytest.mark.parametrize(
    "schema",
    [
        [],
        {"type": "text"},
        {"type": "string"},
        {"properties": {"a": {"$ref": "http://127.0.0.1:1/"}}},
    ],
)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(InputError, match="schema"):
        object_schema(schema)
