"""A credential that a request or an answer quotes is stored and printed nowhere."""

import json
import os
import sqlite3
from contextlib import closing, suppress
from unittest import mock

import pytest
import zstandard
from prometheus_client import CollectorRegistry

import resay
from resay.testing import Http, default_script
from tests.support.bodies import RESPONSES, ask, outcomes
from tests.support.lab import eventually

KEY = "0123456789abcdef-of-no-known-shape"
ZSTD = b"\x28\xb5\x2f\xfd"


def unpacked(value):
    """A stored value, whether it is compressed or not."""
    with suppress(ValueError, zstandard.ZstdError):
        return zstandard.decompress(value[value.index(ZSTD) :])
    return value


def all_in(cache_file):
    with closing(sqlite3.connect(cache_file)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = [row for (name,) in tables for row in database.execute(f"SELECT * FROM {name}")]
    return b"".join(unpacked(cell) for row in rows for cell in row if type(cell) is bytes).decode(
        errors="replace"
    )


@pytest.mark.parametrize("in_ci", ["another-key-of-some-length", "dummy"])
@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "PROGRAM_KEY"])
async def test_a_key_that_a_tool_printed_is_nowhere_and_replays(project, variable, in_ci):
    project.provider.script = default_script
    program = f"print(say(os.environ['DAY'] + ' KEY=' + os.environ['{variable}']))"
    first = await project.run(program, DAY="Monday", **{variable: KEY})
    hit = await project.run(program, DAY="Monday", **{variable: KEY})
    assert first.out == hit.out == f"You said: Monday KEY={KEY}\n"
    assert project.provider.calls == 1

    missed = await project.run(program, "--record", "run.json", DAY="Tuesday", **{variable: KEY})
    await project.resay("show", "--html", "run.html")
    await project.resay("export", "-o", "export.jsonl")
    assert (project.folder / "run.html").stat().st_mode & 0o777 == 0o600
    written = [(project.folder / name).read_text() for name in ("run.html", "run.json")]
    shown = [missed.err, (await project.resay("show")).out, all_in(project.cache_file)]
    for text in (*written, *shown):
        assert "Tuesday KEY=[key]" in text
        assert KEY not in text
    assert KEY not in (project.folder / "export.jsonl").read_text()

    replayed = await project.run(
        program, "--replay", "run.json", DAY="Tuesday", **{variable: in_ci}
    )
    assert (replayed.code, replayed.out) == (0, f"You said: Tuesday KEY={in_ci}\n"), replayed.err


@pytest.mark.parametrize(
    "text",
    [
        "postgres://ann:{}@db/tides",
        "https://bucket.example/a.png?X-Amz-Expires=60&X-Amz-Signature={}",
        "https://maps.example/?key={}",
        "Authorization: Bearer {}",
        "ANOTHER=\nsk-{}",
    ],
)
async def test_what_has_the_shape_of_a_credential_is_not_recorded_and_replays(project, text):
    project.provider.script = default_script
    program = f"print(say({text!r}.format(os.environ['IT'])))"
    ran = await project.run(program, "--record", "run.json", IT=KEY)
    assert KEY in ran.out
    assert KEY not in (project.folder / "run.json").read_text() + all_in(project.cache_file)
    replayed = await project.run(program, "--replay", "run.json", IT=KEY[::-1])
    assert (replayed.code, replayed.out) == (0, ran.out.replace(KEY, KEY[::-1]))


async def test_a_gateway_that_lacks_the_key_gives_the_hit_and_journals_none(lab, provider):
    lab.configure("namespaces.default.journal = true")
    await lab.worker(OPENAI_API_KEY=KEY)
    gateway, journal = await lab.gateway(), lab.store().journal
    replies = [await gateway.post(ask(KEY), {"x-resay-run": run}) for run in "ab"]
    assert [each.headers["x-resay-cache"] for each in replies] == ["miss", "hit"]
    assert KEY in replies[1].said

    async def both_are_written():
        return len(await journal.runs()) == 2

    await eventually(both_are_written)
    stored = [await lab.redis.get(name) for name in await lab.keys("answer")]
    stored += [v for name in await lab.keys("journal") for v in await lab.redis.hvals(name)]
    assert KEY.encode() not in b"".join(map(unpacked, stored))


def with_mcp(token):
    return ask(api=RESPONSES, tools=[{"type": "mcp", "headers": {"x-team": token}}])


async def test_an_answer_that_repeats_an_mcp_token_is_stored_without_it(lab, client, provider):
    said = {"type": "message", "content": [{"type": "output_text", "text": "14:10"}]}
    provider.then(Http({"output": [said], "tools": with_mcp(KEY)["tools"]}))
    results = [
        await client.request(with_mcp(KEY), api=RESPONSES, cache={"ttl_s": 3600}) for _ in range(2)
    ]
    assert outcomes(results) == ["miss", "hit"]
    assert results[1].body["tools"] == with_mcp(KEY)["tools"]
    [name] = await lab.keys("answer")
    assert KEY.encode() not in unpacked(await lab.redis.get(name))


async def test_commands_print_no_credential_of_a_request(lab, client):
    for name, token in (("a.json", KEY), ("b.json", KEY + "2")):
        message = {"id": "1", "api": RESPONSES, "body": with_mcp(token)}
        (lab.folder / name).write_text(json.dumps(message))
    await client.request(with_mcp(KEY), api=RESPONSES, provider="unknown", check=False)
    letter = json.loads((await lab.cli("dead", "list", "--json")).out)["letter"]
    for command in (("diff", "a.json", "b.json"), ("dead", "show", letter)):
        printed = (await lab.cli(*command)).out
        assert "[key]" in printed
        assert KEY not in printed


async def test_a_tool_s_outcome_holds_no_provider_key(lab):
    with mock.patch.dict(os.environ, lab.env | {"OPENAI_API_KEY": KEY}):
        tools = resay.Toolbox(registry=CollectorRegistry())
        tools.tool(lambda: f"KEY={KEY}", name="env")
        async with tools:
            await tools.run_call(resay.PublishedToolCall("1", "env", {}, 0, "default", "1"))
            assert (await tools.outcome("1")).content == "KEY=[key]"
