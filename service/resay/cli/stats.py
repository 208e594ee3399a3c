"""`resay stats`: what all workers and gateways have done, and what is waiting."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

import click
from msgspec.structs import asdict
from rich.console import Console
from rich.live import Live

from resay.backends import open_cache
from resay.broker.rabbitmq.connection import AmqpConnection
from resay.broker.rabbitmq.queues import Queues
from resay.cli.options import checked_name
from resay.cli.shell import print_json, run
from resay.cli.stats_view import render
from resay.errors import BrokerDown, CacheDown
from resay.jsontext import Json
from resay.settings import Settings, load_settings
from resay.store.redis import stats as store
from resay.store.redis.connection import RedisConnection
from resay.words import share

_WATCH_EVERY_S = 2
_SCAN_EVERY_S = 30  # finding the namespaces that have tools takes a walk through all keys
_PIPE_WIDTH = 400  # a pipe has no edge to fold at


@click.command()
@click.option("--namespace", "-n", callback=checked_name, help="Only this namespace.")
@click.option("--watch", "-w", is_flag=True, help="Look again every two seconds, until Ctrl-C.")
@click.option("--reset", is_flag=True, help="Set all counts to zero. No answer is removed.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, one line for each look.")
def stats(namespace: str | None, watch: bool, reset: bool, as_json: bool) -> None:
    """Show requests, hits, tokens, dollars and queues.

    The counts are those of all workers and gateways, by namespace and model, and of each cached
    tool. The exit code is 1 if a part is missing because a server could not be asked.

    \b
    Example:
      resay stats --watch
    """
    if reset and (namespace or watch or as_json):
        raise click.UsageError("--reset is for all namespaces, and takes no other option.")
    if reset:
        run(_reset(load_settings()))
        click.echo("All counts are zero.")
        return
    sys.exit(run(_show(_reports(load_settings(), namespace), watch, as_json)))


async def _reset(settings: Settings) -> None:
    async with open_cache(settings) as cache:
        await store.reset(cache)


async def _show(reports: AsyncGenerator[Json], watch: bool, as_json: bool) -> int:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    async with aclosing(reports):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                async for report in reports:
                    live.update(render(report), refresh=True)
        async for report in reports:
            if as_json:
                print_json(report)
            else:
                console.print(render(report))
            if not watch:
                return int(bool(report["problems"]))
    return 0


async def _reports(settings: Settings, namespace: str | None) -> AsyncGenerator[Json]:
    broker = AmqpConnection(settings.amqp_url, "stats")
    try:
        async with open_cache(settings) as cache:
            source = _Source(settings, cache, broker, namespace)
            while True:
                yield await source.report()
                await asyncio.sleep(_WATCH_EVERY_S)
    finally:
        await broker.close()


class _Source:
    def __init__(
        self, settings: Settings, cache: RedisConnection, broker: AmqpConnection, only: str | None
    ):
        self._settings = settings
        self._cache = cache
        self._broker = broker
        self._only = only
        self._tool_hashes: set[str] = set()
        self._scan_at = 0.0

    async def report(self) -> Json:
        """A server that is away is a problem in the report, and not its end."""
        report: Json = {"since": None, "models": [], "tools": [], "queues": [], "problems": []}
        try:
            report |= await _counts(self._cache, await self._tools(), self._only)
        except CacheDown as down:
            report["problems"].append(f"{down}. Check RESAY_REDIS_URL")
        try:
            report |= await _queues(self._broker, self._settings)
        except BrokerDown as down:
            report["problems"].append(f"{down}. Check RESAY_AMQP_URL")
        return report

    async def _tools(self) -> set[str]:
        if self._only:
            return {self._cache.names.tool_stats(self._only)}
        if time.monotonic() >= self._scan_at:
            self._tool_hashes = await store.find_tool_hashes(self._cache)
            self._scan_at = time.monotonic() + _SCAN_EVERY_S
        return self._tool_hashes


async def _counts(cache: RedisConnection, tool_hashes: set[str], only: str | None) -> Json:
    totals, by_tool = await store.read_totals(cache), await store.read_tools(cache, tool_hashes)
    models = [
        {"namespace": namespace or None, "model": model if namespace else None}
        | asdict(counts)
        | {"hit_share": share(counts.hits, counts.requests)}
        for (namespace, model), counts in sorted(totals.rows.items())
        if only in (None, namespace)
    ]
    tools = [
        {"namespace": namespace, "tool": tool}
        | asdict(counts)
        | {"hit_share": share(counts.hits, counts.hits + counts.misses)}
        for (namespace, tool), counts in sorted(by_tool.items())
    ]
    since = totals.since and datetime.fromtimestamp(int(totals.since), UTC)
    return {"since": since, "models": models, "tools": tools}


async def _queues(broker: AmqpConnection, settings: Settings) -> Json:
    queues = Queues(settings.prefix)
    wanted = [queues.requests, *map(queues.dispatch, settings.providers)]
    found = [
        {"name": queue.name, **state._asdict()}
        for queue in (*wanted, queues.results, queues.dead)
        if (state := await broker.queue_state(queue.name))
    ]
    return {"queues": found}
