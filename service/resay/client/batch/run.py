"""Runs one job from its records to its output, or says what that would come to."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from resay.client.batch.dry_run import count_fates
from resay.client.batch.items import Item, ItemReader, JobOptions, RunOptions, still_due
from resay.client.batch.job import Job, new_state, open_job, record_path
from resay.client.batch.quote import Quote
from resay.client.batch.runner import BatchRunner, Stop
from resay.client.batch.tally import Tally
from resay.core.files import Record, names_on_disk
from resay.core.settings import Settings
from resay.core.tasks import Stopping, until_first
from resay.engine.channel.base import Channel

Show = Callable[[Tally], Coroutine[Any, Any, None]]  # shows progress, until it is cancelled


class Source(NamedTuple):
    """A job's lines, which can be read more than once, and the options for them."""

    records: Callable[[], Iterator[Record]]
    shared: JobOptions
    this_run: RunOptions
    settings: Settings


class Ran(NamedTuple):
    """How a run of a job has ended. Its tally has the rest."""

    stopped: Stop | None
    spent: float  # by all runs of the job
    replaced: int
    unfit: dict[str, int]


async def run_job(
    channel: Channel, source: Source, output: Path, tally: Tally, stopping: Stopping, show: Show
) -> Ran:
    with open_job(output, source.shared) as job:
        job.begin()
        replaced = await _set_stale_results_aside(source, job)
        if problem := await channel.why_no_worker():
            tally.say(f"{problem}. Requests will wait for one.")
        runner = BatchRunner(channel, job, tally, source.this_run, source.settings)
        with _items(source, job, tally) as items:
            due = still_due(items, job.answered, tally)
            await until_first(runner.run(due, stopping), show(tally))
        job.end()
        return Ran(runner.stopped, runner.spent, replaced, job.unfit())


async def dry_run(source: Source, output: Path | None, tally: Tally) -> tuple[Counter[str], Quote]:
    with ExitStack() as stack:
        job, quote = None, Quote(source.settings)
        if output and output.exists() and (output.stat().st_size or record_path(output).exists()):
            job = stack.enter_context(open_job(output, source.shared, write=False))
        items = stack.enter_context(_items(source, job, tally))
        items = still_due(items, job.answered, tally) if job else items
        return await count_fates(source.settings, items, tally, quote), quote


@contextmanager
def _items(source: Source, job: Job | None, tally: Tally) -> Iterator[Iterator[Item | None]]:
    job_id = (job.state if job else new_state(source.shared)).id
    with names_on_disk() as seen, names_on_disk() as asked:
        reader = ItemReader(job_id, source.shared, source.this_run, source.settings, asked)
        yield reader.items(source.records(), seen, tally)


async def _set_stale_results_aside(source: Source, job: Job) -> int:
    """Move the results of changed or removed lines out of the output, and give their count."""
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
