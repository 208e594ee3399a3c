"""`resay stats`: requests, hits, tokens, dollars and queues."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from datetime import UTC, date, datetime, time, timedelta

import click
from msgspec.structs import asdict
from rich.console import Console
from rich.live import Live

from resay.backends import open_broker, open_store
from resay.backends.store.base import Store
from resay.backends.store.records import DAYS_KEPT, Counts, Row, ToolCounts, plus
from resay.cli import backlog
from resay.cli.shell import checked_name, print_json, run, run_on_store, settings_here
from resay.cli.stats_text import render
from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.core.errors import BrokerDown, CacheCommandError, CacheDown
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.text import share
from resay.engine.deferred.book import read_batches
from resay.engine.limits.views import read_budgets, read_endpoints
from resay.engine.workload import read_workload

_MOST_LISTED = 100_000  # counting a bucket's objects stops here
_ENOUGH_EXPIRIES = 20
_ENOUGH_CALLS = 200
_WATCH_EVERY_S = 2
_SCAN_EVERY_S = 30  # finding the namespaces that have tools takes a walk through all keys

_PIPE_WIDTH = 400  # a pipe has no edge to fold at


async def reports(
    settings: Settings, only: str | None, since: date | None, clock: Clock
) -> AsyncGenerator[Json]:
    """Give a report every two seconds. A server that is down is listed under `problems`."""
    async with open_broker(settings, "stats") as broker, open_store(settings) as store:
        counts, team = _Counts(store, only, clock), only and settings.team_of(only)
        while True:
            report: Json = {"since": None, "models": [], "tools": [], "queues": [], "problems": []}
            report |= {"endpoints": [], "budgets": [], "namespaces": [], "bucket": None}
            report |= {"work": [], "silent_s": {}, "batches": []}
            routes, states = await backlog.routes_of(settings, store), {}
            with _noting(report):
                if not settings.cache_file:
                    states = await backlog.states_of(settings, broker, routes)
                report["queues"] = [{"name": q.name, **its._asdict()} for q, its in states.items()]
            with _noting(report):
                report |= await (counts.of_days(since) if since else counts.read())
                report["endpoints"] = await read_endpoints(settings, store.limits)
                work = await read_workload(store.boards, backlog.queued_by_team(routes, states))
                report["work"] = [each for each in work.loads if team in (None, each.namespace)]
                report["silent_s"] = work.silent_s
                batches = await read_batches(settings, store.limits)
                report["batches"] = [each for each in batches if team in (None, each.namespace)]
                budgets = await read_budgets(settings, store.limits)
                report["budgets"] = [each for each in budgets if team in (None, each.namespace)]
            try:
                report["bucket"] = await counts.of_bucket()
            except CacheDown as down:
                report["problems"].append(f"{down}. Check RESAY_BUCKET_URL")
            yield report
            await asyncio.sleep(_WATCH_EVERY_S)


@contextmanager
def _noting(report: Json) -> Iterator[None]:
    try:
        yield
    except CacheCommandError as error:
        report["problems"].append(str(error))
    except CacheDown as down:
        report["problems"].append(f"{down}. Check RESAY_REDIS_URL")
    except BrokerDown as down:
        report["problems"].append(f"{down}. Check RESAY_AMQP_URL")


class _Counts:
    """Reads the counts of one namespace, or of all."""

    def __init__(self, store: Store, only: str | None, clock: Clock) -> None:
        self._stats, self._bucket = store.stats, store.bucket
        self._only = only
        self._clock = clock
        self._with_tools = {only} if only else set()
        self._in_bucket: Json | None = None
        self._scan_at = self._list_at = 0.0

    async def read(self) -> Json:
        totals = await self._stats.totals()
        models = [
            {"namespace": namespace or None, "model": model if namespace else None} | _facts(counts)
            for (namespace, model), counts in sorted(totals.rows.items())
            if self._only in (None, namespace)
        ]
        since = totals.since and datetime.fromtimestamp(int(totals.since), UTC)
        namespaces = self._by_namespace(totals.rows.items())
        return {
            "since": since,
            "models": models,
            "namespaces": namespaces,
            "tools": await self._tools(),
        }

    async def of_days(self, since: date) -> Json:
        """The counts from a day on. The report's `since` is the first day that has any."""
        today = datetime.fromtimestamp(self._clock.now(), UTC).date()
        days = [since + timedelta(days=n) for n in range((today - since).days + 1)]
        found = dict(zip(days, await asyncio.gather(*map(self._stats.of_day, days)), strict=True))
        first = next((day for day in days if found[day]), None)
        return {
            "since": first and datetime.combine(first, time(), UTC),
            "namespaces": self._by_namespace(row for e in found.values() for row in e.items()),
        }

    def _by_namespace(self, rows: Iterable[tuple[Row, Counts]]) -> list[Json]:
        sums: dict[str, Counts] = defaultdict(Counts)
        for (namespace, _), counts in rows:
            if self._only in (None, namespace):
                sums[namespace] = plus(sums[namespace], counts)
        return [{"namespace": name or None} | _facts(sums[name]) for name in sorted(sums)]

    async def of_bucket(self) -> Json | None:
        if self._bucket and self._clock.monotonic() >= self._list_at:
            found: Json = {"answers": 0, "bytes": 0, "complete": True}
            async for sizes in self._bucket.scan(self._only):
                if found["answers"] >= _MOST_LISTED:
                    found["complete"] = False
                    break
                found["answers"] += len(sizes)
                found["bytes"] += sum(sizes.values())
            self._in_bucket, self._list_at = found, self._clock.monotonic() + _SCAN_EVERY_S
        return self._in_bucket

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


def _facts(counts: Counts) -> Json:
    return asdict(counts) | {"hit_share": share(counts.hits, counts.requests)}


def advice(counts: ToolCounts) -> str | None:
    """What a cached tool's counts say of its lifetime, once there are enough of them."""
    calls, expiries = counts.hits + counts.misses, counts.expiries
    changed = expiries - counts.unchanged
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


@click.command()
@click.option("--namespace", "-n", callback=checked_name, help="Only this namespace.")
@click.option(
    "--since",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="DATE",
    help="Each namespace's counts from this day on, such as 2026-12-01, in UTC.",
)
@click.option("--watch", "-w", is_flag=True, help="Look again every two seconds, until Ctrl-C.")
@click.option("--reset", is_flag=True, help="Set all counts to zero. No answer is removed.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, one line for each look.")
def stats(
    namespace: str | None, since: datetime | None, watch: bool, reset: bool, as_json: bool
) -> None:
    """Show requests, hits, tokens, dollars, and what is waiting.

    The counts are those of all workers and gateways, by namespace and model, and of each cached
    tool. The exit code is 1 if a part is missing because a server could not be asked.

    \b
    Examples:
      resay stats --watch
      resay stats --since 2026-12-01
    """
    if reset and (namespace or since or watch or as_json):
        raise click.UsageError("--reset is for all namespaces, and takes no other option.")
    if reset:
        run_on_store(settings_here(), lambda store: store.stats.reset())
        click.echo("All counts are zero.")
        return
    day, today = since.date() if since else None, datetime.now(UTC).date()
    if day and day > today:
        raise click.UsageError(f"--since is after today, which is {today} in UTC.")
    day = day and max(day, today - timedelta(days=DAYS_KEPT))
    sys.exit(run(_show(reports(settings_here(), namespace, day, SYSTEM_CLOCK), watch, as_json)))


async def _show(looks: AsyncGenerator[Json], watch: bool, as_json: bool) -> int:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    async with aclosing(looks):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                async for report in looks:
                    live.update(render(report), refresh=True)
        async for report in looks:
            if as_json:
                print_json(report)
            else:
                console.print(render(report))
            if not watch:
                return int(bool(report["problems"]))
    return 0
