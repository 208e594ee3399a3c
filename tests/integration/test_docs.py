"""The manual's examples run, and its tables miss nothing."""

import itertools
import json
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest

from docs import generate
from resay.core.errors import RESULT_CODES
from resay.core.telemetry.metrics import Metrics
from resay.protocol import messages
from resay.protocol.apis import APIS
from tests.support.bodies import ask
from tests.support.lab import eventually, run_program
from tests.support.project import ASK, Project, counting

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def named(name):
    [page] = ROOT.glob(f"docs/*/{name}.md")
    return page


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", ["miss You said: ping\nhit You said: ping\n"]),
        ("docs/reference/client.md", ["hit\n1\n", "503\n200\n"]),
        ("docs/how-to/jobs.md", ["{'ticket': 42} You said: ping\n"]),
        ("docs/how-to/sessions.md", ["'book the ferry']}\n"]),
        ("docs/reference/gateway.md", ["You said: ping\n"]),
        ("docs/tutorial/tables.md", ["[True, True]\n"]),
    ],
)
async def test_python_examples_run(lab, worker, page, printed):
    env = os.environ | lab.env | {"OPENAI_BASE_URL": lab.provider.openai_url}
    # The one that needs LangGraph runs with the acceptance tests.
    examples = [code for code in blocks(page, "python") if "langgraph" not in code]
    for code, ending in zip(examples, printed, strict=True):
        ran = await run_program(sys.executable, "-c", code, env=env)
        assert (ran.code, re.sub(r"\r.* rows/s.*\n?", "", ran.err)) == (
            0,
            "",
        )  # less a progress bar
        assert ran.out.endswith(ending)


async def test_the_readme_s_program_is_paid_for_once(tmp_path, provider):
    provider.script = counting()
    project = Project(tmp_path, provider)
    (tmp_path / "agent.py").write_text(ASK + 'print(say("ping"))')
    [commands] = [block for block in blocks("README.md", "sh") if block.startswith("resay run")]
    first, second, shown = [
        await project.resay(*shlex.split(line, comments=True)[1:])
        for line in commands.replace("python", shlex.quote(sys.executable)).splitlines()
    ]
    assert first.out == "answer 0\n", first.err
    assert second.out == first.out
    assert provider.calls == 1
    assert "1 request, 1 hit" in shown.out


async def test_the_first_tutorial_runs(project):
    page = named("first-steps").read_text()
    _, program, *steps = map(textwrap.dedent, re.findall(r"   ```\w+\n(.*?)   ```", page, re.S))
    (project.folder / "ask.py").write_text(program)
    env = {"PATH": PATH, "OPENAI_API_KEY": "-"}
    twice, changed, replayed = [await project.program("sh", "-ec", each, **env) for each in steps]
    assert twice.out == "answer 0\n" * 2, twice.err
    assert "was: High tide on Monday?" in changed.out
    assert replayed.out == twice.out, replayed.err
    assert project.provider.calls == 2


async def test_the_notebook_s_cell_is_paid_for_once(project):
    [cell] = blocks("docs/how-to/run.md", "python")
    ran = await project.program(sys.executable, "-c", cell * 2, OPENAI_API_KEY="-")
    assert (ran.out, project.provider.calls) == ("answer 0\n" * 2, 1), ran.err


async def test_the_example_messages_are_valid_and_the_request_is_answered(lab, worker):
    request, result, chunk = map(json.loads, blocks("docs/reference/messages.md", "json"))
    await lab.publish(request)
    answered = await lab.result()
    assert (answered["status"], answered.keys()) == ("ok", result.keys())
    for message in (request, result, chunk, answered):
        jsonschema.validate(message, messages.json_schema())


USE_THE_TOOLS = """
async def main():
    print((await answer("High tide?")).body["choices"][0]["message"]["content"])
    serving = asyncio.create_task(serve(os.environ["RESAY_AMQP_URL"]))
    messages = [{"role": "user", "content": "Tide?"}]
    body = {"model": "gpt-4o-mini", "messages": messages, "tools": tools.definitions()}
    async with resay.connect() as client:
        while (result := await client.request(body, publish_tool_calls=True)).warnings:
            await asyncio.sleep(0.1)  # until the runner has bound its queue
        print((await tools.wait(result))[-1]["content"])
    await invalidate()
    serving.cancel()

asyncio.run(main())
"""


async def test_the_examples_on_tools_run(lab, worker):
    agent, invalidate, runner = blocks("docs/how-to/tools.md", "python")
    runner = runner.replace("resay.tool_calls", lab.name("tool_calls"))
    invalidate = "async def invalidate():\n" + textwrap.indent(invalidate, "    ")
    code = "\n".join(["import asyncio, os, aio_pika, resay", agent, invalidate, runner])
    ran = await run_program(sys.executable, "-c", code + USE_THE_TOOLS, env=os.environ | lab.env)
    assert (ran.code, ran.out) == (0, "The tool says: 14:10\n14:10\n"), ran.err
    assert await lab.keys("tool") == []


async def test_the_example_requests_are_answered(lab, worker):
    await lab.publish(*map(json.loads, blocks("docs/reference/adapters.md", "json")))
    assert [call["name"] for call in (await lab.result())["tool_calls"].values()] == ["get_tide"]
    await lab.publish(*map(json.loads, blocks("docs/reference/apis.md", "json")))
    assert (await lab.result())["provider"] == "gemini"


async def shell(lab, script, **env):
    env = os.environ | lab.env | {"PATH": PATH} | env
    ran = await run_program("sh", "-ec", script, env=env, cwd=lab.folder)
    assert ran.code == 0, ran
    return ran.out


@pytest.mark.parametrize(
    ("page", "input", "output", "tier"),
    [
        ("evals", "evals.jsonl", "results.jsonl", "standard"),
        ("waiting", "tickets.jsonl", "out.jsonl", "batch"),
    ],
)
async def test_the_example_jobs_are_quoted_and_answered(lab, page, input, output, tier):
    lab.configure("providers.openai.batch_poll_s = 0.1")
    await lab.worker()
    (lab.folder / input).write_text(*blocks(named("evals"), "json"))
    assert "They would cost" in await shell(lab, *blocks(named(page), "sh"))
    assert "You said: 2+2?" in (lab.folder / output).read_text()
    assert lab.provider.calls_by_tier == {tier: 1}


async def test_the_example_purges_erase(lab, client):
    await client.request(ask(user="customer-42"))
    await client.request(ask(), namespace="support")
    await shell(lab, *blocks(named("data"), "sh"))
    assert await lab.keys("answer") == []


async def test_the_example_cancel_stops_its_run(lab, client):
    await lab.publish(*map(json.loads, blocks(named("jobs"), "json")), queue="control")
    numbers = itertools.count()

    async def is_cancelled():
        asked = ask(str(next(numbers)))
        result = await client.request(asked, run={"id": "nightly-7"}, check=False)
        return result.error and result.error.code == "cancelled"

    await eventually(is_cancelled)


async def test_the_examples_of_an_export_replay_a_test(lab, gateway):
    _, export, replay = blocks(named("replay-in-ci"), "sh")
    (lab.folder / "tests").mkdir()
    (lab.folder / "tests/test_a.py").write_text(ASK + 'def test(): assert "You" in say("ping")')
    await shell(lab, export.replace("http://127.0.0.1:8080", gateway.url))
    await shell(lab, "resay purge --namespace ci --yes")
    assert "1 passed" in await shell(lab, replay.replace("http://127.0.0.1:8080", gateway.url))
    assert lab.provider.calls == 1


async def test_the_examples_of_a_recording_and_a_bucket_pay_once(project):
    (project.folder / "agent.py").write_text(ASK + 'print(say("ping"))')
    (project.folder / "tests").mkdir()
    [bucket] = re.findall("^RESAY_BUCKET_URL.*", named("bucket").read_text(), re.M)
    bucket = bucket.replace("s3:/", project.folder.as_uri())
    recording = blocks(named("replay-in-ci"), "sh")[0]
    script = f"{bucket}; rm -r .resay; {bucket}; {recording}"
    ran = await project.program("sh", "-ec", script, PATH=PATH)
    assert ran.out == "answer 0\n" * 4, ran.err


@pytest.mark.parametrize(
    ("page", "count"),
    [("settings", 1), ("gateway", 1), ("teams", 1), ("limits", 2), ("clouds", 3)],
)
def test_the_example_settings_load(lab, page, count):
    examples, plain = blocks(named(page), "toml"), lab.settings()
    assert len(examples) == count
    for toml in examples:
        lab.configure(toml)
        assert lab.settings() != plain


def test_the_generated_reference_is_that_of_the_code():
    for file, content in generate.files().items():
        assert file.read_text() == content, "run `make docs`"


METRICS = [
    family.name for family in Metrics().registry.collect() if family.name.startswith("resay")
]
LEFT_OUT = [path.rpartition(".")[2] for api in APIS.values() for path in api.not_in_key]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        (
            "messages",
            [*RESULT_CODES, *messages.Request.__struct_fields__, *messages.ANSWER_HEADERS],
        ),
        ("apis", APIS),
        ("metrics", METRICS),
        ("keys", LEFT_OUT),
    ],
)
def test_a_reference_page_names_everything(page, names):
    text = named(page).read_text()
    assert [name for name in names if not re.search(f'[`"]{name}', text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*/*.md")), ids=lambda page: page.name)
def test_the_index_lists_each_page_once(page):
    index = (ROOT / "docs/README.md").read_text()
    assert index.count(f"({page.relative_to(ROOT / 'docs')})") == 1
