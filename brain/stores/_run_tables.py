"""The tables that hold runs: who owns each run, and which runs are due.

A run has at most one owner, which is one attempt in one process. Each write by an owner names it in
the same statement, so an owner that has been replaced can write nothing. Another may take over once
the owner's lease has lapsed, or at once if its process is known to be dead.

The queue of the workers is only these columns of `brain_runs`, and their indexes:

| column  | what it holds                                                                     |
|---------|-----------------------------------------------------------------------------------|
| runner  | the name of the Runner whose workers may take the run                             |
| due     | the Unix time from which one should, or NULL                                      |
| crashes | how many workers have died at it since it last finished a step                    |
| steps   | how many steps it had finished then                                               |
| aside   | a mark for each worker, or version of the code, that could not go on with the run |
| why     | the reason for that. While a worker has the run, `LEAVE` asks it to stop          |

A run stays due while a worker has it. So it needs no rescue when that worker dies, and is simply
taken by the next.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import os
import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import attrs

from brain._runtime.record import FORMAT
from brain.errors import RunBusyError, UnknownRunError
from brain.stores._database import (
    Database,
    Query,
    Rows,
    Schema,
    Statement,
    from_key,
    key,
    reading,
    select_in,
)
from brain.stores._old_formats import has_needs, has_queue, has_tags
from brain.stores._references import FILE_TABLES, Files, add_files, read_file, release_histories

# A run counts as running while it has an owner, whatever status its last owner left.
STATUS = "CASE WHEN owner = '' THEN status ELSE 'running' END"
# 0.2 and earlier gave a run that was stopped one of two other statuses.
_NAMES_A_LIMIT = """replace(replace(summary, '"budget"', ''), '"deadline"', '') <> summary"""
_WAS_STOPPED = (
    "owner = '' AND finished = 0 "
    f"AND (status = 'cancelled' OR status = 'failed' AND {_NAMES_A_LIMIT})"
)
_SHOWN = f"CASE WHEN {_WAS_STOPPED} THEN 'stopped' ELSE {STATUS} END"

IN_NEED = "needs <> ''"  # the indexes have only these rows, so a query that is to use one says so

REQUESTS = "provider batches"  # the name of the format in `_requests.py`
NOT_UNDONE = "not_undone"  # in a summary: an undo has failed, so the run is kept for a person
UNDO_DUE = 2  # as a run's `finished`: it is cancelled, and a resume has yet to undo its Sagas
LEAVE = "Its worker is stopping."

_ADD = "ALTER TABLE brain_runs ADD COLUMN"
SCHEMA = Schema(
    "runs",
    FORMAT,
    (
        # `owner` is empty when nobody works on the run. `finished` is 1 if no resume is due.
        "CREATE TABLE brain_runs (number {serial}, id TEXT NOT NULL UNIQUE, "
        "status TEXT NOT NULL, finished INT NOT NULL, summary TEXT NOT NULL, "
        "created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL, "
        "owner TEXT NOT NULL, lease_end DOUBLE PRECISION NOT NULL)",
        # A run's journal. Entries are only ever added.
        "CREATE TABLE brain_entries (run BIGINT NOT NULL, position INT NOT NULL, "
        "body TEXT NOT NULL, PRIMARY KEY (run, position))",
    ),
    (
        *FILE_TABLES,
        f"CREATE INDEX IF NOT EXISTS brain_runs_by_status ON brain_runs (({STATUS}), number)",
        "CREATE TABLE IF NOT EXISTS brain_tags "
        "(run BIGINT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run, name)) "
        "{small}",
        "CREATE INDEX IF NOT EXISTS brain_tags_by_value ON brain_tags (name, value, run)",
        # What each shared budget has spent in each period, and its calls in flight.
        "CREATE TABLE IF NOT EXISTS brain_spent (name TEXT NOT NULL, period TEXT NOT NULL, "
        "model_calls BIGINT NOT NULL, tool_calls BIGINT NOT NULL, tokens BIGINT NOT NULL, "
        "usd DOUBLE PRECISION NOT NULL, PRIMARY KEY (name, period)) {small}",
        "CREATE TABLE IF NOT EXISTS brain_held (ticket TEXT PRIMARY KEY, name TEXT NOT NULL, "
        "period TEXT NOT NULL, is_model INT NOT NULL, run BIGINT NOT NULL, holder TEXT NOT NULL) "
        "{small}",
    ),
    {
        4: (  # the queue, and the tables that `_inbox.py` and `_store.py` explain
            *(f"{_ADD} {name} TEXT NOT NULL DEFAULT ''" for name in ("runner", "aside", "why")),
            *(f"{_ADD} {name} INT NOT NULL DEFAULT 0" for name in ("mail", "crashes", "steps")),
            f"{_ADD} due DOUBLE PRECISION",
            "CREATE INDEX brain_runs_due ON brain_runs (due) WHERE due IS NOT NULL",
            "CREATE INDEX brain_runs_due_by_name ON brain_runs (runner, due) WHERE due IS NOT NULL",
            "CREATE INDEX brain_runs_aside ON brain_runs (runner) WHERE aside <> ''",
            "CREATE TABLE brain_inbox (run BIGINT NOT NULL, name TEXT NOT NULL, position INT "
            "NOT NULL, entries INT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run, name))",
            "CREATE TABLE brain_uses (run BIGINT NOT NULL, kind TEXT NOT NULL, "
            "name TEXT NOT NULL, PRIMARY KEY (run, kind, name)) {small}",
            "CREATE INDEX brain_uses_by_name ON brain_uses (kind, name)",
            # Nothing says whose the budgets so far are, so no user's erasure may reset them.
            "INSERT INTO brain_uses SELECT DISTINCT 0, 'budget', name FROM brain_spent",
        ),
        5: (  # `_needs.py` explains these
            f"{_ADD} needs TEXT NOT NULL DEFAULT ''",
            "UPDATE brain_runs SET needs = 'unsorted' WHERE owner = '' AND (status <> 'done' "
            f"OR replace(summary, '{NOT_UNDONE}', '') <> summary)",
            f"CREATE INDEX brain_runs_in_need ON brain_runs (number) WHERE {IN_NEED}",
            f"CREATE INDEX brain_runs_by_need ON brain_runs (needs, number) WHERE {IN_NEED}",
        ),
    },
)

_COLUMNS = f"number, id, {_SHOWN}, finished, summary, created, updated, owner"
_IF_OWNED = "WHERE number = ? AND owner = ?"  # ends each write by a run's owner
_DUE = "due BETWEEN 0 AND ?"  # with two ends, PostgreSQL takes the index even without statistics
_FREE = "(owner = '' OR lease_end < {now})"
_LARGE = 1_000_000  # characters from which an entry is not committed together with others
_SKEW = 5.0  # seconds by which a worker's clock may be behind a sender's, and delay nothing

_OUR_OWNERS: set[str] = set()  # the attempts that are going on in this process
retire_owner = _OUR_OWNERS.discard
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_OUR_OWNERS.clear)


class Row(NamedTuple):
    """A run's row in `brain_runs`. `key` is its id, escaped."""

    number: int
    key: str
    status: str
    finished: int
    summary: str
    created: float
    updated: float
    owner: str
    runner: str
    due: float | None
    mail: int
    crashes: int
    why: str
    needs: str

    @property
    def id(self) -> str:
        return from_key(self.key)

    @property
    def is_cancelled(self) -> bool:
        return self.status == "cancelled" or self.finished == UNDO_DUE


class Standing(NamedTuple):
    """What a run's row is to say once its owner has left it.

    Attributes:
        status: As in `RunInfo`.
        finished: As in the table.
        summary: Its usage and why it stopped, as JSON.
        due: When a worker is to go on with it. Infinity for never, and None for as before.
        why: Why the code cannot go on with it, if it cannot.
        needs: What it needs a person for, if anything.
    """

    status: str
    finished: int
    summary: str
    due: float | None = None
    why: str = ""
    needs: str = ""


@attrs.frozen(eq=False)
class Tables:
    """The statements on the tables of runs.

    A statement that names no owner names the run by its id, and not by its number, since SQLite
    gives a deleted run's number to the next one.
    """

    db: Database
    lease: float

    @property
    def columns(self) -> str:
        """What to select for a `Row`."""
        queue = "runner, due, mail, crashes, why" if has_queue(self.db) else "'', NULL, 0, 0, ''"
        return f"{_COLUMNS}, {queue}, " + ("needs" if has_needs(self.db) else "''")

    def _rows(self, where: str, *parameters: Any, query: Query | None = None) -> list[Row]:
        sql = f"SELECT {self.columns} FROM brain_runs WHERE {where}"
        return [Row(*row) for row in (query or self.db.query)(sql, *parameters)]

    def find(self, run_id: str, transaction: Query | None = None) -> Row | None:
        """A run's row. In a transaction, it is locked."""
        where = "id = ? {take}" if transaction else "id = ?"
        return next(iter(self._rows(where, key(run_id), query=transaction)), None)

    def get(self, run_id: str) -> Row:
        if (row := self.find(run_id)) is None:
            raise self.unknown(run_id)
        return row

    def unknown(self, run_id: str) -> UnknownRunError:
        return UnknownRunError(
            f"The store {self.db.name} has no run {run_id!r}. To list those that it has, use "
            "open_store(...).runs() or `brain runs list`."
        )

    def reading(self, run_id: str) -> contextlib.AbstractContextManager[None]:
        """Report any error inside as damage to this run."""
        return reading(f"Run {run_id!r}", self.db.name)

    def read_file(self, digest: str) -> bytes:
        return read_file(self.db.query, digest)

    def listed(
        self,
        status: str | None,
        tags: Mapping[str, str],
        limit: int | None,
        beyond: Row | datetime.datetime | None,
        *,
        needs: str | None = None,
        oldest_first: bool = False,
    ) -> list[tuple[Row, str]]:
        """The runs that match, newest first, each with the first entry of its journal.

        Args:
            status: Only those that have it.
            tags: Only those that have all of these.
            limit: Only the first so many.
            beyond: Only those that come after this run, or this time, in the list.
            needs: Only those that need a person for this, or with `"any"` for anything.
            oldest_first: In that order instead.
        """
        if tags and not has_tags(self.db):
            return []
        tests = having_tags(tags)
        later, order = (">", "") if oldest_first else ("<", "DESC")
        if status is not None:
            stored = ("stopped", "cancelled", "failed") if status == "stopped" else (status,)
            by_index = f"({STATUS}) IN ({', '.join('?' * len(stored))})"
            tests.append((f"{by_index} AND ({_SHOWN}) = ?", *stored, status))
        if needs is not None:
            tests.append((IN_NEED,) if needs == "any" else (f"{IN_NEED} AND needs = ?", needs))
        if isinstance(beyond, Row):
            tests.append((f"number {later} ?", beyond.number))
        elif beyond is not None:
            tests.append((f"created {later} ?", beyond.timestamp()))
        where, *values = matching(tests)
        rows = self.db.query(
            f"SELECT {self.columns}, "
            "(SELECT body FROM brain_entries WHERE run = number AND position = 0) "
            f"FROM brain_runs WHERE {where} ORDER BY number {order} LIMIT ?",
            *(*values, limit or 2**62),
        )
        return [(Row(*row[:-1]), row[-1]) for row in rows]

    def last_between(self, low: str, high: str, *, by: str) -> Row | None:
        """Of the runs whose ids are between these two, the last `by` that column."""
        where = f"id > ? AND id < ? ORDER BY {by} DESC LIMIT 1"
        return next(iter(self._rows(where, key(low), key(high))), None)

    def tags(self, rows: list[Row]) -> dict[str, dict[str, str]]:
        """The tags of each of these runs, by the run's key."""
        found: dict[str, dict[str, str]] = {row.key: {} for row in rows}
        if has_tags(self.db):
            sql = "SELECT id, name, value FROM brain_runs JOIN brain_tags ON run = number WHERE id"
            for run, name, value in select_in(self.db.query, sql, list(found)):
                found[run][from_key(name)] = from_key(value)
        return found

    def tag(
        self, row: Row, owner: str, tags: Mapping[str, str], query: Query | None = None
    ) -> None:
        for name, value in tags.items():
            (query or self.db.query)(
                "INSERT INTO brain_tags SELECT number, ?, ? FROM brain_runs "
                f"{_IF_OWNED} {{hold}} ON CONFLICT DO NOTHING",
                *(key(name), key(value), row.number, owner),
            )

    def note_use(self, row: Row, kind: str, name: str) -> bool:
        """Note that a run uses a turn, a cached reply or a budget. False if the run is gone."""
        where, run = "WHERE id = ? AND created = ?", (row.key, row.created)
        add = f"INSERT INTO brain_uses SELECT number, ?, ? FROM brain_runs {where} {{hold}}"
        is_new = self.db.change(f"{add} ON CONFLICT DO NOTHING", kind, key(name), *run)
        return bool(is_new or self.db.query(f"SELECT 1 FROM brain_runs {where}", *run))

    def snapshot(self, run_id: str, first: Statement | None = None) -> tuple[Row, list[str]]:
        """A run's row and its entries, as they stood at one moment, after any `first`."""
        sql = (
            f"SELECT {self.columns}, body FROM brain_runs LEFT JOIN brain_entries ON run = number "
            "WHERE id = ? ORDER BY position"
        )
        id = key(run_id)
        rows = self.db.script(first, (sql, id)) if first else self.db.query(sql, id)
        if not rows:
            raise self.unknown(run_id)
        return Row(*rows[0][:-1]), [row[-1] for row in rows]

    def news(self, run: Row, first: int) -> tuple[bool, list[str]]:
        """Whether a run is being worked on or is about to be, and its entries from `first` on."""
        rows = self.db.query(
            f"SELECT {self.columns}, lease_end > {{now}}, body FROM brain_runs LEFT JOIN "
            "brain_entries ON run = number AND position >= ? WHERE id = ? AND created = ? "
            "ORDER BY position",
            *(first, run.key, run.created),
        )
        if not rows:
            raise self.unknown(run.id)
        row, has_lease = Row(*rows[0][:-2]), rows[0][-2]
        is_due = (row.due or math.inf) <= time.time()
        is_worked_on = row.owner and has_lease and not is_dead(row.owner)
        return bool(is_due or is_worked_on), [each[-1] for each in rows if each[-1] is not None]

    def is_worked_on(self, row: Row) -> bool:
        sql = "SELECT 1 FROM brain_runs WHERE id = ? AND lease_end > {now}"
        return bool(row.owner and not is_dead(row.owner) and self.db.query(sql, row.key))

    def length(self, row: Row) -> int:
        """How many entries an owned run has."""
        sql = "SELECT max(position) FROM brain_entries WHERE run = ?"
        return int(self.db.query(sql, row.number)[0][0] or 0) + 1

    def create(
        self,
        run_id: str,
        owner: str,
        first_entry: str,
        files: Files,
        runner: str,
        due: float | None = None,
        tags: Mapping[str, str] = {},
        rivals: tuple[str, str] | None = None,
    ) -> tuple[Row, bool]:
        """Add the run, unless there is one with this id. With no `owner` it is queued.

        Gives its row, and whether it began with this first entry.

        Raises:
            RunBusyError: A run's id is between the two of `rivals`, so this one was not added.
        """
        self.db.upgrade()
        status, id = "running" if owner else "queued", key(run_id)
        none = "NOT EXISTS (SELECT 1 FROM brain_runs WHERE id > ? AND id < ?)" if rivals else "TRUE"
        statements = (
            *([("SELECT {lock_turns}", rivals[1])] if rivals else []),
            (
                "INSERT INTO brain_runs "
                "(id, status, finished, summary, created, updated, owner, lease_end, runner, due) "
                f"SELECT ?, ?, 0, '', {{now}}, {{now}}, ?, {{now}} + ?, ?, ? WHERE {none} "
                "ON CONFLICT DO NOTHING",
                *(id, status, owner, self.lease, key(runner), due, *(rivals or ())),
            ),
            (
                "INSERT INTO brain_entries SELECT number, 0, ? FROM brain_runs "
                "WHERE id = ? AND owner = ? ON CONFLICT DO NOTHING",
                *(first_entry, id, owner),
            ),
            (
                f"SELECT {self.columns}, owner = ? AND (SELECT body FROM brain_entries "
                "WHERE run = number AND position = 0) = ? FROM brain_runs WHERE id = ?",
                *(owner, first_entry, id),
            ),
        )

        def with_the_rest(query: Query) -> Rows:
            rows = [query(*each) for each in statements][-1]
            if rows and rows[0][-1]:
                self.tag(row := Row(*rows[0][:-1]), owner, tags, query)
                add_files(query, f"run {row.number}", files)
            return rows

        rows: Rows = []
        while not rows:  # in PostgreSQL, the run that was in the way may be deleted meanwhile
            if files or tags:
                rows = self.db.transaction(with_the_rest)
            else:
                rows = self.db.script(*statements)
            if rivals and not rows:
                self.db.transaction(lambda query: release_histories(query, [id]))
                raise RunBusyError("An equal run has just begun.")
        return Row(*rows[0][:-1]), bool(rows[0][-1])

    def claim(self, row: Row, owner: str, runner: str) -> Row:
        """Take over the run if it has no owner, a dead one, or one whose lease has lapsed."""
        self.db.upgrade()
        dead = row.owner if row.owner and is_dead(row.owner) else ""
        self.db.change(
            "UPDATE brain_runs SET owner = ?, lease_end = {now} + ?, runner = ? "
            "WHERE id = ? AND (owner IN ('', ?) OR lease_end < {now}) "
            "AND NOT (status = 'cancelled' AND finished = 1)",
            *(owner, self.lease, row.runner or key(runner), row.key, dead),
        )
        row = self.get(row.id)
        if row.owner == owner or (row.status == "cancelled" and row.finished == 1):
            return row
        raise self.busy(row)

    def busy(self, row: Row) -> RunBusyError:
        machine, pid, *_ = row.owner.split(" ") if row.owner else ("", "")
        who = f"process {pid} on {machine.partition('/')[0]}" if row.owner else "another process"
        return RunBusyError(
            f"Run {row.id!r} is already being run: its owner is {who}. Wait for it to pause or "
            f"finish. If that process has died, its lease lapses within {self.lease:g} seconds."
        )

    def renew(self, row: Row, owner: str) -> bool:
        """Extend the lease. False if `owner` no longer owns the run."""
        sql = f"UPDATE brain_runs SET lease_end = {{now}} + ?, updated = {{now}} {_IF_OWNED}"
        return bool(self.db.change(sql, self.lease, row.number, owner))

    def change_owned(self, row: Row, owner: str, column: str, value: object) -> None:
        sql = f"UPDATE brain_runs SET {column} = ? {_IF_OWNED}"
        self.db.change(sql, value, row.number, owner)

    def append(self, row: Row, owner: str, position: int, body: str, files: Files) -> bool:
        """Commit one entry, with its new attachments. False if `owner` no longer owns the run."""
        add = (
            "INSERT INTO brain_entries WITH new (run, writer, position, body) AS (VALUES {rows}) "
            "SELECT number, position, body FROM new, brain_runs "
            "WHERE number = run AND owner = writer {hold} ON CONFLICT DO NOTHING"
        )
        values = row.number, owner, position, body

        def with_files(query: Query) -> None:
            query(add.replace("{rows}", "(?, ?, ?, ?)"), *values)
            if query(f"SELECT 1 FROM brain_runs {_IF_OWNED}", row.number, owner):
                add_files(query, f"run {row.number}", files)

        if files or len(body) > _LARGE:
            self.db.transaction(with_files)
        elif self.db.change_together(add, values):
            return True
        # No new row may also mean that the statement was sent twice, so ask who owns the run.
        return self.renew(row, owner)

    def release(
        self, row: Row, owner: str, standing: Standing | None, patient: bool = True
    ) -> None:
        """Give up ownership. A run that waits is due at once if it has mail that `row` lacks."""
        changes: dict[str, Sequence[Any]] = {"owner = ''": ()}
        if standing is not None:
            changes["status = ?, finished = ?, summary = ?"] = standing[:3]
            changes["needs = ?, updated = {now}"] = [standing.needs]
        if standing is not None and standing.due is not None:
            mail_seen = row.mail if standing.status == "suspended" else 2**31 - 1
            due = None if standing.due == math.inf else standing.due
            changes["due = CASE WHEN mail > ? THEN ? ELSE ? END"] = mail_seen, soon(), due
            changes["crashes = 0, aside = '', why = ?"] = [key(standing.why)]
        sql = f"UPDATE brain_runs SET {', '.join(changes)} {_IF_OWNED}"
        self.db.change(sql, *chain(*changes.values()), row.number, owner, patient=patient)

    def cancel(self, row: Row, due: float) -> None:
        """Take the run from its owner for good. A worker looks at it from the time `due` on."""
        self.db.upgrade()
        self.db.query(
            "UPDATE brain_runs SET status = 'cancelled', finished = ?, summary = '', owner = '', "
            "due = ?, aside = '', why = '', needs = 'unsorted', updated = {now} "
            "WHERE id = ? AND finished <> ? "
            "AND (finished = 0 OR owner <> '' OR status = 'stopped')",
            *(UNDO_DUE, due, row.key, UNDO_DUE),
        )

    def close_cancelled(self, row: Row) -> None:
        """Say that a cancelled run has nothing to undo."""
        self.db.query(
            "UPDATE brain_runs SET finished = 1, due = NULL "
            "WHERE id = ? AND finished = ? AND owner = ''",
            *(row.key, UNDO_DUE),
        )

    def bring_forward(self, row: Row, due: float) -> None:
        """Make the run due at once, if it is still due at that time."""
        self.db.query(
            "UPDATE brain_runs SET due = ? WHERE id = ? AND due = ?", soon(), row.key, due
        )

    # The rest is the queue.

    def free_and_due(self, runner: str, limit: int) -> list[Row]:
        """The runs of this name that have been due longest, and that no lease holds."""
        where = f"runner = ? AND {_DUE} AND {_FREE} ORDER BY due LIMIT ?"
        return self._rows(where, key(runner), time.time(), limit)

    def suspended(self) -> list[Row]:
        return self._rows("status = 'suspended'")

    def unfinished(self, runner: str) -> list[Row]:
        """The runs that may yet go on, of this name or, from an earlier release, of none."""
        named = "runner IN (?, '')" if has_queue(self.db) else "'' <> ?"
        return self._rows(f"finished <> 1 AND {named} ORDER BY number", key(runner))

    def end_dead_leases(self, runner: str) -> None:
        """Free the due runs whose owner is known to be dead, without waiting for its lease."""
        sql = f"SELECT id, owner FROM brain_runs WHERE runner = ? AND {_DUE} AND NOT {_FREE}"
        for id, owner in self.db.query(sql, key(runner), time.time()):
            if is_dead(owner):
                sql = "UPDATE brain_runs SET lease_end = 0 WHERE id = ? AND owner = ?"
                self.db.change(sql, id, owner)

    def all_due(self) -> list[str]:
        """The ids of the runs of any name that are due and have no live owner."""
        if not has_queue(self.db):
            return []
        sql = f"SELECT id, owner, {_FREE} FROM brain_runs WHERE {_DUE} ORDER BY due"
        rows = self.db.query(sql, time.time())
        return [from_key(id) for id, owner, is_free in rows if is_free or is_dead(owner)]

    def claim_if_due(self, row: Row, owner: str) -> tuple[Row, list[str]]:
        """Take over a run that is still due and has the owner in `row`. Gives its `snapshot`."""
        claim = (
            "UPDATE brain_runs SET owner = ?, lease_end = {now} + ?, why = '' "
            f"WHERE id = ? AND due <= ? AND owner = ? AND {_FREE}",
            *(owner, self.lease, row.key, time.time(), row.owner),
        )
        return self.snapshot(row.id, claim)

    def count_crash(self, row: Row, steps: int) -> int:
        """Note that the worker before this one died. Gives how many have, with no step finished."""
        [(before,)] = self.db.query("SELECT steps FROM brain_runs WHERE id = ?", row.key) or [(0,)]
        crashes = row.crashes + 1 if steps == before else 1
        sql = "UPDATE brain_runs SET crashes = ?, steps = ? WHERE id = ? AND owner = ?"
        self.db.change(sql, crashes, steps, row.key, row.owner)
        return crashes

    def set_aside(self, row: Row, mark: str, why: str, retry_in: float | None) -> None:
        """Keep a run from the workers that have this mark: for ever, or for `retry_in` seconds."""
        now = time.time()
        self.db.change(
            "UPDATE brain_runs SET status = 'suspended', owner = '', due = ?, why = ?, "
            "needs = CASE WHEN needs = '' THEN 'failure' ELSE needs END, "
            f"aside = replace(aside, ?, '') || ? WHERE id = ? AND due <= ? AND {_FREE}",
            *(retry_in and now + retry_in, key(why), mark, mark, row.key, now),
        )

    def take_up_again(self, runner: str, marks: Iterable[str]) -> None:
        """Make due the runs that were set aside under none of these marks."""
        self.db.change(
            "UPDATE brain_runs SET due = ? WHERE runner = ? AND aside <> '' AND owner = '' "
            "AND (due IS NULL OR due > ?) AND replace(replace(aside, ?, ''), ?, '') = aside",
            *(soon(), key(runner), time.time(), *marks),
        )

    def ask_to_leave(self, keys: list[str]) -> set[str]:
        """Ask the owners of these runs to stop at their next step. Gives the keys that have one."""
        owned = "WHERE owner <> '' AND id"
        select_in(self.db.query, f"UPDATE brain_runs SET why = ? {owned}", keys, LEAVE)
        rows = select_in(self.db.query, f"SELECT id FROM brain_runs {owned}", keys)
        return {id for (id,) in rows}


def having_tags(tags: Mapping[str, str]) -> list[Statement]:
    """The tests that a run has these tags."""
    test = "EXISTS (SELECT 1 FROM brain_tags t WHERE t.run = number AND name = ? AND value = ?)"
    return [(test, key(name), key(value)) for name, value in tags.items()]


def matching(tests: list[Statement]) -> Statement:
    """The test that all of these hold."""
    values = (value for test in tests for value in test[1:])
    return " AND ".join(["1 = 1", *(test[0] for test in tests)]), *values


def soon() -> float:
    """The `due` of a run that is to go on as soon as a worker is free."""
    return time.time() - _SKEW


def new_owner() -> str:
    """A name for one attempt: its machine, process id, process start time, and a random part."""
    owner = f"{_process(os.getpid())} {os.urandom(8).hex()}"
    _OUR_OWNERS.add(owner)
    return owner


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> str:
    return f"{_machine()} {pid} {_stat(pid)[1]}"


def is_dead(owner: str) -> bool:
    """Whether the owner has certainly ended. Of one on another machine, that is never known."""
    machine, number, began, _ = owner.split(" ")
    if machine != _machine():
        return False
    pid = int(number)
    if pid == os.getpid():
        return owner not in _OUR_OWNERS
    state, now_began = _stat(pid)
    if state:
        return state in "ZX" or now_began != began  # a zombie, or its pid has been reused
    return not _exists(pid)


@functools.cache
def _machine() -> str:
    """The host, its boot and its PID namespace: containers may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        with open("/proc/sys/kernel/random/boot_id") as file:
            parts.append(file.read().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return "/".join(parts).replace(" ", "_")


def _stat(pid: int) -> tuple[str, str]:
    """A process's state and start time from `/proc`, or `("", "-")` if that does not have them."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return "", "-"


def _exists(pid: int) -> bool:
    if sys.platform == "win32":  # where os.kill would end it
        import _winapi

        try:
            handle = _winapi.OpenProcess(0x1000, False, pid)  # PROCESS_QUERY_LIMITED_INFORMATION
        except OSError as error:
            return error.winerror != 87  # there is no such process
        try:
            return _winapi.GetExitCodeProcess(handle) == _winapi.STILL_ACTIVE
        finally:
            _winapi.CloseHandle(handle)
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
