"""Carries a namespace between the store and an export file, a bounded step at a time."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from resay.backends.store import archive, purging
from resay.backends.store.archive import Answer, End, Header, Item, Parts, ToolResult, Unfit, Vector
from resay.backends.store.base import Address, Store
from resay.backends.store.entries import as_entry, pack
from resay.backends.store.records import Digest
from resay.core import jsontext
from resay.core.errors import CacheDown, InputError, ResayError
from resay.core.files import names_on_disk, read_records
from resay.core.settings import Settings, shown_url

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


async def export(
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
            yield ToolResult(address.key, address.detail, value)
        elif address.kind == "vector" and as_entry(value):
            yield Vector(address.key, value)
        elif entry := as_entry(value):
            yield (Unfit if address.kind == "unfit" else Answer).of(
                address.key, address.detail, entry
            )
            if digest := digests.get(address.key):
                yield Parts(digest.key, digest.stored_at, digest.parts)
        else:
            say(f"The entry {address.key} is corrupt or in an unknown format, and is left out.")


async def _values_in_order(store: Store, namespace: str) -> AsyncIterator[tuple[Address, bytes]]:
    """Sorted, so that the same cache gives the same file."""
    with names_on_disk() as found:
        async for batch in purging.find(store, purging.Selection(namespace)):
            for address in batch.values():
                if address.kind in ("answer", "unfit", "vector", "tool"):
                    found.add(jsontext.encode(address).decode())
        for step in found.in_steps():
            addresses = [Address(*jsontext.decode(each)) for each in step]
            async for pair in purging.read_values(store, addresses):
                yield pair


async def load(store: Store, namespace: str, items: Iterable[Item], life_s: float) -> None:
    for values, digests in _steps(namespace, items):
        await store.answers.put_many(values, life_s)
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


def _as_stored(namespace: str, item: Answer | Vector | ToolResult) -> tuple[Address, bytes]:
    if isinstance(item, Vector):
        return Address("vector", namespace, item.key), item.value
    if isinstance(item, Answer):
        kind = "unfit" if isinstance(item, Unfit) else "answer"
        return Address(kind, namespace, item.key, item.end_user), pack(item.entry())
    return Address("tool", namespace, item.tool, item.fingerprint), item.value
