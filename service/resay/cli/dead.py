"""`resay dead`: look at, retry and drop what could not be answered or delivered."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import click

from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.dead import Letter, letters
from resay.broker.rabbitmq.probes import unless_alarm
from resay.broker.rabbitmq.publisher import Publisher
from resay.broker.rabbitmq.queues import Queues
from resay.cli.shell import print_json, printable, run
from resay.errors import ResayError
from resay.jsontext import Json
from resay.messages import salvage_id
from resay.settings import load_settings


class _Choice(NamedTuple):
    """Which letters a command is about."""

    ids: tuple[str, ...] = ()
    reason: str | None = None


class DeadQueueSession(NamedTuple):
    queues: Queues
    publisher: Publisher
    chosen: AsyncIterator[Letter]


@asynccontextmanager
async def _open(choice: _Choice) -> AsyncIterator[DeadQueueSession]:
    settings = load_settings()
    queues = Queues(settings.prefix)
    reading, writing = (
        AmqpConnection(settings.amqp_url, "dead"),
        AmqpConnection(settings.amqp_url, "dead publishing"),
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(reading.close)
        stack.push_async_callback(writing.close)
        there = await stack.enter_async_context(letters(reading, queues.dead))
        yield DeadQueueSession(queues, Publisher(writing), _chosen(there, choice))


async def _chosen(there: AsyncIterator[Letter], choice: _Choice) -> AsyncIterator[Letter]:
    named, missing = set(choice.ids), set(choice.ids)
    async for letter in there:
        if (letter.id in named or not named) and choice.reason in (None, letter.reason):
            missing.discard(letter.id)
            yield letter
    if missing:
        raise ResayError(
            f"No dead letter is called {', '.join(sorted(missing))}. See `resay dead list`"
        )


def _summary(letter: Letter) -> Json:
    body = letter.delivery.body
    return {
        "letter": letter.id,
        "died_at": letter.died_at,
        "kind": letter.kind,
        "reason": letter.reason,
        "id": salvage_id(body),
        "bytes": len(body),
        "detail": letter.detail,
    }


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

    async def look() -> None:
        count = 0
        async with _open(_Choice(reason=reason)) as session:
            async for letter in session.chosen:
                count += 1
                (print_json if as_json else _print_row)(_summary(letter))
        if not as_json:
            click.echo(f"{_letters(count)}.")

    run(look())


def _print_row(row: Json) -> None:
    head = f"{row['letter']}  {row['died_at']}  {row['kind']} {row['id'] or '(no id)'}"
    click.echo(printable(f"{head}  {row['reason']}"))
    click.echo(printable(f"{'':12}{row['detail'][:160]}"))


@dead.command()
@click.argument("letter_id", metavar="LETTER")
@_as_json
def show(letter_id: str, as_json: bool) -> None:
    """Print one letter, with its message."""

    async def look() -> None:
        async with _open(_Choice((letter_id,))) as session:
            letter = await anext(session.chosen)
        shown = _summary(letter) | {"message": letter.delivery.body.decode(errors="replace")}
        if as_json:
            print_json(shown)
            return
        for name, value in shown.items():
            click.echo(printable(f"{name + ':':9}{value}"))

    run(look())


def _choosing(command: Callable[..., None]) -> Callable[..., None]:
    everything = click.option("--all", "everything", is_flag=True, help="Every letter.")
    return click.argument("ids", metavar="[LETTER]...", nargs=-1)(_reason(everything(command)))


def _choice(ids: tuple[str, ...], reason: str | None, everything: bool) -> _Choice:
    if everything == bool(ids or reason):
        raise click.UsageError("Name letters or give --reason, or else give --all.")
    return _Choice(ids, reason)


@dead.command()
@_choosing
def retry(ids: tuple[str, ...], reason: str | None, everything: bool) -> None:
    """Send letters again. Where the reply queue is gone, the result goes to the results queue."""

    async def send(choice: _Choice) -> None:
        count = 0
        try:
            async with _open(choice) as session:
                async for letter in session.chosen:
                    await unless_alarm(session.publisher.amqp, _send_again(session, letter))
                    letter.delivery.ack()
                    count += 1
        finally:
            click.echo(f"Sent {_letters(count)} again.")

    run(send(_choice(ids, reason, everything)))


async def _send_again(session: DeadQueueSession, letter: Letter) -> None:
    message, publisher = letter.delivery.as_it_came(), session.publisher
    if message.reply_to and not await publisher.amqp.may_have_queue(message.reply_to):
        message = message._replace(reply_to=None)
    if letter.kind != "result":
        await publisher.put(session.queues.requests, message)
    elif message.reply_to:
        await publisher.send(message.reply_to, message._replace(reply_to=None))
    else:
        await publisher.put(session.queues.results, message)


@dead.command()
@_choosing
@click.option("--yes", is_flag=True, help="Do not ask.")
def drop(ids: tuple[str, ...], reason: str | None, everything: bool, yes: bool) -> None:
    """Delete letters for good."""
    choice = _choice(ids, reason, everything)

    async def find() -> set[str]:
        async with _open(choice) as session:
            return {letter.id async for letter in session.chosen}

    async def delete(found: set[str]) -> int:
        count = 0
        async with _open(_Choice()) as session:
            async for letter in session.chosen:
                if letter.id in found:  # and not one that came after the question
                    letter.delivery.ack()
                    count += 1
        return count

    found = run(find())
    if found and not yes:
        click.confirm(f"Delete {_letters(len(found))}?", abort=True)
    click.echo(f"Dropped {_letters(run(delete(found)))}.")


def _letters(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"
