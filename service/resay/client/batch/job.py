"""A job's output file, and the record beside it that lets the job resume.

Format 1: a SQLite file. Results are committed to it before they are appended to the output, so
after a kill it can tell, byte for byte, whether the output is its own, and complete it.

Failures wait in the record, and go to the end of the output when a run ends. The next run takes
them off again and repeats their requests, so no request ever has two lines.

The table `waiting` has the requests that can wait and have been sent, without their messages.

When results are taken out, the table `kept` holds the others until the output is rewritten.
"""

import fcntl
import itertools
import os
import secrets
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from resay.client.batch.formats import name_in
from resay.client.batch.items import Item, JobOptions
from resay.core.errors import InputError, ResayError

_APPLICATION_ID = 0x72736179
_VERSION = 1
_BLOCK = 1 << 20
_TABLES = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_VERSION};
CREATE TABLE state (state BLOB);
CREATE TABLE answered (name TEXT PRIMARY KEY, checksum INTEGER) WITHOUT ROWID;
CREATE TABLE failures (line BLOB);
COMMIT;
"""
_WAITING = """
CREATE TABLE IF NOT EXISTS waiting (
    tag TEXT PRIMARY KEY, name, line, namespace, checksum, format, echo, is_out, was_out
)
"""


class JobState(Struct):
    """What a job's record says of its progress."""

    id: str
    shared: JobOptions
    begun_at: float
    size: int = 0  # of the part of the output that is known to be on disk
    checksum: int = 0  # of that part
    pending: bytes = b""  # the lines that follow it, which may be written only in part
    answered: int = 0
    spent: float = 0
    in_flight: frozenset[str] = frozenset()  # sent, and perhaps paid for, with no result yet


def set_aside_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.replaced")


def new_state(shared: JobOptions) -> JobState:
    return JobState(secrets.token_hex(12), shared, time.time())


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resay-job")


class Job:
    """A job's output file and its record. Made by `open_job`. It changes no file until `begin`."""

    def __init__(self, path: Path, file: BinaryIO, record: sqlite3.Connection, shared: JobOptions):
        self._path = path
        self._file = file
        self._record = record
        found = self._resumable_state()
        if found and found.shared != shared:
            raise InputError(
                f"{path} was begun with {_as_options(found.shared)}. Give the same options, or "
                "another output file"
            )
        self.state = found or new_state(shared)
        self._is_new, self._resumed_with = not found, self.state.answered
        self._lines: list[bytes] = []
        self.unsaved_bytes = 0

    def answered(self, name: str) -> int | None:
        """The checksum of a request whose result an earlier run wrote."""
        if not self._resumed_with:
            return None
        select = "SELECT checksum FROM answered WHERE name = ?"
        row = self._record.execute(select, (name,)).fetchone()
        return int(row[0]) if row else None

    def begin(self) -> None:
        """Complete what a kill left half written, and take the failures off the end."""
        if not _has_tables(self._record):
            self._record.executescript(_TABLES)
        self._record.execute("CREATE TABLE IF NOT EXISTS unfit (name TEXT PRIMARY KEY, flaw TEXT)")
        self._record.execute(_WAITING)
        if self._is_rewriting():
            self._rewrite()
        self._file.truncate(self.state.size)
        self._append_pending()
        if not self._resumed_with:
            self._record.execute("DELETE FROM answered")
            self._record.execute("DELETE FROM unfit")
        self._record.execute("DELETE FROM failures")
        self._record.execute("UPDATE waiting SET is_out = 0")
        if self._is_new:
            self._record.execute("DELETE FROM waiting")
        self._commit()

    def keep_only(self, is_current: Callable[[str], bool]) -> None:
        """Move results that are not current to a file of their own. Call it just after `begin`."""
        record = self._record
        with open(set_aside_path(self._path), "ab") as aside, open(self._path, "rb") as output:
            record.execute("BEGIN")
            record.execute("CREATE TABLE kept (line BLOB)")
            for line in output:
                if is_current(name := name_in(line)):
                    record.execute("INSERT INTO kept VALUES (?)", (line,))
                    continue
                aside.write(line)
                self.state.answered -= 1
                for table in ("answered", "unfit"):
                    record.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
            _sync(aside)
        self._commit()
        self._rewrite()

    def unfit(self) -> dict[str, int]:
        """How many answers in the output have each flaw."""
        return dict(self._record.execute("SELECT flaw, count(*) FROM unfit GROUP BY flaw"))

    def add_waiting(self, item: Item) -> None:
        self._record.execute(
            "REPLACE INTO waiting VALUES (?1, ?, ?, ?, ?, ?, ?, 1,"
            " EXISTS (SELECT 1 FROM waiting WHERE tag = ?1))",
            (item.tag, item.name, item.line, item.namespace, item.checksum, item.format, item.echo),
        )

    def take_waiting(self, tag: str) -> tuple[Item, bool] | None:
        """Remove a waiting request, and give it with whether an earlier run sent it too.

        None means that this run has not sent it, or has had its result already.
        """
        select = "SELECT * FROM waiting WHERE tag = ? AND is_out"
        if (row := self._record.execute(select, (tag,)).fetchone()) is None:
            return None
        self._record.execute("DELETE FROM waiting WHERE tag = ?", (tag,))
        _, name, line, namespace, checksum, format, echo, _, was_out = row
        return Item(line, name, namespace, b"", checksum, format, echo), bool(was_out)

    def add_answer(self, name: str, checksum: int, line: bytes, flaw: str | None = None) -> None:
        self._record.execute("INSERT INTO answered VALUES (?, ?)", (name, checksum))
        if flaw:
            self._record.execute("INSERT OR REPLACE INTO unfit VALUES (?, ?)", (name, flaw))
        self._lines.append(line)
        self.unsaved_bytes += len(line)

    def add_failure(self, line: bytes) -> None:
        self._record.execute("INSERT INTO failures VALUES (?)", (line,))

    def save(self, spent: float, in_flight: frozenset[str] = frozenset()) -> None:
        state = self.state
        if not self._record.in_transaction and in_flight == state.in_flight:
            return
        state.pending, state.spent, state.in_flight = b"".join(self._lines), spent, in_flight
        state.answered += len(self._lines)
        self._lines, self.unsaved_bytes = [], 0
        self._commit()
        self._append_pending()

    def end(self) -> None:
        """Append the failures to the output. Call it after the last `save`."""
        self._commit()
        self._file.writelines(self._lines_of("failures"))
        _sync(self._file)

    def _is_rewriting(self) -> bool:
        select = "SELECT 1 FROM sqlite_master WHERE name = 'kept'"
        return self._record.execute(select).fetchone() is not None

    def _rewrite(self) -> None:
        state = self.state
        state.size = state.checksum = 0
        self._file.truncate(0)
        for line in self._lines_of("kept"):
            self._file.write(line)
            state.size, state.checksum = state.size + len(line), zlib.crc32(line, state.checksum)
        _sync(self._file)
        self._record.execute("BEGIN")
        self._record.execute("DROP TABLE kept")
        self._commit()
        self._record.execute("VACUUM")

    def _commit(self) -> None:
        self._record.execute("DELETE FROM state")
        self._record.execute("INSERT INTO state VALUES (?)", (msgspec.msgpack.encode(self.state),))
        self._record.commit()

    def _append_pending(self) -> None:
        state = self.state
        self._file.write(state.pending)
        _sync(self._file)
        state.size += len(state.pending)
        state.checksum = zlib.crc32(state.pending, state.checksum)
        state.pending = b""

    def _lines_of(self, table: str) -> Iterator[bytes]:
        rows = self._record.execute(f"SELECT line FROM {table} ORDER BY rowid")
        return (line for (line,) in rows)

    def _resumable_state(self) -> JobState | None:
        """None for a new job. Raises InputError if the output is not this job's own."""
        rows = _has_tables(self._record) and self._record.execute("SELECT * FROM state").fetchone()
        state = msgspec.msgpack.decode(rows[0], type=JobState) if rows else None
        self._file.seek(0)
        if state and self._is_rewriting() and self._rest_begins(self._lines_of("kept")):
            return state
        if os.fstat(self._file.fileno()).st_size == 0:
            return state if state and state.size == 0 else None
        if state is None:
            raise _not_ours(self._path)
        if not self._holds(state):
            raise InputError(
                f"{self._path} has changed since resay wrote it, and is left as it is. Choose "
                "another output file: answers that are cached cost nothing again"
            )
        return state

    def _holds(self, state: JobState) -> bool:
        self._file.seek(0)
        checksum, left = 0, state.size
        while left and (block := self._file.read(min(left, _BLOCK))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        if left or checksum != state.checksum:
            return False
        return self._rest_begins(itertools.chain([state.pending], self._lines_of("failures")))

    def _rest_begins(self, parts: Iterator[bytes]) -> bool:
        """Whether what is left to read of the output is the start of these parts."""
        written = all(part.startswith(self._file.read(len(part))) for part in parts)
        return written and not self._file.read(1)


@contextmanager
def open_job(path: Path, shared: JobOptions, *, write: bool = True) -> Iterator[Job]:
    """Open and lock a job's output and its record. Without `write`, both must exist."""
    record = record_path(path)
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file, so a job could not resume from it")
            if not record.exists() and path.exists() and path.stat().st_size:
                raise _not_ours(path)
            is_new = not path.exists()
            file = stack.enter_context(open(path, "a+b" if write else "rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            database = stack.enter_context(closing(sqlite3.connect(record.absolute())))
            if is_new and write and _has_tables(database):  # the output was removed: start anew
                with database:
                    database.execute("DELETE FROM state")
                    database.execute("DROP TABLE IF EXISTS kept")
            job = Job(path, file, database, shared)
        except BlockingIOError:
            raise InputError(f"Another resay batch is writing {path}") from None
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}") from None
        except (sqlite3.Error, msgspec.DecodeError) as error:
            why = f"Cannot use {record} as the job's record ({error})"
            raise InputError(f"{why}. Choose another output file") from None
        try:
            yield job
        except (OSError, sqlite3.Error) as error:
            with suppress(OSError):  # what is still buffered cannot be written either
                file.close()
            why = f"Cannot write {path} or its record ({error})"
            raise ResayError(f"{why}. Put that right, and run the same command again") from None


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _has_tables(record: sqlite3.Connection) -> bool:
    pragmas = ("application_id", "user_version", "page_count")
    owner, version, pages = (record.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
    if pages and (owner, version) != (_APPLICATION_ID, _VERSION):
        raise sqlite3.DatabaseError("another program, or another version of resay, wrote it")
    return bool(pages)


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and {record_path(path).name} does not show it to be a job's output. "
        "Choose another output file"
    )


def _as_options(shared: JobOptions) -> str:
    values = msgspec.structs.asdict(shared)
    flags = [] if values.pop("fallbacks") else ["--no-fallbacks"]
    flags += ["--fallbacks"] * values.pop("other_models")
    options = [f"no --{name}" if v is None else f"--{name} {v}" for name, v in values.items()]
    return ", ".join(options + flags)
