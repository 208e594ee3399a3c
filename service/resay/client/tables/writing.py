"""Writes a table's rows with the cells that a job has added, as CSV, TSV, Parquet or JSON lines."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from resay.client.tables.answers import Column
from resay.client.tables.extra import arrow, needed
from resay.client.tables.job import TableJob
from resay.client.tables.reading import ROWS_AT_ONCE, ParquetTable, Table, open_table
from resay.core import jsontext
from resay.core.errors import InputError
from resay.core.files import replacing

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_ARROW_TYPES = {"integer": "int64", "number": "float64", "boolean": "bool", "json": "string"}
_GROUP_BYTES = 32 << 20


def check_output(path: Path, source: str) -> None:
    """Raise InputError or ConfigError unless the path is free, or holds an earlier output."""
    if (suffix := path.suffix.lower()) not in _WRITERS:
        raise InputError(f"The name of the output must end in one of {', '.join(_WRITERS)}")
    if suffix == ".parquet":
        arrow()
    if path.exists() and path.stat().st_size:
        try:
            is_ours = open_table(str(path), ["cost_usd"]).names[-2:] == ["cache", "cost_usd"]
        except InputError:
            is_ours = False
        if not is_ours or path.samefile(source):
            raise InputError(f"{path} exists, and is not an earlier output. Choose another name")


def write_table(path: Path, table: Table, job: TableJob) -> None:
    with replacing(path) as file:
        _WRITERS[path.suffix.lower()](file, table, job)


def _joined(table: Table, job: TableJob) -> Iterator[tuple[list[Any], list[Any]]]:
    own = (list(row.cells.values()) for row in table.rows() for _ in range(job.samples))
    try:
        yield from zip(own, job.cells(), strict=True)
    except ValueError:
        raise InputError("The input changed while the job ran. Run it again") from None


def _write_json(file: IO[bytes], table: Table, job: TableJob) -> None:
    names = [*table.names, *(each.name for each in job.added)]
    for own, added in _joined(table, job):
        file.write(jsontext.encode(dict(zip(names, own + added, strict=True))) + b"\n")


def _write_separated(separator: str, file: IO[bytes], table: Table, job: TableJob) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter=separator)
    writer.writerow([*table.names, *(each.name for each in job.added)])
    for own, added in _joined(table, job):
        writer.writerow([*map(_as_text, own), *map(_as_text, map(_no_formula, added))])
    text.detach()


def _as_text(value: Any) -> str:
    if value is None or type(value) is str:
        return value or ""
    written = jsontext.encode(value).decode()
    return str(jsontext.decode(written)) if written[0] == '"' else written  # such as a date


def _no_formula(value: Any) -> Any:
    is_risky = type(value) is str and value.lstrip(" ").startswith(_STARTS_A_FORMULA)
    return f"'{value}" if is_risky else value


def _write_parquet(file: IO[bytes], table: Table, job: TableJob) -> None:
    if isinstance(table, ParquetTable):
        schema, batches = table.schema, table.batches()
    else:
        columns = [Column(name, table.types.get(name, "string")) for name in table.names]
        rows = (list(row.cells.values()) for row in table.rows())
        steps = iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])
        schema, batches = as_arrow(columns, []).schema, (as_arrow(columns, e) for e in steps)
    schema = arrow().schema([*schema, *as_arrow(job.added, []).schema])
    cells, group = job.cells(), []
    with needed("pyarrow.parquet").ParquetWriter(file, schema) as writer:
        for batch in batches:
            batch = batch.take([n for n in range(len(batch)) for _ in range(job.samples)])
            added = as_arrow(job.added, list(itertools.islice(cells, len(batch))))
            group.append(arrow().record_batch(batch.columns + added.columns, schema=schema))
            if sum(each.nbytes for each in group) > _GROUP_BYTES:
                writer.write_table(arrow().Table.from_batches(group))
                group.clear()
        writer.write_table(arrow().Table.from_batches(group, schema))


def as_arrow(columns: Sequence[Column], rows: Sequence[Sequence[Any]]) -> Any:
    """A record batch. What has no one type is JSON text."""
    pyarrow, arrays = arrow(), {}
    for number, column in enumerate(columns):
        kind = pyarrow.type_for_alias(_ARROW_TYPES.get(column.type, column.type))
        values = [row[number] for row in rows]
        if column.type == "json":
            values = [None if each is None else jsontext.encode(each) for each in values]
        arrays[column.name] = pyarrow.array(values, pyarrow.list_(kind) if column.is_list else kind)
    return pyarrow.record_batch(arrays)


_WRITERS: dict[str, Callable[[IO[bytes], Table, TableJob], None]] = {
    ".csv": partial(_write_separated, ","),
    ".tsv": partial(_write_separated, "\t"),
    ".parquet": _write_parquet,
    ".jsonl": _write_json,
}
