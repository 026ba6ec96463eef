"""The index's SQLite file: its format, and sharing it among threads and processes."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from brain.errors import BrainError, ConfigError
from brain.retrieval._terms import TOKENIZER

FORMAT = 1
_APPLICATION = int.from_bytes(b"brIx")
_PATIENCE = 120  # seconds to wait for another process's write
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID",
    # An id is bytes because a file's name need not be valid Unicode. Only files have a digest.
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
    f'CREATE VIRTUAL TABLE words USING fts5(terms, tokenize="{TOKENIZER}")',
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
    """One connection, lent to one thread at a time, always inside a transaction."""

    def __init__(self, path: Path | None, content: bytes | None = None) -> None:
        self.path = path
        self._name = "The index" if path is None else f"The index {str(path)!r}"
        self._lock = threading.Lock()
        self._closed = False
        self._connection: sqlite3.Connection | None = None
        with _registry_lock:
            _registry.add(self)
        with self._lock, self._explained():
            connection = self._connected()
            if content:
                # By way of a copy, since a deserialized database cannot grow past 1 GB.
                with closing(sqlite3.connect(":memory:")) as copy:
                    copy.deserialize(content)
                    copy.backup(connection)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def content(self) -> bytes:
        with self.transaction() as connection:
            return connection.serialize()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _connected(self) -> sqlite3.Connection:
        if self._closed:
            raise ConfigError(f"{self._name} is closed. Make a new Index to use it again.")
        if self._connection is None:
            connection = _connect(self.path)
            try:
                self._prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
            self._release = weakref.finalize(self, connection.close)
            self._release.atexit = False  # a daemon thread may still be searching
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._release()
            self._connection = None

    def _prepare(self, connection: sqlite3.Connection) -> None:
        if self.path is None:  # in memory, each commit slows with the number of pages
            connection.execute("PRAGMA page_size = 16384")
        if self._is_blank(connection):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if self._is_blank(connection):  # another process may have been faster
                    for statement in _SCHEMA:
                        connection.execute(statement)
        if self.path and os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK):
            _write_ahead(connection)

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Whether nothing is there yet. Raises if what is there is not ours to read."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != _APPLICATION:
            # SQLite takes a file of one byte for an empty one.
            if application or version or tables or (self.path and self.path.stat().st_size == 1):
                raise self._not_an_index()
            return True
        if version > FORMAT:
            raise ConfigError(
                f"{self._name} has format {version}, and this version of brain-patterns reads"
                f" up to format {FORMAT}. Upgrade it, or index the documents again in a new file."
            )
        return False

    def _not_an_index(self) -> ConfigError:
        return ConfigError(
            f"{str(self.path)!r} is not an index, and was left as it is. Give Index a new file"
            " name; documents go in through add_files(path)."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_an_index() from None
            if code == sqlite3.SQLITE_CORRUPT:
                raise ConfigError(
                    f"{self._name} is damaged ({error}). Index the documents again in a new file."
                ) from error
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                raise ConfigError(
                    f"{self._name} cannot be used ({error}). Check its permissions and those of"
                    " its folder."
                ) from error
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise BrainError(f"{self._name} was not changed: {error}.") from error
            raise


def _connect(path: Path | None) -> sqlite3.Connection:
    target = ":memory:"
    if path is not None:
        if path.is_dir():
            raise ConfigError(
                f"{str(path)!r} is a folder, but Index takes the file to keep the index in."
                " To search a folder, make an Index() and call its add_files(folder)."
            )
        if not path.parent.is_dir():
            raise ConfigError(
                f"The folder {str(path.parent)!r} does not exist. Create it, or keep the index"
                " somewhere else."
            )
        target = str(path)
        # A write-ahead log cannot be made in a read-only folder, not even to read.
        if not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal"):
            target = f"{path.as_uri()}?mode=ro&immutable=1"
    return sqlite3.connect(
        target, timeout=_PATIENCE, isolation_level=None, check_same_thread=False, uri=True
    )


def _write_ahead(connection: sqlite3.Connection) -> None:
    """Let readers go on during a write. SQLite does not itself wait for this switch's lock."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


# A connection that crosses a fork can corrupt its file, so each side connects anew.
_registry: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.Lock()
_held: list[Database] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in list(_registry):
        database._lock.acquire()
        _held.append(database)
        if database.path:
            database._disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
