"""The queue of dead letters, as `resay dead` and `resay purge` go through it."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NamedTuple

from resay.backends.broker.base import Broker, TooLarge, as_it_came, unless_alarm
from resay.backends.broker.headers import ON_BEHALF_OF, Letter, sample_of, sender_of
from resay.backends.broker.queues import Queues
from resay.backends.store.purging import Selection, Subject
from resay.core import jsontext
from resay.core.errors import BrokerDown, Refused, ResayError
from resay.core.jsontext import as_text
from resay.core.settings import Settings
from resay.engine.plan import make_plan, senders_plan
from resay.protocol import end_users
from resay.protocol.messages import Result, decode_reply, inflate, salvage_body, salvage_envelope

_LARGEST_SHOWN = 64 << 20
_IDLE_PASSES = 3  # RabbitMQ gives one message of low priority for every two of high


class Choice(NamedTuple):
    """Which letters a command is about. With nothing given, it is about all."""

    ids: tuple[str, ...] = ()
    reason: str | None = None


class DeadQueue:
    """The queue of dead letters.

    A letter that has been looked at is published again, and not returned. A return counts as a
    delivery, and under a policy with a `delivery-limit` a few looks would destroy it.
    """

    def __init__(self, broker: Broker, queues: Queues) -> None:
        self._broker = broker
        self._queues = queues
        self._can_publish = True

    @asynccontextmanager
    async def letters(self, choice: Choice) -> AsyncIterator[AsyncIterator[Letter]]:
        """Go through the chosen letters. Any that is not retried or removed is put back."""
        async with aclosing(self._each_once()) as letters:
            yield _chosen(letters, choice)
            async for _ in letters:  # so that they keep their order
                pass

    async def _each_once(self) -> AsyncGenerator[Letter]:
        """Give each letter once, though a copy of high priority may overtake unseen letters."""
        state = await self._broker.depth(self._queues.dead)
        left, kept, idle = state.messages if state else 0, set[str](), 0
        while left and idle < _IDLE_PASSES:
            idle += 1
            async with self._broker.browse(self._queues.dead) as deliveries:
                while left and (delivery := await anext(deliveries, None)):
                    try:
                        if (letter := Letter(delivery)).id not in kept:
                            left, idle = left - 1, 0
                            yield letter
                    finally:
                        if not letter.removed:
                            kept.add(letter.id)
                            await self._put_back(letter)

    async def _put_back(self, letter: Letter) -> None:
        """Publish a copy and ack the letter. If the broker refuses, the letter is returned."""
        if not self._can_publish:
            return
        delivery, broker = letter.delivery, self._broker
        headers = {name: v for name, v in delivery.headers.items() if _is_own(name, v)}
        headers[ON_BEHALF_OF] = sender_of(delivery, broker.user)
        copy = as_it_came(delivery)._replace(headers=headers, signed=True)
        try:
            await unless_alarm(broker, broker.put(self._queues.dead, copy))
        except (BrokerDown, TooLarge) as error:
            self._can_publish = isinstance(error, TooLarge)
        else:
            delivery.ack()

    async def retry(self, letter: Letter) -> None:
        await unless_alarm(self._broker, self._send_again(letter))
        letter.remove()

    async def drop(self, ids: set[str]) -> int:
        count = 0
        async with self.letters(Choice()) as letters:
            async for letter in letters:
                if letter.id in ids:
                    letter.remove()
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


def _is_own(name: str, value: object) -> bool:
    """Whether to copy a header. Only resay's own matter, and others may not be writable."""
    is_text = isinstance(value, str) and not any("\ud800" <= each <= "\udfff" for each in value)
    return name.startswith("resay-") and name.isascii() and (is_text or value == 1)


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


def is_selected(letter: Letter, selection: Selection, settings: Settings) -> bool:
    message = message_in(letter)
    salvaged = salvage_envelope(message)
    namespace = salvaged[0].namespace if salvaged else "default"
    if not selection.goes_by_contents:
        return selection.namespace in (None, namespace)
    return selection.takes_copy(namespace, _subject_of(letter, message, settings))


def _subject_of(letter: Letter, message: bytes, settings: Settings) -> Subject:
    body = salvage_body(message)
    model, users = as_text(body.get("model")), end_users.named_in(body)
    if letter.kind == "result":
        key = None
        with suppress(*jsontext.UNREADABLE):
            if isinstance(result := decode_reply(message), Result) and result.cache:
                key = result.cache.key
        return Subject(key, letter.model or model, (*letter.users, *users))
    try:
        plan = make_plan(message, settings, None, sample_of(letter.delivery))
    except Refused:  # it may name a provider that these settings lack
        told = senders_plan(message, settings)
        return Subject(None, model, told.users if told else users)
    return Subject(plan.key, plan.model, plan.users)
