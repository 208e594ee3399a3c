"""`resay map`: a table in, a table out."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from resay.cli import jobs
from resay.cli.shell import checked_name, print_json, run, say
from resay.client.batch.run import dry_run
from resay.client.batch.tally import Tally
from resay.client.tables.answers import object_schema
from resay.client.tables.job import TableJob
from resay.client.tables.question import Question
from resay.client.tables.reading import Table, open_table
from resay.client.tables.writing import check_output, write_table
from resay.core import jsontext
from resay.core.errors import InputError
from resay.core.files import open_text, rereadable, write_errors
from resay.core.jsontext import Json
from resay.core.settings import LOCAL_CACHE, load_settings, names_a_place
from resay.core.text import counted
from resay.protocol.apis import APIS


def _text_in(path: str) -> str:
    with open_text(path) as file:
        text = file.read()
    if text.encode(errors="replace").decode() != text:
        raise InputError(f"{path} is not UTF-8. Save it as that")
    return text


def _template(_ctx: click.Context, _option: click.Parameter, given: str | None) -> str | None:
    return _text_in(given[1:]) if given and given.startswith("@") else given


def _schema(_ctx: click.Context, _option: click.Parameter, path: str | None) -> Json | None:
    if path is None:
        return None
    raw = _text_in(path := path.removeprefix("@")).encode()
    try:
        return object_schema(jsontext.decode(raw))
    except jsontext.UNREADABLE as error:
        raise InputError(f"{path}: {jsontext.why_unreadable(error, raw)}") from None


def _fields(_ctx: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> Json:
    fields: Json = {}
    for name, is_pair, text in (each.partition("=") for each in given):
        if not (name and is_pair):
            raise click.BadParameter("use NAME=VALUE, as in temperature=0")
        fields[name] = text
        with suppress(*jsontext.UNREADABLE):
            fields[name] = jsontext.decode(text)
    return fields


@click.command("map")
@click.argument("file", metavar="IN")
@click.option(
    "--output",
    "-o",
    metavar="OUT",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv, .tsv, .parquet or .jsonl file.",
)
@click.option("--model", "-m", required=True, callback=checked_name)
@click.option("--prompt", "-p", callback=_template, help="A Jinja template, or @FILE.")
@click.option("--system", callback=_template, help="The system prompt, as a template or @FILE.")
@click.option("--schema", metavar="FILE", callback=_schema, help="A JSON Schema for the answer.")
@click.option("--embed", metavar="COLUMN", help="Get this column's vectors, in place of answers.")
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_fields,
    help="Add this field to each request.",
)
@click.option("--api", type=click.Choice(list(APIS)), metavar="API", help="[default: the model's]")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Take only the first N rows.")
@jobs.job_options
def map_(file: str, output: Path | None, model: str, limit: int | None, **given: Any) -> None:
    """Answer a prompt for each row of a table.

    IN is CSV, TSV, Parquet, JSON lines or Excel's .xlsx. OUT gets every row, in order, with the
    answer in new columns. After Ctrl-C, a kill or failures, run the same command again. It needs no
    server: unless the settings name one, answers are kept in .resay/cache.db.

    The exit code is 1 if a row has an error.

    \b
    Examples:
      resay map tickets.csv -m gpt-5-mini -p 'Sum up: {{ text }}' --dry-run
      resay map tickets.csv -m gpt-5-mini -p @ask.txt --schema label.json -o out.csv --within 12h
    """
    if not (output or given["dry_run"]):
        raise click.UsageError("Give the file for the results: -o OUT.")
    asked = {name: given[name] for name in ("prompt", "system", "schema", "embed", "fields", "api")}
    question, progress = Question(model, **asked), jobs.Progress()
    settings = load_settings(cache_file=None if names_a_place() else LOCAL_CACHE)
    with rereadable(file) as path:
        table = open_table(path, question.columns, limit)
        if output:
            check_output(output, path)
        shared, this_run = jobs.options_in(given)
        job = TableJob(table.names, table.rows, question, shared, this_run, settings)
        with closing(job):
            if not job.rows:
                raise InputError(f"{file} has no rows")
            if table.above:
                progress.say(f"Left out {counted(table.above, 'row')} above the header.")
            if output and not given["dry_run"]:
                facts = _run(table, job, output, progress)
                words = _run_words(facts, output)
            else:
                facts = _dry_run(job, output, progress) | {"api": question.api.name}
                words = _dry_words(facts, given["within_s"])
    print_json(facts) if given["as_json"] else say(words)
    sys.exit(jobs.exit_code(facts))


def _folder_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.resay-job")


def _dry_run(job: TableJob, output: Path | None, progress: jobs.Progress) -> Json:
    tally = Tally(job.to_ask, job.samples, progress.say)
    log = output and job.output_in(_folder_of(output))
    fates, quote = run(dry_run(job.source(), log, tally))
    return jobs.dry_facts(tally, fates, quote) | {"first": job.first_body}


def _dry_words(facts: Json, within_s: float | None) -> Iterator[str]:
    yield f"The first request, for {facts['api']}:"
    yield from msgspec.json.format(jsontext.encode(facts["first"])).decode().split("\n")
    yield from jobs.dry_words(facts, within_s)


def _run(table: Table, job: TableJob, output: Path, progress: jobs.Progress) -> Json:
    async def work() -> None:
        async with jobs.connected(job.source(), progress) as (channel, stopping):
            await job.run(channel, folder, stopping, progress.show)

    with write_errors(output):
        (folder := _folder_of(output)).mkdir(exist_ok=True)
    run(work())
    if job.stopped != "interrupted":
        write_table(output, table, job)
    if not (job.stopped or job.counts.errors):
        shutil.rmtree(folder)
    rows = job.rows * job.samples
    facts = {"rows": rows, "answered": job.answered, "failed": rows - job.answered}
    facts |= {"requests": job.counts.requests, "asked_again": job.asked_again}
    return facts | jobs.cost_facts(job.counts) | {"stopped": job.stopped}


def _run_words(facts: Json, output: Path) -> Iterator[str]:
    if facts["stopped"] != "interrupted":
        yield f"{facts['answered']:,} of {counted(facts['rows'], 'row')} answered in {output}."
        if facts["failed"]:
            yield f"The column `error` says why for the other {facts['failed']:,}."
    yield from jobs.cost_words(facts, facts["requests"])
    if facts["stopped"]:
        yield jobs.STOPS[facts["stopped"]]
