"""What any process may send to a run, whoever owns it: events, decisions and actions.

Each is a row of `brain_inbox`, whose `name` is `event <id>`, `decision <the question's id>` or
`action <id>`. That name is unique in a run, so of two decisions on one question the first counts.
`position` counts a run's rows, as does `mail` in the run's own row, and `entries` is how long its
journal was then. An action is only a record, such as that a reviewer has tried the run again.

The rule: a run is never left asleep with news. The sender makes it due, or else its owner sees on
leaving that `mail` has grown.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from brain._runtime.record import MAX_EVENTS
from brain.stores._codec import pack, unpack
from brain.stores._database import Query, key
from brain.stores._references import add_files
from brain.stores._run_tables import Row, Tables, soon

# Why nothing was added.
ENDED, FULL, TAKEN, NOT_OWNED = "ended", "full", "taken", "not owned"

_WAKES = {"event": "status = 'suspended'", "decision": "TRUE", "action": "FALSE"}  # by its kind


class Letter(NamedTuple):
    """A row of the inbox. `read()` gives a new copy of its fields."""

    position: int
    entries: int
    kind: str
    id: str
    read: Callable[[], dict[str, Any]]


def letters(tables: Tables, row: Row, after: int) -> list[Letter]:
    """A run's inbox beyond this position, in order."""

    def decoded(body: str) -> Any:
        return unpack(body, tables.read_file)["fields"]

    rows = tables.db.query(
        "SELECT position, entries, name, body FROM brain_runs JOIN brain_inbox ON run = number "
        "WHERE id = ? AND position > ? ORDER BY position",
        *(row.key, after),
    )
    found = []
    for position, entries, name, body in rows:
        kind, _, id = name.partition(" ")
        found.append(Letter(position, entries, kind, id, functools.partial(decoded, body)))
    return found


def post(
    tables: Tables,
    run_id: str,
    kind: str,
    given: Mapping[str, dict[str, Any]],
    *,
    owner: str = "",
    runner: str = "",
    needs: str | None = None,
) -> str | None:
    """Add all of these to a run's inbox, or else none and say why.

    Args:
        tables: Those of the store.
        run_id: The run.
        kind: `"event"`, `"decision"` or `"action"`.
        given: The fields of each, by its id.
        owner: The run's owner, if that is who adds them. The run is then not made due.
        runner: The name for a run that an earlier release stored without one.
        needs: What the run then needs a person for, if that changes.
    """
    bodies, files = dict[str, str](), dict[str, bytes]()
    for id, fields in given.items():
        bodies[f"{kind} {id}"], attached = pack(fields=fields)
        files |= attached

    def work(query: Query) -> str | None:
        if (row := tables.find(run_id, query)) is None or (owner and row.owner != owner):
            return NOT_OWNED
        sql = "SELECT body FROM brain_inbox WHERE run = ? AND name = ?"
        found = {name: old for name in bodies for (old,) in query(sql, row.number, name)}
        if found:  # if they are these very ones, this transaction is being repeated
            return None if found == bodies else TAKEN
        has_ended = row.finished and not row.owner and row.status not in ("suspended", "queued")
        if has_ended and kind != "action":
            return ENDED
        if kind == "event" and row.mail >= MAX_EVENTS:
            sql = "SELECT count(*) FROM brain_inbox WHERE run = ? AND name > 'event'"
            if query(sql, row.number)[0][0] >= MAX_EVENTS:
                return FULL
        for position, (name, body) in enumerate(bodies.items(), row.mail + 1):
            query(
                "INSERT INTO brain_inbox SELECT ?, ?, ?, max(position) + 1, ? FROM brain_entries "
                "WHERE run = ?",
                *(row.number, name, position, body, row.number),
            )
        add_files(query, f"run {row.number}", files)
        # The column `status` is what the last owner left, though another may have the run now.
        wakes = "FALSE" if owner else _WAKES[kind]
        is_answered = kind == "decision" and needs == "" and row.status == "suspended"
        query(
            "UPDATE brain_runs SET mail = ?, runner = ?, needs = coalesce(?, needs), "
            "status = coalesce(?, status), updated = {now}, "
            f"due = CASE WHEN {wakes} THEN ? ELSE due END WHERE number = ?",
            *(row.mail + len(bodies), row.runner or key(runner), needs),
            "queued" if is_answered else None,
            *(min(row.due or math.inf, soon()), row.number),
        )
        return None

    tables.db.upgrade()
    return tables.db.transaction(work)
