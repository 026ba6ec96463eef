"""An index's vectors as one numpy array, which stays in memory from one search to the next.

What has changed since is noted in temporary tables. Those are no part of the file, are rolled
back with a failed transaction, and end with their connection.
"""

from __future__ import annotations

from sqlite3 import Connection, Cursor
from typing import Any

import numpy

from brain.retrieval._metadata import Filter

_MOST_FILTERS = 8  # that are kept, at one byte a passage
_NOTES = (
    "CREATE TEMP TABLE IF NOT EXISTS loaded (version INTEGER)",
    "CREATE TEMP TABLE IF NOT EXISTS changed (passage INTEGER PRIMARY KEY)",
    *(
        f"CREATE TEMP TRIGGER IF NOT EXISTS on_{change} AFTER {change} ON vectors"
        f" BEGIN INSERT OR IGNORE INTO changed VALUES ({row}.passage); END"
        for change, row in (("insert", "new"), ("delete", "old"))
    ),
)


class Matrix:
    """A row for each vector, and some to spare. The keys of the rows that are `_live` ascend."""

    def __init__(self, db: Connection, numbers: int) -> None:
        for statement in (*_NOTES, "DELETE FROM changed", "DELETE FROM loaded"):
            db.execute(statement)
        db.execute("INSERT INTO loaded SELECT data_version FROM pragma_data_version")
        (count,) = db.execute("SELECT count(*) FROM passages").fetchone()
        room = count + count // 8 + 16
        self._vectors = numpy.empty((room, numbers), "<f4")
        self._keys, self._live = numpy.zeros(room, "int64"), numpy.zeros(room, bool)
        self._used = 0
        self._filters: dict[str, Any] = {}
        self._append(db.execute("SELECT passage, vector FROM vectors ORDER BY passage"))

    def catch_up(self, db: Connection) -> bool:
        """Take in this connection's writes. False if another has written, or there is no room."""
        current = "SELECT 1 FROM loaded JOIN pragma_data_version ON version = data_version"
        is_noted = db.execute("SELECT 1 FROM sqlite_temp_master WHERE name = 'loaded'").fetchone()
        if not is_noted or not db.execute(current).fetchone():
            return False
        changed = _keys(db, "SELECT passage FROM changed")
        if self._used + len(changed) > len(self._keys):
            return False
        if len(changed):
            self._filters.clear()
            self._live &= ~numpy.isin(self._keys, changed)
            new = "SELECT passage, vector FROM vectors WHERE passage IN changed ORDER BY passage"
            self._append(db.execute(new))
            db.execute("DELETE FROM changed")
        return True

    def similarities(self, db: Connection, query: bytes, where: Filter) -> _Cosines:
        allowed = self._live
        for passages in where.passages():
            allowed = allowed & self._rows_of(db, passages)
        (rows,), numbers = allowed.nonzero(), numpy.frombuffer(query, "<f4")
        if len(rows) < self._used // 16:  # few enough to copy
            return _Cosines(self._keys[rows], self._vectors[rows] @ numbers)
        return _Cosines(self._keys[rows], (self._vectors[: self._used] @ numbers)[rows])

    def _append(self, rows: Cursor) -> None:
        while batch := rows.fetchmany(64):
            keys, vectors = zip(*batch, strict=True)
            span = slice(self._used, self._used + len(keys))
            self._vectors[span] = numpy.frombuffer(b"".join(vectors), "<f4").reshape(len(keys), -1)
            self._keys[span], self._live[span], self._used = keys, True, span.stop

    def _rows_of(self, db: Connection, passages: str) -> Any:
        if passages not in self._filters:
            if len(self._filters) == _MOST_FILTERS:
                self._filters.clear()
            self._filters[passages] = numpy.isin(self._keys, _keys(db, passages))
        return self._filters[passages]


class _Cosines:
    def __init__(self, keys: Any, cosines: Any) -> None:
        self._keys, self._cosines = keys, cosines

    def best(self, count: int) -> list[int]:
        cosines = self._cosines
        least = numpy.partition(cosines, -count)[-count] if count < len(cosines) else -numpy.inf
        (places,) = numpy.nonzero(cosines >= least)
        places = places[numpy.argsort(-cosines[places], kind="stable")[:count]]
        return list(self._keys[places].tolist())

    def of(self, key: int) -> float:
        return float(self._cosines[self._keys.searchsorted(key)])


def _keys(db: Connection, passages: str) -> Any:
    # As one text, so that Python makes no object for each.
    (listed,) = db.execute(f"SELECT group_concat(passage) FROM ({passages})").fetchone()
    return numpy.fromstring(listed or "", "int64", sep=",")
