"""The examples for frameworks run as written, twice, and the second run makes no call."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from llama_index.core.tools import FunctionTool

from resay.cli.servers import free_port
from resay.testing import default_script
from tests.support.lab import run_program

ROOT = Path(__file__).parents[2]
AGENTS = sorted(ROOT.glob("examples/frameworks/*_agent.*"))
TRANSPORTS = sorted(ROOT.glob("examples/frameworks/*_transport.py"))
BASE_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S))


def command_for(example, agent_project):
    if example.suffix == ".py":
        return sys.executable, example
    return "node", shutil.copy(example, agent_project)  # beside its packages


@pytest.mark.parametrize("example", AGENTS + TRANSPORTS, ids=lambda example: example.stem)
async def test_an_example_replays_on_the_service(
    lab, gateway, provider, node_env, agent_project, example
):
    exports = blocks("how-to/frameworks.md", "sh").replace("http://127.0.0.1:8080", gateway.url)
    exported = dict(re.findall(r" ([A-Z_]+)=(\S+)", exports))
    if example.suffix == ".mjs":
        exported["ANTHROPIC_BASE_URL"] += "/v1"
    # If the page forgets a base URL, the example must fail, and not reach a real provider.
    nowhere = dict.fromkeys(BASE_URLS, f"http://127.0.0.1:{free_port()}")
    env = node_env | lab.env | nowhere | exported | {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
    if example in TRANSPORTS:
        env |= nowhere
    command = command_for(example, agent_project)

    first = await run_program(*command, env=env, cwd=lab.folder)
    assert first.code == 0, first.err
    assert ("You said: Hello" if example in TRANSPORTS else "The tool says:") in first.out
    paid = provider.calls
    second = await run_program(*command, env=env, cwd=lab.folder)
    assert (second.code, second.out, provider.calls) == (0, first.out, paid), second.err


@pytest.mark.parametrize("example", AGENTS, ids=lambda example: example.stem)
async def test_an_agent_replays_under_resay_run(
    project, internet, node_env, agent_project, example
):
    command = ("--", *command_for(example, agent_project))
    project.provider.script = default_script
    env = dict.fromkeys(KEYS, "sk-unused") | {"PATH": node_env["PATH"]}
    first = await project.resay("run", *command, **env)
    assert first.code == 0, first.err
    assert "The tool says:" in first.out
    paid = project.provider.calls
    second = await project.resay("run", *command, **env)
    assert (second.code, second.out, project.provider.calls) == (0, first.out, paid), second.err
    # With no header's digest in it, a key is the one that the gateway would give.
    await project.resay("run", "--record", "run.json", *command, **env)
    assert "sha256:" not in (project.folder / "run.json").read_text()


async def test_the_llamaindex_adapters_example_runs(client):
    source = blocks("reference/adapters.md", "python")
    names = {"client": client, "tools": [FunctionTool.from_defaults(lambda port: "", "get_tide")]}
    await eval(compile(source, "adapters.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert [call.name for call in names["result"].tool_calls.values()] == ["get_tide"]


async def test_the_checkpointers_example_runs(lab):
    source = blocks("how-to/sessions.md", "python")
    state = (
        'print(graph.get_state({"configurable": {"thread_id": "7"}}).values["messages"][0].text)'
    )
    ran = await run_program(sys.executable, "-c", source + state, env=os.environ | lab.env)
    assert ran.out.endswith("When is high tide?\n"), ran.err
