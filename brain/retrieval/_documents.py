"""Documents in the index's tables: cut into passages, written, read back and filtered.

Each name and value of the metadata is stored as a hash, called a label. So a filter is a lookup in
one indexed table, whatever the type of the value. The functions that take `db` are called inside a
transaction of `Database`.
"""

from __future__ import annotations

import difflib
import glob
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from sqlite3 import Connection
from typing import Any

import attrs

from brain._runtime.events import warn
from brain._values import checks
from brain._values.plain import encodable
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval._results import Hit

_LONGEST_TITLE = 300  # it is indexed again with every passage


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
        """Each passage's text after its title and headings, which often name its subject."""
        title = self.metadata.get("title")
        above = [encodable(title[:_LONGEST_TITLE])] if isinstance(title, str) and title else []
        return [
            "\n".join([*dict.fromkeys([*above, *each.subjects]), each.text])
            for each in self.passages
        ]


def json_hash(value: Any) -> str:
    """The SHA-256 of JSON data, in hex. Ids, labels and stamps in users' files are made of it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write(db: Connection, document: Document, terms: list[str], vectors: list[bytes]) -> None:
    """Store or replace a document. `vectors` is empty if the index has no embedder."""
    remove(db, keys_of(db, document.id))
    source, texts = encodable(document.source), document.searched_texts()
    about = json.dumps(document.metadata)
    row = _id_bytes(document.id), source, about, document.stamp, document.digest
    key = db.execute("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
    label_rows = [(key, 0, label) for label in _labels_of({"source": source, **document.metadata})]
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
        # Where a passage and its document have the same name, only the document's value is used,
        # since that is the one that the user gave and filters on.
        own = {name: value for name, value in own.items() if name not in document.metadata}
        label_rows += ((key, at, label) for label in _labels_of(own))
    db.executemany("INSERT INTO labels VALUES (?, ?, ?)", label_rows)


def keys_of(db: Connection, *ids: str) -> list[int]:
    """The keys of those of these documents that exist. A key is a document's row number."""
    query = "SELECT key FROM documents WHERE id = ?"
    return [key for id in ids for (key,) in db.execute(query, (_id_bytes(id),))]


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


def hit_of(db: Connection, passage: int, score: float) -> Hit:
    id, text, source, shared, own = db.execute(
        "SELECT id, text, source, documents.metadata, passages.metadata FROM passages"
        " JOIN documents ON documents.key = document WHERE passages.key = ?",
        (passage,),
    ).fetchone()
    return Hit(_id_text(id), text, score, source, json.loads(own) | json.loads(shared))


def passages_of(db: Connection, id: str) -> list[Hit]:
    """All the passages, in order, of the document with this id, or else of those with this source.

    A file's id is its absolute path, but people know it by the path that they gave.
    """
    by_source = "SELECT key FROM documents WHERE source = ? ORDER BY key"
    keys = keys_of(db, id) or [key for (key,) in db.execute(by_source, (encodable(id),))]
    if not keys:
        raise ConfigError(f"The index has no document {id!r}. Give the id or the source of a hit.")
    query = "SELECT key FROM passages WHERE document = ? ORDER BY key"
    return [hit_of(db, passage, 0.0) for key in keys for (passage,) in db.execute(query, (key,))]


def file_state(db: Connection, id: str) -> tuple[str, str, dict[str, Any]]:
    """The stamp, digest and metadata with which a file was stored."""
    query = "SELECT stamp, digest, metadata FROM documents WHERE id = ? AND digest IS NOT NULL"
    stamp, digest, metadata = db.execute(query, (_id_bytes(id),)).fetchone() or ("", "", "{}")
    return stamp, digest, json.loads(metadata)


def restamp(db: Connection, id: str, stamp: str, digest: str, seen: object) -> None:
    """Record that a file is up to date, unless its stamp and digest are no longer those `seen`."""
    if file_state(db, id)[:2] == seen:
        query = "UPDATE documents SET stamp = ?, digest = ? WHERE id = ?"
        db.execute(query, (stamp, digest, _id_bytes(id)))


def forget(db: Connection, id: str, seen: object) -> None:
    """Remove a file, unless another process has stored it since its stamp and digest were seen."""
    if file_state(db, id)[:2] == seen:
        remove(db, keys_of(db, id))


def stored_passages(db: Connection, id: str) -> list[Passage]:
    """A document's passages, as they were before they were stored."""
    found = []
    for text, metadata in _passage_rows(db, id):
        place = json.loads(metadata)
        headings = [place.pop("heading")] if "heading" in place else []
        if path := place.pop("heading_path", ""):
            headings[:0] = path.removesuffix(f" > {headings[0]}").split(" > ")
        found.append(Passage(text, tuple(headings), place))
    return found


def has_passages(db: Connection, id: str, passages: list[Passage]) -> bool:
    """Whether these are the very passages that are stored for a document."""
    return _passage_rows(db, id) == [(each.text, json.dumps(each.metadata)) for each in passages]


def _passage_rows(db: Connection, id: str) -> list[tuple[str, str]]:
    query = (
        "SELECT text, passages.metadata FROM passages JOIN documents ON documents.key = document"
        " WHERE id = ? ORDER BY passages.key"
    )
    return db.execute(query, (_id_bytes(id),)).fetchall()


def files_under(db: Connection, folder: str) -> dict[str, str]:
    """The source of each stored file below a folder, by id."""
    start = _id_bytes(folder.rstrip("/") + "/")
    query = "SELECT id, source FROM documents WHERE id > ? AND id < ? AND digest IS NOT NULL"
    return {_id_text(id): source for id, source in db.execute(query, (start, start + b"\xff"))}


def files_with_source(db: Connection, source: str) -> dict[str, str]:
    """The stamp of each stored file that was added under this path, by id."""
    query = (
        "SELECT id, stamp FROM labels JOIN documents ON key = document"
        " WHERE label = ? AND digest IS NOT NULL"
    )
    return {_id_text(id): stamp for id, stamp in db.execute(query, [*_labels("source", source)])}


def rename(db: Connection, new_ids: Mapping[str, str]) -> None:
    """Give documents new ids. One whose new id is taken is removed."""
    for old, new in new_ids.items():
        query = "UPDATE OR IGNORE documents SET id = ? WHERE id = ?"
        db.execute(query, (_id_bytes(new), _id_bytes(old)))
        remove(db, keys_of(db, old))


def _id_bytes(id: str) -> bytes:
    return id.encode("utf-8", "surrogatepass")


def _id_text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


_LONGEST_PATH = 4096  # SQLite refuses a very long pattern
_NO_FACTS = "$facts"  # the key of an added condition. A name in a `where` cannot start with "$"


def checked(metadata: Mapping[str, Any] | None, name: str = "metadata") -> dict[str, Any]:
    """A checked copy of metadata or a filter, as it will be after a round trip through JSON."""
    if metadata is None:
        return {}
    checks.instance(f"{name} must be a dict", metadata, Mapping)
    copy = {}
    for key, value in metadata.items():
        checks.text(f"Each key of {name}", key)
        try:
            copy[key] = json.loads(json.dumps(value, default=_as_json))
        except (TypeError, ValueError, RecursionError):
            raise WrongTypeError(
                f"{name}[{key!r}] is {checks.describe(value)}, which JSON cannot hold."
                " Use text, a number, a boolean, None, or a list or dict of those."
            ) from None
    return copy


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if hasattr(value, "isoformat"):  # dates and times
        return value.isoformat()
    if hasattr(value, "tolist"):  # numpy's numbers, as a DataFrame gives them
        return value.tolist()
    raise TypeError


def _labels_of(metadata: Mapping[str, Any]) -> set[bytes]:
    """A label for each name and value. A list has one for each of its items."""
    return {label for name, value in metadata.items() for label in _labels(name, value)}


def _labels(name: str, value: Any) -> Iterator[bytes]:
    for each in value if isinstance(value, list) else [value]:
        same = int(each) if isinstance(each, float) and each.is_integer() else each
        yield bytes.fromhex(json_hash([name, same]))[:16]


class Filter:
    """A `where=` as SQL.

    Its values are written into the SQL as hex, since there may be more than SQLite can bind.
    """

    def __init__(self, where: Mapping[str, Any] | None) -> None:
        # For each name: a query for the documents that match, and one for single passages that do.
        self._queries: dict[str, tuple[str, str]] = {}
        for name, value in checked(where, "where").items():
            keys = [name, *value] if isinstance(value, dict) else [name]
            if any(key.startswith("$") for key in keys):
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
        """Also exclude what `may_be_fact` takes for a fact of a `SemanticMemory`.

        This scans every document, so call it only once a search has met such a fact.
        """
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
        """An SQL condition that the passage whose key is in the column `passage` matches."""
        return " AND ".join(f"{passage} IN ({query})" for query in self.passages()) or "1"

    def documents(self, db: Connection) -> list[int]:
        """The keys of the documents that match, or have a passage that does."""
        whole = " INTERSECT ".join(whole for whole, _ in self._queries.values())
        query = f"{whole} UNION SELECT document FROM passages WHERE {self.allows('passages.key')}"
        return [key for (key,) in db.execute(query)]

    def warn_of_unknown_names(self, db: Connection) -> None:
        """Warn of a name that no document has, since a typo would look like an empty result."""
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
    """A query for the documents whose source is in one of these folders or matches a glob.

    If a document has exactly that source, it is not also read as a folder or a glob.
    """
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


# Cuts a document into passages that are short enough for a small model.
#
# A reader gives blocks, such as paragraphs and tables. Long ones are cut at the most natural break
# that will do, and short ones are joined. A passage never spans two headings or two pages.


DEFAULT_SIZE = 1000  # characters of English: about 220 tokens
_SHORT = 0.3  # a block below this share of the limit says too little alone, and joins a neighbour

# A character of Chinese, Japanese or Korean says about as much as three letters.
_DENSE = re.compile("[\u3040-\u9fff\uac00-\ud7af]+")
_SENTENCE = re.compile(
    r"""[.!?…](?<!\b[A-Z]\.)(?<!\b[DMS][rt]\.)(?<!\bMrs\.)["'”’»)\]]*\s+(?=[^\sa-z])"""
    r"|[。！？｡।॥؟۔։።။។][」』”）]*\s*"
    r"|\n(?=[ \t]*(?:[-*+•]|\d+[.)])\s)"
)
_STOP = re.compile(r"[.!?]\s+")  # the end of a sentence, in text without capitals
_CLAUSE = re.compile(r"[,;:]\s+|[，、；：،؛]\s*")
_LINE = re.compile(r"\n")
_SPACE = re.compile(r"\s+")
_LABEL = re.compile(r".{0,79}[^\s.!?…。！？\"”)]|.{0,200}:")  # one line that names what follows
# Where to cut, from the best place to the worst.
_PROSE_BREAKS = (_SENTENCE, _STOP, _LINE, _CLAUSE, _SPACE)
_LINE_BREAKS = (re.compile(r"\n\n+"), _LINE, _SENTENCE, _CLAUSE, _SPACE)


@attrs.frozen
class Passage:
    """The unit that is searched: a piece of a block, or several short blocks.

    Attributes:
        headings: Those above it, from the outermost in.
        place: Where it is in the file, such as `{"page": 3}`.
    """

    text: str
    headings: tuple[str, ...]
    place: dict[str, Any]

    @property
    def subjects(self) -> tuple[str, ...]:
        """Its headings, or the name of its sheet, which are searched along with its text."""
        return (self.place["sheet"],) if "sheet" in self.place else self.headings

    @property
    def metadata(self) -> dict[str, Any]:
        found = {**self.place, "heading": self.headings[-1]} if self.headings else {**self.place}
        if len(self.headings) > 1:
            found["heading_path"] = " > ".join(self.headings)
        return found


@attrs.frozen
class Block(Passage):
    """A paragraph, table or piece of code, as a reader found it: a passage before any cutting.

    Attributes:
        lines: Whether to cut it between lines, and not between sentences.
        opening: Repeated before each piece, such as a table's header or a code fence.
        closing: Repeated after each piece.
    """

    lines: bool = False
    opening: str = ""
    closing: str = ""


def passages(blocks: Iterable[Block], limit: int) -> list[Passage]:
    """Cut and join the blocks into passages of at most `limit` characters."""
    found: list[Passage] = []
    label = ""  # a line such as "Steps:" that ends the last passage, and belongs with what follows
    for block in blocks:
        for piece in _pieces(block, limit):
            text, last = piece, found[-1] if found else None
            if last and (last.headings, last.place) == (block.headings, block.place):
                sizes = _size(last.text), _size(text)
                leads_in = label or last.text.endswith(":")
                if sum(sizes) + 2 <= limit and (min(sizes) < _SHORT * limit or leads_in):
                    text = f"{found.pop().text}\n\n{text}"
                elif label and _size(label) + 2 + sizes[1] <= limit:
                    found[-1] = attrs.evolve(last, text=last.text[: -len(label) - 2])
                    text = f"{label}\n\n{text}"
            label = piece if text != piece and not block.lines and _LABEL.fullmatch(piece) else ""
            found.append(Passage(text, block.headings, block.place))
    return found


def _size(text: str) -> int:
    """The length, with Chinese, Japanese and Korean characters counted three times."""
    return len(text) if text.isascii() else len(text) + 2 * sum(map(len, _DENSE.findall(text)))


def _pieces(block: Block, limit: int) -> Iterator[str]:
    """A block in pieces that fit, each with the block's opening and closing."""
    opening, closing, text = block.opening, block.closing, block.text
    room = limit - _size(opening + closing)
    if room < limit / 2 and room <= max(map(_size, text.split("\n"))):  # too long to repeat
        opening, closing, text = "", "", opening + text + closing
    limit -= _size(opening + closing)
    parts = _split(text, _LINE_BREAKS if block.lines else _PROSE_BREAKS, limit)
    for piece in _packed(parts, _size(text), limit):
        if trimmed := piece.lstrip("\n").rstrip() if block.lines else piece.strip():
            yield opening + trimmed + closing


def _split(text: str, breaks: tuple[re.Pattern[str], ...], limit: int) -> Iterator[str]:
    """Parts that fit, each cut at the first kind of `breaks` that makes it short enough."""
    if _size(text) <= limit:
        yield text
    elif not breaks:
        yield from _sliced(text, limit // 3)
    else:
        start = 0
        for match in breaks[0].finditer(text):
            yield from _split(text[start : match.end()], breaks[1:], limit)
            start = match.end()
        yield from _split(text[start:], breaks[1:], limit)


def _sliced(text: str, width: int) -> Iterator[str]:
    """Cut text that has no breaks at all, but never between a letter and its accent."""
    start = 0
    while start < len(text):
        end = start + width
        while start + width - 8 < end < len(text) and unicodedata.category(text[end])[0] == "M":
            end -= 1  # a mark stays with its letter
        yield text[start:end]
        start = end


def _packed(parts: Iterable[str], total: int, limit: int) -> Iterator[str]:
    """The parts joined into pieces of about one size, so that the last is no stub."""
    target = total / max(1, -(-total // limit))
    piece: list[str] = []
    used = 0
    for part in parts:
        more = _size(part)
        if piece and (used + more > limit or used >= target):
            yield "".join(piece)
            piece, used = [], 0
        piece.append(part)
        used += more
    yield "".join(piece)
