"""Questions about all of a store's runs: their model calls, and which need a person.

The calls are read from the journals, and not from the runs' trees. Only a journal has the time of
day, and tells apart the tries of a call that was made again.
"""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from brain._values import checks
from brain._values.span import DONE, HIDDEN, Span
from brain._values.table import Columns, cell, data_frame
from brain._values.usage import NOTHING, Usage
from brain.errors import StoreError, UnknownRunError
from brain.stores._codec import Codec
from brain.stores._database import from_key
from brain.stores._entries import Entries
from brain.stores._needs import FAILURE, NEEDS
from brain.stores._run_tables import IN_NEED, STATUS, Row, Tables, having_tags, is_dead, matching
from brain.stores._stored_run import StoredRun

_PAGE = 100  # runs that are read at a time
_TYPES = {
    "run_id": str,
    "time": datetime.datetime,
    **dict.fromkeys(["step", "path", "model"], str),
    **dict.fromkeys(["ok", "cached"], bool),
    **dict.fromkeys(attrs.fields_dict(Usage), int),
    "usd": float,
}


def calls_frame(tables: Tables, since: datetime.datetime | datetime.timedelta | None) -> Any:
    """What `Store.to_frame` gives."""
    kinds = datetime.datetime | datetime.timedelta | None
    checks.instance("since must be a datetime or a timedelta", since, kinds)
    if isinstance(since, datetime.timedelta):
        since = datetime.datetime.now(datetime.UTC) - since
    start = 0.0 if since is None else since.timestamp()
    columns: Columns = {name: [] for name in _TYPES}
    for run_id, bodies in _journals(tables, start):
        with tables.reading(run_id):
            for call in _calls_in(bodies):
                if call["at"] >= start:
                    time = datetime.datetime.fromtimestamp(call["at"], datetime.UTC)
                    row = {"run_id": run_id, "time": time, **call, **attrs.asdict(call["cost"])}
                    for name, cells in columns.items():
                        cells.append(cell(row[name]))
    frame = data_frame(columns, types=_TYPES).astype({"time": "datetime64[us, UTC]"})
    return frame.sort_values("time", kind="stable", ignore_index=True)


def _journals(tables: Tables, start: float) -> Iterator[tuple[str, list[str]]]:
    """The id and the entries of each run that may have been worked on since `start`."""
    # An owner may write without moving `updated`, but it always has a lease.
    recent = "(updated >= ? OR lease_end >= ? OR owner <> '')"
    sql = (
        "SELECT number, id, body FROM brain_entries JOIN (SELECT number, id FROM brain_runs "
        f"WHERE number > ? AND {recent} ORDER BY number LIMIT {_PAGE}) AS page ON run = number "
        "ORDER BY number, position"
    )
    last = 0
    while rows := tables.db.query(sql, last, start, start):
        journals: dict[str, list[str]] = {}
        for _, key, body in rows:
            journals.setdefault(key, []).append(body)
        yield from ((from_key(key), bodies) for key, bodies in journals.items())
        last = rows[-1][0]


def _calls_in(bodies: list[str]) -> list[dict[str, Any]]:
    """One run's calls. A span may be written many times, so each counts what it has gained."""
    entries = Entries(Codec(fetch=lambda _: b""))  # no attachment is needed
    calls: list[dict[str, Any]] = []
    latest: dict[int, dict[str, Any]] = {}  # the last call of each span
    for position, entry in enumerate(map(entries.read, bodies)):
        for span, before in sorted(entry["spans"], key=lambda pair: pair[0].number):
            # Only a fork has spans in its first entry, and the run that it copied paid for those.
            if position == 0 or span.kind not in ("model", "spend"):
                continue
            cost = span._own_usage - (before._own_usage if before else NOTHING)
            is_hit = _is_cache_hit(span) and not (before and _is_cache_hit(before))
            if is_hit or cost.model_calls > 0 or (span.kind == "spend" and before is None):
                path = [each.name for each in entries.line(span)[:-1] if each.kind not in HIDDEN]
                latest[span.number] = {"step": path[-1], "path": "/".join(path), "cost": NOTHING}
                latest[span.number] |= {"at": entry["at"], "cached": is_hit}
                calls.append(latest[span.number])
            if call := latest.get(span.number):  # in flight, it was written before it had a cost
                call["cost"] += cost
                call["ok"] = span.ok
                call["model"] = (span._notes.model or span.name) if span.kind == "model" else None
    return calls


def _is_cache_hit(span: Span) -> bool:
    return span.cached and span._state == DONE


# Finding and counting the runs that need a person. `_needs.py` says which do.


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
