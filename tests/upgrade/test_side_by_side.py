"""A rolling upgrade: the last release and this one share the queues."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.bodies import all_ids, ask_many, outcomes, tool_loop, with_tool
from tests.support.lab import run_program

RELEASE = "a0fcf67"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variable with which Python imports the release, and the packages that it pinned."""
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[2]
    subprocess.run(["git", "archive", "-o", folder / "a.tar", RELEASE], cwd=root, check=True)
    subprocess.run(["tar", "xf", "a.tar"], cwd=folder, check=True)
    install = ["install", "-q", "--target", "site", "-c", "constraints.txt", "."]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=folder, check=True)
    return {"PYTHONPATH": str(folder / "site")}


async def test_old_and_new_workers_answer_every_request_once(lab, provider, released):
    lab.configure("providers.openai.concurrency = 4")
    old, *new = await asyncio.gather(lab.spawn(**released), lab.spawn(), lab.spawn())
    client = await lab.client()
    assert outcomes(await ask_many(client, 600)) == ["miss"] * 600
    assert outcomes(await ask_many(client, 600)) == ["hit"] * 600
    runs = await asyncio.gather(*(tool_loop(client, with_tool(str(n % 20))) for n in range(60)))
    assert len({id for run in runs for id in all_ids(run)}) == 60
    assert (provider.calls, await lab.depth("dead")) == (640, 0)
    for worker in (old, *new):
        for outcome in ("hit", "miss"):
            assert await worker.metric("resay_requests_total", outcome=outcome) > 0
    where = (sys.executable, "-c", "import resay; print(resay.__file__)")
    assert released["PYTHONPATH"] in (await run_program(*where, env=os.environ | released)).out


@pytest.mark.parametrize("old", ["worker", "sender"])
async def test_clients_and_gateways_work_with_the_other_release(lab, released, old):
    for_worker, for_sender = (released, {}) if old == "worker" else ({}, released)
    _, gateway = await asyncio.gather(lab.spawn(**for_worker), lab.spawn("gateway", **for_sender))
    assert (await gateway.post(with_tool(stream=True))).said.endswith("data: [DONE]\n\n")
    command, env = (sys.executable, "-m", "resay", "send", "-p", "ping"), os.environ | lab.env
    assert (await run_program(*command, env=env | for_sender)).code == 0
