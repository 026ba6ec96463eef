"""Which runs are due. The queue is only some columns of `brain_runs`, and two indexes.

| column  | what it holds                                                                     |
|---------|-----------------------------------------------------------------------------------|
| runner  | the name of the Runner whose workers may take the run                             |
| due     | the Unix time from which one should, or NULL                                      |
| crashes | how many workers have died at it since it last finished a step                    |
| steps   | how many steps it had finished then                                               |
| aside   | a mark for each worker, or version of the code, that could not go on with the run |
| why     | the reason for that. While a worker has the run, `LEAVE` asks it to stop          |

The rule: a run stays due while a worker has it. So it needs no rescue when that worker dies, and is
simply taken by the next.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from brain.stores._database import key, select_in
from brain.stores._old_formats import has_queue
from brain.stores._run_tables import Row, Tables, is_dead, soon

LEAVE = "Its worker is stopping."
# With two ends, PostgreSQL takes the index though it has no statistics.
_DUE = "due BETWEEN 0 AND ?"
_FREE = "(owner = '' OR lease_end < {now})"


def free_and_due(tables: Tables, runner: str, limit: int) -> list[Row]:
    """The runs of this name that have been due longest, and that no lease holds."""
    rows = tables.db.query(
        f"SELECT {tables.columns} FROM brain_runs WHERE runner = ? AND {_DUE} AND {_FREE} "
        "ORDER BY due LIMIT ?",
        *(key(runner), time.time(), limit),
    )
    return [Row(*row) for row in rows]


def end_dead_leases(tables: Tables, runner: str) -> None:
    """Free the due runs whose owner is known to be dead, without waiting for its lease."""
    sql = f"SELECT id, owner FROM brain_runs WHERE runner = ? AND {_DUE} AND NOT {_FREE}"
    for id, owner in tables.db.query(sql, key(runner), time.time()):
        if is_dead(owner):
            sql = "UPDATE brain_runs SET lease_end = 0 WHERE id = ? AND owner = ?"
            tables.db.change(sql, id, owner)


def all_due(tables: Tables) -> list[str]:
    """The keys of the runs of any name that are due and have no live owner. Nothing is written."""
    if not has_queue(tables.db):
        return []
    sql = f"SELECT id, owner, {_FREE} FROM brain_runs WHERE {_DUE} ORDER BY due"
    rows = tables.db.query(sql, time.time())
    return [id for id, owner, is_free in rows if is_free or is_dead(owner)]


def claim_if_due(tables: Tables, row: Row, owner: str) -> tuple[Row, list[str]]:
    """Take over a run that is still due, and has no other owner than in `row`. Gives a snapshot."""
    claim = (
        "UPDATE brain_runs SET owner = ?, lease_end = {now} + ?, why = '' "
        f"WHERE id = ? AND due <= ? AND owner = ? AND {_FREE}",
        *(owner, tables.lease, row.key, time.time(), row.owner),
    )
    return tables.snapshot(row.id, claim)


def count_crash(tables: Tables, row: Row, steps: int) -> int:
    """Note that the worker before this one died. Gives how many have, with no step finished."""
    [(before,)] = tables.db.query("SELECT steps FROM brain_runs WHERE id = ?", row.key) or [(0,)]
    crashes = row.crashes + 1 if steps == before else 1
    sql = "UPDATE brain_runs SET crashes = ?, steps = ? WHERE id = ? AND owner = ?"
    tables.db.change(sql, crashes, steps, row.key, row.owner)
    return crashes


def set_aside(tables: Tables, row: Row, mark: str, why: str, retry_in: float | None) -> None:
    """Keep a run from the workers that have this mark: for ever, or for `retry_in` seconds."""
    now = time.time()
    tables.db.change(
        "UPDATE brain_runs SET status = 'suspended', owner = '', due = ?, why = ?, "
        "needs = CASE WHEN needs = '' THEN 'failure' ELSE needs END, "
        f"aside = replace(aside, ?, '') || ? WHERE id = ? AND due <= ? AND {_FREE}",
        *(retry_in and now + retry_in, key(why), mark, mark, row.key, now),
    )


def take_up_again(tables: Tables, runner: str, marks: Iterable[str]) -> None:
    """Make due the runs that were set aside under none of these marks."""
    tables.db.change(
        "UPDATE brain_runs SET due = ? WHERE runner = ? AND aside <> '' AND owner = '' "
        "AND (due IS NULL OR due > ?) AND replace(replace(aside, ?, ''), ?, '') = aside",
        *(soon(), key(runner), time.time(), *marks),
    )


def ask_to_leave(tables: Tables, keys: list[str]) -> set[str]:
    """Ask the owners of these runs to stop at their next step. Gives the keys that have one."""
    owned = "WHERE owner <> '' AND id"
    select_in(tables.db.query, f"UPDATE brain_runs SET why = ? {owned}", keys, LEAVE)
    return {id for (id,) in select_in(tables.db.query, f"SELECT id FROM brain_runs {owned}", keys)}


def unfinished(tables: Tables, runner: str) -> list[Row]:
    """The runs that may yet go on, of this name or, from an earlier release, of none."""
    named = "runner IN (?, '')" if has_queue(tables.db) else "'' <> ?"
    sql = f"SELECT {tables.columns} FROM brain_runs WHERE finished <> 1 AND {named} ORDER BY number"
    return [Row(*row) for row in tables.db.query(sql, key(runner))]
