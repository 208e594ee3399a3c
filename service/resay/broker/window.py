"""How many messages a consumer takes, so that their bytes stay within a budget. No I/O.

RabbitMQ's prefetch counts messages, and it cannot count bytes. So when the budget is spent, the
bodies that are already on their way are dropped unread and requeued. The window then narrows to a
prefetch of one, and takes each further message by replacing that subscription while there is room.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from resay.memory import SMALL, Budget

_OWN_SHARE = 1 / 16  # of a budget that other queues have spent, so that they cannot stop this one
_SAMPLE = 64  # messages whose sizes decide whether to widen again


class Subscription(NamedTuple):
    """One AMQP consumer. Its prefetch is fixed, and counts only its own messages."""

    number: int
    prefetch: int


class Window:
    """For a queue that workers share. What one has no room for is left to the others."""

    def __init__(self, prefetch: int, budget: Budget) -> None:
        self.prefetches = [prefetch]
        self.on_change: Callable[[], None] = lambda: None
        self.budget = budget
        self._bytes = self._messages = 0
        self._narrow = False
        self._step = 0  # numbers the narrow subscriptions, downwards
        self._step_used = False
        self._sizes: deque[int] = deque(maxlen=_SAMPLE)

    @property
    def has_room(self) -> bool:
        return self.budget.has_room or self._bytes < self.budget.limit * _OWN_SHARE

    def subscriptions(self) -> list[Subscription]:
        if not (self._narrow and self.prefetches):
            return [Subscription(*each) for each in enumerate(self.prefetches, 1)]
        # It stays subscribed even when it is full: a queue with no consumer looks abandoned.
        if self._step_used and self.has_room and self._messages < sum(self.prefetches):
            self._step, self._step_used = self._step - 1, False
        return [Subscription(self._step, 1)]

    def admits(self, size: int) -> bool:
        """Whether to take a message. If so, it counts until `settled`."""
        if not self._has_room_for(size):
            self._on_full()
            return False
        self.budget.take(size)
        self._bytes += size
        self._messages += 1
        if self._narrow:
            self._note_step(size)
        return True

    def settled(self, size: int) -> None:
        self._bytes -= size
        self._messages -= 1
        self.budget.give_back(size)

    def _has_room_for(self, size: int) -> bool:
        return self.has_room  # whatever its size, or a large one might never fit

    def _on_full(self) -> None:
        if not self._narrow:
            self._narrow, self._step, self._step_used = True, self._step - 1, False
            self._sizes.clear()
            self.budget.on_room.add(self.on_change)

    def _note_step(self, size: int) -> None:
        self._step_used = True
        self._sizes.append(size)
        whole_window = sum(self._sizes) / _SAMPLE * sum(self.prefetches)
        if len(self._sizes) == _SAMPLE and whole_window < self.budget.limit / 2:
            self._narrow = False
            self.budget.on_room.discard(self.on_change)
        self.on_change()


class ReplyWindow(Window):
    """For a queue with one consumer. Large replies wait for room, while small ones pass them."""

    def _has_room_for(self, size: int) -> bool:
        return size <= SMALL or self.has_room

    def _on_full(self) -> None:
        self.budget.on_room.add(self.on_change)
