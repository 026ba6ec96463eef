"""An index's SQLite file: its tables, its transactions, and its errors in plain words.

Users keep these files, so a change to the tables needs a new `FORMAT`. A file that is not an index,
or that has a newer format, is refused and left as it is.
"""

from __future__ import annotations

import functools
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from brain._files import connection as sqlite
from brain._files.connection import MEMORY, Connection, patiently, transaction
from brain.errors import BrainError, ConfigError, StoreError

T = TypeVar("T")
FORMAT = 1
_APPLICATION = int.from_bytes(b"brIx")
_PATIENCE = 120  # seconds to wait for another process's write
# FTS5 only splits at spaces and stems English. `_search` has already made the terms.
_TOKENIZER = "porter ascii tokenchars '_~+#'"
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID",
    # An id is bytes because a file's name need not be valid Unicode. Only files have a stamp and a
    # digest, which tell whether they have changed.
    """CREATE TABLE documents (key INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE,
        source TEXT NOT NULL, metadata TEXT NOT NULL, stamp TEXT, digest TEXT)""",
    """CREATE TABLE passages (key INTEGER PRIMARY KEY, document INTEGER NOT NULL,
        text TEXT NOT NULL, metadata TEXT NOT NULL)""",
    "CREATE INDEX passages_by_document ON passages (document)",
    # A label is the hash of a metadata name and value. Passage 0 means the whole document.
    """CREATE TABLE labels (document INTEGER, passage INTEGER, label BLOB,
        PRIMARY KEY (document, passage, label)) WITHOUT ROWID""",
    "CREATE INDEX labels_by_label ON labels (label, passage)",
    # `above` is the title and headings that were embedded along with the passage.
    "CREATE TABLE vectors (passage INTEGER PRIMARY KEY, vector BLOB NOT NULL, above TEXT NOT NULL)",
    # FTS5 keeps the terms too: to delete a row it needs them exactly as they were, and another
    # Python, with other Unicode tables, might not make the same ones again.
    f'CREATE VIRTUAL TABLE words USING fts5(terms, tokenize="{_TOKENIZER}")',
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
    """The file at `path`, or a database in memory that starts with the serialized `content`.

    `read` and `write` call `work(connection, *arguments)` in a transaction. They call it again if
    the file was busy, so it must be safe to repeat.
    """

    def __init__(self, path: Path | None, content: bytes | None = None) -> None:
        self.path = path
        self._name = "The index" if path is None else f"The index {str(path)!r}"
        self._closed = False
        self._connection = Connection(self, MEMORY if path is None else str(path))
        self._use(lambda db: _fill(db, content) if content else None)

    def read(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._use(lambda db: transaction(db, lambda: work(db, *arguments), write=False))

    def write(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._use(lambda db: transaction(db, lambda: work(db, *arguments), write=True))

    def content(self) -> bytes:
        """The whole database as bytes, for pickling an index that is in memory."""
        if not hasattr(sqlite3.Connection, "serialize"):
            raise ConfigError(
                "To copy or pickle an index in memory needs SQLite 3.36 or later, and this Python"
                f" was built with {sqlite3.sqlite_version}. Keep the index in a file."
            )
        return self.read(sqlite3.Connection.serialize)

    def close(self) -> None:
        self._closed = True
        self._connection.close()

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        once = functools.partial(self._connection.use, work, self._connect, self._prepare)
        try:
            return patiently(once, sqlite.is_busy, _PATIENCE)
        except (sqlite3.DatabaseError, OSError) as error:
            if (explained := self._explained(error)) is None:
                raise
            raise explained from error

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise ConfigError(f"{self._name} is closed. Make a new Index to use it again.")
        return sqlite.connect(MEMORY if self.path is None else _target(self.path))

    def _prepare(self, db: sqlite3.Connection) -> None:
        """Set up a new connection, and create the tables if the file is blank."""

        def create() -> None:
            if self._is_blank(db):  # another process may have been faster
                for statement in _SCHEMA:
                    db.execute(statement)

        if self.path is None:  # in memory, each commit slows with the number of pages
            db.execute("PRAGMA page_size = 16384")
        if self._is_blank(db):
            transaction(db, create, write=True)
        if self.path and os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK):
            db.execute("PRAGMA journal_mode = WAL")  # lets readers go on during a write
            db.execute("PRAGMA synchronous = NORMAL")

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """Whether nothing is there yet. Raises if what is there is not ours to read."""
        version = sqlite.format_of(db, str(self.path) if self.path else None, _APPLICATION)
        if version is None:
            raise self._not_an_index()
        if version > FORMAT:
            raise ConfigError(
                f"{self._name} has format {version}, and this version of brain-patterns reads"
                f" up to format {FORMAT}. Upgrade it, or index the documents again in a new file."
            )
        return not version

    def _not_an_index(self) -> ConfigError:
        return ConfigError(
            f"{str(self.path)!r} is not an index, and was left as it is. Give Index a new file"
            " name; documents go in through add_files(path)."
        )

    def _explained(self, error: Exception) -> BrainError | None:
        """The error as one of ours that says what to do, or None if it is not a known kind."""
        code = sqlite.error_code(error)
        if isinstance(error, FileNotFoundError | NotADirectoryError) and self.path:
            return ConfigError(
                f"The folder {str(self.path.parent)!r} does not exist. Create it, or keep the index"
                " somewhere else."
            )
        if isinstance(error, OSError) and not isinstance(error, PermissionError):
            return ConfigError(f"{self._name} cannot be used: {error}")
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_an_index()
        if code == sqlite3.SQLITE_CORRUPT:
            return ConfigError(
                f"{self._name} is damaged ({error}). Index the documents again in a new file."
            )
        if isinstance(error, OSError) or code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return ConfigError(
                f"{self._name} cannot be used ({error}). Check its permissions and those of"
                " its folder."
            )
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return StoreError(f"{self._name} was not changed: {error}.")
        return None


def setting(db: sqlite3.Connection, name: str, default: Any = None) -> Any:
    """One of the values that an index remembers about itself."""
    row = db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
    return row[0] if row else default


def set_setting(db: sqlite3.Connection, name: str, value: str | int) -> None:
    db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))


def _fill(db: sqlite3.Connection, content: bytes) -> None:
    """Load serialized content, through a copy: a deserialized database cannot grow past 1 GB."""
    with closing(sqlite.connect(MEMORY)) as copy:
        copy.deserialize(content)
        copy.backup(db)


def _target(path: Path) -> str:
    """The path or URI for SQLite to open."""
    if path.is_dir():
        raise ConfigError(
            f"{str(path)!r} is a folder, but Index takes the file to keep the index in."
            " To search a folder, make an Index() and call its add_files(folder)."
        )
    # A write-ahead log cannot be made in a read-only folder, not even to read.
    if not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal"):
        return f"{path.as_uri()}?mode=ro&immutable=1"
    return str(path)
