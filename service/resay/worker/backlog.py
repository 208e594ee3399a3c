"""Consumes one provider's queues and its lanes, as far as the provider can be called."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from resay.backends.broker.base import Broker, lanes_of
from resay.backends.broker.queues import Queue, Queues
from resay.core.errors import BrokerDown
from resay.core.tasks import Interruptible, until_first
from resay.engine.lease import Twins
from resay.engine.limits.admission import Throttle
from resay.worker.consume import Stage, prefetches

_LOOK_FOR_LANES_S = 600


class Backlog:
    def __init__(
        self,
        provider: str,
        queues: Queues,
        new_stage: Callable[[Queue, int], Stage],
        throttle: Throttle,
        twins: Twins,
        until_drain: Interruptible,
    ) -> None:
        self._provider = provider
        self._queues = queues
        self._new_stage = new_stage
        self._throttle = throttle
        self._twins = twins
        self._until_drain = until_drain
        self._more_lanes = asyncio.Event()
        self.stages = [self._stage(queues.dispatch(provider, team)) for team in queues.teams]
        self._lanes_consumed = 0  # their stages follow those of the teams

    def adjust(self) -> None:
        stopped = self._throttle.stopped or self._until_drain.closed
        wanted = [] if stopped else prefetches(self._throttle.concurrency, self._twins.waiting)
        for stage in self.stages:
            stage.consumer.want(wanted)
        if self._throttle.lanes_made > self._lanes_consumed:
            self._more_lanes.set()

    async def run(self, broker: Broker) -> None:
        """Until it is cancelled. Raises ConfigError."""
        consuming = [stage.consumer.run() for stage in self.stages]
        await until_first(*consuming, self._throttle.run(), self._lanes(), self._look(broker))

    async def _lanes(self) -> None:
        """Consume the next lane once it is made, and then those after it."""
        while self._throttle.lanes_made <= self._lanes_consumed:
            self._more_lanes.clear()
            await self._more_lanes.wait()
        self._lanes_consumed += 1
        stage = self._stage(self._queues.lane(self._provider, self._lanes_consumed))
        self.stages.append(stage)
        self.adjust()
        await until_first(stage.consumer.run(), self._lanes())

    async def _look(self, broker: Broker) -> None:
        """The store says when a lane is made. The broker knows of those that it has forgotten."""
        while True:
            await self.stages[0].consumer.attached.wait()
            wait_s = 1
            with suppress(BrokerDown):
                found = await lanes_of(broker, self._queues, self._provider)
                self._throttle.lanes_made = max(self._throttle.lanes_made, len(found))
                self.adjust()
                wait_s = _LOOK_FOR_LANES_S
            await asyncio.sleep(wait_s)

    def _stage(self, queue: Queue) -> Stage:
        return self._new_stage(queue, *prefetches(self._throttle.concurrency, 0))
