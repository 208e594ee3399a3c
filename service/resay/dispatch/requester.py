"""What dispatch knows of whoever waits for a result."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from resay.dispatch.cancelling import Cancellation
from resay.protocol.messages import Chunk, JobTerms


class Requester(Protocol):
    priority: int
    arrived_at: float  # when resay first saw the request
    begin_by: float  # if its call has not begun by then, the request is Interrupted
    finish_by: float  # after this, the requester can no longer be given a result
    impatient: bool  # whether it would sooner be told of a refused account than wait
    in_the_way: bool  # whether it holds a place that other models' requests need
    cancellation: Cancellation
    job: JobTerms | None
    credentials: dict[str, str]  # the headers with its own key, under `resay run`

    @property
    def waiting(self) -> bool:
        """False once the request may have gone to another worker."""

    @property
    def hears_chunks(self) -> bool: ...

    @property
    def wants_keep_alives(self) -> bool: ...

    async def send_chunk(self, chunk: Chunk) -> bool:
        """False if the chunk was lost. It must not wait long, because a paid call is under way."""


class Deadline:
    """One for all the providers that a request goes to. It runs from the first try of any."""

    def __init__(self, seconds: float) -> None:
        self.ends_at = math.inf  # by the monotonic clock
        self._seconds = seconds

    def begin(self, now: float) -> None:
        self.ends_at = min(self.ends_at, now + self._seconds)


class Terms(NamedTuple):
    """On which one provider is asked."""

    deadline: Deadline
    has_way_out: bool = False  # if so, the request does not wait for an outage to end
    fallback_is_up: Callable[[], bool] = lambda: False  # if so, it leaves a try that hangs
