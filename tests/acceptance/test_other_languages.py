"""The manual's publishers run, and so does its tool runner in Node."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import resay
from resay.cli.servers.process import Process
from resay.core import jsontext
from resay.testing import Say
from tests.support.bodies import ask, tool
from tests.support.lab import eventually, run_program

ROOT = Path(__file__).parents[2]
ORDER = 2**63 + 1


@pytest.fixture(scope="module")
async def example(node_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    shutil.copytree(ROOT / "examples/tool-runner", folder, dirs_exist_ok=True)
    ran = await run_program("npm", "install", "--no-audit", "--no-fund", env=node_env, cwd=folder)
    assert ran.code == 0, ran.err
    return folder


@pytest.mark.parametrize("language", ["python", "js"])
async def test_a_publisher_gets_its_answer(lab, example, node_env, language):
    lab.configure('namespaces.default.amqp_users = ["guest"]')
    await lab.worker()
    page = (ROOT / "docs/reference/messages.md").read_text()
    code = {
        "python": re.search("```python\n(.*?)```", page, re.S)[1],
        "js": (ROOT / "examples/publish.mjs").read_text(),
    }[language]
    program = (
        (sys.executable, "-c") if language == "python" else ("node", "--input-type=module", "-e")
    )
    code = code.replace("resay.inbox", lab.name("inbox"))
    ran = await run_program(*program, code, env=node_env | lab.env, cwd=example)
    assert ran.out == "You said: ping\n", ran.err


@pytest.fixture
def start_runner(lab, example, node_env):
    async def start():
        log, env = lab.folder / f"runner-{os.urandom(4).hex()}.log", node_env | lab.env
        node = shutil.which("node", path=env["PATH"])
        runner = Process([node, str(example / "runner.js")], log, env | {"RESAY_LEASE_S": "1"})
        lab.stack.push_async_callback(runner.stop, 0)
        await eventually(lambda: "ready" in log.read_text())
        return runner

    return start


async def order(lab, client):
    lab.provider.then(Say(calls=[("ship_order", {"order": ORDER})]))
    body = ask(tools=[tool("ship_order")])
    return await client.request(body, id="1", namespace="a (é)*", publish_tool_calls=True)


def toolbox(lab):
    return resay.Toolbox(lab.env["RESAY_REDIS_URL"], prefix=lab.prefix)


async def test_a_call_that_comes_many_times_runs_once_with_its_exact_number(
    lab, client, start_runner
):
    runners = [await start_runner() for _ in range(2)]
    results = [await order(lab, client) for _ in range(6)]
    async with toolbox(lab) as tools:
        assert (await tools.wait(results[0]))[-1]["content"] == f"Order {ORDER} is on its way."
    assert "".join(each.log.read_text() for each in runners).count("shipping") == 1


async def test_a_call_whose_runner_died_is_not_run_again(lab, client, start_runner):
    first = await start_runner()
    result = await order(lab, client)
    await eventually(lambda: "shipping" in first.log.read_text())
    await first.stop(0)
    second = await start_runner()
    async with toolbox(lab) as tools:
        assert "the call was interrupted" in (await tools.wait(result))[-1]["content"]
    assert "shipping" not in second.log.read_text()


async def test_an_outcome_whose_arguments_were_rounded_is_accepted(lab, client):
    [call_id] = (result := await order(lab, client)).tool_calls
    outcome = {"name": "ship_order", "arguments": {"order": 9223372036854776000}, "content": "ok"}
    name = f"{lab.prefix}:outcome:a%20%28%C3%A9%29%2A:{{{call_id}}}"
    await lab.redis.set(name, jsontext.encode(outcome))
    async with toolbox(lab) as tools:
        assert (await tools.wait(result))[-1]["content"] == "ok"
