"""Finds the servers' programs on PATH, or installs them once from conda-forge."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from resay.core.errors import ConfigError

OLDEST_RABBITMQ = (4, 0)  # for x-delivery-limit -1, and priorities in quorum queues
OLDEST_REDIS = (7, 0)
_PACKAGES = ("rabbitmq-server 4.2.*", "redis-server >=7")


class Programs(NamedTuple):
    """The paths of the servers' programs."""

    rabbitmq: Path
    epmd: Path
    redis: Path


async def find_programs() -> Programs:
    rabbitmq, redis = _rabbitmq_on_path(), _redis_on_path()
    if rabbitmq and redis:
        return Programs(*rabbitmq, redis)
    prefix = await install("servers", *_PACKAGES)
    # The script in bin/ would first change into a folder that all users of the prefix share.
    installed = (prefix / "lib/rabbitmq/sbin/rabbitmq-server", prefix / "bin/epmd")
    return Programs(*(rabbitmq or installed), redis or prefix / "bin/redis-server")


async def install(name: str, *packages: str) -> Path:
    """Install conda-forge packages under the user's cache, once. Gives their prefix."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resay"
    # The prefix's path is written into its scripts, so it cannot be built elsewhere and moved.
    prefix, done, wanted = root / name, root / f"{name}.done", "\n".join(packages)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix.is_dir() and done.exists() and done.read_text() == wanted):
                await _solve_and_install(packages, prefix, root)
                done.write_text(wanted)
    except OSError as error:
        problem = f"Cannot install into {root} ({error.strerror})"
        raise ConfigError(f"{problem}. Set XDG_CACHE_HOME to a folder that you can write") from None
    return prefix


async def _solve_and_install(packages: tuple[str, ...], prefix: Path, root: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise ConfigError(
            "RabbitMQ 4 and Redis 7 are not both on PATH. To have resay install them, add its "
            "`local` extra: pip install py-rattler"
        ) from None
    print(
        f"Installing {', '.join(packages)} from conda-forge into {prefix} (once)", file=sys.stderr
    )
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=root / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        print(f"Fetching {len(records)} packages, {megabytes:.0f} MB", file=sys.stderr)
        await rattler.install(records, prefix, cache_dir=root / "packages", show_progress=True)
    except Exception as error:  # rattler's errors have no common base
        raise ConfigError(
            f"The install failed: {error}. Check the network, and try again"
        ) from None


def _version(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _redis_on_path() -> Path | None:
    for name in ("redis-server", "valkey-server"):
        if found := shutil.which(name):
            said = subprocess.run([found, "--version"], capture_output=True, text=True, check=False)
            if _version(said.stdout) >= OLDEST_REDIS:
                return Path(found)
    return None


def _rabbitmq_on_path() -> tuple[Path, Path] | None:
    found, epmd = shutil.which("rabbitmq-server"), shutil.which("epmd")
    if not (found and epmd):
        return None
    # Packagers put a wrapper on PATH, and Debian's needs root. The real script is near it.
    top = Path(found).resolve().parent.parent
    for folder in ("lib/rabbitmq/sbin", "lib/rabbitmq/bin", "sbin"):
        script = (top / folder / "rabbitmq-server").resolve()
        for plugin in script.parent.parent.glob("plugins/rabbit-[0-9]*"):
            if script.exists() and _version(plugin.name) >= OLDEST_RABBITMQ:
                return script, Path(epmd)
    return None
