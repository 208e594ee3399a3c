"""The outside programs that these checks run. Each is installed once, into the user's cache."""

import shutil
from pathlib import Path

from resay.cli.servers.install import install
from tests.support.lab import run_program

ROOT = Path(__file__).resolve().parents[2]

_KUBERNETES = ("kubernetes", "kubernetes-server 1.34.*", "etcd")
_PACKAGES = {
    "helm": ("helm", "kubernetes-helm 4.*"),
    "kube-apiserver": _KUBERNETES,
    "etcd": _KUBERNETES,
    "docker-compose": ("compose", "docker-compose 5.*"),
    "prometheus": ("prometheus", "prometheus"),
}


async def program(name):
    return await install(*_PACKAGES[name]) / "bin" / name


async def output_of(*command, **options):
    ran = await run_program(*command, **options)
    assert ran.code == 0, f"{command} ended with {ran.code}:\n{ran.out}{ran.err}"
    return ran.out


async def find_promtool():
    """conda-forge's Prometheus can come without it. Debian's package has it."""
    beside = (await program("prometheus")).with_name("promtool")
    folder = beside.parents[2] / "promtool"
    unpacked = folder / "usr/bin/promtool"
    if found := shutil.which("promtool") or shutil.which(beside) or shutil.which(unpacked):
        return Path(found)
    assert shutil.which("apt-get"), "Put promtool on PATH. It comes with Prometheus"
    await _unpack_promtool(folder)
    return unpacked


async def _unpack_promtool(folder):
    work = folder / "apt"
    shutil.rmtree(work, ignore_errors=True)
    (work / "lists/partial").mkdir(parents=True)
    # With package lists of its own, apt needs no root and changes nothing on the machine.
    own = ["-o", f"Dir::State::Lists={work / 'lists'}", "-o", f"Dir::Cache={work}"]
    await output_of("apt-get", *own, "update", timeout=300)
    split_off = await run_program("apt-cache", *own, "show", "promtool")  # from Debian 13 on
    package = "promtool" if split_off.out else "prometheus"
    await output_of("apt-get", *own, "download", package, cwd=work, timeout=300)
    await output_of("dpkg-deb", "-x", next(work.glob("*.deb")), folder)
    shutil.rmtree(work)
