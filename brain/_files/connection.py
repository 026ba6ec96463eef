"""A database connection that threads share, and that lives through a fork and Ctrl-C.

SQLite keeps count of its file locks in memory. A child that inherits an open connection believes
that it holds locks which are its parent's, and what it writes can be lost. So every connection is
closed before a fork, and each side opens its own when it next needs one.

The functions at the end are what every SQLite file of ours needs: connecting, a transaction, and
checking that the file is of the expected kind.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
MEMORY = ":memory:"

_ALL: weakref.WeakSet[Connection] = weakref.WeakSet()
# Held during a fork. A closed connection must take it before it opens, so none opens meanwhile.
_GATE = threading.RLock()
_UNSAFE: set[object] = set()  # files, and connections in memory, that a fork has caught in use
# A lock for `_notice_fork` in each process, since one that was inherited may be held for ever.
_NOTICING: dict[int, threading.RLock] = {}
_pid = os.getpid()


class Connection:
    """A database connection that is lent to one thread at a time.

    It opens when it is first used, and is closed when its `user` is garbage collected. `file` is
    the path of an SQLite file, `MEMORY`, or None for a server. A new file is made readable by its
    owner alone, and SQLite gives its `-wal` and `-shm` files the same mode.
    """

    def __init__(self, user: object, file: str | None) -> None:
        self._file = file
        self._lock = threading.RLock()
        self._raw: Any = None  # the driver's connection
        # `_passed_gate`: it may open. `_sound`: it is prepared, and its last use ended well.
        self._passed_gate = self._in_use = self._sound = False
        _notice_fork()
        with _GATE:
            _ALL.add(self)
        weakref.finalize(user, self.close)

    def use(
        self, work: Callable[[Any], T], connect: Callable[[], Any], prepare: Callable[[Any], None]
    ) -> T:
        """Call `work` with the driver's connection, after `connect` and `prepare` if it is closed.

        This is no context manager, since Ctrl-C can skip the exit of one written in Python.
        """
        _notice_fork()
        while True:
            with self._lock:
                if self._in_use and self._raw is not None:  # a signal handler interrupted its use
                    return work(self._raw)
                if self._passed_gate:
                    return self._lend(work, connect, prepare)
            with _GATE:
                self._pass_gate()

    def close(self) -> None:
        _notice_fork()
        with self._lock:
            self._passed_gate = False
            self._disconnect()

    def _lend(
        self, work: Callable[[Any], T], connect: Callable[[], Any], prepare: Callable[[Any], None]
    ) -> T:
        """Call `work`. If it fails, the connection is in an unknown state and is not reused."""
        sound, self._sound = self._sound, False  # until the work ends well
        try:
            self._in_use = True
            if not sound:
                self._let_go()
                self._raw = self._raw or connect()
                prepare(self._raw)
            result = work(self._raw)
            self._sound = True
            return result
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # a half-read cursor keeps its file open
            self._passed_gate = False
            self._let_go()
            raise
        finally:
            self._in_use = False

    def _pass_gate(self) -> None:
        """With the gate held: check that it is safe to open, and create a missing file."""
        if self in _UNSAFE or self._file in _UNSAFE:
            raise OSError(
                "it was open when this process was forked, by C code or a signal handler, so "
                "writes from here could be lost. Close it before the fork, or first use it after "
                "the fork (in uWSGI, set lazy-apps)."
            )
        # Closing a file drops this process's locks on it, so no other thread may open it meanwhile.
        if self._file and self._file != MEMORY and not os.path.exists(self._file):
            os.close(os.open(self._file, os.O_CREAT | os.O_WRONLY, 0o600))
        self._passed_gate = True

    def _let_go(self) -> None:
        """Disconnect, unless the database is in memory and would be lost."""
        if self._file != MEMORY:
            self._disconnect()

    def _disconnect(self) -> None:
        self._sound = False
        if self._raw is not None:
            self._raw.close()
            self._raw = None

    def _pause(self) -> None:
        """Before a fork: wait for the current use to end, and disconnect."""
        self._passed_gate = False  # first, so that busy threads cannot keep the fork waiting
        with self._lock:
            if not self._in_use:  # else a signal handler is forking, in the middle of the work
                self._let_go()

    def _leave_to_parent(self) -> None:
        """In a new process: abandon a connection that was inherited while it was open."""
        if self._raw is not None and (self._in_use or self._file != MEMORY):
            import ctypes

            # Even to close it would harm the parent's, so it must never be collected.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._raw))
            if self._file is not None:
                _UNSAFE.add(self if self._file == MEMORY else self._file)
            self._raw, self._sound = None, False
        self._lock, self._passed_gate, self._in_use = threading.RLock(), False, False


def patiently(work: Callable[[], T], passing: Callable[[Exception], bool], seconds: float) -> T:
    """Call `work` again, for this long, while it fails with an error that may pass."""
    give_up, pause = time.monotonic() + seconds, 0.001
    while True:
        try:
            return work()
        except Exception as error:
            if not passing(error) or time.monotonic() > give_up:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.25)


def _before_fork() -> None:
    _notice_fork()
    _GATE.acquire()
    for connection in list(_ALL):
        connection._pause()


def _notice_fork() -> None:
    """If this is a new process, reset the locks and abandon the inherited connections.

    Every use calls this, since C code may fork without running Python's hooks.
    """
    global _pid
    if _pid != (pid := os.getpid()):
        with _NOTICING.setdefault(pid, threading.RLock()):
            if _pid != pid:
                _GATE._at_fork_reinit()  # type: ignore[attr-defined]
                for connection in list(_ALL):
                    connection._leave_to_parent()
                _pid = pid


if hasattr(os, "register_at_fork"):
    # `_GATE.release` is C code, so Ctrl-C cannot cut it short and leave the gate shut.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_GATE.release, after_in_child=_notice_fork
    )


BUSY_MS = 200  # SQLite's own wait ignores Ctrl-C and holds up a fork, so it is short and repeated
_OLDEST = (3, 25)  # the first with window functions


def connect(target: str) -> sqlite3.Connection:
    """Open a path, a `file:` URI or `MEMORY`. Transactions must be begun explicitly."""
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
    """SQLite's primary result code, or 0 for an error of another kind."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_busy(error: Exception) -> bool:
    busy = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL
    return error_code(error) in busy
