"""Finding and counting the runs that need a person. `_needs.py` says which do."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from brain.errors import StoreError, UnknownRunError
from brain.stores._database import from_key
from brain.stores._needs import FAILURE, NEEDS
from brain.stores._run_tables import IN_NEED, STATUS, Row, Tables, having_tags, is_dead, matching
from brain.stores._stored_run import StoredRun

MOST_COUNTED = 10_000


def sort_out(tables: Tables) -> None:
    """Work out what the unsorted runs need, and those that a dead process has left."""
    tables.db.upgrade()
    left = tables.db.query(
        f"SELECT id, owner, lease_end < {{now}} FROM brain_runs WHERE ({STATUS}) = 'running' "
        "AND needs = ''"
    )
    runs = [(id, owner) for id, owner, lapsed in left if lapsed or not owner or is_dead(owner)]
    sql = f"SELECT id, owner FROM brain_runs WHERE {IN_NEED} AND needs = 'unsorted'"
    for id, owner in runs + tables.db.query(sql):
        with contextlib.suppress(UnknownRunError):
            row = tables.get(from_key(id))
            tables.db.change(
                "UPDATE brain_runs SET needs = ? WHERE id = ? AND owner = ? AND updated = ?",
                *(_needs(tables, row), id, owner, row.updated),
            )


def _needs(tables: Tables, row: Row) -> str:
    try:
        run = StoredRun(tables, row.id).read()
    except UnknownRunError:
        raise
    except StoreError:  # it is damaged
        return FAILURE
    return run.needs(row.status, run.result())


def counts(tables: Tables, tags: Mapping[str, str]) -> dict[str, int]:
    """How many runs with these tags have each need, counted as far as `MOST_COUNTED`."""
    found = {}
    for need in NEEDS:
        where, *values = matching([(f"{IN_NEED} AND needs = ?", need), *having_tags(tags)])
        sql = f"SELECT count(*) FROM (SELECT 1 FROM brain_runs WHERE {where} LIMIT ?) AS some_runs"
        [(found[need],)] = tables.db.query(sql, *values, MOST_COUNTED)
    return found
