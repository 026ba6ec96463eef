"""The one small interface over SQLite and PostgreSQL.

SQLite: one file in WAL mode, which many processes on one machine may share.

PostgreSQL, through psycopg 3: for runs that move between machines.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from brain._files import connection as sqlite
from brain._files.connection import Connection, patiently
from brain._values.checks import describe, import_extra
from brain.errors import ConfigError, StoreError, StoreFormatError, WrongTypeError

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


def database(location: str | os.PathLike[str], schema: Schema) -> Database:
    """The database at a path, `sqlite:///path` or `postgresql://...`. It is not opened yet."""
    if not isinstance(location, str | os.PathLike):
        raise WrongTypeError(f"A store is a path or a URL, got {describe(location)}.")
    location = os.fspath(location)
    if location.startswith(("postgresql://", "postgres://")):
        return Postgres(location, schema)
    path = location.removeprefix("sqlite:///")
    if (scheme := re.match(r"[\w+]+://", path)) or path in ("", ":memory:"):
        raise ConfigError(
            f"{scheme[0] if scheme else path!r} is no store. Give the path of a file, "
            "sqlite:///path or postgresql://user@host/database."
        )
    return SQLite(os.path.realpath(os.path.expanduser(path)), schema)


@contextlib.contextmanager
def reading(what: str, store: str) -> Iterator[None]:
    """Whatever is wrong with the stored data, the error is one that says where it is."""
    try:
        yield
    except Exception as error:
        raise StoreError(
            f"{what} in the store {store} is damaged ({error!r:.200}). "
            "Restore the store from a backup, or delete that from it."
        ) from error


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


_CREATING = 0x42524E53  # the key of an advisory lock
_PASSWORD = re.compile(r"^\w+://[^:/@]*:(.+)@|[?&](?:ssl)?password=([^&]+)")
# So that a server that has vanished is an error and not a hang. The URL may say otherwise.
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


class Postgres(Database):
    dialect = {  # noqa: RUF012
        "parameter": "%s",
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "now": "extract(epoch FROM clock_timestamp())::float8",
        "hold": "FOR SHARE",
        "take": "FOR UPDATE",
        "blob": "BYTEA",
        "small": "",
        "lock_files": f"pg_advisory_xact_lock({_CREATING + 1})",
        "lock_turns": f"pg_advisory_xact_lock(hashtextextended(?, {_CREATING}))",
    }
    patience = 15.0

    def __init__(self, url: str, schema: Schema) -> None:
        self._psycopg = import_extra("psycopg", "postgres")
        self._passwords = [found[1] or found[2] for found in _PASSWORD.finditer(url)]
        name = _PASSWORD.sub(lambda found: _masked(found[0], found[1] or found[2]), url)
        super().__init__(url, name, schema)

    def _connect(self) -> Any:
        options = {name: value for name, value in _DEFAULTS.items() if name not in self.location}
        return self._psycopg.connect(
            self.location,
            autocommit=True,
            client_encoding="utf8",
            prepare_threshold=None,
            **options,
        )

    def _atomically(self, db: Any, work: Callable[[], T]) -> T:
        db.execute("BEGIN")  # any failure closes the connection, which rolls back
        result = work()
        db.execute("COMMIT")
        return result

    def _has_formats(self, db: Any) -> bool:
        visible = "SELECT tablename FROM pg_tables WHERE schemaname = ANY(current_schemas(false))"
        return ("brain_formats",) in self._query(db, visible)

    def _configure(self, db: Any) -> None:
        db.execute("SET default_transaction_isolation = 'read committed'")

    def _begin_creating(self, db: Any) -> None:
        db.execute(f"SELECT pg_advisory_xact_lock({_CREATING})")

    def _errors(self) -> tuple[type[Exception], ...]:
        return (self._psycopg.Error,)

    def _passing(self, error: Exception) -> bool:
        """A lost connection, a restart or a deadlock. A store never reached is a wrong address."""
        state = getattr(error, "sqlstate", None) or "08"
        lost = isinstance(error, self._psycopg.OperationalError) and state[:2] in ("08", "40", "57")
        return lost and self._was_connected

    def _explained(self, error: Exception) -> StoreError:
        message = str(error)
        for password in self._passwords:
            message = message.replace(password, "***")
        return super()._explained(Exception(message))


def _masked(part: str, password: str) -> str:
    return "***".join(part.rsplit(password, 1))
