"""Writing documents to the index's tables, and reading passages back.

A document's metadata: checking it, and filtering on it.
"""

from __future__ import annotations

import difflib
import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import Any

import attrs

from brain._runtime.events import warn
from brain._values import checks
from brain._values.plain import encodable
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval._passages import Passage
from brain.retrieval._results import Hit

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


_LONGEST_PATH = 4096  # SQLite refuses a very long pattern
_NO_FACTS = "$facts"  # no name in a `where` begins so


def checked(metadata: Mapping[str, Any] | None, name: str = "metadata") -> dict[str, Any]:
    """A copy of it, as it will come back from the index."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise WrongTypeError(f"{name} must be a dict, got {checks.describe(metadata)}.")
    copy = {}
    for key, value in metadata.items():
        checks.text(f"Each key of {name}", key)
        try:
            copy[key] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError, RecursionError):
            raise WrongTypeError(
                f"{name}[{key!r}] is {checks.describe(value)}, which JSON cannot hold."
                " Use text, a number, a boolean, None, or a list or dict of those."
            ) from None
    return copy


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if hasattr(value, "isoformat"):  # dates and times
        return value.isoformat()
    if hasattr(value, "tolist"):  # numpy's numbers, as a DataFrame gives them
        return value.tolist()
    raise TypeError


def labels(metadata: Mapping[str, Any]) -> set[bytes]:
    """A hash for each name and value; a list has one for each of its items."""
    return {label for name, value in metadata.items() for label in _labels(name, value)}


def _labels(name: str, value: Any) -> Iterator[bytes]:
    for each in value if isinstance(value, list) else [value]:
        same = int(each) if isinstance(each, float) and each.is_integer() else each
        yield hashlib.sha256(json.dumps([name, same], sort_keys=True).encode()).digest()[:16]


class Filter:
    """A `where`, as SQL. Values are written into it, since there may be more than can be bound."""

    def __init__(self, where: Mapping[str, Any] | None) -> None:
        self._queries: dict[str, tuple[str, str]] = {}  # for whole documents, and for passages
        for name, value in checked(where, "where").items():
            if name.startswith("$") or (
                isinstance(value, dict) and any(key.startswith("$") for key in value)
            ):
                raise ConfigError(
                    f"where has no operators, got {{{name!r}: {value!r}}}. Give each name a value,"
                    " or a list of values of which one must match."
                )
            wanted = ", ".join(f"x'{label.hex()}'" for label in _labels(name, value))
            labelled = f"FROM labels WHERE label IN ({wanted}) AND passage"
            whole = f"SELECT document {labelled} = 0"
            if name == "source" and (others := _by_pattern(value)):
                whole = f"SELECT document FROM ({whole} UNION ALL {others})"
            self._queries[name] = whole, f"SELECT passage {labelled} > 0"

    def __bool__(self) -> bool:
        return bool(self._queries)

    def __contains__(self, name: str) -> bool:
        return name in self._queries

    def leave_out_facts(self) -> None:
        """Those that `may_be_fact` knows. It reads every document, so first meet one."""
        has_id = "length(id) = 24 AND CAST(id AS TEXT) NOT GLOB '*[^0-9a-f]*'"
        others = f"""SELECT key AS document FROM documents
            WHERE NOT ({has_id} AND instr(metadata, '"namespace": '))"""
        self._queries[_NO_FACTS] = others, "SELECT passage FROM labels WHERE 0"

    def passages(self) -> list[str]:
        """For each name, a query for the keys of the passages that it allows."""
        return [
            f"{own} UNION ALL SELECT key FROM ({whole}) CROSS JOIN passages USING (document)"
            for whole, own in self._queries.values()
        ]

    def allows(self, passage: str) -> str:
        """A condition on the column that holds a passage's key."""
        return " AND ".join(f"{passage} IN ({query})" for query in self.passages()) or "1"

    def documents(self) -> str:
        """A query for the keys of the documents that match, or have a passage that does."""
        whole = " INTERSECT ".join(whole for whole, _ in self._queries.values())
        return f"{whole} UNION SELECT document FROM passages WHERE {self.allows('passages.key')}"

    def warn_of_unknown_names(self, db: Connection) -> None:
        """A misspelt name matches nothing, which looks as if there were nothing to find."""
        stored = "SELECT metadata FROM documents UNION ALL SELECT metadata FROM passages"
        for name in self._queries.keys() - {"source", _NO_FACTS}:
            used = f"SELECT 1 FROM ({stored}) WHERE instr(metadata, ?) LIMIT 1"
            if db.execute(used, (f"{json.dumps(name)}: ",)).fetchone():
                continue
            rows = db.execute(f"SELECT DISTINCT metadata FROM ({stored})")
            if names := {each for (row,) in rows for each in ("source", *json.loads(row))}:
                (nearest,) = difflib.get_close_matches(name.lower(), names, 1, cutoff=0)
                warn(f"where has {name!r}, which no document has. The nearest name is {nearest!r}.")


def _by_pattern(sources: Any) -> str:
    """A query for the documents in these folders or globs. An exact source means only itself."""
    rows = ", ".join(
        f"(x'{label.hex()}', CAST(x'{encodable(pattern).encode().hex()}' AS TEXT))"
        for source in (sources if isinstance(sources, list) else [sources])
        if isinstance(source, str) and 0 < len(source) <= _LONGEST_PATH and "\0" not in source
        for label in _labels("source", source)
        for pattern in _patterns(source)
    )
    return rows and (
        f"SELECT key FROM (VALUES {rows}) CROSS JOIN documents WHERE source GLOB column2"
        " AND NOT EXISTS (SELECT 1 FROM labels WHERE label = column1)"
    )


def _patterns(source: str) -> set[str]:
    """What a source may stand for, in the syntax of SQLite's GLOB."""
    path = source.replace(os.sep, "/").removeprefix("./") or "."
    patterns = {glob.escape(path.rstrip("/")) + "/*"}
    if "*" in path or "?" in path:  # brackets alone are commoner in a name, as in "report[1].md"
        path = path.replace("[!", "[^")
        patterns |= {path, path.replace("**/", "")}  # "**/" may be no folder at all
    elif path != source:
        patterns.add(glob.escape(path))
    return patterns
