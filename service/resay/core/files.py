"""Reads users' files, and makes temporary ones for work that must not grow in memory."""

import gzip
import io
import itertools
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

from resay.core.errors import InputError, ResayError

_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|["\[\]{},]', re.DOTALL)
_LINE = re.compile(r".*\n|.+")
_BLOCK = 1 << 16
_PEEK = 256
_PADDING = " \t\n\ufeff\x1a"  # with the BOM of a joined file, and the end mark of old Windows tools
_STARTS_JSON = re.compile(r'\[?\s*(\{\s*("|\'|\}|$)|$)')

A_TABLE, PARQUET, WORKBOOK = "a CSV table", "a Parquet table", "an Excel workbook or a zip archive"
PLAIN_TEXT = "plain text"
_KINDS = {
    b"PAR1": PARQUET,
    b"PK\x03\x04": WORKBOOK,
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"%PDF": "a PDF",
    b"SQLite format": "a SQLite database",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}


class Record(NamedTuple):
    """One JSON value of a file, not yet parsed, and the line on which it starts."""

    line: int
    raw: bytes


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open a file, zipped or not, or standard input for `-`. Bytes that are not UTF-8 stay."""
    source = sys.stdin.fileno() if path == "-" else path
    try:
        binary = open(source, "rb", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    with binary:
        try:
            raw = gzip.GzipFile(fileobj=binary) if binary.peek(2)[:2] == b"\x1f\x8b" else binary
            encoding = json.detect_encoding(raw.peek(4))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            with io.TextIOWrapper(raw, encoding, errors) as text:
                yield text
        except UnicodeDecodeError:
            raise InputError(f"{path} begins as {encoding}, but is cut or damaged") from None
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise InputError(f"{path} begins as gzip, but is cut or damaged") from None


def looks_like(text: TextIO) -> str | None:
    """What a file that has just been opened seems to be, if that is not JSON."""
    start: bytes = cast(io.BufferedReader, text.buffer).peek(_BLOCK)[:_BLOCK]
    if kind := next((name for mark, name in _KINDS.items() if start.startswith(mark)), None):
        return kind
    lines = [
        e for line in start.decode(text.encoding, "ignore").splitlines() if (e := line.strip())
    ]
    if any("\0" in each for each in lines[:1]):
        return "a binary file"
    if len(lines) < 2 or any(_STARTS_JSON.match(each.lstrip(_PADDING)) for each in lines[:20]):
        return None
    if lines[0].startswith("<"):
        return "HTML or XML"
    return A_TABLE if all(re.search("[,;\t]", each) for each in lines[-3:-1]) else PLAIN_TEXT


def read_records(path: str | Path, wrapper: str | None = None) -> Iterator[Record]:
    """Each value of a file of JSON lines, a JSON array, or JSON documents, in flat memory.

    `wrapper` names a field. A file that is `{"<wrapper>": [...]}` is then read as that array.
    """
    with open_text(path) as text:
        if kind := looks_like(text):
            advice = ". For a table, use `resay map`" * (kind in (A_TABLE, PARQUET, WORKBOOK))
            raise InputError(f"The input looks like {kind}, and not like JSON{advice}")
        line, first = 1, ""
        while (first := text.read(1)) and first in _PADDING:
            line += first == "\n"
        blocks = iter(lambda: text.read(_BLOCK), "")
        if first == "[":
            yield from _split(blocks, line, in_array=True)
            return
        start = first + text.read(_PEEK)
        if wrapper and (opening := re.match(rf'\{{\s*"{wrapper}"\s*:\s*\[', start)):
            rest = itertools.chain([start[opening.end() :]], blocks)
            records = _split(rest, line + opening[0].count("\n"), in_array=True)
            yield from (record for record in records if record.raw != b"}")
            return
        head = [*_LINE.findall(start + text.readline()), *itertools.islice(text, 2)]
        if _opens_document(head):
            yield from _split(itertools.chain(head, blocks), line, in_array=False)
            return
        yield from _by_line(itertools.chain(head, text), line)


def _by_line(lines: Iterable[str], first: int) -> Iterator[Record]:
    """A value on each line, except that an indented document among them stays whole."""
    document: list[str] = []
    start = first
    for number, each in enumerate(lines, first):
        if document and each[0] in " \t}":
            document.append(each)
            if each[0] != "}":
                continue
            each = ""
        if document:
            yield from _record("".join(document), start)
        document, start = [each] if each == "{\n" else [], number
        if not document:
            yield from _record(each, number)
    yield from _record("".join(document), start)


def _opens_document(head: list[str]) -> bool:
    """Whether a first line begins an object that goes on, and is not just a broken line."""
    first, second, *_ = [*filter(str.strip, head), "", ""]
    depth = 0
    for token in _TOKEN.finditer(first):
        if token[0] == '"':  # a string that does not end
            return False
        depth += (token[0] == "{") - (token[0] == "}")
    goes_on = second[:1] != "{" and second.lstrip().startswith(tuple('"{}[],'))
    return depth > 0 and goes_on


def _record(text: str, line: int) -> Iterator[Record]:
    if value := text.strip(_PADDING):
        blank_lines = text[: len(text) - len(text.lstrip(_PADDING))].count("\n")
        yield Record(line + blank_lines, value.encode("utf-8", "surrogateescape"))


def _at_least(size: int, blocks: Iterator[str]) -> str:
    taken = []
    while size > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        size -= len(block)
    return "".join(taken)


def _split(blocks: Iterable[str], line: int, *, in_array: bool) -> Iterator[Record]:
    """Cut text after each outermost object, or at the commas of the array that it is inside."""
    held, depth, scanned, blocks = "", 0, 0, iter(blocks)
    # What is held is copied and searched again, so each step at least doubles it.
    while more := _at_least(len(held) + 1, blocks):
        held, start = held + more, 0
        for token in _TOKEN.finditer(held, scanned):
            mark = token[0]
            if mark == '"':  # a string that ends in a later block
                break
            scanned = token.end()
            if depth == 0 and mark in ",]":
                in_array = in_array and mark == ","
                end = token.start()
            else:
                depth += (mark in "[{") - (mark in "]}")
                if depth or mark != "}" or in_array:
                    continue
                end = scanned
            yield from _record(held[start:end], line)
            line += held.count("\n", start, scanned)
            start = scanned
        held, scanned = held[start:], scanned - start
    if in_array:
        line += held[: len(held) - len(held.lstrip(_PADDING))].count("\n")
        raise InputError(
            f"line {line}: the file's JSON array is not closed. Is the file cut, or a quote or "
            "bracket missing from here on?"
        )
    yield from _record(held, line)


class NameSet:
    """A set of names, each with the number that it was first added with."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE names (name TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID")

    def add(self, name: str, number: int = 0) -> bool:
        """False if it is there already."""
        insert = "INSERT OR IGNORE INTO names VALUES (?, ?)"
        return self._database.execute(insert, (name, number)).rowcount == 1

    def __contains__(self, name: str) -> bool:
        select = "SELECT 1 FROM names WHERE name = ?"
        return self._database.execute(select, (name,)).fetchone() is not None

    def count(self, name: str) -> int:
        """Count one more use of a name, and give the number of its earlier uses."""
        if self.add(name):
            return 0
        self._database.execute("UPDATE names SET number = number + 1 WHERE name = ?", (name,))
        return self.number_of(name)

    def number_of(self, name: str) -> int:
        select = "SELECT number FROM names WHERE name = ?"
        return int(self._database.execute(select, (name,)).fetchone()[0])

    def in_steps(self, size: int = 500) -> Iterator[list[str]]:
        """Give the names in sorted order, `size` at a time."""
        rows = self._database.execute("SELECT name FROM names ORDER BY name")
        while step := rows.fetchmany(size):
            yield [name for (name,) in step]


@contextmanager
def names_on_disk() -> Iterator[NameSet]:
    database = sqlite3.connect("")  # a temporary file, which even a kill does not leave behind
    try:
        yield NameSet(database)
    except sqlite3.OperationalError as error:
        raise ResayError(
            f"Cannot write to disk ({error}). Check the space, also in TMPDIR"
        ) from None
    finally:
        database.close()


@contextmanager
def rereadable(path: str) -> Iterator[str]:
    """A path that can be read twice: the file itself, or a copy of what a pipe gives."""
    if path != "-" and (os.path.isfile(path) or not os.path.exists(path)):
        yield path
        return
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="resay-input-"))
            source = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            shutil.copyfileobj(source, copy)
            copy.flush()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}") from None
        yield copy.name


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only once it is whole. Raises InputError."""
    target = path.resolve()
    with (
        write_errors(path),
        tempfile.TemporaryDirectory(prefix=".resay-draft-", dir=target.parent) as folder,
    ):
        with open(draft := Path(folder, "draft"), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if private:
            draft.chmod(0o600)
        draft.replace(target)


@contextmanager
def write_errors(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {what}: {error.strerror}") from None
