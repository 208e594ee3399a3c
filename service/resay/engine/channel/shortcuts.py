"""When a gateway may publish a miss straight to its dispatch queue, and spare the workers' intake.

Intake routes by the workers' settings, which need not be the gateway's, and turns a request away
while its provider is stopped. So a miss skips it only while it would make no difference: a worker
has just answered a like request under the gateway's own key, and the queue has a consumer.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

from resay.backends.broker.queues import Queue, Queues
from resay.core.errors import BrokerDown
from resay.engine.plan import Plan
from resay.protocol.messages import CacheInfo

_TRUSTED_S = 1  # as long as a worker may take to hear that another has stopped a provider
_MOST_ROUTES = 1024

_Route = tuple[str, str, str | None, str]  # all that decides a request's provider and queue


class Shortcuts:
    """Knows which routes a worker has just answered, and which queues have a consumer."""

    def __init__(
        self,
        queues: Queues,
        has_consumer: Callable[[Queue], Awaitable[bool | None]],
        monotonic: Callable[[], float],
    ) -> None:
        self._queues = queues
        self._has_consumer = has_consumer
        self._monotonic = monotonic
        self._answered_at: dict[str, dict[_Route, float]] = {}  # by provider
        self._consumed: dict[Queue, tuple[bool, float]] = {}  # with when that was asked

    async def queue_for(self, plan: Plan) -> Queue | None:
        answered_at = self._answered_at.get(plan.provider, {}).get(_route_of(plan), -math.inf)
        if self._monotonic() - answered_at > _TRUSTED_S:
            return None
        queue = self._queues.dispatch(plan.provider, plan.team)
        return queue if await self._is_consumed(queue) else None

    def note(self, plan: Plan, answered_as: CacheInfo | None) -> None:
        """Learn from a result. Anything but a plain answer ends its provider's shortcuts."""
        routes = self._answered_at.setdefault(plan.provider, {})
        plain = answered_as and answered_as.key == plan.key and answered_as.outcome != "degraded"
        if not plain or len(routes) >= _MOST_ROUTES:
            routes.clear()
        if plain and len(plan.model) < 256:
            routes[_route_of(plan)] = self._monotonic()

    async def _is_consumed(self, queue: Queue) -> bool:
        """One request asks the broker, and the others go by its last word meanwhile."""
        consumed, asked_at = self._consumed.get(queue, (False, -math.inf))
        if (now := self._monotonic()) - asked_at > _TRUSTED_S:
            recent = now - asked_at < 2 * _TRUSTED_S
            self._consumed[queue], consumed = (consumed and recent, now), False
            with suppress(BrokerDown, TimeoutError):
                async with asyncio.timeout(_TRUSTED_S):
                    consumed = bool(await self._has_consumer(queue))
            self._consumed[queue] = (consumed, now)
        return consumed


def _route_of(plan: Plan) -> _Route:
    return plan.namespace, plan.asked_api, plan.asked_provider, plan.model
