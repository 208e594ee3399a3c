"""Runs a command with its SDKs pointed at resay, and otherwise as its shell would."""

import asyncio
import itertools
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from resay.core.errors import ResayError
from resay.core.settings import Settings, base_url_variable, check_url

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PLAIN_WORD = re.compile(r"[\w./][\w./-]{0,79}")

# A stand-in, since most SDKs do not start without a key.
_NO_KEY = "not-needed-under-resay"
_LOOPBACK = "127.0.0.1"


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
    """Its first words. An option or a variable may hold a key, so it stops at the first."""
    words = itertools.takewhile(_PLAIN_WORD.fullmatch, command[1:4])
    program = os.path.basename(command[0]).encode(errors="replace").decode()
    return " ".join([program, *words])


async def run_child(
    command: Sequence[str],
    environ: Mapping[str, str],
    on_start: Callable[[], None],
    on_stop: Callable[[], None],
) -> int:
    """Its exit code, as a shell gives it. `on_stop` hears of a signal to end. Raises NotStarted."""
    loop = asyncio.get_running_loop()
    started: list[subprocess.Popen[bytes]] = []
    numbers = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]
    for number in numbers:  # first, so that none is lost. The loop calls them after the start
        loop.add_signal_handler(number, _pass_on, started, number, on_stop)
    try:
        try:
            started.append(subprocess.Popen(command, env=environ, close_fds=False))
        except OSError as error:
            raise NotStarted(command[0], error) from None
        on_start()
        code = await asyncio.to_thread(started[0].wait)
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
    return code if code >= 0 else 128 - code


def _pass_on(
    started: list[subprocess.Popen[bytes]], number: int, on_stop: Callable[[], None]
) -> None:
    """A terminal sends Ctrl-C to the command too, which might take a second one to mean "now"."""
    if number not in (signal.SIGUSR1, signal.SIGUSR2):
        on_stop()
    if started and not (number in _FROM_KEYBOARD and _is_in_foreground()):
        started[0].send_signal(number)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class _Sdks(NamedTuple):
    """The variables that one provider's SDKs read."""

    key: str
    base_urls: tuple[str, ...]  # the official SDK's first
    suffix: str  # that they expect at the end of a base URL


_BY_PROVIDER = {
    # LangChain, LlamaIndex and LiteLLM read the second, and promptfoo the third.
    "openai": _Sdks(
        "OPENAI_API_KEY", ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_BASE_URL"), "/v1"
    ),
    # LiteLLM reads the second, and LangChain the third.
    "anthropic": _Sdks(
        "ANTHROPIC_API_KEY", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), ""
    ),
    "gemini": _Sdks("GEMINI_API_KEY", ("GOOGLE_GEMINI_BASE_URL",), ""),
}
_OTHER_KEYS = {"gemini": "GOOGLE_API_KEY"}  # its SDK warns if both are set


def for_resay(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment in which each provider is where the program would have looked for it."""
    moved = {}
    for name, sdks in _BY_PROVIDER.items():
        variable = next((each for each in sdks.base_urls if environ.get(each, "").strip()), None)
        if variable and not environ.get(base_url_variable(name)):
            check_url(variable, url := environ[variable].strip().rstrip("/"), ("http", "https"))
            # The AI SDK wants Anthropic's with the /v1 that resay adds itself.
            moved[base_url_variable(name)] = url if sdks.suffix else url.removesuffix("/v1")
    return {**environ, **moved}


def for_program(
    environ: Mapping[str, str], url: str, settings: Settings, *, needs_keys: bool
) -> dict[str, str]:
    """The variables to set. Unless resay `needs_keys` from the program, it is given stand-ins."""
    changes = _past_the_proxy(environ)
    for name, sdks in _BY_PROVIDER.items():
        provider = settings.providers[name]
        changes |= dict.fromkeys(sdks.base_urls, url + sdks.suffix)
        changes[base_url_variable(name)] = provider.base_url  # for a resay inside the program
        has_key = provider.api_key_file or environ.get(provider.api_key_env or "")
        if not (environ.get(sdks.key) or environ.get(_OTHER_KEYS.get(name, ""))) and (
            has_key or not needs_keys
        ):
            changes[sdks.key] = _NO_KEY
    return changes


def _past_the_proxy(environ: Mapping[str, str]) -> dict[str, str]:
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
        return {}
    listed = environ.get("no_proxy") or environ.get("NO_PROXY")
    hosts = "*" if listed == "*" else ",".join(filter(None, (listed, _LOOPBACK)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
