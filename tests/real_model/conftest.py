"""A real model behind a real llama.cpp server. Both are fetched into the user's cache, once."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from resay.cli.servers import free_port
from resay.cli.servers.install import install
from resay.cli.servers.process import Process
from tests.real_model.convert import convert

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("chat_template.jinja")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def model_in(cache):
    from huggingface_hub import snapshot_download  # it reads its variables on import

    model = cache / f"{REPOSITORY.partition('/')[2]}.gguf"
    if not model.exists():
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        unfinished = model.with_suffix(f".{os.getpid()}.part")
        convert(Path(snapshot_download(REPOSITORY, allow_patterns=files)), unfinished)
        unfinished.rename(model)
    return model


async def is_healthy(url):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as response:
            return response.ok
    return False


@pytest.fixture(scope="session")
async def llama(tmp_path_factory):
    """The server's URL, without /v1."""
    prefix = await install("llama", "llama.cpp ==9222 cpu*")
    model = await asyncio.to_thread(model_in, prefix.parent)
    port = free_port()
    command = [
        *(prefix / "bin/llama-server", "--offline", "--host", "127.0.0.1", "--port", str(port)),
        *("--model", model, "--alias", "smol", "--jinja", "--chat-template-file", TEMPLATE),
        *("--threads", "1", "--ctx-size", "2048", "--n-predict", "40", "--temp", "0"),
    ]
    server = Process(command, tmp_path_factory.mktemp("llama") / "llama.log")
    url = f"http://127.0.0.1:{port}"
    try:
        await server.wait_until("llama-server", lambda: is_healthy(url))
        yield url
    finally:
        await server.stop()


@pytest.fixture
async def worker(lab, llama):
    lab.configure(openai_base_url=f"{llama}/v1", anthropic_base_url=llama)
    return await lab.worker()
