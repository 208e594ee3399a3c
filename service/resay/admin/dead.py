"""Looks at, retries and drops dead letters."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from resay.backends.broker.base import Broker, as_it_came, unless_alarm
from resay.backends.broker.headers import ON_BEHALF_OF, Letter, sender_of
from resay.backends.broker.queues import Queues
from resay.core.errors import ResayError
from resay.core.jsontext import Json
from resay.protocol.messages import inflate, salvage_envelope, salvage_id

_LARGEST_SHOWN = 64 << 20


class Choice(NamedTuple):
    """Which letters a command is about. With nothing given, it is about all."""

    ids: tuple[str, ...] = ()
    reason: str | None = None


class DeadQueue:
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
