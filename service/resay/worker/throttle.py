"""Decides when a call may start, and how many messages to take from a provider's queue."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from resay.broker.rabbitmq.consumer import Consumer
from resay.errors import CacheDown
from resay.settings import Provider
from resay.store.redis.limits import Admission, RateLimiter, Verdict
from resay.telemetry.logs import get_logger
from resay.worker.stage import Shared
from resay.worker.waiting import Interruptible, PrioritySemaphore

log = get_logger(__name__)

# A twin that waits for another's call uses no slot, so more messages are taken in its place.
_EXTRA_PREFETCH = 256
_MAX_EXTRAS = 16
_LONGEST_POLL_S = 0.5  # a settled estimate may free tokens sooner than was foretold


def prefetch(provider: Provider) -> int:
    """Enough to fill each slot as it frees. More would hoard what other workers could do."""
    return 2 * provider.concurrency


class Throttle:
    def __init__(self, shared: Shared, name: str, consumer: Consumer) -> None:
        self._provider = provider = shared.answerer.settings.providers[name]
        self.slots = PrioritySemaphore(provider.concurrency)
        self.until_pause = Interruptible()  # closed while paused, and from the drain on
        self._name = name
        self._consumer = consumer
        self._until_drain = shared.until_drain
        self._limiter = RateLimiter(shared.answerer.link, name, provider)
        # Under a rate limit one request at a time asks, so that priority decides who goes next.
        limited = provider.requests_per_minute or provider.tokens_per_minute
        self._asking = PrioritySemaphore(1 if limited else provider.concurrency)
        self._paused_until = 0.0
        self._resume: asyncio.TimerHandle | None = None
        self._twins = 0
        shared.answerer.metrics.paused.labels(name).set_function(lambda: self._resume is not None)

    async def admit(self, priority: int, tokens: int) -> None:
        """Wait until the provider's limits and pause allow one more try."""
        await self._asking.acquire(priority)
        try:
            while wait_s := await self._wait_s(tokens):
                await asyncio.sleep(min(wait_s, _LONGEST_POLL_S))
        finally:
            self._asking.release()

    async def _wait_s(self, tokens: int) -> float:
        if (left := self._paused_until - time.monotonic()) > 0:
            return left
        admission = Admission(False, 0)
        with suppress(CacheDown):  # without Redis, only this worker's own pause holds
            admission = await self._limiter.admit(tokens)
        if admission.paused:
            self._pause(admission.wait_s)
        return admission.wait_s

    async def report(self, verdict: Verdict, pause_s: float, extra_tokens: int) -> None:
        self._pause(pause_s)
        with suppress(CacheDown):
            self._pause(await self._limiter.report(verdict, pause_s, extra_tokens))

    @contextmanager
    def twin_waiting(self) -> Iterator[None]:
        self._twins += 1
        self.adjust()
        try:
            yield
        finally:
            self._twins -= 1
            self.adjust()

    def adjust(self) -> None:
        """Make the consumer and the waits fit the present state."""
        if self._resume or self._until_drain.closed:
            self._consumer.want([])
            self.until_pause.close()
            return
        crowded_out = self._twins - self._provider.concurrency
        extras = min(max(math.ceil(crowded_out / _EXTRA_PREFETCH), 0), _MAX_EXTRAS)
        self._consumer.want([prefetch(self._provider), *[_EXTRA_PREFETCH] * extras])
        self.until_pause.open()

    def _pause(self, seconds: float) -> None:
        if seconds <= 0 or time.monotonic() + seconds <= self._paused_until:
            return
        self._paused_until = time.monotonic() + seconds
        if self._resume:
            self._resume.cancel()
        else:
            log.warning("provider paused", provider=self._name, seconds=round(seconds, 2))
        self._resume = asyncio.get_running_loop().call_later(seconds, self._end_pause)
        self.adjust()

    def _end_pause(self) -> None:
        self._resume = None
        self.adjust()
