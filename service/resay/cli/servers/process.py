"""A child process that cannot outlive this one."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from resay.core.errors import ConfigError

# Its standard input closes when this process ends, even by SIGKILL.
_WATCHDOG = """read _; kill -s CONT -- -$0; kill -s TERM -- -$0
for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15; do kill -s 0 -- -$0 || exit; sleep 1; done
kill -s KILL -- -$0"""


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """A port below the range that outgoing connections take theirs from."""
    while not is_free(port := random.SystemRandom().randrange(10_000, 32_000)):
        pass
    return port


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                cwd=log.parent,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def signal(self, number: int) -> None:
        """Signal the whole group."""
        if self._watchdog.returncode is None:  # after that, the group's id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    async def wait_until(self, name: str, ready: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + 120
        while not await ready():
            if self.exit_code is not None or time.monotonic() > deadline:
                tail = "\n".join(self.log.read_text(errors="replace").strip().splitlines()[-12:])
                raise ConfigError(f"{name} did not start. The end of {self.log}:\n{tail}")
            await asyncio.sleep(0.05)

    async def stop(self, grace_s: float = 20) -> int:
        """Ask it to end, kill what is left after `grace_s`, and give its exit code."""
        try:
            if grace_s and self.exit_code is None:
                self.signal(signal.SIGCONT)
                self._child.terminate()
                deadline = time.monotonic() + grace_s
                while self.exit_code is None and time.monotonic() < deadline:
                    await asyncio.sleep(0.02)
        finally:
            self.signal(signal.SIGKILL)
            self._watchdog.kill()
            with self._watchdog:
                self._child.wait()
        return self._child.returncode
