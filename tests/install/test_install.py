"""The committed project installs and runs away from its checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from resay.testing import default_script
from tests.support.lab import eventually
from tests.support.project import ASK

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_the_demo_and_the_three_ways_in_run(project, source):
    folder, scripts = project.folder, project.folder / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips demand a host
    if source == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", ROOT, cwd=folder)
        url = next(folder.glob("resay-*.whl")).as_uri()
    run(scripts / "pip", "install", f"resay[local] @ {url}", cwd=folder)
    assert list(folder.glob("venv/lib/*/site-packages/resay/py.typed"))
    assert "100 tool calls with 100 different ids" in run(scripts / "resay", "demo", cwd=folder)

    readme = (ROOT / "README.md").read_text().partition("## Three ways in")[2]
    cached, mapped, _, published = re.findall(r"^```\w+\n(.*?)^```", readme, re.S | re.M)
    (folder / "agent.py").write_text(ASK + 'print(say("agent"))')
    (folder / "tickets.csv").write_text("text\nMy parcel is late\n")
    project.provider.script = default_script
    project.env |= {
        "PATH": f"{scripts}:{os.environ['PATH']}",
        "RESAY_OPENAI_BASE_URL": project.provider.openai_url,
        "RESAY_ANTHROPIC_BASE_URL": project.provider.url,
    }
    ran = await project.program("sh", "-ec", cached + mapped)
    assert ran.out.startswith("You said: agent\n" * 2), ran
    assert "You said: Classify: My parcel is late" in (folder / "labelled.csv").read_text()
    assert project.provider.calls_by_tier == {"standard": 1, "batch": 1}

    amqp, redis, gateway, metrics = (str(free_port()) for _ in range(4))
    project.env |= {"RESAY_GATEWAY_PORT": gateway, "RESAY_METRICS_PORT": metrics}
    options = ("--data-dir", folder / "data", "--amqp-port", amqp, "--redis-port", redis)
    up = Process([scripts / "resay", "up", *options], folder / "up.log", project.env)
    try:
        await eventually(lambda: "Ctrl-C stops it" in up.log.read_text(), 120)
        url = f"amqp://127.0.0.1:{amqp}"
        ran = await project.program(scripts / "python", "-c", published, RESAY_AMQP_URL=url)
    finally:
        await up.stop(60)
    assert ran.out == "miss You said: ping\nhit You said: ping\n", ran.err


MARKED = f"""{ASK}
import pytest

@pytest.mark.resay
def test_ping():
    assert say("ping") != say("ping")
"""


@pytest.mark.timeout(900)
async def test_a_wheel_with_no_extras_runs_shows_records_and_replays(project):
    folder, scripts = project.folder, project.folder / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(scripts / "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    run(scripts / "pip", "install", next(folder.glob("resay-*.whl")), "pytest", cwd=folder)
    project.command, code = [scripts / "resay"], 'print(say("ping"), say("ping"))'
    for options in (["--record", "run.json"], [], ["--replay", "run.json"]):
        assert (await project.run(code, *options)).out == "answer 0 answer 1\n"
    assert (await project.shown("--html", "run.html"))["hits"] == 2
    assert project.provider.calls == 2
    (folder / "test_ping.py").write_text(MARKED)
    for options in (["--resay-record"], []):
        assert "1 passed" in (await project.program(scripts / "pytest", *options)).out
    assert project.provider.calls == 4  # a marked test has answers of its own
    ran = await project.run(code, RESAY_BUCKET_URL=folder.as_uri())
    assert "needs resay's `bucket` extra" in ran.err


@pytest.mark.timeout(900)
async def test_the_tutorial_for_tables_runs_from_a_wheel(project):
    folder, scripts = project.folder, project.folder / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(scripts / "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    run(scripts / "pip", "install", f"{next(folder.glob('resay-*.whl'))}[tables]", cwd=folder)
    page = (ROOT / "docs/tutorial/tables.md").read_text()
    blocks = {
        kind: dedent(code) for kind, code in re.findall(r"   ```(\w+)\n(.*?)   ```", page, re.S)
    }
    (empty := folder / "empty").mkdir()
    given = {"tickets.csv": blocks["csv"], "label.json": blocks["json"], "instruction.txt": "Sort."}
    for name, content in given.items():
        (empty / name).write_text(content)
    # A third row, so that the last command has something left to put into a batch.
    script = blocks["sh"].replace("ask --within", "echo 009,Hello >> tickets.csv; ask --within")
    project.folder, project.provider.script = empty, default_script
    env = {
        "PATH": f"{scripts}:{os.environ['PATH']}",
        "RESAY_ANTHROPIC_BASE_URL": project.provider.url,
    }
    ran = await project.program("sh", "-ec", script, **env)
    assert "3 of 3 rows answered in labelled.parquet" in ran.out, ran
    assert project.provider.calls_by_tier == {"standard": 2, "batch": 1}
    assert '007,"My parcel is late, again",delivery,true' in (empty / "sample.csv").read_text()
