"""Temporary files, for work that must not grow in memory."""

import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from resay.errors import InputError, ResayError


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
        """How often this has been asked of the name before."""
        if self.add(name):
            return 0
        self._database.execute("UPDATE names SET number = number + 1 WHERE name = ?", (name,))
        return self.number_of(name)

    def number_of(self, name: str) -> int:
        select = "SELECT number FROM names WHERE name = ?"
        return int(self._database.execute(select, (name,)).fetchone()[0])

    def in_steps(self, size: int = 500) -> Iterator[list[str]]:
        """In sorted order."""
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
