"""Waiting for a broker, and noticing when it stops taking messages."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from resay.core.errors import BrokerDown
from resay.core.tasks import until_first

_WATCH_EVERY_S = 5


class Alarmed(Protocol):
    on_alarm: Callable[[], None]

    @property
    def alarm(self) -> str | None: ...


async def pause_before_retry() -> None:
    await asyncio.sleep(random.uniform(0.4, 0.8))


async def unless_alarm(broker: Alarmed, publishing: Coroutine[Any, Any, object]) -> None:
    """Raise BrokerDown in place of waiting for an alarm to end."""
    blocked = asyncio.Event()
    broker.on_alarm = blocked.set
    await until_first(publishing, blocked.wait())
    if alarm := broker.alarm:
        raise BrokerDown(alarm)


async def repeat(probe: Callable[[], Awaitable[object]]) -> None:
    """Runs until it is cancelled, so that an idle process also learns of an alarm or a refusal."""
    while True:
        with suppress(BrokerDown):
            await probe()
        await asyncio.sleep(_WATCH_EVERY_S)
