"""The work behind `Index`: adding, deleting and searching its documents.

It is apart from `Index` so that SQLite and the rest load only when an index is made. Slow work,
such as cutting and embedding, is done before a transaction begins, so that it blocks nobody.
"""

from __future__ import annotations

from pathlib import Path
from sqlite3 import Connection
from typing import Any

from brain.errors import ConfigError
from brain.retrieval import _documents as documents
from brain.retrieval._database import Database, set_setting, setting
from brain.retrieval._documents import DEFAULT_SIZE, Document, Filter, checked, passages
from brain.retrieval._embeddings import Embedder, Vectors, origin_of
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.text import read_markdown
from brain.retrieval._results import Hit, is_fact, may_be_fact
from brain.retrieval._search import passage_terms, rank


class Collection:
    """The documents of one index, with their database and embedder.

    `size` is the passage size that the user asked for, if any. `content` is a pickled index's
    database.
    """

    is_memory = False  # set when a `SemanticMemory` in this process uses the index

    def __init__(self, path: Path | None, embedder: Any, size: int | None, content: Any) -> None:
        self.embedder = Embedder(embedder)
        self.database = Database(path, content)
        self._vectors = Vectors()
        try:
            origin = self.database.read(origin_of)
            # Only "local" is taken from the file. A provider costs money and sees the queries, so
            # the user has to name it.
            if embedder is None and origin and origin.name == "local":
                self.embedder = Embedder("local")
            self.embedder.check(origin)
            if getattr(embedder, "__name__", None) == "<lambda>":  # its name proves nothing
                self.embedder.prove(self.database)
            if size is not None and size != self.passage_size():
                self.database.write(self._change_passage_size, size)
        except BaseException:
            self.database.close()
            raise

    def add(self, text: str, id: str | None, metadata: Any) -> str:
        about = checked(metadata)
        id = id or documents.json_hash([text, about])[:16]
        outline = Outline()
        read_markdown(tidy(text), outline)
        source = about.get("source")
        found = passages(outline.blocks(), self.passage_size())
        self.put(Document(id, id if source in (None, "") else str(source), about, found))
        return id

    def put(self, document: Document) -> None:
        """Embed a document's passages, and store it in place of any with its id."""
        texts = document.searched_texts()
        terms = [passage_terms(text) for text in texts]
        self.embedder.prove(self.database)
        vectors = self.embedder(texts)

        def work(db: Connection) -> None:
            origin = origin_of(db)
            self.embedder.check(origin, vectors)
            if origin is None and texts:
                self.embedder.record(db, vectors)
            documents.write(db, document, terms, vectors)

        self.database.write(work)

    def delete(self, id: str | None, where: Filter) -> int:
        def work(db: Connection) -> int:
            keys = where.documents(db) if id is None else documents.keys_of(db, id)
            if id is not None and where:
                keys = list(set(keys).intersection(where.documents(db)))
            if not keys:
                where.warn_of_unknown_names(db)
            documents.remove(db, keys)
            return len(keys)

        return self.database.write(work)

    def search(self, query: str, top_k: int, where: Filter) -> list[Hit]:
        query = tidy(query)
        vector = None
        start = query[: 2 * DEFAULT_SIZE]  # an embedder refuses a text that is too long
        if self.embedder.understands(start) and (origin := self.database.read(origin_of)):
            self.embedder.prove(self.database)
            (vector,) = self.embedder([start])
            self.embedder.check(origin, [vector])

        def work(db: Connection) -> list[Hit]:
            near = self._vectors.similarities(db, vector, where) if vector else None
            ranked = rank(db, query, near, where, top_k)
            if not ranked:
                where.warn_of_unknown_names(db)
            return [documents.hit_of(db, key, score) for key, score in ranked]

        hits = self.database.read(work)
        if "namespace" not in where and self._are_facts_among(hits):
            where.leave_out_facts()
            hits = self.database.read(work)
        return hits

    def note_facts(self) -> None:
        """Record that a `SemanticMemory` keeps its users' facts in this index.

        From then on, only a search that names a namespace may find them.
        """
        if not self.database.read(setting, "facts"):
            self.database.write(set_setting, "facts", 1)

    def _are_facts_among(self, hits: list[Hit]) -> bool:
        """Whether any hit is a user's fact, or looks like one in an index that holds facts."""
        alike = [hit for hit in hits if may_be_fact(hit.id, hit.metadata)]
        is_sure = any(is_fact(hit.id, hit.text, hit.metadata) for hit in alike)
        return bool(alike and (is_sure or self.is_memory or self.database.read(setting, "facts")))

    def passages(self, id: str) -> list[Hit]:
        return self.database.read(documents.passages_of, id)

    def count(self) -> int:
        return self.database.read(documents.count)

    def close(self) -> None:
        self.database.close()
        self._vectors = Vectors()  # frees the matrix

    def passage_size(self) -> int:
        """The most characters in a passage of this index."""
        return int(self.database.read(setting, "passage_chars", DEFAULT_SIZE))

    def _change_passage_size(self, db: Connection, size: int) -> None:
        """Only an empty index can change it: there are no whole texts to cut again."""
        if documents.count(db) and (stored := setting(db, "passage_chars", DEFAULT_SIZE)) != size:
            raise ConfigError(
                f"This index's documents were cut with passage_chars={stored}, not {size}."
                " Leave passage_chars out to keep that size, or index them again in a new file."
            )
        set_setting(db, "passage_chars", size)
