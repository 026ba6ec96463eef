"""Writing documents to the index's tables, and reading passages back."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any

import attrs

from brain._values.plain import encodable
from brain.retrieval._hit import Hit
from brain.retrieval._metadata import Filter, labels
from brain.retrieval._passages import Passage

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # a terminal's codes, which stick to the next word
_LONGEST_TITLE = 300  # every passage is filed under it


@attrs.frozen
class Document:
    """A document, ready to store. `stamp` and `digest` tell whether a file has changed."""

    id: str
    source: str
    metadata: dict[str, Any]
    passages: list[Passage]
    stamp: str | None = None
    digest: str | None = None

    def searched_texts(self) -> list[str]:
        """Each passage below its title and headings, which often hold its subject."""
        title = self.metadata.get("title")
        above = [encodable(title[:_LONGEST_TITLE])] if isinstance(title, str) and title else []
        return [
            "\n".join([*dict.fromkeys([*above, *each.subjects]), each.text])
            for each in self.passages
        ]


def tidy(text: str) -> str:
    """The same text, whichever system saved it."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", " ")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return unicodedata.normalize("NFC", encodable(text))


def content_id(text: str, metadata: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([text, metadata], sort_keys=True).encode()).hexdigest()[:16]


def write(
    db: Connection,
    document: Document,
    texts: Sequence[str],
    terms: Sequence[str],
    vectors: Sequence[bytes],
) -> None:
    """Store or replace a document, given what each of its passages is searched by."""
    remove(db, keys_of(db, document.id))
    source = encodable(document.source)
    row = _raw(document.id), source, json.dumps(document.metadata), document.stamp, document.digest
    key = db.execute("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
    marks = [(key, 0, label) for label in labels({"source": source, **document.metadata})]
    for number, passage in enumerate(document.passages):
        own = passage.metadata
        at = db.execute(
            "INSERT INTO passages VALUES (NULL, ?, ?, ?)", (key, passage.text, json.dumps(own))
        ).lastrowid
        assert at is not None
        db.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (at, terms[number]))
        if vectors:
            above = texts[number].removesuffix(passage.text)
            db.execute("INSERT INTO vectors VALUES (?, ?, ?)", (at, vectors[number], above))
        # A document's own metadata wins, so that a filter on it always means what its user meant.
        own = {name: value for name, value in own.items() if name not in document.metadata}
        marks += ((key, at, label) for label in labels(own))
    db.executemany("INSERT INTO labels VALUES (?, ?, ?)", marks)


def keys_of(db: Connection, id: str) -> list[int]:
    return [key for (key,) in db.execute("SELECT key FROM documents WHERE id = ?", (_raw(id),))]


def keys_from(db: Connection, source: str) -> list[int]:
    query = "SELECT key FROM documents WHERE source = ? ORDER BY key"
    return [key for (key,) in db.execute(query, (encodable(source),))]


def keys_where(db: Connection, where: Filter) -> list[int]:
    return [key for (key,) in db.execute(where.documents())]


def remove(db: Connection, keys: Iterable[int]) -> None:
    for key in keys:
        passages = db.execute("SELECT key FROM passages WHERE document = ?", (key,)).fetchall()
        db.executemany("DELETE FROM words WHERE rowid = ?", passages)
        db.executemany("DELETE FROM vectors WHERE passage = ?", passages)
        db.execute("DELETE FROM passages WHERE document = ?", (key,))
        db.execute("DELETE FROM labels WHERE document = ?", (key,))
        db.execute("DELETE FROM documents WHERE key = ?", (key,))


def count(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM documents").fetchone()[0])


def hit(db: Connection, passage: int, score: float) -> Hit:
    id, text, source, shared, own = db.execute(
        "SELECT id, text, source, documents.metadata, passages.metadata FROM passages"
        " JOIN documents ON documents.key = document WHERE passages.key = ?",
        (passage,),
    ).fetchone()
    return Hit(_id(id), text, score, source, json.loads(own) | json.loads(shared))


def hits_of(db: Connection, document: int) -> list[Hit]:
    keys = db.execute("SELECT key FROM passages WHERE document = ? ORDER BY key", (document,))
    return [hit(db, key, 0.0) for (key,) in keys]


def embedded_example(db: Connection) -> tuple[str, bytes] | None:
    """One text that was embedded, and its vector."""
    query = "SELECT above, text, vector FROM vectors JOIN passages ON key = passage LIMIT 1"
    row = db.execute(query).fetchone()
    return (row[0] + row[1], row[2]) if row else None


def file_state(db: Connection, id: str) -> tuple[str, str, dict[str, Any]]:
    """The stamp, digest and metadata with which a file was stored."""
    query = "SELECT stamp, digest, metadata FROM documents WHERE id = ? AND digest IS NOT NULL"
    stamp, digest, metadata = db.execute(query, (_raw(id),)).fetchone() or ("", "", "{}")
    return stamp, digest, json.loads(metadata)


def restamp(db: Connection, id: str, stamp: str, digest: str, old_digest: str) -> None:
    query = "UPDATE documents SET stamp = ?, digest = ? WHERE id = ? AND digest = ?"
    db.execute(query, (stamp, digest, _raw(id), old_digest))


def has_passages(db: Connection, id: str, passages: list[Passage]) -> bool:
    """Whether these are the very passages that are stored for a document."""
    query = (
        "SELECT text, passages.metadata FROM passages JOIN documents ON documents.key = document"
        " WHERE id = ? ORDER BY passages.key"
    )
    stored = db.execute(query, (_raw(id),)).fetchall()
    return stored == [(each.text, json.dumps(each.metadata)) for each in passages]


def files_under(db: Connection, folder: str) -> dict[str, str]:
    """The source of each stored file below a folder, by id."""
    start = _raw(folder.rstrip("/") + "/")
    query = "SELECT id, source FROM documents WHERE id > ? AND id < ? AND digest IS NOT NULL"
    return {_id(id): source for id, source in db.execute(query, (start, start + b"\xff"))}


def _raw(id: str) -> bytes:
    return id.encode("utf-8", "surrogatepass")


def _id(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")
