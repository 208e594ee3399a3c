"""Runs a command as its shell would."""

import asyncio
import itertools
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from resay.core.errors import ResayError

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PLAIN_WORD = re.compile(r"[\w./][\w./-]{0,79}")


class NotStarted(ResayError):
    """The command could not be started."""

    def __init__(self, command: str, error: OSError) -> None:
        # A folder in PATH that cannot be searched gives its own error to a missing command.
        not_in_path = os.sep not in command and not shutil.which(command, os.F_OK)
        missing = not_in_path or isinstance(error, FileNotFoundError)
        why = "there is no such command" if missing else error.strerror
        super().__init__(f"Cannot run {command}: {why}")
        self.exit_code = 127 if missing else 126  # as a shell's


def label_of(command: Sequence[str]) -> str:
    """A command's first words, up to any option or variable, since that may hold a key."""
    words = itertools.takewhile(_PLAIN_WORD.fullmatch, command[1:4])
    program = os.path.basename(command[0]).encode(errors="replace").decode()
    return " ".join([program, *words])


async def run_child(
    command: Sequence[str],
    environ: Mapping[str, str],
    on_start: Callable[[], None],
    on_stop: Callable[[], None],
) -> int:
    """Run a command, and return its exit code as a shell would. Raises NotStarted.

    `on_stop` is called for each signal that asks it to end.
    """

    def pass_on(number: int) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            on_stop()
        # A terminal sends Ctrl-C to the command too, which may take a second one as "quit at once".
        if not (number in _FROM_KEYBOARD and _is_in_foreground()):
            child.send_signal(number)

    loop = asyncio.get_running_loop()
    numbers = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]
    # The handlers come first, so that no signal is lost. They cannot run before the `await`.
    for number in numbers:
        loop.add_signal_handler(number, pass_on, number)
    try:
        try:
            child = subprocess.Popen(command, env=environ, close_fds=False)
        except OSError as error:
            raise NotStarted(command[0], error) from None
        on_start()
        code = await asyncio.to_thread(child.wait)
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
    return code if code >= 0 else 128 - code


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
