"""The command line of `resay batch`."""

import asyncio
import math
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

import click

from resay.cli.batch import report
from resay.cli.batch.progress import Progress
from resay.cli.options import NumberOrAuto, checked_name, fallbacks_option
from resay.cli.shell import print_json, run, set_on_signals, settings_here
from resay.client.batch.dry_run import count_fates
from resay.client.batch.items import Item, JobOptions, Reader, still_due
from resay.client.batch.job import Job, new_state, open_job, record_path
from resay.client.batch.runner import BatchRunner, RunLimits
from resay.client.batch.tally import Tally
from resay.client.client import connect_with
from resay.core.errors import BrokerDown, ConfigError, InputError
from resay.core.files import Record, names_on_disk, read_records, rereadable
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.tasks import Stopping, until_first
from resay.core.text import printable
from resay.protocol.messages import Mode


class _Input(NamedTuple):
    path: str
    shared: JobOptions
    mode: Mode | None
    settings: Settings


def _finite(_ctx: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it is not a number")
    return value


@click.command()
@click.argument("file", metavar="IN")
@click.option(
    "--output",
    "-o",
    metavar="OUT",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file of results. The job's record is kept beside it, in OUT.resay-job.",
)
@click.option("--dry-run", is_flag=True, help="Count what is cached and what would be called.")
@click.option(
    "--samples",
    type=NumberOrAuto(1, 10_000),
    default=1,
    metavar="N",
    help="Get N separately cached answers for each line, named <id>#0, <id>#1 and so on.",
)
@click.option(
    "--sample",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help="Give every line this sample, so that identical lines share one answer.",
)
@click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    metavar="DOLLARS",
    callback=_finite,
    help="Stop once the job, over all its runs, has spent this much.",
)
@click.option("--namespace", "-n", callback=checked_name, help="For every line.")
@click.option("--provider", callback=checked_name, help="For every line.")
@click.option("--model", callback=checked_name, help="For the lines that name none.")
@click.option("--cache", "mode", type=click.Choice(get_args(Mode)), help="For every line.")
@fallbacks_option
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    default=256,
    metavar="N",
    help="Requests in flight.  [default: 256]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=3600,
    metavar="SECONDS",
    callback=_finite,
    help="Stop if one result takes longer.  [default: 3600]",
)
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def batch(file: str, output: Path | None, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Answer a file of requests, at low priority.

    IN holds OpenAI batch lines, Anthropic batch lines or resay's own messages; - is standard input.
    OUT gets one result a line in the matching format, in the order in which they come. After
    Ctrl-C, a kill or failures, run the same command again: it goes on where it was.

    The exit code is 1 if a line was bad, a request failed, or the job stopped early.

    \b
    Examples:
      resay batch evals.jsonl --dry-run
      resay batch evals.jsonl -o results.jsonl --samples 5 --max-cost 20
    """
    if str(output) == "-" or not (output or dry_run):
        raise click.UsageError("Give the file for the results: -o OUT.")
    asked = {name: given[name] for name in ("namespace", "provider", "samples", "sample", "model")}
    fallbacks = given["fallbacks"]
    shared = JobOptions(**asked, fallbacks=fallbacks is not False, other_models=fallbacks is True)
    limits = RunLimits(given["concurrency"], given["timeout"], given["max_cost"])
    with rereadable(file) as path:
        source, progress = _Input(path, shared, given["mode"], settings_here()), Progress()
        tally = Tally(sum(1 for _ in _records(path)), shared.per_line, progress.say)
        if not tally.lines:
            raise InputError(f"{file} holds no request")
        if output and not dry_run:
            facts = run(_run(source, output, tally, limits, progress))
            words = report.run_words(facts, output)
        else:
            facts = _dry_run(source, output, tally)
            words = report.dry_words(facts)
    if as_json:
        print_json(facts)
    else:
        click.echo("\n".join(map(printable, words)))
    sys.exit(_exit_code(facts))


def _exit_code(facts: Json) -> int:
    if facts.get("stopped") == "interrupted":
        return 130
    return int(any(facts.get(name) for name in ("bad_lines", "failed", "would_fail", "stopped")))


def _records(path: str) -> Iterator[Record]:
    return read_records(path, wrapper="requests")  # as Anthropic's API takes a batch


@contextmanager
def _items(source: _Input, job: Job | None, tally: Tally) -> Iterator[Iterator[Item | None]]:
    job_id = (job.state if job else new_state(source.shared)).id
    with names_on_disk() as seen, names_on_disk() as asked:
        reader = Reader(job_id, source.shared, source.mode, source.settings, asked)
        yield reader.items(_records(source.path), seen, tally)


def _dry_run(source: _Input, output: Path | None, tally: Tally) -> Json:
    with ExitStack() as stack:
        job = None
        if output and output.exists() and (output.stat().st_size or record_path(output).exists()):
            job = stack.enter_context(open_job(output, source.shared, write=False))
        items = stack.enter_context(_items(source, job, tally))
        items = still_due(items, job.answered, tally) if job else items
        return report.dry_facts(tally, run(count_fates(source.settings, items, tally)))


async def _run(
    source: _Input, output: Path, tally: Tally, limits: RunLimits, progress: Progress
) -> Json:
    stopping = Stopping(progress.say)
    async with AsyncExitStack() as stack:
        try:
            connecting = connect_with(source.settings, limits.timeout_s, 5, stopping)
            line = (await stack.enter_async_context(connecting)).line
        except BrokerDown as down:
            raise ConfigError(str(down)) from None
        job = stack.enter_context(open_job(output, source.shared))
        job.begin()
        replaced = await _set_stale_results_aside(source, job)
        items = still_due(stack.enter_context(_items(source, job, tally)), job.answered, tally)
        if problem := await line.why_no_worker():
            progress.say(f"{problem}. Requests will wait for one.")
        runner = BatchRunner(line, job, tally, limits, source.settings)
        set_on_signals(stopping.asked, stopping.now)
        await until_first(runner.run(items, stopping), progress.show(tally))
        job.end()
        return report.run_facts(tally, runner, replaced, job.unfit())


async def _set_stale_results_aside(source: _Input, job: Job) -> int:
    """Those of lines that have changed or gone, so that the output answers the input as it is."""
    if not (before := job.state.answered):
        return 0
    unheard, count = Tally(0, 1, lambda _: None), 0
    with _items(source, job, unheard) as items, names_on_disk() as current:
        for passed, item in enumerate(items):
            if item and item.is_same(job.answered(item.name)):
                count += current.add(item.name)
            if passed % 100 == 0:  # a long file must not starve the connection
                await asyncio.sleep(0)
        if count < before:
            job.keep_only(current.__contains__)
    return before - count
