"""The committed project installs and runs away from its checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import ASK

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips demand a host
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("resay-*.whl")).as_uri()
    run(python, "-m", "pip", "install", f"resay[local] @ {url}", cwd=tmp_path)
    assert list(tmp_path.glob("venv/lib/*/site-packages/resay/py.typed"))
    assert "100 tool calls with 100 different ids" in run(
        python.with_name("resay"), "demo", cwd=tmp_path
    )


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
