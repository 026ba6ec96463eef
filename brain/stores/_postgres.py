"""PostgreSQL, through psycopg 3: for runs that move between machines."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from brain._values.checks import import_extra
from brain.errors import StoreError
from brain.stores._database import Database, Schema, T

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
