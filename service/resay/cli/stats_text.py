"""A report of `resay stats`, as tables and sentences."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from resay.cli.backlog import SILENT_S
from resay.core.jsontext import Json
from resay.core.text import counted, dollars, duration, percent, printable, share
from resay.engine.deferred.book import BatchView
from resay.engine.limits.views import BudgetView, EndpointView
from resay.engine.workload import Load

_SUMMED = (
    "requests",
    "hits",
    "errors",
    "tokens_spent",
    "tokens_saved",
    "dollars_spent",
    "dollars_saved",
)
_OTHER_SAVINGS = {
    "dollars_saved_by_waiting": "Waiting",
    "dollars_saved_by_prompt_cache": "The providers' prompt caches",
}


def other_savings(counts: Json) -> Iterator[str]:
    """Sentences on what waiting and prompt caching have saved, beyond resay's own cache."""
    for name, who in _OTHER_SAVINGS.items():
        if (saved := counts[name]) > 0:
            yield f"{who} saved another {dollars(saved)}."
        elif saved < 0:
            yield f"{who} cost {dollars(-saved)} more than they saved."


def render(report: Json) -> RenderableType:
    return Group(*_sections(report))


def _sections(report: Json) -> Iterator[RenderableType]:
    if namespaces := report["namespaces"]:
        yield Text(f"Since {report['since']:%Y-%m-%d %H:%M} UTC")
        yield _counts(report["models"] or namespaces)
        sums = {name: sum(row[name] for row in namespaces) for name in _OTHER_SAVINGS}
        yield from map(Text, other_savings(sums))
        if unpriced := sum(row["unpriced"] for row in namespaces):
            yield Text(f"The dollars leave out {counted(unpriced, 'answer')} of unknown price.")
        for row in (each for each in namespaces if each["not_stored"]):
            reasons = ", ".join(f"{n:,} {why}" for why, n in sorted(row["not_stored"].items()))
            yield Text(printable(f"Not stored in {row['namespace'] or '(others)'}: {reasons}."))
    elif not report["problems"]:
        yield Text("No request has been counted yet.")
    if bucket := report["bucket"]:
        held = f"{counted(bucket['answers'], 'answer')} in {bucket['bytes'] / 1e6:,.1f} MB"
        hits = counted(sum(row["bucket_hits"] for row in namespaces), "hit")
        yield Text(
            f"The bucket has {'' if bucket['complete'] else 'over '}{held}, and gave {hits}."
        )
    if work := report["work"]:
        yield from (Text(), _work(work))
    if batches := report["batches"]:
        yield from (Text(), _batches(batches))
    for provider, seconds in report["silent_s"].items():
        if seconds >= SILENT_S:
            yield Text(printable(f"{provider} has sent nothing for {duration(seconds)}."), "red")
    if tools := report["tools"]:
        yield from (Text(), _tools(tools))
        for row in (each for each in tools if each["advice"]):
            whose = f"{row['tool']} in {row['namespace']}, cached for {duration(row['cache_s'])}"
            yield Text(printable(f"{whose}. {row['advice']}."))
    if budgets := report["budgets"]:
        yield from (Text(), _budgets(budgets))
    if _tell_something(endpoints := report["endpoints"]):
        yield from (Text(), _endpoints(endpoints))
    # There may be hundreds of teams' queues.
    if queues := [e for e in report["queues"] if e["messages"] or "@" not in e["name"]]:
        rows = [(each["name"], f"{each['messages']:,}", str(each["consumers"])) for each in queues]
        yield from (Text(), _table(["Queue"], ["Waiting", "Consumers"], rows))
    for problem in report["problems"]:
        yield Text(printable(problem), style="red")


def _counts(models: list[Json]) -> Table:
    """The table of counts by namespace, and by model if the rows have one."""
    names = ["Namespace", "Model"] if "model" in models[0] else ["Namespace"]
    if len(models) > 1:
        sums = {name: sum(row[name] for row in models) for name in _SUMMED}
        models = [*models, {"namespace": "Total", "model": "", **sums}]
    rows = [
        (
            row["namespace"] or "(others)",
            *([row["model"] or ""] if "Model" in names else []),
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
    return _table(names, numbers, rows)


def _work(loads: list[Load]) -> Table:
    rows = [
        (
            each.namespace,
            each.provider,
            *map(_short, (each.queued, each.waiting, each.calling)),
            duration(each.oldest_s) if each.oldest_s else "",
        )
        for each in loads
    ]
    return _table(["Namespace", "Provider"], ["Queued", "Waiting", "Calling", "Oldest"], rows)


def _batches(batches: list[BatchView]) -> Table:
    rows = [
        (
            *(each.namespace, each.provider, each.model, each.state),
            f"{each.live_at:%Y-%m-%d %H:%M} UTC",
            *map(_short, (each.requests, each.done)),
        )
        for each in batches
    ]
    names = ["Namespace", "Provider", "Model", "Batch", "The rest go live at"]
    return _table(names, ["Requests", "Done"], rows)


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
