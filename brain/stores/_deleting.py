"""Deleting runs, and erasing a user: their runs, and what those left in the store.

A turn, a cached reply or a shared budget outlives the run that used it, so `brain_uses` says which
runs used each. When a run is deleted or pruned, those rows pass to a number below zero that stands
for all the runs with its tags, and `brain_tags` keeps the digests of the tags under that number.

The rule: what another user's run has also used stays.
"""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping

from brain._values.plain import digest
from brain.errors import StoreError, UnknownRunError
from brain.stores._database import Query, Rows, key, select_in
from brain.stores._references import release_files, release_histories
from brain.stores._run_tables import NOT_UNDONE, REQUESTS, Row, Tables
from brain.stores._stored_run import StoredRun
from brain.stores._turn_tables import erase_turns

_PATIENCE = 10.0  # seconds for which SQLite's log may be in use


def delete(tables: Tables, row: Row) -> None:
    _delete_where(tables, "id = ?", row.key)


def prune(tables: Tables, seconds: float) -> int:
    """Delete the runs that ended so long ago, unless a person has yet to see to them."""
    over = "owner = '' AND finished = 1 AND status <> 'stopped' AND updated <= {now} - ?"
    settled = f"needs <> 'outcome' AND replace(summary, '{NOT_UNDONE}', '') = summary"
    return _delete_where(tables, f"{over} AND {settled}", seconds)


def _delete_where(tables: Tables, condition: str, value: object) -> int:
    sql = f"SELECT number, id FROM brain_runs WHERE {condition} ORDER BY number {{take}}"
    tables.db.upgrade()
    count = tables.db.transaction(lambda query: _delete_runs(query, query(sql, value)))
    tables.db.compact()
    return count


def _delete_runs(query: Query, runs: Rows) -> int:
    """In a transaction that has locked them, delete the runs with these numbers and keys."""
    for number, _ in runs:
        _pass_uses_on(query, number)
        query("DELETE FROM brain_runs WHERE number = ?", number)
        for table in ("brain_entries", "brain_tags", "brain_inbox"):
            query(f"DELETE FROM {table} WHERE run = ?", number)
    if query("SELECT 1 FROM brain_formats WHERE name = ?", REQUESTS):
        select_in(query, "DELETE FROM brain_requests WHERE run", [run for _, run in runs])
    release_histories(query, [run for _, run in runs])
    for number, _ in runs:  # last, to take locks in the same order as a writer
        release_files(query, f"run {number}")
    return len(runs)


def _pass_uses_on(query: Query, number: int) -> None:
    """So that `erase` still finds what a run has left, once the run itself is gone."""
    if not query("SELECT 1 FROM brain_uses WHERE run = ? LIMIT 1", number):
        return
    tags = query("SELECT name, value FROM brain_tags WHERE run = ?", number)
    digests = sorted(digest(*tag) for tag in tags)
    heir = -1 - int(digest(digests)[:15], 16)
    for each in digests:
        query("INSERT INTO brain_tags VALUES (?, ?, '') ON CONFLICT DO NOTHING", heir, each)
    sql = "INSERT INTO brain_uses SELECT ?, kind, name FROM brain_uses WHERE run = ?"
    query(f"{sql} ON CONFLICT DO NOTHING", heir, number)
    query("DELETE FROM brain_uses WHERE run = ?", number)


def erase(tables: Tables, tags: Mapping[str, str]) -> int:
    """Delete the runs that have all these tags, and what only they used. Gives how many runs."""
    pairs = [(key(name), key(value)) for name, value in tags.items()]
    tables.db.upgrade()
    runs = (row for row, _ in tables.listed(None, tags, None, None))
    of_old_runs = {use for row in runs for use in _uses_on_record(tables, row.id)}

    def work(query: Query) -> int:
        numbers = _tagged(query, pairs)
        uses = set(of_old_runs)
        locked = "SELECT number, id FROM brain_runs WHERE number = ? {take}"
        gone = [row for number in numbers for row in query(locked, number)]
        for number in (*numbers, *_tagged(query, [(digest(*pair), "") for pair in pairs])):
            uses.update(query("SELECT kind, name FROM brain_uses WHERE run = ?", number))
            query("DELETE FROM brain_uses WHERE run = ?", number)
            query("DELETE FROM brain_tags WHERE run = ?", number)
        sql = "SELECT 1 FROM brain_uses WHERE kind = ? AND name = ? LIMIT 1"
        own = sorted(use for use in uses if not query(sql, *use))
        kinds = {kind for (kind,) in query("SELECT name FROM brain_formats")}
        if "conversations" in kinds:
            erase_turns(query, [name for kind, name in own if kind == "turn"])
        for kind, name in own:
            if kind == "budget":
                query("DELETE FROM brain_spent WHERE name = ?", name)
                query("DELETE FROM brain_held WHERE name = ?", name)
            elif kind == "reply" and "cache" in kinds:
                query("DELETE FROM brain_replies WHERE sample = ?", name)
        return _delete_runs(query, gone)

    count, give_up = tables.db.transaction(work), time.monotonic() + _PATIENCE
    while not tables.db.compact():
        if time.monotonic() > give_up:
            raise StoreError(
                f"The runs are erased, but {tables.db.name}-wal still has their text, since "
                "another connection is in the middle of reading. End that, and call erase again."
            )
        time.sleep(0.01)
    return count


def _tagged(query: Query, pairs: list[tuple[str, str]]) -> list[int]:
    sql = "SELECT run FROM brain_tags WHERE name = ? AND value = ?"
    return sorted(set.intersection(*({run for (run,) in query(sql, *pair)} for pair in pairs)))


def _uses_on_record(tables: Tables, run_id: str) -> Iterator[tuple[str, str]]:
    """A run from before format 4 has no rows of uses, but its journal names turns and replies."""
    with contextlib.suppress(StoreError, UnknownRunError):  # a damaged run must be erased too
        if (run := StoredRun(tables, run_id).read()).format < 4:
            for span in run.tree._everything():
                yield from (("turn", key(turn)) for turn in span._notes.turns)
                if span._notes.sample:
                    yield "reply", span._notes.sample
                if isinstance(span._returned, uuid.UUID):  # the key of a chat's turn in format 2
                    yield "turn", span._returned.hex
