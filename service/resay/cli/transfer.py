"""`resay export` and `resay import`."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from resay.backends import open_cache
from resay.cli.options import checked_name
from resay.cli.shell import complain, print_json, printable, run
from resay.errors import InputError, ResayError
from resay.files import read_records
from resay.messages import MAX_TTL_S
from resay.scratch import NameSet, names_on_disk, rereadable
from resay.settings import Settings, load_settings, shown_url
from resay.store import archive
from resay.store.archive import Answer, End, Header, Item, Parts, ToolResult
from resay.store.redis import recent, sweep
from resay.store.redis.connection import RedisConnection
from resay.store.redis.loader import Loader
from resay.words import counted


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
    settings = load_settings()
    with _destination(output) as file, names_on_disk() as names:
        counts = run(_export(settings, namespace, names, file))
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
    settings = load_settings()
    with rereadable(file) as path:
        header, items = _read(path)
        counts = Counter(map(type, items))
        run(_import(settings, header.namespace, _read(path)[1], ttl or settings.ttl_s))
    _report("Imported", header.namespace, counts, as_json)
    here = _providers(settings)
    for name, place in header.providers.items():
        if here.get(name) != place:
            complain(
                f"Note: the provider {name} was {place} at export, and is "
                f"{here.get(name, 'not set')} here. Its answers hit only under the same settings."
            )


def _providers(settings: Settings) -> dict[str, str]:
    return {
        name: shown_url(each.base_url) + (f" (account {each.account})" if each.account else "")
        for name, each in settings.providers.items()
    }


def _report(
    verb: str, namespace: str, counts: Counter[type], as_json: bool, *, err: bool = False
) -> None:
    answers, tools = counts[Answer], counts[ToolResult]
    if as_json:
        print_json({"namespace": namespace, "answers": answers, "tool_results": tools})
        return
    what = f"{counted(answers, 'answer')} and {counted(tools, 'cached tool result')}"
    click.echo(f"{verb} {what} of the namespace {printable(namespace)}.", err=err)


def _read(path: str | Path) -> tuple[Header, Iterator[Item]]:
    records = read_records(path)
    return archive.read_header(next(records, None)), archive.read_items(records)


@contextmanager
def _destination(path: Path | None) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only once it is whole."""
    try:
        if path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        _require_replaceable(path)
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".resay-export-", dir=target.parent) as folder:
            with open(draft := Path(folder, "draft"), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path or 'the output'}: {error.strerror}") from None


def _require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Leave out --output to write to a pipe")
    try:
        if path.stat().st_size:
            _read(path)
    except InputError:
        raise InputError(f"{path} exists and is not an export. Choose another --output") from None


async def _export(
    settings: Settings, namespace: str, names: NameSet, file: IO[bytes]
) -> Counter[type]:
    counts: Counter[type] = Counter()
    async with open_cache(settings) as link:
        async for item in _items(link, namespace, names):
            if not counts:
                header = Header(archive.FORMAT, archive.VERSION, namespace, _providers(settings))
                file.write(archive.line(header))
            file.write(archive.line(item))
            counts[type(item)] += 1
    if not counts:
        raise ResayError(f"The namespace {namespace} holds nothing. `resay stats` lists others")
    file.write(archive.line(End(counts.total())))
    return counts


async def _items(link: RedisConnection, namespace: str, names: NameSet) -> AsyncIterator[Item]:
    """In the order of their keys, so that the same cache gives the same file."""
    async for name in sweep.find(link, sweep.Selection(namespace)):
        if link.names.parse(name).kind in ("answer", "tool"):
            names.add(name)
    digests = {each.key: each for each in reversed(await recent.recall(link, namespace))}
    for step in names.in_steps():
        async for name, value in sweep.read_values(link, step):
            if (parsed := link.names.parse(name)).kind == "tool":
                yield ToolResult(*parsed.tool, value)
            elif entry := sweep.as_entry(value):
                yield Answer.of(parsed.key, entry)
                if digest := digests.get(parsed.key):
                    yield Parts(digest.key, digest.stored_at, digest.parts)
            else:
                complain(
                    f"The entry {parsed.key} is corrupt or in an unknown format, and is left out."
                )


async def _import(settings: Settings, namespace: str, items: Iterable[Item], ttl_s: float) -> None:
    async with open_cache(settings) as link:
        loader = Loader(link, namespace, ttl_s)
        for item in items:
            await loader.add(item)
        await loader.flush()
