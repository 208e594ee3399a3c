"""`resay log` and `resay show`: what the journal has of earlier runs."""

from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import asdict

from resay.backends.store.base import Store
from resay.cli.shell import checked_name, complain, print_json, run_on_store, say, settings_here
from resay.core.errors import InputError
from resay.core.files import replacing, write_errors
from resay.core.jsontext import Json
from resay.engine.explain import page, runs, steps, wording
from resay.engine.explain.runs import RunReader, RunSummary
from resay.engine.explain.steps import StepView

_WIDTH = 100
_namespace = click.option("--namespace", "-n", callback=checked_name, help="Only this namespace.")


@click.command()
@_namespace
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a run.")
def log(namespace: str | None, limit: int, as_json: bool) -> None:
    """List the runs in the journal, the latest first.

    \b
    Example:
      resay log --limit 5
    """

    async def look(store: Store) -> None:
        found = await runs.latest_first(store.journal, namespace)
        for address in found[:limit]:
            summary = await (await RunReader.open(store.journal, address)).summary()
            print_json(_facts(summary)) if as_json else say(_heading(summary))
        if not (found or as_json):
            say([runs.NO_RUN + "."])

    run_on_store(settings_here(), look)


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@_namespace
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write one self-contained page, with the prompts and the answers.",
)
def show(run_id: str | None, namespace: str | None, as_json: bool, html: Path | None) -> None:
    """Show a run step by step, and why each miss missed.

    RUN is an id from `resay log`, and is the latest run by default.

    \b
    Examples:
      resay show
      resay show --html run.html
    """

    async def read(store: Store) -> tuple[RunSummary, list[StepView]]:
        address = runs.chosen(await runs.latest_first(store.journal, namespace), run_id)
        run = await RunReader.open(store.journal, address)
        return await run.summary(), [each async for each in steps.views(store.journal, run)]

    summary, views = run_on_store(settings_here(), read)
    if html:
        _write_page(html, page.page(summary, views))
    if as_json:
        print_json(_facts(summary) | {"steps": views})
    elif not html:
        say(_heading(summary))
        say(line for view in views for line in _step_lines(view, summary.run))


def _facts(summary: RunSummary) -> Json:
    facts = asdict(summary)
    counts = facts.pop("counts")
    facts |= asdict(counts)
    del facts["bucket_hits"], facts["not_stored"]  # which only the stats count
    return facts


def _heading(summary: RunSummary) -> Iterator[str]:
    began = summary.began_at and f"{summary.began_at:%Y-%m-%d %H:%M} UTC"
    namespace = summary.namespace != "default" and f"in {summary.namespace}"
    yield "  ".join(each for each in (summary.run, began, namespace, summary.command) if each)
    yield f"  {wording.totals(summary.counts)}"


def _step_lines(step: StepView, run: str) -> Iterator[str]:
    yield ""
    yield f"{step.number:>3} {wording.outcome(step)}: {wording.model(step)}, {wording.cost(step)}"
    said = [f"calls {wording.call(each)}" for each in step.tool_calls]
    if step.text:
        said.insert(0, step.text if step.error else f"says {step.text}")
    if step.last_message:
        said.insert(0, f"asks {step.last_message}")
    for text in said:
        line = " ".join(text[: 4 * _WIDTH].split())
        yield f"    {line[:_WIDTH]}{'...' * (len(line) > _WIDTH)}"
    if step.why:
        yield from (f"    {line}" for line in wording.why_lines(step.why, run))


def _write_page(path: Path, text: str) -> None:
    with write_errors(path):
        if path.exists() and not (path.is_file() and _is_page(path)):
            raise InputError(f"{path} exists and is not a page from resay. Choose another --html")
    with replacing(path, private=True) as file:
        file.write(text.encode())
    complain(f"Wrote {path}. It holds the run's prompts.")


def _is_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(page.FIRST_LINE)) in (b"", page.FIRST_LINE.encode())
