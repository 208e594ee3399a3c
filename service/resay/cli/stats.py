"""`resay stats`: requests, hits, tokens, dollars and queues."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

import click
from msgspec.structs import asdict
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from resay.backends import open_broker, open_store
from resay.backends.broker.base import Broker, lanes_of
from resay.backends.broker.queues import Queues
from resay.backends.store.base import Stats
from resay.backends.store.records import Counts, ToolCounts
from resay.cli.shell import checked_name, print_json, run, run_on_store, settings_here
from resay.core.clock import SYSTEM_CLOCK, Clock
from resay.core.errors import BrokerDown, CacheDown
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.text import counted, dollars, duration, percent, printable, share
from resay.engine.limits.views import BudgetView, EndpointView, read_budgets, read_endpoints

_ENOUGH_EXPIRIES = 20
_ENOUGH_CALLS = 200
_WATCH_EVERY_S = 2
_SCAN_EVERY_S = 30  # finding the namespaces that have tools takes a walk through all keys

_PIPE_WIDTH = 400  # a pipe has no edge to fold at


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
                report["queues"] = [] if settings.cache_file else await _queues(broker, settings)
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


def render(report: Json) -> RenderableType:
    return Group(*_sections(report))


def _sections(report: Json) -> Iterator[RenderableType]:
    if models := report["models"]:
        yield Text(f"Since {report['since']:%Y-%m-%d %H:%M} UTC")
        yield _models(models)
        if unpriced := sum(row["unpriced"] for row in models):
            yield Text(f"The dollars leave out {counted(unpriced, 'answer')} of unknown price.")
    elif not report["problems"]:
        yield Text("No request has been counted yet.")
    if tools := report["tools"]:
        yield from (Text(), _tools(tools))
        for row in (each for each in tools if each["advice"]):
            whose = f"{row['tool']} in {row['namespace']}, cached for {duration(row['cache_s'])}"
            yield Text(printable(f"{whose}. {row['advice']}."))
    if budgets := report["budgets"]:
        yield from (Text(), _budgets(budgets))
    if _tell_something(endpoints := report["endpoints"]):
        yield from (Text(), _endpoints(endpoints))
    if queues := report["queues"]:
        rows = [(each["name"], f"{each['messages']:,}", str(each["consumers"])) for each in queues]
        yield from (Text(), _table(["Queue"], ["Waiting", "Consumers"], rows))
    for problem in report["problems"]:
        yield Text(printable(problem), style="red")


def _models(models: list[Json]) -> Table:
    if len(models) > 1:
        sums = {name: sum(row[name] for row in models) for name in Counts.__struct_fields__}
        models = [*models, {"namespace": "Total", "model": "", **sums}]
    rows = [
        (
            row["namespace"] or "(others)",
            row["model"] or "",
            _short(row["requests"]),
            percent(share(row["hits"], row["requests"])),
            _short(row["errors"]),
            _short(row["tokens_spent"]),
            _short(row["tokens_saved"]),
            dollars(row["dollars_spent"]),
            dollars(row["dollars_saved"]),
        )
        for row in models
    ]
    numbers = ["Requests", "Hits", "Errors", "Tokens\nspent", "Tokens\nsaved", "Spent", "Saved"]
    return _table(["Namespace", "Model"], numbers, rows)


def _tools(tools: list[Json]) -> Table:
    rows = [
        (
            row["namespace"],
            row["tool"],
            _short(row["hits"] + row["misses"]),
            percent(row["hit_share"]),
            duration(row["saved_s"]),
        )
        for row in tools
    ]
    return _table(["Namespace", "Cached tool"], ["Calls", "Hits", "Time saved"], rows)


def _budgets(budgets: list[BudgetView]) -> Table:
    rows = [
        (
            each.namespace,
            f"{each.ends_at:%Y-%m-%d %H:%M} UTC",
            *map(dollars, (each.budget_usd, each.spent_usd, each.left_usd)),
        )
        for each in budgets
    ]
    return _table(["Namespace", "Until"], ["Budget", "Spent", "Left"], rows)


def _tell_something(endpoints: list[EndpointView]) -> bool:
    return any(e.problem or e.models_left_out or e.limits or e.endpoint != "1" for e in endpoints)


def _endpoints(endpoints: list[EndpointView]) -> Table:
    rows = []
    for each in endpoints:
        first, *more = map(str, each.limits) if each.limits else [""]
        models = (f"{model} {why.replace('_', ' ')}" for model, why in each.models_left_out.items())
        health = each.problem.replace("_", " ") if each.problem else ", ".join(models) or "up"
        rows += [(each.provider, each.endpoint, health, first), *(("", "", "", m) for m in more)]
    return _table(["Provider", "Endpoint", "Health", "Learned limits"], [], rows)


def _short(count: int) -> str:
    for size, unit in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= 100 * size or (size > 1000 and count >= size):
            return f"{count / size:.1f}{unit}"
    return f"{count:,}"


def _table(names: list[str], numbers: list[str], rows: Sequence[Sequence[str]]) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # as Text, it is never markup
    return table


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
        run_on_store(settings_here(), lambda store: store.stats.reset())
        click.echo("All counts are zero.")
        return
    sys.exit(run(_show(reports(settings_here(), namespace, SYSTEM_CLOCK), watch, as_json)))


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
