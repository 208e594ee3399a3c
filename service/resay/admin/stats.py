"""Reports of what all workers and gateways have done, and of what is waiting."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from msgspec.structs import asdict

from resay.backends import open_broker, open_store
from resay.backends.broker.base import Broker, lanes_of
from resay.backends.broker.queues import Queues
from resay.backends.store.base import Stats
from resay.backends.store.records import ToolCounts
from resay.core.clock import Clock
from resay.core.errors import BrokerDown, CacheDown
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.text import share
from resay.engine.limits.views import read_budgets, read_endpoints

_ENOUGH_EXPIRIES = 20
_ENOUGH_CALLS = 200
_WATCH_EVERY_S = 2
_SCAN_EVERY_S = 30  # finding the namespaces that have tools takes a walk through all keys


async def reports(settings: Settings, only: str | None, clock: Clock) -> AsyncGenerator[Json]:
    """One report every two seconds. A server that is away is a problem in it, and not its end."""
    async with open_broker(settings, "stats") as broker, open_store(settings) as store:
        counts = _Counts(store.stats, only, clock)
        while True:
            report: Json = {"since": None, "models": [], "tools": [], "queues": [], "problems": []}
            report |= {"endpoints": [], "budgets": []}
            try:
                report |= await counts.read()
                report["endpoints"] = await read_endpoints(settings, store.limits)
                budgets = await read_budgets(settings, store.limits)
                wanted = only and settings.team_of(only)
                report["budgets"] = [each for each in budgets if wanted in (None, each.namespace)]
            except CacheDown as down:
                report["problems"].append(f"{down}. Check RESAY_REDIS_URL")
            try:
                report["queues"] = await _queues(broker, settings)
            except BrokerDown as down:
                report["problems"].append(f"{down}. Check RESAY_AMQP_URL")
            yield report
            await asyncio.sleep(_WATCH_EVERY_S)


class _Counts:
    """Reads the counts of one namespace, or of all."""

    def __init__(self, stats: Stats, only: str | None, clock: Clock) -> None:
        self._stats = stats
        self._only = only
        self._clock = clock
        self._with_tools = {only} if only else set()
        self._scan_at = 0.0

    async def read(self) -> Json:
        totals = await self._stats.totals()
        models = [
            {"namespace": namespace or None, "model": model if namespace else None}
            | asdict(counts)
            | {"hit_share": share(counts.hits, counts.requests)}
            for (namespace, model), counts in sorted(totals.rows.items())
            if self._only in (None, namespace)
        ]
        since = totals.since and datetime.fromtimestamp(int(totals.since), UTC)
        return {"since": since, "models": models, "tools": await self._tools()}

    async def _tools(self) -> list[Json]:
        if not self._only and self._clock.monotonic() >= self._scan_at:
            self._with_tools = await self._stats.tool_namespaces()
            self._scan_at = self._clock.monotonic() + _SCAN_EVERY_S
        return [
            {"namespace": namespace, "tool": tool}
            | asdict(counts)
            | {
                "hit_share": share(counts.hits, counts.hits + counts.misses),
                "advice": advice(counts),
            }
            for namespace in sorted(self._with_tools)
            for tool, counts in sorted((await self._stats.tool_totals(namespace)).items())
        ]


def advice(counts: ToolCounts) -> str | None:
    """What a cached tool's counts say of its lifetime, once there are enough of them."""
    calls, expiries, changed = (
        counts.hits + counts.misses,
        counts.expiries,
        counts.expiries - counts.unchanged,
    )
    if expiries >= _ENOUGH_EXPIRIES:
        if changed <= expiries / 10:
            return f"Raise cache_s: {counts.unchanged} of {expiries} expired outputs were the same"
        if changed >= expiries / 2 and counts.hits:
            return (
                f"Lower cache_s, or hits may be stale: {changed} of {expiries} outputs had changed"
            )
    elif calls >= _ENOUGH_CALLS and counts.hits < calls / 20:
        return "Its cache saves little: the same arguments seldom come again"
    return None


async def _queues(broker: Broker, settings: Settings) -> list[Json]:
    queues = Queues(settings.prefix, settings.teams)
    fixed = (*queues.consumed(settings.providers), queues.results, queues.dead)
    states = {queue: await broker.depth(queue) for queue in fixed}
    for provider in settings.providers:
        states |= await lanes_of(broker, queues, provider)
    return [{"name": queue.name, **state._asdict()} for queue, state in states.items() if state]
