"""SQLite: one file in WAL mode, which many processes on one machine may share."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading

from brain.errors import StoreError, StoreFormatError
from brain.stores._database import Database, Schema

_APPLICATION_ID = 0x42524E53  # "BRNS"
_LAYOUT = 1  # of the file as a whole: a table of formats, and the tables that it lists
_BUSY_MS = 200  # SQLite's own wait ignores Ctrl-C, so it is short and repeated
_SETTINGS = (
    "page_size = 1024",  # a commit writes whole pages, and most entries are small
    "journal_mode = WAL",
    "synchronous = FULL",
    "wal_autocheckpoint = 128",  # a disk syncs a log that is reused sooner than one that grows
    "secure_delete = ON",
)
_CREATING = threading.Lock()  # closing a file drops this process's locks on it


class SQLite(Database):
    dialect = {  # noqa: RUF012
        "begin": "BEGIN IMMEDIATE",
        "parameter": "?",
        "serial": "INTEGER PRIMARY KEY",
        "now": "((julianday('now') - 2440587.5) * 86400)",
        "hold": "",
    }
    patience = 60.0

    def __init__(self, path: str, schema: Schema) -> None:
        super().__init__(path, path, schema)

    def compact(self) -> None:
        with self._lock, contextlib.suppress(sqlite3.Error):
            if self._connection is not None:
                self._query("PRAGMA busy_timeout = 0")
                try:
                    self._query("PRAGMA wal_checkpoint(TRUNCATE)")
                finally:
                    self._query(f"PRAGMA busy_timeout = {_BUSY_MS}")

    def _connect(self) -> sqlite3.Connection:
        with _CREATING, contextlib.suppress(FileExistsError):
            os.close(os.open(self.location, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        return sqlite3.connect(
            self.location, timeout=_BUSY_MS / 1000, isolation_level=None, check_same_thread=False
        )

    def _has_formats(self) -> bool:
        [(application, layout, tables)] = self._query(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        # SQLite takes a file of one byte for an empty database.
        if application != _APPLICATION_ID and (application or tables or self._is_stray_byte()):
            raise self._not_ours()
        if layout > _LAYOUT:
            raise self._too_new(layout)
        return bool(tables)

    def _is_stray_byte(self) -> bool:
        return os.path.getsize(self.location) == 1

    def _configure(self) -> None:
        for setting in _SETTINGS:
            self._query(f"PRAGMA {setting}")

    def _begin_creating(self) -> None:
        self._query(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._query(f"PRAGMA user_version = {_LAYOUT}")

    def _errors(self) -> tuple[type[Exception], ...]:
        return sqlite3.Error, OSError

    def _passing(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

    def _explained(self, error: Exception) -> StoreError:
        if _code(error) == sqlite3.SQLITE_NOTADB or os.path.isdir(self.location):
            return self._not_ours()
        if isinstance(error, FileNotFoundError):
            return StoreFormatError(f"The store {self.name} is in no folder. Create that first.")
        return super()._explained(error)

    def _not_ours(self) -> StoreFormatError:
        return StoreFormatError(
            f"{self.name} is not a store of brain-patterns, and was left as it is. "
            "Give the path of a store, or of a new file."
        )


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
