"""Follows the Dockerfile with no Docker. Each stage's file system is a folder."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from tests.deploy.programs import ROOT, output_of


@dataclass
class Stage:
    base: str
    root: Path
    workdir: str = "/"
    user: str = "root"
    env: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)

    def path(self, inside):
        return self.root / os.path.join(self.workdir, inside).lstrip("/")

    def moved(self, text):
        """The text with the stage's own paths moved into its folder."""
        return re.sub(r"(?<![\w/])/(opt|src)\b", lambda found: f"{self.root}{found[0]}", text)


def is_sent(name):
    """Whether .dockerignore lets a file into the build. The last line that matches decides."""
    sent = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        pattern = line.removeprefix("!")
        if any(fnmatch(str(part), pattern) for part in (name, *Path(name).parents[:-1])):
            sent = line.startswith("!")
    return sent


async def build(folder):
    """Gives the last stage."""
    sources = {None: Stage("", folder / "context")}
    await _copy_checkout(sources[None].root)
    (folder / "base").mkdir()
    (folder / "base/python").symlink_to(Path(sys.executable).resolve())  # not the tests' venv
    for verb, rest in _instructions():
        if verb == "FROM":
            base, _, name = rest.partition(" AS ")
            stage = sources[name] = Stage(base, folder / f"stage-{len(sources)}")
            stage.env["PATH"] = f"{folder / 'base'}{os.pathsep}{os.defpath}"
        else:
            await _apply(stage, verb, rest, sources)
    for source in sources.values():
        if source is not stage:  # nothing may depend on what the image leaves behind
            shutil.rmtree(source.root)
    return stage


async def _copy_checkout(context):
    listed = await output_of("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in filter(is_sent, listed.rstrip("\0").split("\0")):
        if (ROOT / name).is_file():
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, context / name)


def _instructions():
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


async def _apply(stage, verb, rest, sources):
    match verb:
        case "WORKDIR":
            stage.workdir = rest
            stage.path(".").mkdir(parents=True)
        case "COPY":
            _copy(stage, rest.split(), sources)
        case "ENV":
            for name, _, value in (each.partition("=") for each in shlex.split(rest)):
                stage.env[name] = stage.moved(value).replace("$PATH", stage.env["PATH"])
        case "RUN":
            env = os.environ | stage.env  # with this machine's settings for pip
            await output_of(
                "sh", "-c", stage.moved(rest), env=env, cwd=stage.path("."), timeout=600
            )
        case "USER":
            stage.user = rest
        case "ENTRYPOINT" | "CMD":  # only the JSON form, which has no shell to swallow signals
            setattr(stage, verb.lower(), json.loads(rest))
        case _:
            assert verb == "EXPOSE", f"This check cannot follow {verb}"


def _copy(stage, words, sources):
    origin = words.pop(0).removeprefix("--from=") if words[0].startswith("--from=") else None
    source, target = sources[origin], stage.path(words.pop())
    for path in map(source.path, words):
        if path.is_dir():
            shutil.copytree(path, target, symlinks=True)
        else:
            shutil.copy(path, target)
    # In an image both stages have the same root, so a script's first line stays true.
    for script in target.glob("bin/*"):
        is_plain = script.is_file() and not script.is_symlink()
        if is_plain and (text := script.read_bytes()).startswith(b"#!"):
            script.write_bytes(text.replace(bytes(source.root), bytes(stage.root)))
