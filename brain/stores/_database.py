"""The one small interface over SQLite and PostgreSQL."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from brain._files.connection import Connection, patiently
from brain.errors import StoreError, StoreFormatError

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
Query = Callable[..., Rows]


@attrs.frozen
class Schema:
    """The tables of one kind of stored data. One database may hold several kinds.

    `additions` make what later versions have added, and do nothing where that is there.
    """

    name: str
    version: int
    statements: tuple[str, ...]
    additions: tuple[str, ...] = ()


class Database(abc.ABC):
    """One connection, shared by all threads, opened on first use and again after a failure.

    SQL is written once, with `?` for parameters and these for what differs: `{serial}` is an
    integer key that numbers itself, `{now}` the database's clock in Unix seconds, `{hold}`
    keeps the selected rows from changing until the commit, and `{take}` does so for rows that the
    transaction will change itself. `{blob}` is the type of bytes, and `{lock_files}` lets one
    transaction at a time add or remove attachments. `{lock_turns}` does so for the turns of the
    conversation that is its parameter. A statement may be sent twice if its connection is lost, so
    each must be safe to repeat.
    """

    dialect: dict[str, str]
    patience: float  # seconds for which a temporary failure is retried

    def __init__(self, location: str, name: str, schema: Schema, file: str | None = None) -> None:
        self.location = location
        self.name = name  # the location without any password
        self.schema = schema
        self._connection = Connection(self, file)
        self._was_connected, self._version = False, schema.version

    def query(self, sql: str, *parameters: Any) -> Rows:
        """Run and commit one statement, and give its rows."""
        return self._use(lambda db: self._query(db, sql, *parameters))

    def change(self, sql: str, *parameters: Any, patient: bool = True) -> int:
        """Run and commit one statement, and give the number of rows that it changed."""
        return self._use(lambda db: int(self._execute(db, sql, parameters).rowcount), patient)

    def transaction(self, work: Callable[[Query], T]) -> T:
        """Commit all the statements of `work`, or none. It may be called more than once."""
        return self._use(
            lambda db: self._atomically(db, lambda: work(functools.partial(self._query, db)))
        )

    def upgrade(self) -> None:
        """Call it before a write. Older data is read as it is, so no row has to change."""

        def work(db: Any) -> None:
            self._begin_creating(db)
            for statement in self.schema.additions:
                self._query(db, statement)
            sql = "UPDATE brain_formats SET version = ? WHERE name = ? AND version < ?"
            self._query(db, sql, self.schema.version, self.schema.name, self.schema.version)

        if self.is_before(self.schema.version):
            self._use(lambda db: self._atomically(db, lambda: work(db)))
            self._version = self.schema.version

    def is_before(self, version: int) -> bool:
        """Whether its format is older than that. Another process may have upgraded it meanwhile."""
        return self._use(
            lambda db: self._version < version and self._check(db) and self._version < version
        )

    def close(self) -> None:
        self._connection.close()

    def compact(self) -> None:  # noqa: B027
        """Give back the space that a burst of writes has taken, if that can be done at once."""

    def _query(self, db: Any, sql: str, *parameters: Any) -> Rows:
        cursor = self._execute(db, sql, parameters)
        return cursor.fetchall() if cursor.description else []

    def _execute(self, db: Any, sql: str, parameters: Sequence[Any]) -> Any:
        return db.execute(_in_dialect(type(self), sql), parameters)

    def _use(self, work: Callable[[Any], T], patient: bool = True) -> T:
        once = functools.partial(self._connection.use, work, self._connect, self._prepare)
        try:
            return patiently(once, self._passing, self.patience * patient)
        except self._errors() as error:
            raise self._explained(error) from None

    def _prepare(self, db: Any) -> None:
        ready = self._check(db)  # before anything is written
        self._configure(db)
        if not ready:
            self._atomically(db, lambda: self._create(db))
        self._was_connected = True

    def _check(self, db: Any) -> bool:
        """Whether the schema is there. Refuses a newer one."""
        if not self._has_formats(db):
            return False
        rows = self._query(db, "SELECT version FROM brain_formats WHERE name = ?", self.schema.name)
        if rows and rows[0][0] > self.schema.version:
            raise self._too_new(rows[0][0])
        self._version = rows[0][0] if rows else self.schema.version
        return bool(rows)

    def _create(self, db: Any) -> None:
        query = functools.partial(self._query, db)
        self._begin_creating(db)
        query(
            "CREATE TABLE IF NOT EXISTS brain_formats (name TEXT PRIMARY KEY, version INT) {small}"
        )
        if not self._check(db):  # another process may have been quicker
            for statement in (*self.schema.statements, *self.schema.additions):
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
    def _atomically(self, db: Any, work: Callable[[], T]) -> T: ...

    @abc.abstractmethod
    def _has_formats(self, db: Any) -> bool:
        """Whether the table of format versions is there. Refuses a database that is not ours."""

    @abc.abstractmethod
    def _configure(self, db: Any) -> None: ...

    @abc.abstractmethod
    def _begin_creating(self, db: Any) -> None: ...

    @abc.abstractmethod
    def _errors(self) -> tuple[type[Exception], ...]: ...

    @abc.abstractmethod
    def _passing(self, error: Exception) -> bool:
        """Whether trying again may help."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self.schema)


@functools.lru_cache(maxsize=256)
def _in_dialect(kind: type[Database], sql: str) -> str:
    return sql.format_map(kind.dialect).replace("?", kind.dialect["parameter"])


def key(text: str) -> str:
    """Any text in a form that both databases take as a key. Plain ASCII stays as it is."""
    return text.encode("unicode_escape").decode()


def from_key(stored: str) -> str:
    return stored.encode().decode("unicode_escape")
