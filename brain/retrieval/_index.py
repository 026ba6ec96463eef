"""The index of documents."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

from brain.errors import ConfigError
from brain.retrieval._hit import Hit
from brain.tools import Tool


class Index:
    """Documents, cut into passages and searched by their words."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        import sqlite3

        self._lock = threading.RLock()
        self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
        self._db.execute(
            "CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(terms, id UNINDEXED,"
            " text UNINDEXED, metadata UNINDEXED, tokenize='porter ascii')"
        )

    def add(
        self, text: str, *, id: str | None = None, metadata: dict[str, Any] | None = None
    ) -> str:
        from brain.retrieval._passages import passages
        from brain.retrieval._readers import markdown, outline
        from brain.retrieval._terms import terms

        id = id or hashlib.sha256(text.encode()).hexdigest()[:16]
        markdown.read(text, found := outline.Outline())
        with self._lock, self._db:
            self._db.execute("DELETE FROM passages WHERE id = ?", (id,))
            for each in passages(found.blocks()):
                about = {**(metadata or {}), **each.metadata}
                words = terms(" ".join([about.get("title", ""), *each.headings, each.text]))
                row = (" ".join(words), id, each.text, json.dumps(about))
                self._db.execute("INSERT INTO passages VALUES (?, ?, ?, ?)", row)
        return id

    def add_files(self, path: str | os.PathLike[str]) -> None:
        root = Path(path)
        if not root.exists():
            raise ConfigError(f"There is no file or folder {str(root)!r}. Check the path.")
        for file in sorted(root.rglob("*")) if root.is_dir() else [root]:
            if file.suffix.lower() in (".md", ".txt"):
                self.add(file.read_text("utf-8"), id=file.as_posix())

    def delete(self, id: str) -> None:
        with self._lock, self._db:
            self._db.execute("DELETE FROM passages WHERE id = ?", (id,))

    def search(self, query: str, top_k: int = 5) -> list[Hit]:
        from brain.retrieval._terms import STOP, terms

        words = dict.fromkeys(terms(query))
        match = " OR ".join(f'"{word}"' for word in [w for w in words if w not in STOP] or words)
        if not match:
            return []
        with self._lock:
            rows = self._db.execute(
                "SELECT id, text, -rank, metadata FROM passages(?) ORDER BY rank LIMIT ?",
                (match, top_k),
            ).fetchall()
        return [Hit(id, text, score, id, json.loads(about)) for id, text, score, about in rows]

    def as_tool(self) -> Tool[..., str]:
        def search(query: str) -> str:
            """Search the documents."""
            return "\n\n".join(f"[{hit.source}]\n{hit.text}" for hit in self.search(query))

        return Tool(search, idempotent=True)
