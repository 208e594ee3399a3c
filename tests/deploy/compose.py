"""Reads docker-compose.yml as compose itself resolves it."""

import json
import os
from pathlib import Path

from tests.deploy.programs import ROOT, output_of, program


async def read_services(*options, **env):
    """With only these variables: neither the user's own nor those in .env."""
    command = [await program("docker-compose"), "--env-file", os.devnull, *options]
    text = await output_of(*command, "config", "--format", "json", env=env, cwd=ROOT)
    return json.loads(text)["services"]


def mounted_files(service):
    binds = [each for each in service.get("volumes", []) if each["type"] == "bind"]
    return {each["target"]: Path(each["source"]).read_text() for each in binds}
