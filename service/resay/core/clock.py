"""The clock, as a value that is handed to whatever needs the time."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    """The wall clock and the monotonic clock."""

    now: Callable[[], float] = time.time  # for ages and deadlines, which other machines read
    monotonic: Callable[[], float] = time.monotonic  # for durations within one process


SYSTEM_CLOCK = Clock()
