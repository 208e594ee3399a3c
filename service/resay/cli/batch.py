"""`resay batch`: a file of requests in, a file of results out."""

import asyncio
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, get_args

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from resay.cli.shell import (
    NumberOrAuto,
    checked_name,
    fallbacks_option,
    print_json,
    run,
    set_on_signals,
    settings_here,
    within_option,
)
from resay.cli.stats_text import other_savings
from resay.client.batch.dry_run import count_fates
from resay.client.batch.items import Item, ItemReader, JobOptions, RunOptions, still_due
from resay.client.batch.job import Job, new_state, open_job, record_path, set_aside_path
from resay.client.batch.quote import A_DAY_S, Quote
from resay.client.batch.runner import BatchRunner
from resay.client.batch.tally import Tally
from resay.client.client import connect_with
from resay.core.errors import BrokerDown, ConfigError, InputError
from resay.core.files import Record, names_on_disk, read_records, rereadable
from resay.core.jsontext import Json
from resay.core.settings import Settings
from resay.core.tasks import Stopping, until_first
from resay.core.text import counted, dollars, duration, percent, printable, share
from resay.protocol.messages import Mode

_DRAW_EVERY_S = 0.25
_LINE_EVERY_S = 10
_RATE_SAMPLES = 120  # half a minute

_FATES = {
    "cached": "cached",
    "would_call": "would be called",
    "twins": "would share the call of an identical request",
    "would_fail": "would fail without a call (mode `only`, a past deadline, or not supported)",
    "earlier": "in the output already",
}
_STOPS = {
    "interrupted": "Interrupted. Run the same command to go on.",
    "cancelled": "Stopped, since the job was cancelled. Run the same command to go on.",
    "timeout": "Stopped, since a result did not come in time. Run the same command to go on.",
    "max_cost": "Stopped at --max-cost. Run it with a higher one to go on.",
    "unknown_price": "Stopped: --max-cost cannot be kept, since a model's price is unknown. "
    "Set it under [providers.<name>.prices] for the workers, or leave --max-cost out.",
}


class Progress:
    """Shows a job's progress: as a bar on a terminal, and else as a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def say(self, message: str) -> None:
        """Write a message above the bar."""
        if self._live.is_started:
            self._console.print(Text(printable(message)), soft_wrap=True)
        else:
            click.echo(printable(message), err=True)

    async def show(self, tally: Tally) -> None:
        """Runs until it is cancelled."""
        if not self._console.is_terminal:
            while True:
                self._status(tally)
                await asyncio.sleep(_LINE_EVERY_S)
                self.say(self._status(tally))
        with self._live:
            self._console.show_cursor()  # a kill must not leave the terminal without one
            while True:
                row = Table.grid(padding=(0, 1))
                bar = ProgressBar(tally.total, tally.total - tally.left, width=12)
                row.add_row(bar, Text(self._status(tally)))
                self._live.update(row, refresh=True)
                await asyncio.sleep(_DRAW_EVERY_S)

    def _status(self, tally: Tally) -> str:
        now, results = time.monotonic(), tally.answered + tally.counts.errors
        self._history.append((now, results))
        then, before = self._history[0]
        return status(tally, (results - before) / (now - then) if now > then else 0)


def status(tally: Tally, rate: float) -> str:
    parts = [f"{tally.total - tally.left:,}/{tally.total:,}"]
    if out := tally.batches:
        live_at = min(datetime.fromisoformat(each["live_at"]) for each in out).astimezone()
        day = "" if live_at.date() == datetime.now().astimezone().date() else " on %a"
        parts.append(f"{len(out):,} batch{'es' * (len(out) > 1)} out")
        if done := sum(each["done"] for each in out):
            parts.append(f"{done:,} done there")
        parts.append(f"the rest go live at {live_at:%H:%M{day}}")
    elif rate:
        parts += [f"{rate:,.{int(rate < 10)}f}/s", f"{duration(tally.left / rate)} left"]
    if tally.answered:
        parts.append(f"{percent(share(tally.counts.hits, tally.answered))} hits")
    parts.append(f"{dollars(tally.counts.dollars_spent)} spent")
    if tally.counts.errors:
        parts.append(f"{tally.counts.errors:,} failed")
    return ", ".join(parts)


def _input_facts(tally: Tally) -> Json:
    counts = {"requests": tally.total, "earlier": tally.earlier, "bad_lines": tally.bad_lines}
    return counts | {"identical_lines": tally.repeats, "problems": tally.problems}


def dry_facts(tally: Tally, fates: Counter[str], quote: Quote) -> Json:
    return {name: fates[name] for name in _FATES} | quote.facts() | _input_facts(tally)


def dry_words(facts: Json, within_s: float | None) -> Iterator[str]:
    yield f"{counted(facts['requests'], 'request')}:"
    for name, words in _FATES.items():
        if facts[name] or name in ("cached", "would_call"):
            yield f"  {facts[name]:,} {words}"
    if facts["bad_lines"]:
        yield f"  {counted(facts['bad_lines'], 'bad line')}"
    if facts["input_tokens"]:
        tokens = (
            f"{facts['input_tokens']:,} tokens in, and up to {facts['most_output_tokens']:,} out"
        )
        yield f"The calls have about {tokens}."
    if facts["dollars_now"][1]:
        now, later = (" to ".join(map(dollars, facts[f"dollars_{e}"])) for e in ("now", "within"))
        yield f"They would cost {now} now, and {later} within {duration(within_s or A_DAY_S)}."
    if count := facts["unpriced"]:
        yield f"The price of {counted(count, 'call')} is unknown."


def run_facts(tally: Tally, runner: BatchRunner, replaced: int, unfit: dict[str, int]) -> Json:
    return {
        "answered": tally.answered,
        "hits": tally.counts.hits,
        "failed": tally.counts.errors,
        "fallbacks": tally.fallbacks,
        "left": tally.left,
        "stopped": runner.stopped,
        "not_in_input": replaced,
        "unfit": unfit,
        "dollars_spent": tally.counts.dollars_spent,
        "dollars_saved": tally.counts.dollars_saved,
        "dollars_saved_by_waiting": tally.counts.dollars_saved_by_waiting,
        "dollars_saved_by_prompt_cache": tally.counts.dollars_saved_by_prompt_cache,
        "dollars_spent_by_job": runner.spent,
        "unpriced": tally.counts.unpriced,
    } | _input_facts(tally)


def run_words(facts: Json, output: Path) -> Iterator[str]:
    done, earlier = facts["answered"] + facts["earlier"], facts["earlier"]
    before = f", {earlier:,} of them by earlier runs" if earlier else ""
    yield f"{done:,} of {counted(facts['requests'], 'request')} answered in {output}{before}."
    if unfit := facts["unfit"]:
        reasons = ", ".join(f"{count:,} {flaw}" for flaw, count in unfit.items())
        yield f"{sum(unfit.values()):,} of the answers may be unfit to use: {reasons}."
        yield (
            "Those are not cached. To ask for them again, mend their lines, or run the command "
            "with a new output file. Cached answers then cost nothing."
        )
    if facts["answered"]:
        hits = percent(share(facts["hits"], facts["answered"]))
        spent, saved = dollars(facts["dollars_spent"]), dollars(facts["dollars_saved"])
        yield f"This run: {hits} hits, {spent} spent, {saved} saved."
        yield from other_savings(facts)
    if count := facts["unpriced"]:
        yield f"That leaves out {counted(count, 'answer')} of unknown price."
    if count := facts["fallbacks"]:
        yield f"{counted(count, 'answer')} came from a fallback."
    if count := facts["failed"]:
        yield f"{count:,} failed: see the end of the output. The same command tries them again."
    if count := facts["bad_lines"]:
        yield f"{counted(count, 'bad line')} skipped."
    if count := facts["not_in_input"]:
        moved = f"Moved {counted(count, 'result')} of changed or removed lines"
        yield f"{moved} to {set_aside_path(output)}."
    if count := facts["identical_lines"]:
        repeats = counted(count, "identical line")
        yield f"{repeats} got separate answers. To share one, give --sample 0."
    if facts["stopped"]:
        yield _STOPS[facts["stopped"]]


class _Input(NamedTuple):
    """A job's input file, and the options for its lines."""

    path: str
    shared: JobOptions
    this_run: RunOptions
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
@click.option("--dry-run", is_flag=True, help="Count what is cached, and quote the rest.")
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
@within_option
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    default=256,
    metavar="N",
    help="Requests in flight.  [default: 256]",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(0, min_open=True),
    default=3600,
    metavar="SECONDS",
    callback=_finite,
    help="Stop if one result takes longer, beyond --within.  [default: 3600]",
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
      resay batch tickets.jsonl -o results.jsonl --within 12h
    """
    if str(output) == "-" or not (output or dry_run):
        raise click.UsageError("Give the file for the results: -o OUT.")
    asked = {name: given[name] for name in ("namespace", "provider", "samples", "sample", "model")}
    fallbacks = given["fallbacks"]
    shared = JobOptions(**asked, fallbacks=fallbacks is not False, other_models=fallbacks is True)
    this_run = RunOptions(**{name: given[name] for name in RunOptions._fields})
    with rereadable(file) as path:
        source, progress = _Input(path, shared, this_run, settings_here()), Progress()
        tally = Tally(sum(1 for _ in _records(path)), shared.per_line, progress.say)
        if not tally.lines:
            raise InputError(f"{file} holds no request")
        if output and not dry_run:
            facts = run(_run(source, output, tally, progress))
            words = run_words(facts, output)
        else:
            facts = _dry_run(source, output, tally)
            words = dry_words(facts, this_run.within_s)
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
        reader = ItemReader(job_id, source.shared, source.this_run, source.settings, asked)
        yield reader.items(_records(source.path), seen, tally)


def _dry_run(source: _Input, output: Path | None, tally: Tally) -> Json:
    with ExitStack() as stack:
        job = None
        if output and output.exists() and (output.stat().st_size or record_path(output).exists()):
            job = stack.enter_context(open_job(output, source.shared, write=False))
        items = stack.enter_context(_items(source, job, tally))
        items = still_due(items, job.answered, tally) if job else items
        quote = Quote(source.settings)
        return dry_facts(tally, run(count_fates(source.settings, items, tally, quote)), quote)


async def _run(source: _Input, output: Path, tally: Tally, progress: Progress) -> Json:
    stopping = Stopping(progress.say)
    async with AsyncExitStack() as stack:
        try:
            connecting = connect_with(source.settings, source.this_run.timeout_s, 5, stopping)
            channel = (await stack.enter_async_context(connecting)).channel
        except BrokerDown as down:
            raise ConfigError(str(down)) from None
        job = stack.enter_context(open_job(output, source.shared))
        job.begin()
        replaced = await _set_stale_results_aside(source, job)
        items = still_due(stack.enter_context(_items(source, job, tally)), job.answered, tally)
        if problem := await channel.why_no_worker():
            progress.say(f"{problem}. Requests will wait for one.")
        runner = BatchRunner(channel, job, tally, source.this_run, source.settings)
        set_on_signals(stopping.asked, stopping.now)
        await until_first(runner.run(items, stopping), progress.show(tally))
        job.end()
        return run_facts(tally, runner, replaced, job.unfit())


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
