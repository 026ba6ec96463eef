"""The size of an index's passages, which it remembers."""

from __future__ import annotations

from sqlite3 import Connection

from brain.errors import ConfigError
from brain.retrieval import _documents as documents
from brain.retrieval._database import Database
from brain.retrieval._passages import LIMIT


def stored(db: Connection) -> int:
    row = db.execute("SELECT value FROM settings WHERE name = 'passage_chars'").fetchone()
    return int(row[0]) if row else LIMIT


def choose(database: Database, size: int) -> None:
    """Only while the index is empty: it keeps no whole texts that could be cut again."""

    def work(db: Connection) -> None:
        if documents.count(db) and stored(db) != size:
            raise ConfigError(
                f"This index's documents were cut with passage_chars={stored(db)}, not {size}."
                " Leave passage_chars out to keep that size, or index them again in a new file."
            )
        db.execute("INSERT OR REPLACE INTO settings VALUES ('passage_chars', ?)", (size,))

    if database.read(stored) != size:
        database.write(work)
