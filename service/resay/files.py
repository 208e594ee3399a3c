"""Read text and JSON files as people save them: any BOM, any line ending, UTF-16."""

import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from resay.errors import InputError

_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|["\[\]{},]', re.DOTALL)
_LINE = re.compile(r".*\n|.+")
_BLOCK = 1 << 16
_PEEK = 256
_PADDING = " \t\n\ufeff\x1a"  # with the BOM of a joined file, and the end mark of old Windows tools


class Record(NamedTuple):
    """One JSON value of a file, not yet parsed, and the line on which it starts."""

    line: int
    raw: bytes


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open a file, or standard input for `-`. Bytes that are not UTF-8 stay as they are."""
    source = sys.stdin.fileno() if path == "-" else path
    try:
        binary = open(source, "rb", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(binary.peek(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with io.TextIOWrapper(binary, encoding, errors) as text:
        try:
            yield text
        except UnicodeDecodeError:
            raise InputError(f"{path} begins as {encoding}, but is cut or damaged") from None


def read_records(path: str | Path, wrapper: str | None = None) -> Iterator[Record]:
    """Each value of a file of JSON lines, a JSON array, or JSON documents, in flat memory.

    `wrapper` names a member. A file that is `{"<wrapper>": [...]}` is then read as that array.
    """
    with open_text(path) as text:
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
