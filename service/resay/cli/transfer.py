"""`resay export` and `resay import`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from resay.admin import transfer
from resay.backends.store.archive import Answer, ToolResult, Unfit, Vector
from resay.cli.options import checked_name
from resay.cli.shell import complain, print_json, run_on_store, settings_here
from resay.core.files import replacing, rereadable, write_errors
from resay.core.settings.schema import MAX_TTL_S
from resay.core.text import counted, printable


@click.command()
@click.option("--namespace", "-n", default="default", show_default=True, callback=checked_name)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.  [default: standard output]",
)
@click.option("--json", "as_json", is_flag=True, help="Report as JSON. Needs --output.")
def export(namespace: str, output: Path | None, as_json: bool) -> None:
    """Write a namespace's answers and cached tool results to a file.

    The file is JSON lines, for `resay import`. It holds answers in full, but no request and no
    credential. An earlier export is replaced; any other file is left alone.

    \b
    Example:
      resay export --namespace ci -o tests/answers.jsonl
    """
    output = None if str(output) == "-" else output
    if output is None and (as_json or sys.stdout.isatty()):
        raise click.UsageError("Give --output FILE.")
    settings = settings_here()
    header = transfer.header_for(namespace, settings)
    with _destination(output) as file:
        counts = run_on_store(
            settings, lambda store: transfer.export(store, header, file, complain)
        )
    _report("Exported", namespace, counts, as_json, err=output is None)


@click.command("import")
@click.argument("file")
@click.option(
    "--ttl",
    type=click.IntRange(1, MAX_TTL_S),
    metavar="SECONDS",
    help="How long the answers live from now.  [default: the setting ttl_s]",
)
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
def import_(file: str, ttl: int | None, as_json: bool) -> None:
    """Load a file from `resay export` into the namespace that it came from.

    The whole file is checked before anything is written. Its answers replace those with the same
    keys. FILE may be - for standard input.

    \b
    Example:
      resay import tests/answers.jsonl
    """
    settings = settings_here()
    with rereadable(file) as path:
        header, items = transfer.read_export(path)
        counts = Counter(map(type, items))
        again, life_s = transfer.read_export(path)[1], ttl or settings.ttl_s
        run_on_store(settings, lambda store: transfer.load(store, header.namespace, again, life_s))
    _report("Imported", header.namespace, counts, as_json)
    here = transfer.header_for(header.namespace, settings).providers
    for name, place in header.providers.items():
        if here.get(name) != place:
            complain(
                f"Note: the provider {name} was {place} at export, and is "
                f"{here.get(name, 'not set')} here. Its answers hit only under the same settings."
            )


def _report(
    verb: str, namespace: str, counts: Counter[type], as_json: bool, *, err: bool = False
) -> None:
    answers, tools = counts[Answer] + counts[Unfit] + counts[Vector], counts[ToolResult]
    if as_json:
        print_json({"namespace": namespace, "answers": answers, "tool_results": tools})
        return
    what = f"{counted(answers, 'answer')} and {counted(tools, 'cached tool result')}"
    click.echo(f"{verb} {what} of the namespace {printable(namespace)}.", err=err)


@contextmanager
def _destination(path: Path | None) -> Iterator[IO[bytes]]:
    with write_errors(path or "the output"):
        if path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        transfer.require_replaceable(path)
        with replacing(path) as file:
            yield file
