"""Which dispatch queues a worker consumes: its teams', their lanes, and those left behind."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from resay.backends.broker.base import Broker, numbered
from resay.backends.broker.queues import FLEX, Queue, Queues
from resay.backends.broker.roster import Roster, Route
from resay.core.errors import BrokerDown, CacheDown
from resay.core.settings import OTHERS
from resay.core.tasks import cancel_all, until_first
from resay.engine.engine import Engine
from resay.worker.consume import RequestHandler, Stage

_MOST_TEAM_QUEUES = 1500  # each takes one of a connection's 2,047 channels
_TURN_S = 2
_LIST_AGAIN_S = 3600
_LOOK_FOR_LANES_S = 600
_ORPHANED_AFTER_S = 5  # in which the others say again what they serve, after an outage of the store
_ORPHAN_PREFETCH = 64


class DispatchQueues:
    """Consumes each provider's queues, as far as that provider can be called.

    A team's queue is on the roster before its first message. So all workers find it, also after
    its team or its provider has gone from their settings.
    """

    def __init__(
        self, engine: Engine, broker: Broker, queues: Queues, handler: RequestHandler
    ) -> None:
        self.stages: dict[Queue, Stage] = {}
        self.routes: dict[Queue, Route] = {}  # of the stages that are no lanes
        self._engine = engine
        self._broker = broker
        self._queues = queues
        self._handler = handler
        self._roster = Roster(engine.store.boards, queues)
        self._by_provider: dict[str, list[Stage]] = {name: [] for name in engine.providers}
        self._places: dict[str, list[int]] = {}
        self._lanes = dict.fromkeys(engine.providers, 0)
        self._changed = asyncio.Event()
        self._listed_at = -math.inf
        self._unserved_since: dict[str, float] = {}
        self._orphans: dict[str, dict[Queue, Stage]] = defaultdict(dict)  # by provider
        self._consume_routes(Route(p, t) for p in engine.providers for t in queues.teams_at_start)
        self.stages_at_start = list(self.stages.values())  # the worker can do without the others
        self._had_leader = dict.fromkeys(self.stages, True)
        self._making: dict[Queue, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages.values(), *self._orphan_stages()]

    async def queue_for(self, route: Route) -> Queue:
        """Give a team's queue, or the shared one while the team cannot have its own."""
        if (queue := self._queues.dispatch(*route)) not in self.stages:
            listed = len(self.routes) < _MOST_TEAM_QUEUES and await self._roster.add([route])
            if not listed and route.team != FLEX:
                return self._queues.dispatch(route.provider)
            self._consume_routes([route])
        if await self._has_leader(queue):
            return queue
        if route.team == FLEX:
            return await self.lane(route.provider, 1)
        return self._queues.dispatch(route.provider)

    async def lane(self, provider: str, number: int) -> Queue:
        """Give a lane, or the next one while that has no leader."""
        throttle = self._engine.providers[provider].throttle
        for each in (number, number + 1):
            throttle.lanes_made = max(throttle.lanes_made, each)
            self.adjust(provider)
            if await self._has_leader(queue := self._queues.lane(provider, each)):
                break
        return queue

    async def _has_leader(self, queue: Queue) -> bool:
        """The broker is asked before a queue's first message. Later its consumer shows."""
        if queue not in self._had_leader:
            async with self._making[queue]:
                if queue not in self._had_leader:
                    self._had_leader[queue] = await self._broker.make_ready(queue)
        return self._had_leader[queue] or self.stages[queue].consumer.connected

    def adjust(self, name: str) -> None:
        provider = self._engine.providers[name]
        while self._lanes[name] < provider.throttle.lanes_made:
            self._lanes[name] += 1
            self._consume(name, self._queues.lane(name, self._lanes[name]), is_lane=True)
        if (places := provider.places()) != self._places.get(name):
            self._places[name] = places
            for stage in self._by_provider[name]:
                stage.consumer.want(places)

    def stop_orphans(self) -> None:
        for stage in self._orphan_stages():
            stage.consumer.want([])

    def _orphan_stages(self) -> list[Stage]:
        return [stage for each in self._orphans.values() for stage in each.values()]

    def _consume_routes(self, routes: Iterable[Route]) -> None:
        for route in routes:
            if (queue := self._queues.dispatch(*route)) not in self.stages:
                self.routes[queue] = route
                self._consume(route.provider, queue, is_lane=route.team == FLEX)

    def _consume(self, name: str, queue: Queue, *, is_lane: bool) -> None:
        provider = self._engine.providers[name]
        handle = self._handler.dispatch(name, queue, is_lane=is_lane)
        stage = self._handler.stage(
            queue, handle, 2 * provider.throttle.concurrency, self._engine.pools.misses
        )
        stage.consumer.want(provider.places())
        self.stages[queue] = stage
        self._by_provider[name].append(stage)
        self._changed.set()

    async def run(self) -> None:
        """Consume the queues until cancelled. Raises ConfigError."""
        await until_first(self._run_consumers(), self._follow_roster(), self._look_for_lanes())

    async def _run_consumers(self) -> None:
        running: dict[Queue, asyncio.Task[None]] = {}
        try:
            while await self._changed.wait():
                self._changed.clear()
                for stage in self.all_stages:
                    if (queue := stage.consumer.queue) not in running:
                        running[queue] = asyncio.create_task(stage.consumer.run())
                        running[queue].add_done_callback(lambda _: self._changed.set())
                    elif running[queue].done():
                        running[queue].result()
        finally:
            await cancel_all(running.values())

    async def _look_for_lanes(self) -> None:
        """Ask the broker now and then which lanes exist, since the store may forget some."""
        while True:
            await next(iter(self.stages.values())).consumer.attached.wait()
            wait_s = 1
            with suppress(BrokerDown):
                for name, provider in self._engine.providers.items():
                    found = await numbered(self._broker, self._queues.lane, name)
                    provider.throttle.lanes_made = max(provider.throttle.lanes_made, len(found))
                    self.adjust(name)
                wait_s = _LOOK_FOR_LANES_S
            await asyncio.sleep(wait_s)

    # The roster

    async def _follow_roster(self) -> None:
        await self._find_unlisted()
        while True:
            try:
                if await self._roster.serve(self._engine.providers):
                    await self._take_turn(await self._roster.routes())
                else:
                    self._unserved_since.clear()
            except (CacheDown, BrokerDown):
                self._unserved_since.clear()
            await asyncio.sleep(_TURN_S)

    async def _find_unlisted(self) -> None:
        """Without a roster, as after a flush, the broker is asked for each queue that may exist."""
        with suppress(CacheDown):
            if await self._roster.routes():
                return
        teams = (*self._engine.settings.teams, FLEX)
        for route in (Route(name, team) for name in self._engine.providers for team in teams):
            while (queue := self._queues.dispatch(*route)) not in self.stages:
                try:
                    if await self._broker.depth(queue):
                        self._consume_routes([route])
                    break
                except BrokerDown:
                    await asyncio.sleep(_TURN_S)

    async def _take_turn(self, listed: set[Route]) -> None:
        engine, now = self._engine, self._engine.clock.monotonic()
        self._consume_routes(each for each in listed if each.provider in engine.providers)
        named = engine.settings.namespaces
        own = {
            each
            for each in self.routes.values()
            if each.team in (OTHERS, FLEX) or each.team in named
        }
        if not own <= listed or now - self._listed_at > _LIST_AGAIN_S:
            self._listed_at = now
            await self._roster.add(own)
        if others := {each.provider for each in listed} - engine.providers.keys():
            unserved = others.difference(await self._roster.served())
            self._unserved_since = {each: self._unserved_since.get(each, now) for each in unserved}
            for name in others:
                orphaned = now - self._unserved_since.get(name, now) >= _ORPHANED_AFTER_S
                its = [self._queues.dispatch(*each) for each in listed if each.provider == name]
                await self._turn_away(name, its, orphaned and not engine.until_drain.closed)

    async def _turn_away(self, provider: str, queues: list[Queue], orphaned: bool) -> None:
        """Give an error to each request of a provider that no worker has, until one has it."""
        waiting: set[Queue] = set()
        if orphaned:
            states = {queue: await self._broker.depth(queue) for queue in queues}
            states |= await numbered(self._broker, self._queues.lane, provider)
            states |= await numbered(self._broker, self._queues.slot, provider)
            waiting = {queue for queue, state in states.items() if state and state.messages}
        stages = self._orphans[provider]
        for queue in waiting - stages.keys():
            handle, pool = self._handler.orphaned(provider), self._engine.pools.misses
            stages[queue] = self._handler.stage(queue, handle, _ORPHAN_PREFETCH, pool)
            self._changed.set()
        for queue, stage in stages.items():
            stage.consumer.want([_ORPHAN_PREFETCH] if queue in waiting else [])
