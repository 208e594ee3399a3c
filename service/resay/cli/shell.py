"""What all commands share: errors without tracebacks, the event loop, and safe output.

Exit codes: 0 for success, 1 if some of the work failed, 2 if it could not start, 130 for Ctrl-C.
"""

import asyncio
import json
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import click
import msgspec
import uvloop

from resay import jsontext
from resay.errors import ConfigError, InputError, ResayError
from resay.telemetry import logs

_T = TypeVar("_T")


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        logs.configure("error")  # a command reports in its own words; a server sets its level
        try:
            return super().invoke(ctx)
        except ResayError as error:
            complain(f"Error: {error}")
            ctx.exit(2 if isinstance(error, ConfigError | InputError) else 1)
        except KeyboardInterrupt:
            ctx.exit(130)


def run(work: Coroutine[Any, Any, _T]) -> _T:
    return uvloop.run(work)


def stop_on_signal() -> asyncio.Event:
    """An event that SIGTERM, SIGINT or SIGHUP sets. A second signal ends the process at once."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def handle(number: int) -> None:
        if stop.is_set():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(number, handle, number)
    return stop


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def print_json(value: object, *, indent: bool = False) -> None:
    text = msgspec.json.format(jsontext.encode(value), indent=2 if indent else -1).decode()
    # JSON escapes only the first 32 control characters.
    click.echo("".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text))
