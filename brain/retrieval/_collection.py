"""The documents of one index, with their database and embedder.

The size of an index's passages, which it remembers.
"""

from __future__ import annotations

from pathlib import Path
from sqlite3 import Connection
from typing import Any

from brain.errors import ConfigError
from brain.retrieval import _documents as documents
from brain.retrieval._database import Database
from brain.retrieval._documents import Document, Filter, checked
from brain.retrieval._embeddings import Embedder, Origin, Vectors
from brain.retrieval._passages import LIMIT, passages
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.text import read_markdown
from brain.retrieval._results import Hit, is_fact, may_be_fact
from brain.retrieval._search import passage_terms, rank


class Collection:
    """The work behind `Index`. Embedding and cutting are done outside the database's lock."""

    is_memory = False  # a `SemanticMemory` has it in this process

    def __init__(self, path: Path | None, embedder: Any, content: bytes | None = None) -> None:
        self.embedder = Embedder(embedder)
        self.database = Database(path, content)
        self._vectors = Vectors()
        try:
            origin = self._origin()
            # A provider is never taken from the file: it would be paid, and sent the queries.
            if embedder is None and origin and origin.name == "local":
                self.embedder = Embedder("local")
            self.embedder.check(origin)
            if getattr(embedder, "__name__", None) == "<lambda>":  # its name proves nothing
                self._prove_embedder()
        except BaseException:
            self.database.close()
            raise

    def add(self, text: str, id: str | None, metadata: Any) -> str:
        about = checked(metadata)
        id = id or documents.content_id(text, about)
        outline = Outline()
        read_markdown(tidy(text), outline)
        source = about.get("source")
        found = passages(outline.blocks(), self.database.read(passage_size))
        self.put(Document(id, id if source in (None, "") else str(source), about, found))
        return id

    def put(self, document: Document) -> None:
        texts = document.searched_texts()
        terms = [passage_terms(text) for text in texts]
        self._prove_embedder()
        vectors = self.embedder(texts)

        def work(db: Connection) -> None:
            origin = Origin.read(db)
            self.embedder.check(origin, vectors)
            if origin is None and texts:
                self.embedder.origin(vectors).write(db)
                self.embedder.proven = True
            documents.write(db, document, texts, terms, vectors)

        self.database.write(work)

    def delete(self, id: str | None, where: Filter) -> int:
        def work(db: Connection) -> int:
            keys = documents.keys_where(db, where) if id is None else documents.keys_of(db, id)
            if id is not None and where:
                keys = list(set(keys).intersection(documents.keys_where(db, where)))
            if not keys:
                where.warn_of_unknown_names(db)
            documents.remove(db, keys)
            return len(keys)

        return self.database.write(work)

    def search(self, query: str, top_k: int, where: Filter) -> list[Hit]:
        query = tidy(query)
        vector = None
        start = query[: 2 * LIMIT]  # an embedder refuses a text that is too long
        if self.embedder.understands(start) and (origin := self._origin()):
            self._prove_embedder()
            (vector,) = self.embedder([start])
            self.embedder.check(origin, [vector])

        def work(db: Connection) -> list[Hit]:
            near = self._vectors.similarities(db, vector, where) if vector else None
            ranked = rank(db, query, near, where, top_k)
            if not ranked:
                where.warn_of_unknown_names(db)
            return [documents.hit(db, key, score) for key, score in ranked]

        hits = self.database.read(work)
        if "namespace" not in where and self._are_facts_among(hits):
            where.leave_out_facts()
            hits = self.database.read(work)
        return hits

    def note_facts(self) -> None:
        """A `SemanticMemory` keeps facts here, which only a search of their namespace may find."""
        if not self.database.read(_has_facts):
            sql = "INSERT OR IGNORE INTO settings VALUES ('facts', 1)"
            self.database.write(lambda db: db.execute(sql))

    def _are_facts_among(self, hits: list[Hit]) -> bool:
        alike = [hit for hit in hits if may_be_fact(hit.id, hit.metadata)]
        is_sure = any(is_fact(hit.id, hit.text, hit.metadata) for hit in alike)
        return bool(alike) and (is_sure or self.is_memory or self.database.read(_has_facts))

    def passages(self, id: str) -> list[Hit]:
        def work(db: Connection) -> list[Hit]:
            # A file's id is its absolute path, but people know it by the path that they gave.
            keys = documents.keys_of(db, id) or documents.keys_from(db, id)
            if not keys:
                raise ConfigError(
                    f"The index has no document {id!r}. Give the id or the source of a hit."
                )
            return [hit for key in keys for hit in documents.hits_of(db, key)]

        return self.database.read(work)

    def count(self) -> int:
        return self.database.read(documents.count)

    def close(self) -> None:
        self.database.close()
        self._vectors = Vectors()  # lets go of their memory

    def _origin(self) -> Origin | None:
        return self.database.read(Origin.read)

    def _prove_embedder(self) -> None:
        def work(db: Connection) -> tuple[str, bytes] | None:
            self.embedder.check(Origin.read(db))
            return documents.embedded_example(db)

        if not self.embedder.proven and (example := self.database.read(work)):
            self.embedder.prove(*example)


def _has_facts(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM settings WHERE name = 'facts'").fetchone() is not None


def passage_size(db: Connection) -> int:
    row = db.execute("SELECT value FROM settings WHERE name = 'passage_chars'").fetchone()
    return int(row[0]) if row else LIMIT


def choose_passage_size(database: Database, size: int) -> None:
    """Only while the index is empty: it keeps no whole texts that could be cut again."""

    def work(db: Connection) -> None:
        if documents.count(db) and (stored := passage_size(db)) != size:
            raise ConfigError(
                f"This index's documents were cut with passage_chars={stored}, not {size}."
                " Leave passage_chars out to keep that size, or index them again in a new file."
            )
        db.execute("INSERT OR REPLACE INTO settings VALUES ('passage_chars', ?)", (size,))

    if database.read(passage_size) != size:
        database.write(work)
