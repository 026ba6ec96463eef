"""The one small interface over SQLite and PostgreSQL."""

from __future__ import annotations

import abc
import functools
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from brain._values.checks import describe
from brain.errors import ConfigError, StoreError, StoreFormatError, WrongTypeError

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
Query = Callable[..., Rows]


@attrs.frozen
class Schema:
    """The tables of one kind of stored data. One database may hold several kinds."""

    name: str
    version: int
    statements: tuple[str, ...]


class Database(abc.ABC):
    """One connection, shared by all threads, opened on first use and again after a failure.

    SQL is written once, with `?` for parameters and these for what differs: `{serial}` is an
    integer key that numbers itself, `{now}` the database's clock in Unix seconds, and `{hold}`
    keeps the selected rows from changing until the statement is committed. A statement may be
    sent twice if its connection is lost, so each must be safe to repeat.
    """

    dialect: dict[str, str]
    patience: float  # seconds for which a passing failure is ridden out

    def __init__(self, location: str, name: str, schema: Schema) -> None:
        self.location = location
        self.name = name  # the location without any password
        self.schema = schema
        self._lock = threading.RLock()
        self._connection: Any = None
        self._pid = os.getpid()
        self._was_connected = False

    def query(self, sql: str, *parameters: Any) -> Rows:
        """Run and commit one statement, and give its rows."""
        return self._patiently(lambda: self._query(sql, *parameters))

    def change(self, sql: str, *parameters: Any, patient: bool = True) -> int:
        """Run and commit one statement, and give the number of rows that it changed."""
        return self._patiently(lambda: int(self._execute(sql, parameters).rowcount), patient)

    def transaction(self, work: Callable[[Query], T]) -> T:
        """Commit all the statements of `work`, or none. It may be called more than once."""
        return self._patiently(lambda: self._atomically(work))

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection = None
                self._closer()

    def compact(self) -> None:  # noqa: B027
        """Give back the space that a burst of writes has taken, if that can be done at once."""

    def _query(self, sql: str, *parameters: Any) -> Rows:
        cursor = self._execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []

    def _execute(self, sql: str, parameters: Sequence[Any]) -> Any:
        return self._connection.execute(_in_dialect(type(self), sql), parameters)

    def _atomically(self, work: Callable[[Query], T]) -> T:
        self._query("{begin}")
        try:
            result = work(self._query)
            self._query("COMMIT")
        except BaseException:
            self.close()  # which rolls back, whatever state the connection is in
            raise
        return result

    def _patiently(self, work: Callable[[], T], patient: bool = True) -> T:
        if self._pid != os.getpid():
            self._leave_to_parent()
        give_up, pause = time.monotonic() + self.patience * patient, 0.001
        while True:
            try:
                with self._lock:
                    if self._connection is None:
                        self._open()
                    return work()
            except self._errors() as error:
                if not self._passing(error) or time.monotonic() > give_up:
                    self.close()
                    raise self._explained(error) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def _leave_to_parent(self) -> None:
        """After a fork, to use or close the inherited connection would break the parent's."""
        if self._connection is not None:
            self._closer.detach()
            _INHERITED.append(self._connection)
        self._lock, self._connection, self._pid = threading.RLock(), None, os.getpid()

    def _open(self) -> None:
        self._connection = self._connect()
        self._closer = weakref.finalize(self, _close, self._connection, self._pid)
        try:
            ready = self._check()  # before anything is written
            self._configure()
            if not ready:
                self._atomically(self._create)
        except BaseException:
            self.close()
            raise
        self._was_connected = True

    def _check(self) -> bool:
        """Whether the schema is there. Refuses a newer one."""
        if not self._has_formats():
            return False
        rows = self._query("SELECT version FROM brain_formats WHERE name = ?", self.schema.name)
        if rows and rows[0][0] > self.schema.version:
            raise self._too_new(rows[0][0])
        return bool(rows)

    def _create(self, query: Query) -> None:
        self._begin_creating()
        if not self._check():  # another process may have been quicker
            query("CREATE TABLE IF NOT EXISTS brain_formats (name TEXT PRIMARY KEY, version INT)")
            for statement in self.schema.statements:
                query(statement)
            query("INSERT INTO brain_formats VALUES (?, ?)", self.schema.name, self.schema.version)

    def _too_new(self, version: int) -> StoreFormatError:
        return StoreFormatError(
            f"The store {self.name} has format version {version}, which is newer than this "
            f"version of brain-patterns reads ({self.schema.version}). Upgrade brain-patterns."
        )

    def _explained(self, error: Exception) -> StoreError:
        return StoreError(f"The store {self.name} failed: {' '.join(str(error).split())}")

    @abc.abstractmethod
    def _connect(self) -> Any: ...

    @abc.abstractmethod
    def _has_formats(self) -> bool:
        """Whether the table of format versions is there. Refuses a database that is not ours."""

    @abc.abstractmethod
    def _configure(self) -> None: ...

    @abc.abstractmethod
    def _begin_creating(self) -> None: ...

    @abc.abstractmethod
    def _errors(self) -> tuple[type[Exception], ...]: ...

    @abc.abstractmethod
    def _passing(self, error: Exception) -> bool:
        """Whether trying again may help."""

    def __reduce__(self) -> tuple[Any, ...]:
        return database, (self.location, self.schema)


@functools.lru_cache(maxsize=256)
def _in_dialect(kind: type[Database], sql: str) -> str:
    return sql.format_map(kind.dialect).replace("?", kind.dialect["parameter"])


_INHERITED: list[Any] = []


def _close(connection: Any, pid: int) -> None:
    if pid == os.getpid():
        connection.close()


def database(location: str | os.PathLike[str], schema: Schema) -> Database:
    """The database at a path, `sqlite:///path` or `postgresql://...`. It is not opened yet."""
    if not isinstance(location, str | os.PathLike):
        raise WrongTypeError(f"A store is a path or a URL, got {describe(location)}.")
    location = os.fspath(location)
    if location.startswith(("postgresql://", "postgres://")):
        from brain.stores._postgres import Postgres

        return Postgres(location, schema)
    path = location.removeprefix("sqlite:///")
    if (scheme := re.match(r"[\w+]+://", path)) or path in ("", ":memory:"):
        raise ConfigError(
            f"{scheme[0] if scheme else path!r} is no store. Give the path of a file, "
            "sqlite:///path or postgresql://user@host/database."
        )
    from brain.stores._sqlite import SQLite

    return SQLite(os.path.realpath(os.path.expanduser(path)), schema)


def key(text: str) -> str:
    """Any text in a form that both databases take as a key. Plain ASCII stays as it is."""
    return text.encode("unicode_escape").decode()


def from_key(stored: str) -> str:
    return stored.encode().decode("unicode_escape")
