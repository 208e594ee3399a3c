"""How many messages a consumer takes, so that their bytes stay within a budget. No I/O.

RabbitMQ's prefetch counts messages, and it cannot count bytes. So when the budget is spent, the
bodies that are already on their way are dropped unread and requeued. The window then narrows to a
prefetch of one, and takes each further message by replacing that subscription while there is room.
That is slow, so once there is room to spare it widens to a prefetch that fits the recent sizes.
"""

from collections.abc import Callable
from typing import NamedTuple

from resay.backends.broker.base import has_room
from resay.core.memory import SMALL, BytePool

_SAMPLE = 64  # messages whose sizes decide how far to widen
_LEAST_WIDE = 8


class Subscription(NamedTuple):
    """One AMQP consumer. Its prefetch is fixed, and counts only its own messages."""

    # No subscription outlives its step. What was dropped from it is requeued once it is cancelled.
    step: int
    number: int
    prefetch: int


class Window:
    """The prefetch window of a queue that workers share.

    What one worker has no room for is left to the others.
    """

    def __init__(self, prefetch: int, budget: BytePool) -> None:
        self.prefetches = [prefetch]
        self.on_change: Callable[[], None] = lambda: None
        self.budget = budget
        self._bytes = self._messages = 0
        self._cap = float("inf")  # on the prefetch
        self._step = 0  # counts the changes of the cap
        self._step_used = False
        self._sizes: list[int] = []

    @property
    def has_room(self) -> bool:
        return has_room(self.budget, self._bytes)

    def subscriptions(self) -> list[Subscription]:
        whole = sum(self.prefetches)
        if whole < self._cap:
            return [Subscription(self._step, *each) for each in enumerate(self.prefetches, 1)]
        # It stays subscribed even when it is full: a queue with no consumer looks abandoned.
        if self._cap == 1 and self._step_used and self.has_room and self._messages < whole:
            self._set_cap(1)
        return [Subscription(self._step, 1, int(self._cap))]

    def admits(self, size: int) -> bool:
        """Whether to take a message. If so, it counts until `settled`."""
        if not self._has_room_for(size):
            self._on_full()
            return False
        self.budget.take(size)
        self._bytes += size
        self._messages += 1
        if self._cap <= sum(self.prefetches):
            self._note_size(size)
        return True

    def settled(self, size: int) -> None:
        self._bytes -= size
        self._messages -= 1
        self.budget.give_back(size)

    def _has_room_for(self, size: int) -> bool:
        return self.has_room  # whatever its size, or a large one might never fit

    def _on_full(self) -> None:
        if self._cap > 1:
            self._set_cap(1)
            self._sizes.clear()
            self.budget.on_room.add(self.on_change)

    def _note_size(self, size: int) -> None:
        self._step_used = True
        self._sizes.append(size)
        if len(self._sizes) == _SAMPLE:
            half = self.budget.limit / 2
            fitting = half * _SAMPLE // (sum(self._sizes) or 1)
            self._sizes.clear()
            if self.budget.used < half and fitting >= max(2 * self._cap, _LEAST_WIDE):
                self._set_cap(fitting)
                self.budget.on_room.discard(self.on_change)
        self.on_change()

    def _set_cap(self, prefetch: float) -> None:
        self._cap, self._step, self._step_used = prefetch, self._step + 1, False


class ReplyWindow(Window):
    """The prefetch window of a client's reply queue.

    That queue has no other consumer, so large replies wait for room while small ones pass them.
    """

    def _has_room_for(self, size: int) -> bool:
        return size <= SMALL or self.has_room

    def _on_full(self) -> None:
        self.budget.on_room.add(self.on_change)
