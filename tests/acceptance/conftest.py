import os
import shutil
from pathlib import Path

import pytest

from resay.cli.servers.install import install
from tests.support.lab import run_program

# No framework may report to its maker.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    DO_NOT_TRACK="1",
    PYDANTIC_AI_NO_BANNER="1",
)


@pytest.fixture(scope="session")
async def node_env():
    """An environment with Node 22 and its npm first on PATH. AI SDK 7 needs that version."""
    prefix = await install("node", "nodejs 22.*")
    return os.environ | {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="session")
async def agent_project(node_env, tmp_path_factory):
    """A folder with the Node agent, in which the AI SDK is installed."""
    folder = tmp_path_factory.mktemp("node")
    for name in ("package.json", "vercel.mjs", "read_parts.mjs"):
        shutil.copy(Path(__file__).parent / "agents" / name, folder)
    ran = await run_program("npm", "install", "--no-audit", "--no-fund", env=node_env, cwd=folder)
    assert ran.code == 0, ran.err
    return folder


def pytest_collection_modifyitems(items):
    """LangChain and LlamaIndex never close the HTTP clients that they make for themselves,
    and google-genai subclasses aiohttp's session.
    """
    theirs = pytest.mark.filterwarnings(
        "ignore:unclosed (transport|<socket):ResourceWarning",
        "ignore:Inheritance class AiohttpClientSession:DeprecationWarning",
    )
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(theirs)
