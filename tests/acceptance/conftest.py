import os

import pytest

from resay.local.install import install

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
