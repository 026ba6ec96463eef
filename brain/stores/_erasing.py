"""Erasing a user: their runs, and what those left in the store.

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
from brain.stores._database import Query, key
from brain.stores._run_tables import Tables, delete_runs
from brain.stores._stored_run import StoredRun
from brain.stores._turn_tables import erase_turns

_PATIENCE = 10.0  # seconds for which SQLite's log may be in use
_DELETES = {
    "reply": ["DELETE FROM brain_replies WHERE sample = ?"],
    "budget": ["DELETE FROM brain_spent WHERE name = ?", "DELETE FROM brain_held WHERE name = ?"],
}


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
            for sql in _DELETES.get(kind, ()) if kind != "reply" or "cache" in kinds else ():
                query(sql, name)
        delete_runs(query, gone)
        return len(gone)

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
