"""What all commands share: their settings, the event loop, and safe output.

Exit codes: 0 for success, 1 if some of the work failed, 2 if it could not start, 130 for Ctrl-C.
"""

import asyncio
import gc
import json
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import click
import msgspec
import uvloop

from resay.backends import open_store
from resay.backends.store.base import Store
from resay.core import jsontext
from resay.core.errors import ConfigError, InputError, ResayError
from resay.core.settings import LOCAL_CACHE, Settings, load_settings, names_a_place
from resay.core.settings.schema import MAX_WITHIN_S
from resay.core.text import printable, seconds_in
from resay.protocol import redaction

_T = TypeVar("_T")


def settings_here() -> Settings:
    """The settings, with this folder's cache file if it has one and no other store is named."""
    if not os.path.isfile(LOCAL_CACHE) or names_a_place():
        return load_settings()
    complain(f"Using the cache file {LOCAL_CACHE}.")
    return load_settings(cache_file=LOCAL_CACHE)


def redacted(value: object, settings: Settings, *requests: bytes) -> Any:
    """A report as plain JSON, without the credentials of this process or of the requests."""
    secrets = list(redaction.KnownSecrets(settings, os.environ).tokens)
    for request in requests:
        message = jsontext.decode_reply(request) or {}
        secrets += redaction.in_fields(jsontext.as_object(message.get("body")))
    return jsontext.decode(redaction.redact(jsontext.encode(value), secrets))


def run(work: Coroutine[Any, Any, _T]) -> _T:
    return uvloop.run(work)


def run_on_store(settings: Settings, work: Callable[[Store], Awaitable[_T]]) -> _T:
    async def opened() -> _T:
        async with open_store(settings) as store:
            return await work(store)

    return run(opened())


def stop_on_signal(*, second_kills: bool = True) -> asyncio.Event:
    set_on_signals(stop := asyncio.Event(), next_kills=second_kills)
    return stop


def set_on_signals(*events: asyncio.Event, next_kills: bool = True) -> None:
    """Each SIGTERM, SIGINT or SIGHUP sets the next event. One more ends the process at once."""

    def handle(number: int) -> None:
        if unset := [each for each in events if not each.is_set()]:
            unset[0].set()
        elif next_kills:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, handle, number)


def say(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def complain(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def report(error: ResayError) -> int:
    """Print an error with no traceback, and give the exit code for it."""
    complain(f"Error: {error}")
    return 2 if isinstance(error, ConfigError | InputError) else 1


def print_json(value: object, *, indent: bool = False) -> None:
    text = msgspec.json.format(jsontext.encode(value), indent=2 if indent else -1).decode()
    # JSON escapes only the first 32 control characters.
    click.echo("".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text))


def checked_name(_ctx: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """Check a name. An empty one, as from an unset shell variable, must not select everything."""
    if name is not None and (not name or name.encode(errors="replace").decode() != name):
        raise click.BadParameter("it is empty, or is not UTF-8")
    if name is not None and option.name in ("namespace", "provider") and len(name) > 128:
        raise click.BadParameter("it is longer than 128 characters")
    return name


fallbacks_option = click.option(
    "--fallbacks/--no-fallbacks",
    default=None,
    help="Take answers from any fallback, or from none.  [default: only from the same model]",
)


def _seconds(_ctx: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        seconds = None if text is None else seconds_in(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if seconds and seconds > MAX_WITHIN_S:
        raise click.BadParameter(f"it is longer than {MAX_WITHIN_S // 86400} days")
    return seconds


within_option = click.option(
    "--within",
    "within_s",
    metavar="TIME",
    callback=_seconds,
    help="Answers may take this long, such as 90s, 30m or 12h, if that makes them cheaper.",
)


class NumberOrAuto(click.IntRange):
    """An option that takes a whole number, or the word `auto`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else super().convert(value, param, ctx)


def tune_collector() -> None:
    """Requests make many short-lived objects and few cycles, so collect far less often."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
