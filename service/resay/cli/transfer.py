"""`resay export` and `resay import`: a namespace as a file."""

import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import click

from resay.backends.store import archive, bucket, purging
from resay.backends.store.archive import (
    ArchivedAnswer,
    ArchivedToolResult,
    End,
    Header,
    Item,
    Parts,
    Unfit,
    Vector,
)
from resay.backends.store.base import Address, Store
from resay.backends.store.entries import as_entry, pack
from resay.backends.store.records import Digest
from resay.cli.shell import checked_name, complain, print_json, run_on_store, settings_here
from resay.core import jsontext
from resay.core.errors import CacheDown, InputError, ResayError
from resay.core.files import names_on_disk, read_records, replacing, rereadable, write_errors
from resay.core.settings import Settings, shown_url
from resay.core.settings.schema import MAX_TTL_S
from resay.core.text import counted, printable

_STEP_ITEMS = 200
_STEP_BYTES = 4 << 20


def header_for(namespace: str, settings: Settings) -> Header:
    providers = {
        name: shown_url(each.base_url) + (f" (account {each.account})" if each.account else "")
        for name, each in settings.providers.items()
    }
    return Header(archive.FORMAT, archive.VERSION, namespace, providers)


def read_export(path: str | Path) -> tuple[Header, Iterator[Item]]:
    records = read_records(path)
    return archive.read_header(next(records, None)), archive.read_items(records)


def require_replaceable(path: Path) -> None:
    """An export may replace an earlier one or an empty file, and nothing else."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Leave out --output to write to a pipe")
    try:
        if path.stat().st_size:
            read_export(path)
    except InputError:
        raise InputError(f"{path} exists and is not an export. Choose another --output") from None


async def write_export(
    store: Store, header: Header, file: IO[bytes], say: Callable[[str], None]
) -> Counter[type]:
    """Write the file, and count its items by kind. `say` is told of each entry that is left out."""
    counts: Counter[type] = Counter()
    async for item in _items(store, header.namespace, say):
        if not counts:
            file.write(archive.line(header))
        file.write(archive.line(item))
        counts[type(item)] += 1
    if not counts:
        empty = f"The namespace {header.namespace} holds nothing"
        raise ResayError(f"{empty}. `resay stats` lists others")
    file.write(archive.line(End(counts.total())))
    return counts


async def _items(store: Store, namespace: str, say: Callable[[str], None]) -> AsyncIterator[Item]:
    digests = {each.key: each for each in reversed(await store.digests.recall(namespace))}
    async for address, value in _values_in_order(store, namespace):
        if address.kind == "tool":
            yield ArchivedToolResult(address.key, address.detail, value)
        elif address.kind == "vector" and as_entry(value):
            yield Vector(address.key, value)
        elif entry := as_entry(value):
            kind = Unfit if address.kind == "unfit" else ArchivedAnswer
            yield kind.of(address.key, address.detail, entry)
            if digest := digests.get(address.key):
                yield Parts(digest.key, digest.stored_at, digest.parts)
        else:
            say(f"The entry {address.key} is corrupt or in an unknown format, and is left out.")


async def _values_in_order(store: Store, namespace: str) -> AsyncIterator[tuple[Address, bytes]]:
    """A namespace's stored values, sorted so that the same cache gives the same file."""
    with names_on_disk() as found:
        async for batch in purging.find(store, purging.Selection(namespace)):
            for address in batch.values():
                if address.kind in ("answer", "unfit", "vector", "tool"):
                    found.add(jsontext.encode(address).decode())
        if store.bucket:
            async for sizes in store.bucket.scan(namespace):
                for address in sizes:
                    found.add(jsontext.encode(address).decode())
        for step in found.in_steps():
            addresses = [Address(*jsontext.decode(each)) for each in step]
            async for pair in purging.read_values(partial(_from_either, store), addresses):
                yield pair


async def _from_either(store: Store, addresses: Sequence[Address]) -> list[bytes | None]:
    found = dict(zip(addresses, await store.values.get_many(addresses), strict=True))
    if store.bucket:
        wanted = [at for at, value in found.items() if not value and at.kind in bucket.KINDS]
        for at, far in zip(wanted, await store.bucket.get_many(wanted), strict=True):
            found[at] = far.value if far.expires_at > time.time() else None
    return list(found.values())


async def load(store: Store, namespace: str, items: Iterable[Item], life_s: float) -> None:
    for values, digests in _steps(namespace, items):
        if store.bucket:
            answers = {at: value for at, value in values.items() if at.kind in bucket.KINDS}
            await store.bucket.put_many(answers, time.time() + life_s)
        await store.values.put_many(values, life_s)
        if digests and not await store.digests.remember(namespace, digests, life_s):
            raise CacheDown(f"The store at {store.address} did not take all of the file")


def _steps(
    namespace: str, items: Iterable[Item]
) -> Iterator[tuple[dict[Address, bytes], list[Digest]]]:
    values: dict[Address, bytes] = {}
    digests: list[Digest] = []
    size = 0
    for item in items:
        if isinstance(item, Parts):
            digests.append(Digest(item.key, item.stored_at, item.parts))
        else:
            address, value = _as_stored(namespace, item)
            values[address], size = value, size + len(value)
        if len(values) + len(digests) >= _STEP_ITEMS or size >= _STEP_BYTES:
            yield values, digests
            values, digests, size = {}, [], 0
    yield values, digests


def _as_stored(
    namespace: str, item: ArchivedAnswer | Vector | ArchivedToolResult
) -> tuple[Address, bytes]:
    if isinstance(item, Vector):
        return Address("vector", namespace, item.key), item.value
    if isinstance(item, ArchivedAnswer):
        kind = "unfit" if isinstance(item, Unfit) else "answer"
        return Address(kind, namespace, item.key, item.end_user), pack(item.entry())
    return Address("tool", namespace, item.tool, item.fingerprint), item.value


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
    header = header_for(namespace, settings)
    with _destination(output) as file:
        counts = run_on_store(settings, lambda store: write_export(store, header, file, complain))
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
        header, items = read_export(path)
        counts = Counter(map(type, items))
        again = read_export(path)[1]
        life_s = min(ttl or settings.ttl_s, settings.namespace(header.namespace).max_ttl_s)
        run_on_store(settings, lambda store: load(store, header.namespace, again, life_s))
    _report("Imported", header.namespace, counts, as_json)
    here = header_for(header.namespace, settings).providers
    for name, place in header.providers.items():
        if here.get(name) != place:
            complain(
                f"Note: the provider {name} was {place} at export, and is "
                f"{here.get(name, 'not set')} here. Its answers hit only under the same settings."
            )


def _report(
    verb: str, namespace: str, counts: Counter[type], as_json: bool, *, err: bool = False
) -> None:
    answers = counts[ArchivedAnswer] + counts[Unfit] + counts[Vector]
    tools = counts[ArchivedToolResult]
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
        require_replaceable(path)
        with replacing(path) as file:
            yield file
