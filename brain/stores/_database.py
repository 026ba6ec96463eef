"""One small interface over SQLite and PostgreSQL, so that all SQL is written once.

The table `brain_formats` has the format version of each kind of data in a database. A newer format
than we know is refused before anything is written, and an older one is upgraded only by a write.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import queue
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from brain._files import connection as sqlite
from brain._files.connection import Connection, patiently
from brain._values.checks import import_extra, instance
from brain.errors import ConfigError, StoreError, StoreFormatError

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
Query = Callable[..., Rows]
Statement = tuple[Any, ...]  # its SQL, and then its parameters

_FORMATS_TABLE = (
    "CREATE TABLE IF NOT EXISTS brain_formats (name TEXT PRIMARY KEY, version INT) {small}"
)
_TURN = 0.05  # seconds that a thread waits for another to commit its row
_MOST_PARAMETERS = 500  # in one statement

_BRAIN = 0x42524E53  # "BRNS": SQLite's application id, and the base of PostgreSQL's lock keys
_LAYOUT = 1  # the version of an SQLite file as a whole: `brain_formats`, and the tables it lists

_PASSWORD = re.compile(r"^\w+://[^:/@]*:(.+)@|[?&](?:ssl)?password=([^&]+)")
# So that a server that has vanished gives an error and not a hang. The URL overrides these.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


def database(location: str | os.PathLike[str], schema: Schema) -> Database:
    """The database at a path, `sqlite:///path` or `postgresql://...`. It is not opened yet."""
    instance("A store is a path or a URL", location, str | os.PathLike)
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


def is_sqlite_file(path: str) -> bool:
    """Whether there is an SQLite database at this path, whatever it is called.

    SQLite itself is asked. To read the first bytes and close the file would drop the locks that
    this process has on it, and a server in this process may be writing to it.
    """
    # SQLite takes a file of one byte for an empty database.
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) > 1):
        return False
    with contextlib.closing(_Immutable(os.path.realpath(path), Schema("", 0, ()))) as db:
        try:
            db._connection.use(db._has_formats, db._connect, lambda _: None)
        except (sqlite3.Error, StoreFormatError) as error:
            return sqlite.error_code(error) not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR)
    return True


@attrs.frozen
class Schema:
    """The tables of one kind of stored data. One database may hold several kinds.

    Attributes:
        name: The kind, such as `runs`.
        version: Its current format.
        statements: Create the tables of the first format.
        additions: Create what later formats have added. They must do nothing if that exists.
        changes: By format, the statements that must be run only once, after those.
    """

    name: str
    version: int
    statements: tuple[str, ...]
    additions: tuple[str, ...] = ()
    changes: Mapping[int, tuple[str, ...]] = attrs.field(factory=dict, eq=False)

    def since(self, version: int) -> list[str]:
        """The statements that bring the tables of this format up to date."""
        later = (statements for made, statements in self.changes.items() if made > version)
        return [*self.additions, *(sql for statements in later for sql in statements)]


@attrs.define(eq=False)
class _Waiter:
    """A thread whose row is to be committed."""

    outcome: bool | None = None
    woken: queue.SimpleQueue[None] = attrs.Factory(queue.SimpleQueue)


class Database(abc.ABC):
    """One connection, shared by all threads, opened on first use and again after a failure.

    A statement may be sent twice if its connection is lost, so each must be safe to repeat. It has
    `?` for parameters, and these placeholders for what differs between the databases:

    - `{serial}`: an integer key that numbers itself.
    - `{blob}`: the type of bytes.
    - `{small}`: ends the definition of a table whose rows are short.
    - `{now}`: the database's clock, in Unix seconds.
    - `{hold}`: keeps the selected rows from changing until the commit.
    - `{take}`: the same, for rows that this transaction will change.
    - `{lock_files}`: lets one transaction at a time add or remove attachments.
    - `{lock_turns}`: the same for what its parameter names, such as a conversation's turns.
    """

    dialect: dict[str, str]
    patience: float  # seconds for which a temporary failure is retried
    settings: tuple[str, ...]  # statements that each new connection runs
    before_creating: tuple[str, ...]  # statements that begin a transaction which creates tables
    errors: tuple[type[Exception], ...]  # what the driver raises
    only_reads = False  # if it is set before the first use, connecting changes and creates nothing

    def __init__(self, location: str, name: str, schema: Schema, file: str | None = None) -> None:
        self.location = location
        self.name = name  # the location without any password
        self.schema = schema
        self._connection = Connection(self, file)
        self._was_connected, self._version = False, schema.version
        self._lines: dict[str, dict[_Waiter, tuple[Any, ...]]] = {}  # for `change_together`

    def query(self, sql: str, *parameters: Any) -> Rows:
        """Run and commit one statement, and give its rows."""
        return self._use(lambda db: self._query(db, sql, *parameters))

    def change(self, sql: str, *parameters: Any, patient: bool = True) -> int:
        """Run and commit one statement, and give the number of rows that it changed."""
        return self._use(lambda db: int(self._execute(db, sql, parameters).rowcount), patient)

    def change_together(self, sql: str, row: tuple[Any, ...]) -> bool:
        """Commit `row` with those of other threads that are waiting for the connection too.

        `sql` has `{rows}` for the list of values, and changes one row for each. Gives whether it
        changed as many as it was given.
        """
        line, mine = self._lines.setdefault(sql, {}), _Waiter()

        def work(db: Any) -> None:
            if mine.outcome is None:
                group = [*({mine: row} | line).items()][: _MOST_PARAMETERS // len(row)]
                values = [value for _, each in group for value in each]
                count = self._execute(db, _for_rows(sql, len(row), len(group)), values).rowcount
                for waiter, _ in group:
                    waiter.outcome = count == len(group)
                    line.pop(waiter, None)
                    waiter.woken.put(None)

        try:
            line[mine] = row
            # The first in line commits for all. Any other may do so too, so none can be stranded.
            if [*line][:1] != [mine]:
                with contextlib.suppress(queue.Empty):
                    mine.woken.get(timeout=_TURN)
            if mine.outcome is None:
                try:
                    self._use(work)
                finally:
                    line.pop(mine, None)
                    for first in [*line][:1]:
                        first.woken.put(None)
        finally:
            line.pop(mine, None)
        return bool(mine.outcome)

    def script(self, *statements: Statement) -> Rows:
        """Commit these together, in as few round trips as may be. Gives the rows of the last."""
        return self.transaction(lambda query: [query(*each) for each in statements][-1])

    def transaction(self, work: Callable[[Query], T]) -> T:
        """Commit all the statements of `work`, or none. It may be called more than once."""
        return self._use(
            lambda db: self._atomically(db, lambda: work(functools.partial(self._query, db)))
        )

    def upgrade(self) -> None:
        """Add the tables that an older format lacks. Call it before a write. No row changes."""

        def work(query: Query) -> None:
            for statement in self.before_creating:
                query(statement)
            [(now,)] = query("SELECT version FROM brain_formats WHERE name = ?", self.schema.name)
            for statement in self.schema.since(now):
                query(statement)
            sql = "UPDATE brain_formats SET version = ? WHERE name = ? AND version < ?"
            query(sql, self.schema.version, self.schema.name, self.schema.version)

        if self.is_before(self.schema.version):
            self.transaction(work)
            self._version = self.schema.version

    def is_before(self, version: int) -> bool:
        """Whether the format is older than `version`.

        If it was, it is read again, since another process may have upgraded it.
        """
        if self._was_connected and self._version >= version:
            return False
        return self._use(
            lambda db: self._version < version and self._check(db) and self._version < version
        )

    def exists(self) -> bool:
        """Whether the schema's tables are there. They may be missing only with `only_reads`."""
        return self._use(self._check)

    def close(self) -> None:
        self._connection.close()

    def compact(self) -> bool:
        """Give back the space that a burst of writes has taken, if that can be done at once."""
        return True

    def _query(self, db: Any, sql: str, *parameters: Any) -> Rows:
        cursor = self._execute(db, sql, parameters)
        return cursor.fetchall() if cursor.description else []

    def _execute(self, db: Any, sql: str, parameters: Sequence[Any]) -> Any:
        return db.execute(_in_dialect(type(self), sql), parameters)

    def _use(self, work: Callable[[Any], T], patient: bool = True) -> T:
        """Call `work` with the driver's connection. If `patient`, retry temporary failures."""
        once = functools.partial(self._connection.use, work, self._connect, self._prepare)
        try:
            return patiently(once, self._is_temporary, self.patience * patient)
        except self.errors as error:
            raise self._explained(error) from None

    def _prepare(self, db: Any) -> None:
        """Set up a new connection, and create the tables if they are missing."""
        ready = self._check(db)  # before anything is written
        for statement in () if self.only_reads else self.settings:
            db.execute(statement)
        if not (ready or self.only_reads):
            self._atomically(db, lambda: self._create(db))
        self._was_connected = True

    def _check(self, db: Any) -> bool:
        """Whether the schema's tables exist. Notes their format, and refuses a newer one."""
        if not self._has_formats(db):
            return False
        rows = self._query(db, "SELECT version FROM brain_formats WHERE name = ?", self.schema.name)
        if rows and rows[0][0] > self.schema.version:
            raise self._too_new(rows[0][0])
        self._version = rows[0][0] if rows else self.schema.version
        return bool(rows)

    def _create(self, db: Any) -> None:
        query = functools.partial(self._query, db)
        for statement in (*self.before_creating, _FORMATS_TABLE):
            query(statement)
        if not self._check(db):  # another process may have been quicker
            for statement in (*self.schema.statements, *self.schema.since(1)):
                query(statement)
            query("INSERT INTO brain_formats VALUES (?, ?)", self.schema.name, self.schema.version)

    def _too_new(self, version: int) -> StoreFormatError:
        return StoreFormatError(
            f"The store {self.name} has format version {version}, which is newer than this "
            f"version of brain-patterns reads ({self.schema.version}). Upgrade brain-patterns."
        )

    def _explained(self, error: Exception) -> StoreError:
        """The driver's error as ours."""
        return StoreError(f"The store {self.name} failed: {' '.join(str(error).split())}")

    @abc.abstractmethod
    def _connect(self) -> Any: ...

    @abc.abstractmethod
    def _atomically(self, db: Any, work: Callable[[], T]) -> T: ...

    @abc.abstractmethod
    def _has_formats(self, db: Any) -> bool:
        """Whether the table of format versions is there. Refuses a database that is not ours."""

    @abc.abstractmethod
    def _is_temporary(self, error: Exception) -> bool:
        """Whether trying again may help."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self.schema)


@functools.lru_cache(maxsize=256)
def _for_rows(sql: str, width: int, count: int) -> str:
    return sql.replace("{rows}", ", ".join([f"({', '.join('?' * width)})"] * count))


@functools.lru_cache(maxsize=256)
def _in_dialect(kind: type[Database], sql: str) -> str:
    return sql.format_map(kind.dialect).replace("?", kind.dialect["parameter"])


class SQLite(Database):
    """One file in WAL mode, which many processes on one machine may share."""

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
    settings = (
        "PRAGMA page_size = 1024",  # a commit writes whole pages, and most entries are small
        "PRAGMA journal_mode = WAL",
        "PRAGMA synchronous = FULL",
        "PRAGMA wal_autocheckpoint = 128",  # a reused log syncs faster than one that grows
        "PRAGMA secure_delete = ON",
    )
    before_creating = f"PRAGMA application_id = {_BRAIN}", f"PRAGMA user_version = {_LAYOUT}"
    errors = sqlite3.Error, OSError

    def __init__(self, path: str, schema: Schema) -> None:
        super().__init__(path, path, schema, file=path)

    def exists(self) -> bool:
        return os.path.exists(self.location) and super().exists()  # connecting would create it

    def compact(self) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            db.execute("PRAGMA busy_timeout = 0")
            [(is_busy, *_)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute(f"PRAGMA busy_timeout = {sqlite.BUSY_MS}")
            return not is_busy

        with contextlib.suppress(StoreError):
            return self._use(work, patient=False)
        return False

    def _connect(self) -> sqlite3.Connection:
        if self._is_immutable():
            return sqlite.connect(f"{Path(self.location).as_uri()}?immutable=1")
        return sqlite.connect(self.location)

    def _is_immutable(self) -> bool:
        """Whether to read the file alone, with no locks and no `-wal` or `-shm` file.

        A reader who may not write either cannot make those, or leaves some that block the next
        writer. If there is no log, nobody has the store open and the file has all of it.
        """
        places = self.location, os.path.dirname(self.location)
        may_only_read = self.only_reads and not all(os.access(each, os.W_OK) for each in places)
        return may_only_read and not os.path.exists(f"{self.location}-wal")

    def _atomically(self, db: sqlite3.Connection, work: Callable[[], T]) -> T:
        return sqlite.transaction(db, work, write=True)

    def _has_formats(self, db: sqlite3.Connection) -> bool:
        layout = sqlite.format_of(db, self.location, _BRAIN)
        if layout is None:
            raise self._not_ours()
        if layout > _LAYOUT:
            raise self._too_new(layout)
        return bool(layout)

    def _is_temporary(self, error: Exception) -> bool:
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


class _Immutable(SQLite):
    """A file that may be no database. SQLite would delete any `-journal` or `-wal` beside it."""

    def _is_immutable(self) -> bool:
        return True


class Postgres(Database):
    """PostgreSQL through psycopg 3, for runs that move between machines."""

    dialect = {  # noqa: RUF012
        "parameter": "%s",
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "now": "extract(epoch FROM clock_timestamp())::float8",
        "hold": "FOR SHARE",
        "take": "FOR UPDATE",
        "blob": "BYTEA",
        "small": "",
        "lock_files": f"pg_advisory_xact_lock({_BRAIN + 1})",
        "lock_turns": f"pg_advisory_xact_lock(hashtextextended(?, {_BRAIN}))",
    }
    patience = 15.0
    settings = ("SET default_transaction_isolation = 'read committed'",)
    before_creating = (f"SELECT pg_advisory_xact_lock({_BRAIN})",)

    def __init__(self, url: str, schema: Schema) -> None:
        self._psycopg = import_extra("psycopg", "postgres")
        self.errors = (self._psycopg.Error,)
        self._passwords = [found[1] or found[2] for found in _PASSWORD.finditer(url)]
        name = _PASSWORD.sub(lambda m: "***".join(m[0].rsplit(m[1] or m[2], 1)), url)
        super().__init__(url, name, schema)

    def _connect(self) -> Any:
        options = {name: value for name, value in _TIMEOUTS.items() if name not in self.location}
        return self._psycopg.connect(
            self.location,
            autocommit=True,
            client_encoding="utf8",
            prepare_threshold=None,
            **options,
        )

    def script(self, *statements: Statement) -> Rows:
        def work(db: Any) -> Rows:  # statements that are sent as one text are one transaction
            filled = self._psycopg.ClientCursor(db).mogrify
            texts = [filled(_in_dialect(Postgres, sql), values) for sql, *values in statements]
            cursor = db.execute("; ".join(texts))
            while cursor.nextset():
                pass
            return cursor.fetchall()  # type: ignore[no-any-return]

        return self._use(work)

    def _atomically(self, db: Any, work: Callable[[], T]) -> T:
        db.execute("BEGIN")  # any failure closes the connection, which rolls back
        result = work()
        db.execute("COMMIT")
        return result

    def _has_formats(self, db: Any) -> bool:
        visible = "SELECT tablename FROM pg_tables WHERE schemaname = ANY(current_schemas(false))"
        return ("brain_formats",) in self._query(db, visible)

    def _is_temporary(self, error: Exception) -> bool:
        """Whether it is a lost connection, a restart or a deadlock.

        If no connection has ever been made, the address is probably wrong, so nothing is retried.
        """
        state = getattr(error, "sqlstate", None) or "08"
        lost = isinstance(error, self._psycopg.OperationalError) and state[:2] in ("08", "40", "57")
        return lost and self._was_connected

    def _explained(self, error: Exception) -> StoreError:
        message = str(error)
        for password in self._passwords:
            message = message.replace(password, "***")
        return super()._explained(Exception(message))


def select_in(query: Query, sql: str, values: Sequence[Any], *parameters: Any) -> Rows:
    """The rows of `sql IN (values)`, in several statements if there are many values."""
    rows: Rows = []
    for start in range(0, len(values), _MOST_PARAMETERS):
        some = values[start : start + _MOST_PARAMETERS]
        rows += query(f"{sql} IN ({', '.join('?' * len(some))})", *parameters, *some)
    return rows


def key(text: str) -> str:
    """Escape a text so that both databases accept it as a key. `from_key` undoes it."""
    return text.encode("unicode_escape").decode()


def from_key(stored: str) -> str:
    return stored.encode().decode("unicode_escape")


@contextlib.contextmanager
def reading(what: str, store: str) -> Iterator[None]:
    """Turn any error from reading stored data into a `StoreError` that says what is damaged."""
    try:
        yield
    except Exception as error:
        raise StoreError(
            f"{what} in the store {store} is damaged ({error!r:.200}). "
            "Restore the store from a backup, or delete that from it."
        ) from error
