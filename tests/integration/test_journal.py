"""The journal, and what `log`, `show` and `explain` make of it."""

import json
import os
import shlex

import pytest

from resay.backends.store.journal import run_at, steps_of
from resay.engine import journal
from resay.engine.explain.runs import RunReader
from resay.testing import Http
from tests.support.bodies import ask, tool_loop, with_tool
from tests.support.lab import eventually

JOURNAL = "namespaces.default.journal = true"


async def until_steps(store, run, count):
    async def written():
        steps = await steps_of(store.journal, run_at("default", run))
        return steps if len(steps) == count else None

    return await eventually(written)


def dated(day):
    body = with_tool("High tide?")
    return body | {
        "messages": [{"role": "system", "content": f"Today is {day}."}, *body["messages"]]
    }


async def test_a_run_is_shown_with_the_text_that_made_each_miss(lab, anywhere):
    _, client = await anywhere(JOURNAL)
    await tool_loop(client.run("monday"), dated("2026-05-04"))
    await tool_loop(client.run("late"), dated("2026-05-04"), output=lambda _: "15:00")
    await until_steps(lab.store(), "late", 2)
    first, _ = await tool_loop(client.run("tuesday"), dated("2026-05-05"))
    await until_steps(lab.store(), "tuesday", 2)

    listed = [json.loads(line) for line in (await lab.cli("log", "--json")).out.splitlines()]
    assert (listed[0]["run"], listed[0]["requests"], len(listed)) == ("tuesday", 2, 3)
    hit, miss = json.loads((await lab.cli("show", "late", "--json")).out)["steps"]
    assert hit["tool_calls"] == [{"name": "get_tide", "arguments": {"port": "example"}}]
    assert (hit["outcome"], hit["why"], hit["usage"]["output_tokens"]) == ("hit", None, 10)
    assert miss["text"] == "The tool says: 15:00"
    assert (miss["why"]["run"], miss["why"]["step"]) == ("monday", 2)
    [change] = miss["why"]["cause"]["changes"]
    assert (change["path"], change["was"], change["now"]) == (
        "messages[3].content",
        "14:10",
        "15:00",
    )

    shown = (await lab.cli("show")).out
    told = "was: Today is 2026-05-04.\n", "now: Today is 2026-05-05.\n", r"'\d{4}-\d\d-\d\d'"
    assert [each for each in told if each not in shown] == []
    assert "It adds new turns to step 1." in (await lab.cli("show", "monday")).out
    explained = await lab.cli("explain", first.cache.key)
    assert explained.code == 0
    assert all(each in explained.out for each in (*told, "Step 1 of the run tuesday: miss"))


async def test_without_a_journal_no_text_is_kept_and_the_parts_are_still_named(lab, anywhere):
    gateway, client = await anywhere("namespaces.other.journal = true")
    await client.request(dated("Monday"))
    await eventually(lambda: lab.store().digests.recall("default"))
    refused = await client.request(dated("Tuesday"), cache="only", check=False)
    by_http = await gateway.post(dated("Tuesday"), {"x-resay-cache": "only"})
    for message in (refused.error.message, json.loads(by_http.said)["error"]["message"]):
        assert message.endswith("It differs from the nearest entry in messages[0] (changed)")
    paid, store = await client.request(dated("Tuesday")), lab.store()

    async def both_digested():
        return len(await store.digests.recall("default")) == 2

    await eventually(both_digested)
    assert "changed  messages[0]" in (await lab.cli("explain", paid.cache.key)).out
    assert await store.journal.runs() == []
    assert "The journal has no run" in (await lab.cli("show")).err


async def test_a_long_conversation_is_kept_without_repeating_its_turns(lab, anywhere):
    _, client = await anywhere(JOURNAL)
    run, turns, store = client.run("long"), [], lab.store()
    for _ in range(80):
        turns.append({"role": "user", "content": os.urandom(1000).hex()})
        await run.request(body := ask(messages=turns))
    steps = await until_steps(store, "long", 80)
    [kept] = await store.journal.runs()
    assert kept.size < 80 * 2500
    assert (await RunReader(store.journal, kept.run, steps).question(steps[-1])).body == body


async def test_the_oldest_runs_go_and_a_large_run_loses_its_text(lab, anywhere, monkeypatch):
    for name, value in {"MOST_RUNS": 2, "_TRIM_EVERY_S": 0, "_RUN_TEXT_BYTES": 1}.items():
        monkeypatch.setattr(journal, name, value)
    (_, client), store = await anywhere(JOURNAL), lab.store()
    for run, count in (("a", 1), ("b", 1), ("c", 1), ("c", 2)):
        await client.run(run).request(ask(run))
        steps = await until_steps(store, run, count)
    assert sorted(each.run.key for each in await store.journal.runs()) == ["b", "c"]
    assert [step.request is None for step in steps] == [False, True]


@pytest.mark.parametrize(
    ("options", "left"),
    [(["-n", "default"], []), (["--model", "other"], ["a"])],
    ids=["all", "model"],
)
async def test_a_purge_removes_the_runs_that_it_concerns(lab, anywhere, options, left):
    (_, client), store = await anywhere(JOURNAL), lab.store()
    for run, model in (("a", "gpt-4o-mini"), ("b", "other")):
        await client.run(run).request(ask(model=model))
    await until_steps(store, "b", 1)
    assert (await lab.cli("purge", *options, "--yes")).code == 0
    assert [each.run.key for each in await store.journal.runs()] == left


async def test_no_credential_is_kept_and_no_text_drives_the_terminal(lab, anywhere, provider):
    url = provider.openai_url.replace("//", "//ann:secret@") + "?key=secret"
    _, client = await anywhere(JOURNAL, openai_base_url=url)
    tools = [{"type": "mcp", "server_label": "a", "authorization": "secret"}]
    provider.then(Http({"error": {"message": "\x1b[2Jbad"}}, 400))
    await client.run("a\x1b[2J").request(ask(tools=tools), check=False)
    steps = await until_steps(store := lab.store(), "a\x1b[2J", 1)
    run = RunReader(store.journal, run_at("default", "a\x1b[2J"), steps)
    assert "secret" not in repr(await run.question(steps[0]))
    shown = (await lab.cli("show")).out
    assert "error (provider_rejected)" in shown
    assert "\x1b" not in shown


async def test_a_page_replaces_only_an_earlier_page(project):
    await project.run('say("ping")')
    (project.folder / "index.html").write_text("<p>mine")
    assert (await project.resay("show", "--html", "index.html")).code == 2
    assert (project.folder / "index.html").read_text() == "<p>mine"
    assert [(await project.resay("show", "--html", "run.html")).code for _ in range(2)] == [0, 0]


async def test_the_summary_suggests_rules_with_which_the_program_then_hits(project):
    program = 'import time, uuid; say(f"At {time.time()}, ping", session={"id": uuid.uuid4().hex})'
    await project.run(program)
    rules = shlex.split((await project.run(program)).err.splitlines()[-1])
    assert rules[:2] == ["--ignore-field", "session.id"]
    await project.run(program, *rules)
    assert "1 hit," in (await project.run(program, *rules)).err
    [step] = (await project.shown())["steps"]
    assert step["ignored"] == rules[1::2]


@pytest.mark.parametrize("count", [5, 60])
async def test_an_edited_prompt_is_compared_with_its_earlier_form(project, count):
    others = [f"Spell the word {'x' * number}" for number in range(count - 1)]
    for day in ("Monday", "Tuesday"):
        prompts = [others[0], f"Today is {day}. What is on?", *others[1:]]
        await project.run(f"for each in {prompts!r}: say(each)")
    shown = (await project.resay("show")).out
    assert "was: Today is Monday. What is on?\n" in shown


async def test_each_step_says_what_it_asked_and_where(project):
    await project.run('say("High tide?"); post({"model": "m", "input": "Low tide?"}, "/responses")')
    host = project.provider.url.removeprefix("http://")
    shown = (await project.resay("show")).out
    assert f"1 miss: gpt-4o-mini at {host}," in shown
    assert "    asks High tide?\n" in shown
    assert "    asks Low tide?\n" in shown
    await project.resay("show", "--html", "run.html")
    row = (project.folder / "run.html").read_text().split("<summary>")[1].split("</summary>")[0]
    assert "High tide?" in row
    assert host in row
