"""What every SQLite file needs: connecting, a transaction, and telling whose file it is."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
BUSY_MS = 200  # SQLite's own wait ignores Ctrl-C and holds up a fork, so it is short and repeated
_OLDEST = (3, 25)  # the first with window functions


def connect(target: str) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < _OLDEST:
        raise OSError(
            f"it needs SQLite {_OLDEST[0]}.{_OLDEST[1]} or later, and this Python has "
            f"{sqlite3.sqlite_version}. Upgrade SQLite, or use a Python that comes with its own."
        )
    return sqlite3.connect(
        target, timeout=BUSY_MS / 1000, isolation_level=None, check_same_thread=False, uri=True
    )


def transaction(db: sqlite3.Connection, work: Callable[[], T], *, write: bool) -> T:
    """Commit all that `work` does, or none of it."""
    if db.in_transaction:
        raise OSError("a signal handler used it in the middle of other work. Use it afterwards.")
    with db:  # its exit is C code, which Ctrl-C cannot skip
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        return work()


def format_of(db: sqlite3.Connection, path: str | None, application: int) -> int | None:
    """The file's format version: 0 if it is blank, and None if it is not this application's."""
    [(found, version, tables)] = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if found == application:
        return int(version)
    # SQLite takes a file of one byte for an empty database.
    return None if found or version or tables or (path and os.path.getsize(path) == 1) else 0


def error_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_busy(error: Exception) -> bool:
    busy = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL
    return error_code(error) in busy
