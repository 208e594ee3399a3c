"""The committed project installs and runs away from its checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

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
