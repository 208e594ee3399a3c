"""Reads the rows of a CSV, TSV, Excel, Parquet or JSON lines file, in flat memory."""

import csv
import itertools
import sys
import warnings
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from resay.client.tables.answers import json_type, one_type
from resay.client.tables.extra import arrow, needed
from resay.client.tables.job import Row
from resay.client.tables.question import unknown_column
from resay.core import files, jsontext
from resay.core.errors import InputError
from resay.core.jsontext import Json

ROWS_AT_ONCE = 2048
_SEPARATORS = ",\t;|"
_FENCE = "```"  # around a table that was copied from Markdown
_MOST_ABOVE = 30  # the header is looked for in this many rows, since a title may come first

_Lines = Generator[tuple[int, list[str]]]  # each row's cells, with the line on which it starts

csv.field_size_limit(1 << 28)


class Table(ABC):
    """A file of rows, which can be read more than once. Its methods raise InputError."""

    names: list[str]
    types: dict[str, str]  # of the columns that are not text
    above = 0  # rows of a title, which are left out
    limit: int | None = None

    def rows(self) -> Iterator[Row]:
        return itertools.islice(self._all_rows(), self.limit)

    @abstractmethod
    def _all_rows(self) -> Iterator[Row]: ...


def open_table(path: str, wanted: Collection[str], limit: int | None = None) -> Table:
    """The header is the first row that has the `wanted` columns."""
    table = _of_its_kind(path, wanted)
    table.limit = limit
    return table


def _of_its_kind(path: str, wanted: Collection[str]) -> Table:
    with files.open_text(path) as text:
        kind = files.looks_like(text)
    is_csv = {".csv", ".tsv"} & {each.lower() for each in Path(path).suffixes}
    if kind == files.PARQUET:
        return ParquetTable(path)
    if kind == files.WORKBOOK:
        return _Sheets(path, wanted)
    if kind is None and not is_csv:
        return _JsonTable(path)
    if kind in (None, files.A_TABLE, files.PLAIN_TEXT):
        return _Separated(path, wanted)
    raise InputError(f"The input looks like {kind}. Give a CSV, TSV, Parquet, JSON or .xlsx file")


class _Grid(Table):
    """A table of text cells under a header.

    `ways` are the separators or the sheets to try. One must give a header with the wanted columns.
    """

    def __init__(self, path: str, wanted: Collection[str], ways: Sequence[str]) -> None:
        self._path, self.types = path, {}
        starts = {way: self._start(way) for way in ways}
        found = [
            (above, -len(cells), number, way)
            for number, (way, start) in enumerate(starts.items())
            for above, cells in enumerate(start)
            if set(wanted) <= {each.strip() for each in cells}
        ]
        if not found:
            likeliest = max(itertools.chain(*starts.values()), key=_filled, default=[])
            raise unknown_column(wanted, [each.strip() for each in likeliest])
        self._check_ways({way for *_, way in found})
        self.above, _, _, self._way = min(found)  # the highest header, and of those the widest
        *title, header = starts[self._way][: self.above + 1]
        self.names = [each.strip() for each in header]
        if any(_filled(each) >= max(_filled(header), 2) for each in title):
            raise unknown_column(wanted, [each.strip() for each in max(title, key=_filled)])
        self._is_fenced = any(each[0].startswith(_FENCE) for each in title)
        self._width, self._margins = len(header), {n for n, e in enumerate(self.names) if not e}
        for _, cells in self._below() if self._margins else ():  # a margin has no name and no cell
            self._margins -= {number for number, each in enumerate(cells) if each}
        self.names = self._inside(self.names)
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"The table has two columns named {twice[0][:80]!r}. Rename one")

    @abstractmethod
    def _lines(self, way: str) -> _Lines: ...

    @abstractmethod
    def _check_ways(self, fitting: set[str]) -> None:
        """Called once, with the ways that give a header, before any row below it is read."""

    def _start(self, way: str) -> list[list[str]]:
        with closing(self._lines(way)) as lines:
            filled = (cells for _, cells in lines if _filled(cells))
            return list(itertools.islice(filled, _MOST_ABOVE))

    def _below(self) -> _Lines:
        """The rows below the header, without empty rows or the empty cells at a row's end."""
        filled = (each for each in self._lines(self._way) if _filled(each[1]))
        for line, cells in itertools.islice(filled, self.above + 1, None):
            while not cells[-1]:
                cells.pop()
            if not (self._is_fenced and cells == [_FENCE]):
                yield line, cells

    def _inside(self, cells: list[str]) -> list[str]:
        return [each for number, each in enumerate(cells) if number not in self._margins]

    def _all_rows(self) -> Iterator[Row]:
        for line, cells in self._below():
            if len(cells) > self._width:
                raise InputError(
                    f"line {line} has {len(cells)} cells, and the header has {self._width}. "
                    "Is a name missing from the header, or are quotes missing around a cell?"
                )
            yield Row(
                line, dict(itertools.zip_longest(self.names, self._inside(cells), fillvalue=""))
            )


def _filled(cells: list[str]) -> int:
    return sum(bool(each.strip()) for each in cells)


class _Separated(_Grid):
    """CSV or TSV."""

    def __init__(self, path: str, wanted: Collection[str]) -> None:
        self._strict = False  # a separator that is only being tried may break the quoting
        super().__init__(path, wanted, "\t" * (".tsv" in path.lower()) + _SEPARATORS)

    def _check_ways(self, fitting: set[str]) -> None:
        self._strict = True

    def _lines(self, way: str) -> _Lines:
        with files.open_text(self._path) as text:
            lines = (each for each in text if each != "\x1a")  # the end mark of old Windows tools
            reader, line = csv.reader(lines, delimiter=way, strict=self._strict), 1
            try:
                for cells in reader:
                    "".join(cells).encode()
                    if line > 1 or not "".join(cells).startswith("sep="):  # a hint for Excel
                        yield line, cells
                    line = reader.line_num + 1
            except UnicodeEncodeError:
                raise InputError(f"line {line} is not UTF-8. Save the file as CSV UTF-8") from None
            except csv.Error:
                why = "a quote is not closed, or one inside a cell is not doubled"
                raise InputError(f"line {line}: {why}") from None


class _Sheets(_Grid):
    """An Excel workbook, of which one sheet must have the columns."""

    def __init__(self, path: str, wanted: Collection[str]) -> None:
        self._path = path
        with open(path, "rb") as file, closing(self._opened(file)) as book:
            sheets = [each.title for each in book.worksheets]
        super().__init__(path, wanted, sheets)

    def _opened(self, file: Any) -> Any:
        load = needed("openpyxl").load_workbook
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
                return load(file, read_only=True, data_only=True)
        except Exception:  # it has no error of its own
            raise InputError("The input is a zip archive, but no Excel workbook") from None

    def _check_ways(self, fitting: set[str]) -> None:
        if len(sheets := sorted(fitting)) > 1:
            raise InputError(f"The sheets {sheets[0]!r} and {sheets[1]!r} both fit. Keep only one")

    def _lines(self, way: str) -> _Lines:
        with open(self._path, "rb") as file, closing(self._opened(file)) as book:
            book[way].reset_dimensions()  # which some programs write wrongly
            for line, cells in enumerate(book[way].iter_rows(), 1):
                yield line, list(map(_as_shown, cells))


def _as_shown(cell: Any) -> str:
    if type(value := cell.value) is int and set(cell.number_format) == {"0"}:
        return f"{value:0{len(cell.number_format)}}"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else value.isoformat() if isinstance(value, date) else str(value)


class _JsonTable(Table):
    """JSON lines or a JSON array, of objects. A row need not have every column."""

    def __init__(self, path: str) -> None:
        self._path, kinds = path, defaultdict[str, set[str]](set)
        for _, cells in self._as_given():
            for name, value in cells.items():
                kinds[name].add(json_type(value))
        self.names, self.types = list(kinds), {name: one_type(of) for name, of in kinds.items()}

    def _as_given(self) -> Iterator[tuple[int, Json]]:
        for line, raw in files.read_records(self._path):
            try:
                cells = jsontext.decode(raw)
            except jsontext.UNREADABLE as error:
                raise InputError(f"line {line}: {jsontext.why_unreadable(error, raw)}") from None
            if type(cells) is not dict:
                raise InputError(f"line {line}: it is not a JSON object")
            yield line, cells

    def _all_rows(self) -> Iterator[Row]:
        return (Row(line, dict.fromkeys(self.names) | cells) for line, cells in self._as_given())


class ParquetTable(Table):
    """A Parquet file. Its `batches` have the columns in their own types."""

    def __init__(self, path: str) -> None:
        self._path, self.types = path, {}
        try:
            self.schema = needed("pyarrow.parquet").read_schema(path)
        except (arrow().ArrowException, OSError):
            raise InputError("The input begins as Parquet, but is cut or damaged") from None
        self.names = self.schema.names

    def batches(self) -> Iterator[Any]:
        opening, left = needed("pyarrow.parquet").ParquetFile, self.limit or sys.maxsize
        with opening(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(ROWS_AT_ONCE):
                yield batch[:left]
                if (left := left - len(batch)) <= 0:
                    return

    def _all_rows(self) -> Iterator[Row]:
        every = (cells for batch in self.batches() for cells in _plain(batch).to_pylist())
        return itertools.starmap(Row, enumerate(every, 1))


def _plain(batch: Any) -> Any:
    """Turn columns of nanoseconds into text, since Python has no type for them."""
    for number, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            batch = batch.set_column(number, field.name, batch[number].cast("string"))
    return batch
