"""Which runs need a person, and for what. It is the column `needs` of `brain_runs`.

| needs    | the run                                                                        |
|----------|--------------------------------------------------------------------------------|
| question | has an open question                                                           |
| outcome  | has an effect that began, and may or may not have happened                     |
| failure  | has failed, crashed, been set aside, stopped after an effect, or a failed undo |
| unsorted | has yet to be looked at, since it was cancelled, or stored before format 5     |

A run's owner sets it on leaving the run. `sort_out` does so where no owner could.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from brain.errors import StoreError, UnknownRunError
from brain.stores._database import from_key
from brain.stores._run_tables import IN_NEED, STATUS, Row, Tables, having_tags, is_dead, matching
from brain.stores._stored_run import FAILURE, NEEDS, StoredRun

MOST_COUNTED = 10_000


def sort_out(tables: Tables) -> None:
    """Work out what the unsorted runs need, and those that a dead process left to no worker."""
    tables.db.upgrade()
    left = tables.db.query(
        f"SELECT id, owner, lease_end < {{now}} FROM brain_runs WHERE ({STATUS}) = 'running' "
        "AND needs = '' AND coalesce(due, 0) = 0"
    )
    runs = [(id, owner) for id, owner, has_lapsed in left if has_lapsed or _has_gone(owner)]
    sql = f"SELECT id, owner FROM brain_runs WHERE {IN_NEED} AND needs = 'unsorted'"
    for id, owner in runs + tables.db.query(sql):
        with contextlib.suppress(UnknownRunError):
            row = tables.get(from_key(id))
            tables.db.change(
                "UPDATE brain_runs SET needs = ? WHERE id = ? AND owner = ? AND updated = ?",
                *(_needs(tables, row), id, owner, row.updated),
            )


def _has_gone(owner: str) -> bool:
    return not owner or is_dead(owner)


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
