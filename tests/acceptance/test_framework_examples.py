"""The examples for frameworks run as written, twice, and the second run makes no call."""

import ast
import os
import re
import sys
from pathlib import Path

import pytest
from llama_index.core.tools import FunctionTool

from resay.cli.servers import free_port
from resay.testing import default_script
from tests.support.lab import run_program

DOCS = Path(__file__).parents[2] / "docs"
PAGES = sorted(DOCS.glob("how-to/frameworks/*.md"))
DEFAULT_GATEWAY = "http://127.0.0.1:8080"
BASE_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")


def blocks(text, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S))


def exports(text):
    return dict(re.findall(r"^export (\w+)=(\S+)", blocks(text, "sh"), re.M))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
async def test_a_pages_examples_replay(lab, gateway, provider, node_env, agent_project, page):
    text = page.read_text().replace(DEFAULT_GATEWAY, gateway.url)
    if source := blocks(text, "python"):
        command, base = [sys.executable, lab.folder / "example.py"], os.environ
    else:
        source = blocks(text, "js")
        command, base = ["node", agent_project / "example.mjs"], node_env
    command[-1].write_text(source)
    # A page that forgets a base URL must fail, and not reach a real provider.
    nowhere = dict.fromkeys(BASE_URLS, f"http://127.0.0.1:{free_port()}")
    env = base | lab.env | nowhere | exports(text)

    first = await run_program(*command, env=env, cwd=lab.folder)
    assert first.code == 0, first.err
    assert "The tool says:" in first.out
    paid = provider.calls
    second = await run_program(*command, env=env, cwd=lab.folder)
    assert (second.code, second.out, provider.calls) == (0, first.out, paid), second.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
async def test_a_page_starts_with_resay_run(project, internet, node_env, agent_project, page):
    start, example = re.findall(r"^```\w+\n(.*?)^```", page.read_text(), re.M | re.S)[:2]
    *command, interpreter, name = start.split()
    (file := agent_project / f"{page.stem}-{name}").write_text(example)
    command = (*command[1:], sys.executable if interpreter == "python" else interpreter, file)
    project.provider.script = default_script
    env = dict.fromkeys(KEYS, "sk-unused") | {"PATH": node_env["PATH"]}
    first = await project.resay(*command, **env)
    assert "The tool says:" in first.out, first.err
    paid = project.provider.calls
    second = await project.resay(*command, **env)
    assert (second.code, second.out, project.provider.calls) == (0, first.out, paid), second.err
    # With no header's digest in it, a key is the one that the gateway would give.
    await project.resay(command[0], "--record", "run.json", *command[1:], **env)
    assert "sha256:" not in (project.folder / "run.json").read_text()


async def test_the_llamaindex_adapters_example_runs(client):
    source = blocks((DOCS / "reference/adapters.md").read_text(), "python")
    names = {"client": client, "tools": [FunctionTool.from_defaults(lambda port: "", "get_tide")]}
    await eval(compile(source, "adapters.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert [call.name for call in names["result"].tool_calls.values()] == ["get_tide"]
