"""SQLite: one file in WAL mode, which many processes on one machine may share."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable

from brain._files import connection as sqlite
from brain.errors import StoreError, StoreFormatError
from brain.stores._database import Database, Schema, T

_APPLICATION_ID = 0x42524E53  # "BRNS"
_LAYOUT = 1  # of the file as a whole: a table of formats, and the tables that it lists
_SETTINGS = (
    "page_size = 1024",  # a commit writes whole pages, and most entries are small
    "journal_mode = WAL",
    "synchronous = FULL",
    "wal_autocheckpoint = 128",  # a disk syncs a log that is reused sooner than one that grows
    "secure_delete = ON",
)


class SQLite(Database):
    dialect = {  # noqa: RUF012
        "parameter": "?",
        "serial": "INTEGER PRIMARY KEY",
        "now": "((julianday('now') - 2440587.5) * 86400)",
        "hold": "",
        "take": "",
        "blob": "BLOB",
        "small": "WITHOUT ROWID",  # short rows are kept in their key's index, which saves pages
        "lock_files": "1",
        "lock_turns": "?",
    }
    patience = 60.0

    def __init__(self, path: str, schema: Schema) -> None:
        super().__init__(path, path, schema, file=path)

    def compact(self) -> None:
        def work(db: sqlite3.Connection) -> None:
            db.execute("PRAGMA busy_timeout = 0")
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute(f"PRAGMA busy_timeout = {sqlite.BUSY_MS}")

        with contextlib.suppress(StoreError):
            self._use(work, patient=False)

    def _connect(self) -> sqlite3.Connection:
        return sqlite.connect(self.location)

    def _atomically(self, db: sqlite3.Connection, work: Callable[[], T]) -> T:
        return sqlite.transaction(db, work, write=True)

    def _has_formats(self, db: sqlite3.Connection) -> bool:
        layout = sqlite.format_of(db, self.location, _APPLICATION_ID)
        if layout is None:
            raise self._not_ours()
        if layout > _LAYOUT:
            raise self._too_new(layout)
        return bool(layout)

    def _configure(self, db: sqlite3.Connection) -> None:
        for setting in _SETTINGS:
            db.execute(f"PRAGMA {setting}")

    def _begin_creating(self, db: sqlite3.Connection) -> None:
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {_LAYOUT}")

    def _errors(self) -> tuple[type[Exception], ...]:
        return sqlite3.Error, OSError

    def _passing(self, error: Exception) -> bool:
        return sqlite.is_busy(error)

    def _explained(self, error: Exception) -> StoreError:
        if sqlite.error_code(error) == sqlite3.SQLITE_NOTADB or os.path.isdir(self.location):
            return self._not_ours()
        if isinstance(error, FileNotFoundError):
            return StoreFormatError(f"The store {self.name} is in no folder. Create that first.")
        return super()._explained(error)

    def _not_ours(self) -> StoreFormatError:
        return StoreFormatError(
            f"{self.name} is not a store of brain-patterns, and was left as it is. "
            "Give the path of a store, or of a new file."
        )
