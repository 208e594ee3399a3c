"""Deferred requests wait in numbered queues, each of which is consumed only when its batch ends."""

import asyncio

from resay.backends.broker.base import Broker, numbered
from resay.backends.broker.queues import Queues
from resay.core.tasks import until_first
from resay.engine.collected import Collected
from resay.engine.engine import Engine
from resay.worker.consume import RequestHandler, Stage

_PREFETCH = 256
_LOOK_EVERY_S = 0.1


class QueueParking:
    """Parks requests in RabbitMQ until their provider's batch ends. Its methods raise BrokerDown.

    A slot is never deleted, since a twin may be on its way there.
    """

    def __init__(
        self, engine: Engine, broker: Broker, queues: Queues, handler: RequestHandler
    ) -> None:
        self._pool = engine.pools.misses
        self._broker = broker
        self._queues = queues
        self._handler = handler

    async def slots(self, provider: str) -> int:
        return len(await numbered(self._broker, self._queues.slot, provider))

    async def holds_any(self, provider: str, slot: int) -> bool:
        state = await self._broker.depth(self._queues.slot(provider, slot))
        return bool(state and state.messages)

    async def make_ready(self, provider: str, slot: int) -> bool:
        own = self._queues.slot(provider, slot)
        if await self._broker.depth(own) is None:  # `slots` stops at the first gap
            await self._broker.declare(*(self._queues.slot(provider, n + 1) for n in range(slot)))
        return not await self.holds_any(provider, slot) and await self._broker.make_ready(own)

    async def release(self, provider: str, slot: int, collected: Collected) -> None:
        queue = self._queues.slot(provider, slot)
        handle = self._handler.dispatch(provider, queue, is_lane=True, collected=collected)
        stage = self._handler.stage(queue, handle, _PREFETCH, self._pool)
        try:
            await until_first(stage.consumer.run(), self._until_empty(stage, provider, slot))
        finally:
            await stage.tasks.cancel()

    async def _until_empty(self, stage: Stage, provider: str, slot: int) -> None:
        consumer = stage.consumer
        while True:
            await consumer.attached.wait()
            await asyncio.sleep(_LOOK_EVERY_S)
            if not (stage.tasks or await self.holds_any(provider, slot)):
                consumer.want([])  # some may still be on their way here
                await consumer.idle()
                await stage.tasks.wait()
                consumer.flush()
                if not await self.holds_any(provider, slot) and consumer.connected:
                    return
                consumer.want([_PREFETCH])
