"""`resay batch`: a file of requests in, a file of results out."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from resay.cli import jobs
from resay.cli.shell import checked_name, print_json, run, say, settings_here
from resay.client.batch.job import set_aside_path
from resay.client.batch.run import Ran, Source, dry_run, run_job
from resay.client.batch.tally import Tally
from resay.core.errors import InputError
from resay.core.files import read_records, rereadable
from resay.core.jsontext import Json
from resay.core.text import counted


def run_facts(tally: Tally, ran: Ran) -> Json:
    facts = {
        "answered": tally.answered,
        "failed": tally.counts.errors,
        "fallbacks": tally.fallbacks,
        "left": tally.left,
        "stopped": ran.stopped,
        "not_in_input": ran.replaced,
        "unfit": ran.unfit,
        "dollars_spent_by_job": ran.spent,
    }
    return facts | jobs.cost_facts(tally.counts) | jobs.input_facts(tally)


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
    yield from jobs.cost_words(facts, facts["answered"])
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
        yield jobs.STOPS[facts["stopped"]]


@click.command()
@click.argument("file", metavar="IN")
@click.option(
    "--output",
    "-o",
    metavar="OUT",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file of results. The job's record is kept beside it, in OUT.resay-job.",
)
@click.option("--model", callback=checked_name, help="The model for lines that name none.")
@jobs.job_options
def batch(file: str, output: Path | None, model: str | None, **given: Any) -> None:
    """Answer a file of requests, at low priority.

    IN holds a provider's batch lines, bare bodies or resay's own messages; - is standard input.
    OUT gets one result a line in the matching format, in the order in which they come. After
    Ctrl-C, a kill or failures, run the same command again: it goes on where it was. Samples are
    named ID#0, ID#1 and so on.

    The exit code is 1 if a line was bad, a request failed, or the job stopped early.

    \b
    Examples:
      resay batch evals.jsonl --dry-run
      resay batch evals.jsonl -o results.jsonl --samples 5 --max-cost 20
      resay batch tickets.jsonl -o results.jsonl --within 12h
    """
    if str(output) == "-" or not (output or given["dry_run"]):
        raise click.UsageError("Give the file for the results: -o OUT.")
    with rereadable(file) as path:
        records = partial(read_records, path, wrapper="requests")  # as Anthropic's API takes them
        source = Source(records, *jobs.options_in(given, model), settings_here())
        progress = jobs.Progress()
        tally = Tally(sum(1 for _ in records()), source.shared.per_line, progress.say)
        if not tally.lines:
            raise InputError(f"{file} holds no request")
        if output and not given["dry_run"]:
            facts = run_facts(tally, run(_run(source, output, tally, progress)))
            words = run_words(facts, output)
        else:
            facts = jobs.dry_facts(tally, *run(dry_run(source, output, tally)))
            words = jobs.dry_words(facts, source.this_run.within_s)
    print_json(facts) if given["as_json"] else say(words)
    sys.exit(jobs.exit_code(facts))


async def _run(source: Source, output: Path, tally: Tally, progress: jobs.Progress) -> Ran:
    async with jobs.connected(source, progress) as (channel, stopping):
        return await run_job(channel, source, output, tally, stopping, progress.show)
