"""`resay map` and `map_table`."""

import asyncio
import csv
import json
import os
import signal
from datetime import date
from decimal import Decimal
from unittest import mock

import msgspec
import pandas
import polars
import pyarrow
import pydantic
import pytest
from pyarrow import parquet

import resay
from resay.testing import Http, Say
from tests.support.lab import RESAY, eventually
from tests.support.waiting import quick

LABEL = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "size": {"type": "integer", "minimum": 1},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["label", "size", "tags"],
}
ASK = ("-m", "gpt-4o-mini", "-p", "{{ text }}")


def labelling(asked):
    return Say(
        json.dumps({"label": asked.prompt.upper(), "size": len(asked.prompt), "tags": ["é"]})
    )


@pytest.fixture
def table(lab):
    """A user's folder, whose settings name no server."""
    del lab.env["RESAY_AMQP_URL"], lab.env["RESAY_REDIS_URL"]
    (lab.folder / "label.json").write_text(json.dumps(LABEL))

    def write(*texts):
        with open(lab.folder / "in.csv", "w", newline="") as file:
            rows = ((f"{number:03}", text) for number, text in enumerate(texts))
            csv.writer(file).writerows([("id", "text"), *rows])

    return write


async def mapped(lab, *options, source="in.csv", out="out.csv"):
    ran = await lab.cli("map", source, "-o", out, "--json", *options)
    assert "Traceback" not in ran.err
    return ran, json.loads(ran.out or "null")


def rows_of(lab, name="out.csv"):
    with open(lab.folder / name, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gpt-5-mini", "gemini-2.5-flash"])
async def test_a_table_gets_typed_columns_at_half_price_and_then_for_nothing(
    lab, table, provider, model
):
    lab.configure(quick().replace("0.1", "0.3"))
    table("a", "bb", "ccc")
    (lab.folder / "rules.txt").write_text("Be brief, {{ id }}.\r\n", "utf-16")
    provider.script = labelling
    options = ("-m", model, "--system", "@rules.txt", "-p", "{{ text }}", "--schema", "label.json")
    options += ("--set", "temperature=0", "--within", "12h")
    ran, report = await mapped(lab, *options, out="out.parquet")
    assert (ran.code, report["answered"], provider.calls_by_tier) == (0, 3, {"batch": 3})
    sent = json.dumps(provider.requests[0].body)
    assert all(each in sent for each in ('"Be brief, 00', '"temperature": 0', '"required"'))
    out = parquet.read_table(lab.folder / "out.parquet")
    assert out.column_names == ["id", "text", "label", "size", "tags", "error", "cache", "cost_usd"]
    assert [*out.to_pylist()[1].values()][:-1] == ["001", "bb", "BB", 2, ["é"], None, "miss"]
    assert sum(out["cost_usd"].to_pylist()) == pytest.approx(provider.bill.dollars)
    assert not list(lab.folder.glob("out.parquet.*")) and (lab.folder / ".resay/cache.db").exists()

    ran, report = await mapped(lab, *options, out="out.parquet")
    assert (report["hits"], report["dollars_spent"], provider.calls) == (3, 0, 3)


async def test_it_uses_the_workers_if_a_server_is_named(lab, worker):
    (lab.folder / "in.csv").write_text("text\na\n")
    await mapped(lab, *ASK)
    await worker.until("resay_requests_total", 1)
    assert not (lab.folder / ".resay").exists()


async def test_the_first_rows_are_tried_and_the_rest_quoted(lab, table, provider):
    table(*"abcde")
    assert (await mapped(lab, *ASK, "--limit", "2"))[1]["rows"] == len(rows_of(lab)) == 2
    ran = await lab.cli("map", "in.csv", *ASK, "--dry-run")
    assert all(e in ran.out for e in ('"content": "a"', "2 cached", "3 would be called", "cost $"))
    await mapped(lab, *ASK)
    assert [row["cache"] for row in rows_of(lab)] == ["hit"] * 2 + ["miss"] * 3
    assert provider.calls == 5


async def test_an_answer_that_breaks_the_schema_is_asked_for_twice_more(lab, table, provider):
    table("good", "late", "never", "refused", "")

    def script(asked):
        if asked.prompt == "late" or asked.prompt.startswith("never"):
            return Say('{"label": "x", "size": 0, "tags": []}' if "never" in asked.prompt else "Hm")
        return (
            Http({"error": {"message": "no"}}, 400)
            if "refused" in asked.prompt
            else labelling(asked)
        )

    provider.script = script
    ran, report = await mapped(lab, *ASK, "--schema", "label.json")
    rows = rows_of(lab)
    errors = ["", "", "schema_mismatch", "provider_rejected", "not_asked"]
    assert [row["error"].partition(":")[0] for row in rows] == errors
    assert (ran.code, report["asked_again"], provider.calls) == (1, 3, 1 + 2 + 3 + 1)
    assert "$.size" in rows[2]["error"] and rows[2]["label"] == ""
    assert float(rows[2]["cost_usd"]) == pytest.approx(3 * float(rows[0]["cost_usd"]))


@pytest.mark.parametrize("out", ["out.csv", "out.tsv"])
async def test_what_a_model_wrote_is_no_formula(lab, table, provider, out):
    texts = ["=1+1", "-2", "@a", " +b", 'x\t"y",\nz']
    table(*texts)
    provider.script = lambda asked: Say(asked.prompt)
    await mapped(lab, *ASK, out=out)
    assert [row["text"] for row in rows_of(lab, out)] == texts
    assert [row["answer"] for row in rows_of(lab, out)] == [*(f"'{e}" for e in texts[:4]), texts[4]]


async def test_typed_columns_stay_as_they_are(lab, table):
    columns = {"text": ["a", "b"], "day": [date(2026, 5, 1), None], "sum": [Decimal("1.50"), None]}
    columns |= {"at": pyarrow.array([1, 2], pyarrow.timestamp("ns")), "inner": [{"x": [1]}, None]}
    parquet.write_table(pyarrow.table(columns), lab.folder / "in.parquet")
    await mapped(lab, *ASK, "--samples", "2", source="in.parquet", out="out.parquet")
    out = parquet.read_table(lab.folder / "out.parquet")
    assert out.select(list(columns)) == parquet.read_table(lab.folder / "in.parquet").take(
        [0, 0, 1, 1]
    )
    assert out["sample"].to_pylist() == [0, 1, 0, 1]
    await mapped(lab, *ASK, source="in.parquet")
    assert [rows_of(lab)[0][e] for e in ("day", "sum", "inner")] == [
        "2026-05-01",
        "1.50",
        '{"x":[1]}',
    ]

    (lab.folder / "in.jsonl").write_text(
        '{"text": "007", "n": 1}\n{"o": [1], "n": 2.5, "text": "b"}'
    )
    await mapped(lab, *ASK, source="in.jsonl", out="out.jsonl")
    first = json.loads((lab.folder / "out.jsonl").read_text().splitlines()[0])
    assert list(first.values())[:4] == ["007", 1, None, "You said: 007"]
    await mapped(lab, *ASK, source="in.jsonl", out="out.parquet")
    out = parquet.read_table(lab.folder / "out.parquet").to_pydict()
    assert (out["n"], out["o"]) == ([1.0, 2.5], [None, "[1]"])


async def test_a_column_is_embedded(lab, table, provider):
    table("a", "b", "a")
    await mapped(lab, "-m", "text-embedding-3-small", "--embed", "text", out="out.parquet")
    vectors = parquet.read_table(lab.folder / "out.parquet")["embedding"].to_pylist()
    assert (vectors[0] == vectors[2] != vectors[1], provider.calls) == (True, 2)


async def test_a_cap_stops_it_and_every_row_is_still_written(lab, table, provider):
    table(*map(str, range(40)))
    options = (*ASK, "--set", "max_tokens=10", "--max-cost")
    ran, report = await mapped(lab, *options, "0.0001")
    assert (ran.code, report["stopped"], len(rows_of(lab))) == (1, "max_cost", 40)
    assert provider.bill.dollars < 0.00012 and "max_cost" in rows_of(lab)[-1]["error"]
    assert ((await mapped(lab, *options, "1"))[1]["answered"], provider.calls) == (40, 40)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
async def test_a_kill_and_a_rerun_lose_and_repeat_no_row(lab, table, provider, how):
    lab.configure(lease_s=0.5)
    table(*map(str, range(1500)))
    command = (*RESAY, "map", "in.csv", "-o", "out.csv", *ASK)
    child = await asyncio.create_subprocess_exec(*command, env=os.environ | lab.env, cwd=lab.folder)
    await eventually(lambda: provider.calls > 700)
    child.send_signal(how)
    await child.wait()
    assert not (lab.folder / "out.csv").exists()
    await mapped(lab, *ASK)
    assert [row["answer"] for row in rows_of(lab)] == [f"You said: {n}" for n in range(1500)]
    assert provider.calls <= 1500 + 256 * (how == signal.SIGKILL)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("id,txt\n1,a", (), "The nearest is {{ txt }}"),
        ("text,Error\na,b", (), "two columns named 'error'"),
        ("text,label\na,b", ("--schema", "label.json"), "two columns named 'label'"),
        ("text\na\nb,c", (), "line 3 has 2 cells"),
        ("text\n", (), "has no rows"),
        ("text\n1\n0", ("-p", "{{ 1 / text | int }}"), "line 3: the template fails"),
        ("text\na", ("-p", "{{ text"), "Line 1 of the prompt"),
        ("text\na", ("-p", "Sum it up"), "names no column"),
        ("text\na", ("-p", "@gone.txt"), "Cannot read gone.txt"),
        ("text\na", ("--embed", "text"), "only the column to embed"),
        ("text\na", ("-o", "in.csv"), "is not an earlier output"),
        ("text\na", ("-o", "out.xlsx"), "must end in one of"),
        ("text\na", ("-o", "gone/out.csv"), "Cannot write"),
    ],
)
async def test_bad_input_is_named_before_anything_is_sent(
    lab, table, provider, content, options, cause
):
    (lab.folder / "in.csv").write_text(content)
    ran, _ = await mapped(lab, *ASK, *options)
    assert (ran.code, provider.calls, len(ran.err.splitlines())) == (2, 0, 1)
    assert cause in ran.err


class Model(pydantic.BaseModel):
    label: str
    size: int


class Struct(msgspec.Struct):
    label: str
    size: int


FRAMES = {
    "pandas": (lambda c: pandas.DataFrame(c, index=[7, 3, 3]), list),
    "polars": (polars.DataFrame, lambda each: each.to_list()),
    "arrow": (pyarrow.table, lambda each: each.to_pylist()),
}


@pytest.mark.parametrize(("make", "values"), FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("schema", [Model, Struct])
async def test_a_frame_comes_back_as_its_own_kind(client, provider, make, values, schema):
    provider.script = labelling
    frame = make({"text": ["a", "bb", "a"], "n": [1.5, None, 2.0]})
    options = {"prompt": "{{ text }}{{ n }}", "schema": schema, "progress": False}
    out = await client.map_table(frame, model="gpt-4o-mini", **options)
    assert (type(out), len(frame.columns)) == (type(frame), 2)
    assert (values(out["label"]), values(out["size"])) == (["A1.5", "BB", "A2.0"], [4, 2, 4])


async def test_the_sync_client_shows_a_bar_and_keeps_to_a_cap(lab, provider, capsys):
    lab.embed()
    frame = polars.DataFrame({"text": list(map(str, range(40)))})

    def ask():
        with mock.patch.dict(os.environ, lab.env), resay.connect_sync() as client:
            options = {"prompt": "{{ text }}", "fields": {"max_tokens": 10}, "max_cost": 0.0001}
            return client.map_table(frame, model="gpt-4o-mini", **options)

    out = await asyncio.to_thread(ask)
    assert 0 < out["error"].null_count() == provider.calls < 15
    assert f"{provider.calls}/40" in capsys.readouterr().err
