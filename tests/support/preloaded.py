"""What the fork server has imported, and what each of its children runs."""

import importlib
import os
import pkgutil
import sys

# A process that trusts no authority can reach no real provider. aiohttp reads this as it loads.
NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": os.devnull}
_NEED_EXTRAS = ("resay.__main__", "resay.adapters", "resay.client.transport", "resay.testing")


def load():
    os.environ.update(NO_AUTHORITIES)
    for module in pkgutil.walk_packages(importlib.import_module("resay").__path__, "resay."):
        if not module.name.startswith(_NEED_EXTRAS):
            importlib.import_module(module.name)


def run_command(arguments, env, cwd, streams):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY if number else os.O_RDONLY), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    importlib.import_module("resay.cli").main(arguments, prog_name="resay")
