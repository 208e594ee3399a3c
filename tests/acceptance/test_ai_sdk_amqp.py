"""The Node example, and the keys of its requests, on the real `ai` package."""

import json
import shutil
from pathlib import Path

import pytest

from resay.testing import Say
from resay.testing.script import default_script
from tests.support.bodies import with_tool
from tests.support.lab import run_program

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["6.0.347", "7.1.5"])
async def project(request, node_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ai-sdk")
    example = ROOT / "examples/ai-sdk-amqp"
    for file in (
        *example.glob("*.js"),
        example / "package.json",
        ROOT / "tests/data/ai-sdk-calls.js",
    ):
        shutil.copy(file, folder)
    quiet = ("--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts")
    ran = await run_program(
        "npm", "install", *quiet, f"ai@{request.param}", env=node_env, cwd=folder, timeout=300
    )
    assert ran.code == 0, ran.err
    return folder


@pytest.fixture
def node(project, node_env, lab, worker):
    async def run(script):
        ran = await run_program("node", script, env=node_env | lab.env, cwd=project)
        assert ran.code == 0, ran.err
        return ran.out

    return run


async def test_the_example_runs_its_tool_and_replays_with_new_ids(node, provider):
    first, second = [(await node("main.js")).splitlines() for _ in range(2)]
    answer = 'The tool says: {"port":"example","high":"14:10"}'
    assert (first[1:], second[1:]) == (["miss", answer], ["hit", answer])
    (missed, first_id), (hit, second_id) = first[0].split(), second[0].split()
    assert (missed, hit, provider.calls) == ("miss", "hit", 2)
    assert first_id != second_id


async def test_keys_follow_what_the_model_would_see(node, client, provider):
    provider.script = lambda asked: (
        Say('{"port": "Brest"}') if "response_format" in asked.body else default_script(asked)
    )
    chat = await client.request(with_tool())
    seen = json.loads(await node("ai-sdk-calls.js"))

    assert "providerOptions.anthropic.effort" in seen.pop("refused")["error"]
    assert [each for each in seen.values() if "error" in each] == []
    assert seen["tool"]["key"] == seen["closure"]["key"] == chat.cache.key
    assert seen["two"]["key"] == seen["reordered"]["key"]
    hits = {name for name, each in seen.items() if each["outcome"] == "hit"}
    assert hits == {"tool", "closure", "reordered"}
    assert len({each["key"] for each in seen.values()}) == len(seen) - 2

    assert (seen["plain"]["text"], seen["plain"]["tokens"]) == ("You said: ping", 30)
    assert seen["responseFormat"]["output"] == {"port": "Brest"}
    assert "no tide" in seen["failing"]["text"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    assert [image] in [asked.body["messages"][0]["content"] for asked in provider.requests]
