"""Real eval tools get independent repeats under `resay run`, and a second run makes no call."""

import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from resay.testing import Say, default_script
from tests.support.lab import run_program

QUIET = {
    "OPENAI_API_KEY": "sk-unused",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PROMPTFOO_DISABLE_TELEMETRY": "1",
    "PROMPTFOO_DISABLE_UPDATE": "1",
    "PROMPTFOO_DISABLE_SHARING": "1",
    "PROMPTFOO_DISABLE_REMOTE_GENERATION": "1",
}
THREE = ["answer 0", "answer 1", "answer 2"]


async def run_twice(project, command, answers, **env):
    """`values` reads what the tool itself says that it got."""
    homes = dict.fromkeys(("XDG_DATA_HOME", "DSPY_CACHEDIR"), str(project.folder))
    for hits in (0, 3):
        ran = await project.resay("run", "--", *command, **QUIET, **homes, **env)
        assert ran.code == 0, ran.out + ran.err
        assert sorted(answers(ran)) == THREE
        assert f"resay: 3 requests, {hits} hits" in ran.err
        assert project.provider.calls == 3


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def tides():
    return Task([Sample("High tide?", target="answer")], scorer=includes(), epochs=3)
"""


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "anthropic/claude-sonnet-4-5"])
async def test_inspect_s_epochs(project, model):
    def answers(_ran):
        [log] = project.folder.glob("logs/*.json")
        samples = json.loads(log.read_text())["samples"]
        log.unlink()
        return [each["output"]["completion"] for each in samples]

    (project.folder / "task.py").write_text(TASK)
    inspect = Path(sys.executable).with_name("inspect")
    command = (inspect, "eval", "task.py", "--model", model, "--log-format", "json")
    await run_twice(project, command, answers, ANTHROPIC_API_KEY="sk-unused")


@pytest.fixture(scope="session")
async def promptfoo(node_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("promptfoo")
    install = ("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "promptfoo@0.126.0")
    ran = await run_program(*install, env=node_env, cwd=folder, timeout=900)
    assert ran.code == 0, ran.err
    return folder / "node_modules/.bin/promptfoo"


@pytest.mark.parametrize("model", ["openai:chat:gpt-4o-mini", "google:gemini-2.5-flash"])
async def test_promptfoo_s_repeats(project, internet, promptfoo, node_env, model):
    def answers(_ran):
        results = json.loads((project.folder / "out.json").read_text())["results"]["results"]
        return [each["response"]["output"] for each in results]

    # Its default temperature is 0, at which repeats rightly share one answer.
    provider = {"id": model, "config": {"temperature": 0.7}}
    config = {"prompts": ["Tide at {{port}}?"], "providers": [provider]}
    config["tests"] = [{"vars": {"port": "Brest"}}]
    (project.folder / "promptfooconfig.json").write_text(json.dumps(config))
    command = (promptfoo, "eval", "--repeat", "3", "--no-cache", "-o", "out.json")
    own = {"PATH": node_env["PATH"], "PROMPTFOO_CONFIG_DIR": str(project.folder)}
    await run_twice(project, command, answers, GOOGLE_API_KEY="unused", **own)


BEST_OF_N = """
import dspy

dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", cache=False))

def reward(_inputs, prediction):
    print(prediction.answer)
    return 0

dspy.BestOfN(dspy.Predict("question -> answer"), 3, reward, threshold=1)(question="High tide?")
"""


async def test_dspy_s_best_of_n(project):
    numbers, form = itertools.count(), "<answer>answer {}</answer>"
    project.provider.script = lambda _asked: Say(form.format(next(numbers)))
    await run_twice(project, (sys.executable, "-c", BEST_OF_N), lambda ran: ran.out.splitlines())


DATED_AGENT = """
from datetime import datetime
from pydantic_ai import Agent

agent = Agent("openai:gpt-4o-mini", instructions=f"Help sailors. It is {datetime.now()}.")

@agent.tool_plain
def get_tide(port: str) -> str:
    return "14:10"

print(agent.run_sync("High tide?").output)
"""


async def test_an_agent_with_a_timestamp_is_explained_and_replays_with_the_rule(project):
    async def run(*rules):
        ran = await project.resay("run", *rules, "--", sys.executable, "-c", DATED_AGENT, **QUIET)
        assert ran.out == "The tool says: 14:10\n", ran.err
        return project.provider.calls

    project.provider.script = default_script
    assert [await run(), await run()] == [2, 4]
    shown = (await project.resay("show")).out
    assert re.search(r"instructions\n +was: .* It is \d{4}.*\n +now: .* It is \d{4}", shown), shown
    rules = shlex.split(re.search("--ignore-text .*", shown)[0])
    assert [await run(*rules), await run(*rules)] == [6, 6]
