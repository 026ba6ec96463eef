"""Looking into a store from outside, as an administrator would."""

import contextlib
import multiprocessing
import sqlite3
import sys

import pytest

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
needs_signals = pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs Unix signals"
)


def sql(store, statement, *parameters):
    if store.startswith("postgresql://"):
        import psycopg

        with psycopg.connect(store, autocommit=True) as connection:
            cursor = connection.execute(statement.replace("?", "%s"), parameters or None)
            return cursor.fetchall() if cursor.description else []
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def dump(store, every_table=False):
    tables = [("brain_runs",), ("brain_entries",), ("brain_inbox",)]
    if every_table and store.startswith("postgresql://"):
        tables = sql(store, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    elif every_table:
        tables = sql(store, "SELECT name FROM sqlite_master WHERE type = 'table'")
    rows = (row for (table,) in sorted(tables) for row in sql(store, f"SELECT * FROM {table}"))
    return "\n".join(str(cell) for row in rows for cell in row)


def processes():
    """Real processes that start quickly, since the imports are done once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "psycopg", "msgspec", "brain.patterns", "brain.stores"]
    )
    return context


def start(target, *arguments):
    process = processes().Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


@contextlib.contextmanager
def forked(work):
    """Do `work` in a forked child during the block, and see that it ends well."""
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    try:
        yield
        child.join(30)
        assert child.exitcode == 0
    finally:
        child.kill()
