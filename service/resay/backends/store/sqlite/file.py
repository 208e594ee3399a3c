"""Opens the cache file, and puts into words what is wrong with one.

Format 1, in SQLite's `user_version`: one table of values, each with an address and an expiry.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from resay.core.errors import ConfigError

_APPLICATION_ID = 0x72736163
_VERSION = 1
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
    # The expiry stands before the value, so that reading it does not walk through a large value.
    "CREATE TABLE items (namespace TEXT, kind TEXT, key TEXT, detail TEXT, expires_at REAL, value)",
    "CREATE UNIQUE INDEX by_address ON items (namespace, kind, key, detail)",
    "CREATE INDEX by_expiry ON items (expires_at)",
)
_WORDS = {
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that one, or use another file",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or use another file",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that it is a file that you may write",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "cannot be written. Check that the disk is not full",
    sqlite3.SQLITE_NOTADB: "was not made by resay, and is left as it is. Use another file",
    sqlite3.SQLITE_CORRUPT: "is damaged. Remove it, or use another file",
}


def code_of(error: sqlite3.Error) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


def explain(path: Path, error: sqlite3.Error) -> str:
    return _about(path, _WORDS.get(code_of(error), f"failed a command ({error}). Try again"))


def open_file(path: Path) -> sqlite3.Connection:
    """Raises ConfigError or sqlite3.Error. It never waits for a lock."""
    _create(path)
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        if _is_empty(connection, path):
            _set_up(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        # A kill loses nothing. A power cut may lose the last commits, and damages nothing.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = FAST")
        connection.execute("PRAGMA cache_size = -8000")  # in KiB, for the index
        connection.execute("PRAGMA wal_autocheckpoint = 3000")  # pages; many are written often
        connection.execute(f"PRAGMA journal_size_limit = {16 << 20}")
    except BaseException:
        connection.close()
        raise
    return connection


def _create(path: Path) -> None:
    """It holds prompts, so only its owner may read it, and git ignores resay's own folder."""
    if path.exists():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.name == ".resay":
            with suppress(FileExistsError), open(path.with_name(".gitignore"), "x") as ignored:
                ignored.write("*\n")
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise ConfigError(_about(path, f"cannot be made ({error.strerror}). Use another")) from None


def _is_empty(connection: sqlite3.Connection, path: Path) -> bool:
    """Raises ConfigError for a file that is not this release's to write."""
    owner, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (owner or version or tables):
        # SQLite takes a file of one byte for an empty database.
        if path.stat().st_size != 1:
            return True
    elif owner == _APPLICATION_ID:
        if version == _VERSION:
            return False
        why = f"has format {version}, and this resay reads format {_VERSION}. Upgrade resay"
        raise ConfigError(_about(path, why))
    raise ConfigError(_about(path, _WORDS[sqlite3.SQLITE_NOTADB]))


def _set_up(connection: sqlite3.Connection, path: Path) -> None:
    connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    connection.execute("BEGIN IMMEDIATE")
    if _is_empty(connection, path):  # another process may have been quicker
        for statement in _SCHEMA:
            connection.execute(statement)
    connection.execute("COMMIT")


def _about(path: Path, words: str) -> str:
    return f"The cache file {path} {words}"
