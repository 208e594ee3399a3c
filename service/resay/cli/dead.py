"""`resay dead`: lists, shows, retries and removes dead letters."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

import click

from resay.backends import open_broker
from resay.backends.broker.base import Broker, as_it_came, unless_alarm
from resay.backends.broker.headers import ON_BEHALF_OF, Letter, sender_of
from resay.backends.broker.queues import Queues
from resay.cli.shell import print_json, redacted, run, settings_here
from resay.core.errors import ResayError
from resay.core.jsontext import Json
from resay.core.settings import load_settings, require_servers
from resay.core.text import counted, printable
from resay.protocol.messages import inflate, salvage_envelope, salvage_id

_LARGEST_SHOWN = 64 << 20

_T = TypeVar("_T")


class Choice(NamedTuple):
    """Which letters a command is about. With nothing given, it is about all."""

    ids: tuple[str, ...] = ()
    reason: str | None = None


class DeadQueue:
    """The queue of dead letters."""

    def __init__(self, broker: Broker, queues: Queues) -> None:
        self._broker = broker
        self._queues = queues

    @asynccontextmanager
    async def letters(self, choice: Choice) -> AsyncIterator[AsyncIterator[Letter]]:
        """Those that are not retried or dropped are back in the queue when the block ends."""
        async with self._broker.browse(self._queues.dead) as deliveries:
            yield _chosen((Letter(each) async for each in deliveries), choice)

    async def retry(self, letter: Letter) -> None:
        await unless_alarm(self._broker, self._send_again(letter))
        letter.delivery.ack()

    async def drop(self, ids: set[str]) -> int:
        count = 0
        async with self.letters(Choice()) as letters:
            async for letter in letters:
                if letter.id in ids:
                    letter.delivery.ack()
                    count += 1
        return count

    async def _send_again(self, letter: Letter) -> None:
        message, broker = as_it_came(letter.delivery), self._broker
        if message.reply_to and not await broker.may_have_queue(message.reply_to):
            message = message._replace(reply_to=None)
        if letter.kind != "result":
            sender = {ON_BEHALF_OF: sender_of(letter.delivery, broker.user)}
            queue = self._queues.control if letter.kind == "control" else self._queues.requests
            await broker.put(queue, message._replace(headers=sender, signed=True))
        elif message.reply_to:
            await broker.send(message.reply_to, message._replace(reply_to=None))
        else:
            await broker.put(self._queues.results, message)


async def _chosen(letters: AsyncIterator[Letter], choice: Choice) -> AsyncIterator[Letter]:
    named, missing = set(choice.ids), set(choice.ids)
    async for letter in letters:
        if (letter.id in named or not named) and choice.reason in (None, letter.reason):
            missing.discard(letter.id)
            yield letter
    if missing:
        raise ResayError(
            f"No dead letter is called {', '.join(sorted(missing))}. See `resay dead list`"
        )


def message_in(letter: Letter) -> bytes:
    return inflate(letter.delivery.body, _LARGEST_SHOWN)


def summary(letter: Letter) -> Json:
    body = message_in(letter)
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
                count += 1
                (print_json if as_json else _print_row)(
                    redacted(summary(letter), settings, message_in(letter))
                )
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
        shown = summary(letter) | {"message": message.decode(errors="replace")}
        shown = redacted(shown, load_settings(), message)
        if as_json:
            print_json(shown)
            return
        for name, value in shown.items():
            click.echo(printable(f"{name + ':':10}{value}"))

    _run_on_queue(look)


def _choosing(command: Callable[..., None]) -> Callable[..., None]:
    everything = click.option("--all", "everything", is_flag=True, help="Every letter.")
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
    dropped = _run_on_queue(
        lambda queue: queue.drop(found)
    )  # and none that came after the question
    click.echo(f"Dropped {_letters(dropped)}.")


def _letters(count: int) -> str:
    return counted(count, "dead letter")
