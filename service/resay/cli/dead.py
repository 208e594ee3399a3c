"""`resay dead`: lists, shows, retries and removes dead letters."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from resay.backends import open_broker
from resay.backends.broker.headers import Letter
from resay.backends.broker.queues import Queues
from resay.cli.dead_queue import Choice, DeadQueue, message_in
from resay.cli.shell import print_json, redacted, run, settings_here
from resay.core.jsontext import Json
from resay.core.settings import load_settings, require_servers
from resay.core.text import counted, printable
from resay.protocol.messages import salvage_envelope, salvage_id

_T = TypeVar("_T")


def summary(letter: Letter, body: bytes) -> Json:
    salvaged = salvage_envelope(body) if letter.kind == "request" else None
    return {
        "letter": letter.id,
        "died_at": letter.died_at,
        "kind": letter.kind,
        "reason": letter.reason,
        "id": salvage_id(body),
        "bytes": len(body),
        "detail": letter.detail,
        "metadata": salvaged and salvaged[1],
    }


def _run_on_queue(work: Callable[[DeadQueue], Awaitable[_T]]) -> _T:
    require_servers(settings := settings_here(), "The queue of dead letters")

    async def opened() -> _T:
        async with open_broker(settings, "dead") as broker:
            return await work(DeadQueue(broker, Queues(settings.prefix)))

    return run(opened())


@click.group()
def dead() -> None:
    """Requests that could not be answered, and results that could not be delivered.

    Looking never removes a letter.

    \b
    Example:
      resay dead list
      resay dead retry --reason provider_error
    """


_reason = click.option("--reason", help="Only the letters with this reason.")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a letter.")


@dead.command("list")
@_reason
@_as_json
def list_(reason: str | None, as_json: bool) -> None:
    """List the dead letters."""

    async def look(queue: DeadQueue) -> None:
        count, settings = 0, load_settings()
        async with queue.letters(Choice(reason=reason)) as letters:
            async for letter in letters:
                count, message = count + 1, message_in(letter)
                row = redacted(summary(letter, message), settings, message)
                (print_json if as_json else _print_row)(row)
        if not as_json:
            click.echo(f"{_letters(count)}.")

    _run_on_queue(look)


def _print_row(row: Json) -> None:
    head = f"{row['letter']}  {row['died_at']}  {row['kind']} {row['id'] or '(no id)'}"
    click.echo(printable(f"{head}  {row['reason']}"))
    click.echo(printable(f"{'':12}{row['detail'][:160]}"))


@dead.command()
@click.argument("letter_id", metavar="LETTER")
@_as_json
def show(letter_id: str, as_json: bool) -> None:
    """Print one letter, with its message."""

    async def look(queue: DeadQueue) -> None:
        async with queue.letters(Choice((letter_id,))) as letters:
            letter = await anext(letters)
        message = message_in(letter)
        shown = summary(letter, message) | {"message": message.decode(errors="replace")}
        shown = redacted(shown, load_settings(), message)
        if as_json:
            print_json(shown)
            return
        for name, value in shown.items():
            click.echo(printable(f"{name + ':':10}{value}"))

    _run_on_queue(look)


def _choosing(command: Callable[..., None]) -> Callable[..., None]:
    everything = click.option("--all", "everything", is_flag=True, help="Take every letter.")
    return click.argument("ids", metavar="[LETTER]...", nargs=-1)(_reason(everything(command)))


def _choice(ids: tuple[str, ...], reason: str | None, everything: bool) -> Choice:
    if everything == bool(ids or reason):
        raise click.UsageError("Name letters or give --reason, or else give --all.")
    return Choice(ids, reason)


@dead.command()
@_choosing
def retry(ids: tuple[str, ...], reason: str | None, everything: bool) -> None:
    """Send letters again. Where the reply queue is gone, the result goes to the results queue."""
    choice = _choice(ids, reason, everything)

    async def send(queue: DeadQueue) -> None:
        count = 0
        try:
            async with queue.letters(choice) as letters:
                async for letter in letters:
                    await queue.retry(letter)
                    count += 1
        finally:
            click.echo(f"Sent {_letters(count)} again.")

    _run_on_queue(send)


@dead.command()
@_choosing
@click.option("--yes", is_flag=True, help="Do not ask.")
def drop(ids: tuple[str, ...], reason: str | None, everything: bool, yes: bool) -> None:
    """Delete letters for good."""
    choice = _choice(ids, reason, everything)

    async def find(queue: DeadQueue) -> set[str]:
        async with queue.letters(choice) as letters:
            return {letter.id async for letter in letters}

    found = _run_on_queue(find)
    if found and not yes:
        click.confirm(f"Delete {_letters(len(found))}?", abort=True)
    # Go by id, so that a letter that arrived while the user was being asked is spared.
    dropped = _run_on_queue(lambda queue: queue.drop(found))
    click.echo(f"Dropped {_letters(dropped)}.")


def _letters(count: int) -> str:
    return counted(count, "dead letter")
