"""Acks a stream's chunks many at a time. Each ack costs the broker a write to its disk."""

import asyncio

from resay.backends.broker.base import Delivery

_MOST = 64  # well below a reply queue's prefetch
_LONGEST_S = 1


class LateAcks:
    """A chunk that is delivered again is known by its number, so a late ack risks nothing."""

    def __init__(self) -> None:
        self._waiting: list[Delivery] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        if len(self._waiting) >= _MOST:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for delivery in waiting:
            delivery.ack()
