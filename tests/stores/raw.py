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


def dump(store):
    return "\n".join(
        str(cell)
        for table in ("brain_runs", "brain_entries")
        for row in sql(store, f"SELECT * FROM {table}")
        for cell in row
    )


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
