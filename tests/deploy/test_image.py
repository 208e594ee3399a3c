"""The Dockerfile's install and start commands, run outside the checkout."""

import asyncio
import re

import pytest

from tests.deploy.containers import Container, start
from tests.deploy.image import is_sent
from tests.deploy.programs import ROOT, output_of
from tests.support.bodies import ask, text_of
from tests.support.lab import eventually

LIST_PACKAGES = """
from importlib.metadata import distributions
for each in distributions(): print(f"{each.name}=={each.version}")
"""


def test_the_base_is_pinned_and_the_user_is_not_root(image):
    assert re.fullmatch(r"python:3\.\d+\.\d+-slim-\w+", image.base)
    assert int(image.user.partition(":")[0]) > 0


@pytest.mark.parametrize("name", [".env", "resay.toml", ".git/config", ".venv/bin/python"])
def test_private_files_are_not_sent_to_the_build(name):
    assert not is_sent(name)


async def test_every_package_is_pinned_and_none_is_for_development(image):
    listed = await output_of("python", "-c", LIST_PACKAGES, env=image.env, cwd=image.root)
    installed = dict(line.split("==") for line in listed.lower().replace("_", "-").split())
    pins = ((ROOT / "constraints.txt").read_text() + (ROOT / "Dockerfile").read_text()).split()
    loose = [name for name, version in installed.items() if f"{name}=={version}" not in pins]
    assert loose == ["resay"]
    assert "opentelemetry-sdk" in installed
    assert not installed.keys() & {"pip", "py-rattler", "pytest", "openai", "hatchling"}


async def test_sigterm_to_the_entrypoint_finishes_the_call_and_exits_0(lab, image):
    env = {name: value for name, value in lab.env.items() if name != "RESAY_CONFIG"}
    worker = await start(lab, image, Container(image.cmd, env, {}, 9464), {})
    lab.provider.hold()
    request = asyncio.create_task((await lab.client()).request(ask()))
    await lab.provider.wait_for_calls(1)

    stopping = asyncio.create_task(worker.process.stop(60))  # signals the first process only
    await eventually(lambda: '"draining"' in worker.logs())
    lab.provider.release()

    assert text_of(await request) == "You said: ping"
    assert await stopping == 0
