"""`Index`: the public face of a collection of documents. It checks arguments, and delegates.

The modules that do the work are imported inside its methods, so that importing it stays fast.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from brain._files import Closable
from brain._runtime.current import changed
from brain._values import checks
from brain._values.recipe import Remembered
from brain.errors import ConfigError, ToolError, WrongTypeError
from brain.retrieval._results import FileReport, Hit
from brain.retrieval._retrieve import Rerank, pool_size, reranked, retrieve
from brain.tools import Tool

PathLike = str | os.PathLike[str]


class Index(Remembered, Closable):
    """Documents, cut into passages and searched by their words and, if asked, their meaning.

    One index may be used from many threads, and one file from several processes. A pickle or deep
    copy of an index in a file opens the same file, and one of an index in memory takes the content
    along. Later releases will open the file. One of a newer format, or one that is no index, is
    refused and left as it was. `len(index)` counts the documents, and `with` closes the index.

    Args:
        path: The file to keep it in, made if it is not there. By default it lives in memory.
        embedder: What to search by meaning with: `"local"`, a provider's model such as
            `"openai:text-embedding-3-small"`, or a function from a list of texts to a list of
            vectors. An index remembers its embedder and refuses another. A function is known by
            its name, and is given one stored passage again to check that its vectors are the same.
            A `ProviderEmbedder` is known by its `name`.
            `"local"` runs on ONNX Runtime, with its telemetry off.
        passage_chars: The most characters in a passage: 1,000 in a new index, and at least 100.
            A Chinese, Japanese or Korean one counts as three. An index remembers it, and refuses
            another once it has documents, since it keeps no whole texts to cut again.

    >>> index = Index()
    >>> index.add("Refunds take five days.", id="faq")
    'faq'
    >>> [(hit.id, hit.text) for hit in index.search("How long does a refund take?")]
    [('faq', 'Refunds take five days.')]
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        embedder: str | Callable[[list[str]], Any] | None = None,
        passage_chars: int | None = None,
    ) -> None:
        from brain.retrieval._collection import Collection

        if passage_chars is not None:
            passage_chars = checks.whole_number("passage_chars", passage_chars, least=100)
        file = None if path is None or path == ":memory:" else _path(path).resolve()
        self._collection = Collection(file, embedder, passage_chars, None)

    def add(
        self, text: str, *, id: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> str:
        """Add a document of plain text or Markdown, in place of any with its id, and give the id.

        Without an `id` it gets one from its text and metadata, so adding it twice keeps one.
        In `metadata`, a `title` is searched too, and a `source` becomes its hits' source.
        Metadata is stored as JSON, so dates and paths become text. A name that you set wins over
        the passage's own, such as `heading`.
        """
        if id is not None and not checks.text("id", id):
            raise ConfigError("id is empty. Give the document a name, or leave id out.")
        if isinstance(text, os.PathLike):
            raise WrongTypeError(f"add takes text, got the path {str(text)!r}. Use add_files.")
        return self._collection.add(checks.text("A document", text), id, metadata)

    def add_files(
        self,
        path: PathLike | Iterable[PathLike],
        *,
        metadata: Mapping[str, Any] | Callable[[Path], Mapping[str, Any] | None] | None = None,
        read: Mapping[str, Callable[[Path], str | bytes | Iterable[str]]] | None = None,
        max_bytes: int = 50_000_000,
    ) -> FileReport:
        """Add a file, a folder with all below it, or a list of those.

        Only files whose size or times have changed are read, and what is gone from a folder is
        dropped. After an upgrade that changes a reader, every file is read once more, and those
        that give other passages are stored and embedded anew. At a terminal or in a notebook,
        progress shows on stderr.

        A file that cannot be read is named in the report and in a warning on the `brain` logger,
        and the rest go on. Its earlier text is dropped if the file has changed or our reader
        refuses it. After a missing extra, a denied permission, `max_bytes` or a failure of your
        own reader, an unchanged file's text is kept. A known format with no reader, such as `.msg`
        or `.zip`, is refused with what to convert it to.

        In a folder, hidden files, Office's lock files, `node_modules`, `__pycache__` and virtual
        environments are passed over. Links are followed, also out of the folder, but not to a
        folder above it. A file that several links reach is read once.

        A file's id is its absolute path, and its `source` is the path as you gave it. If a project
        has moved and you add the same relative path again, its documents move with it. Under any
        other path they count as new, so `delete(where={"source": old_folder})`.

        What is read of each format:

        - Text and code: whole paragraphs or definitions, where they fit. Each piece of a long table
          repeats its header, and each piece of fenced code its fences.
        - Markdown and reStructuredText: front matter gives the `title`, and each piece of a
          directive or definition opens with its name.
        - HTML: the `title`, and the text without scripts, styles, `<del>` and `<nav>`. Of CSS, only
          a `<span>`'s own `style` counts.
        - CSV and JSON: each record as `name: value` lines. A CSV's delimiter is detected.
        - Notebooks: prose, code, and up to 5,000 characters of each printed result.
        - Mail: sender, recipients, date, text and forwarded mail. Attachments, and pictures larger
          than a logo, are only named.
        - PDF: text, tables, filled-in fields, comments and links. Attachments are only named, and
          only exponents that are whole numbers are told from other text.
        - Word and `.odt`: also tables, text boxes, footnotes, comments, headers and footers. Word's
          tracked changes count as accepted, and its equations become LaTeX.
        - Slides: the boxes in reading order, speaker's notes and hidden slides.
        - Sheets: also links, comments, text boxes, chart titles, and hidden rows and columns, but
          not hidden sheets.
        - `.doc`, `.ppt`, `.xls` and `.xlsb`: the text, but no slide or row numbers, reading order,
          links in cells, text boxes, exponents, comments, headers or hidden cells.

        A second table in a sheet or CSV needs a first row that is bold, has usual column words, or
        stands above figures. One such sign is enough after a blank row, a title or a change of
        width; otherwise it takes two. Other rows after a gap keep the columns' names only if their
        values resemble the table's.

        Formatting is kept where it changes the meaning: `10⁻⁴`, `H₂O`, `~~crossed out~~`, a link's
        address, and the numbers of lists and headings. A merged cell is repeated in the places that
        it covers.

        Encodings are detected by chardet. A file of a few words in an old encoding, or one that
        mixes two, may get some wrong letters, so prefer UTF-8. The code pages of DOS and old Macs
        are not read. Text that is dense with control characters, other than a log's colour codes,
        counts as binary.

        Args:
            path: What to add.
            metadata: Given to each of the files, or a function that gives it for a file's path.
                With None, a file keeps what it was given before, even if edited. `{}` clears it.
            read: Your own readers by suffix, as in `{".pdf": ocr}`. Each takes a file's path, and
                gives Markdown, each page's text (as a list, or divided by form feeds), or the bytes
                of a PDF. That text is kept until the file or the function changes, also if you
                leave `read` out later.
            max_bytes: The size of the largest file to read, packed or unpacked. A PDF's pictures,
                fonts and LZW streams do not count towards its unpacked size.
        """
        from brain.retrieval._files import add_files

        several = isinstance(path, Iterable) and not isinstance(path, str | bytes)
        paths = [_path(each) for each in path] if several else [_path(path)]  # type: ignore[union-attr]
        limit = checks.whole_number("max_bytes", max_bytes)
        return add_files(self._collection, paths, metadata, read, limit)

    def delete(self, id: str | None = None, *, where: Mapping[str, Any] | None = None) -> int:
        """Delete the document with this id, or all that match `where`, and say how many went.

        Given both, the document goes only if it matches.
        """
        from brain.retrieval._documents import Filter

        only = Filter(where)
        if id is None and not only:
            raise ConfigError("Say what to delete: an id, or where={name: value}.")
        return self._collection.delete(None if id is None else checks.text("id", id), only)

    def search(
        self,
        query: str,
        top_k: int = 5,
        *,
        where: Mapping[str, Any] | None = None,
        rerank: Rerank | None = None,
    ) -> list[Hit]:
        """The best passages for a query, best first. Any text is a query: there is no syntax.

        Words match whatever their case, accents, width or Unicode form. English also matches by
        Porter stems; Chinese, Japanese and Korean by pairs of characters and single ideographs;
        Thai, Lao, Khmer, Burmese and Tibetan by runs of three characters; and other languages by
        fragments of three or four letters. A passage in Latin letters counts as English unless its
        accents or small words show otherwise.

        Stop words count only if the query has nothing else, and a repeated word counts up to five
        times. BM25's `k1` rises from 1.2 for a query of 12 words to 2 for one of 20. A word that
        over a third of the passages have gets Lucene's weight, up to ln 2, where FTS5 would all
        but ignore it. From its second passage on, a document's scores are lowered, down to 40%, so
        that a long document leaves room for others.

        With an embedder, a score is a weighted mean of those by words and by meaning. Words weigh
        more when their best match has more of the query. If numpy is installed, the first search
        loads the vectors, and they stay in memory. They are loaded again after a write by another
        process or `Index`, or once an eighth more have been added.

        Args:
            query: A question, or some words.
            top_k: The most hits to give.
            where: Metadata that a hit must have. A list means any one of its values.
                A `source` may be a folder or a glob.
            rerank: `f(query, passages)`, which gives a score for each text, higher for better.
                It gets the best `top_k + 25`, each after its title and headings, and its scores
                become the hits'.
        """
        from brain.retrieval._documents import Filter

        query, top_k = checks.text("query", query), checks.whole_number("top_k", top_k)
        hits = self._collection.search(query, pool_size(top_k, rerank), Filter(where))
        return _best(hits, top_k, rerank, query)

    def passages(self, id: PathLike) -> list[Hit]:
        """A document's passages in order, as hits with a score of 0. Its source will do as `id`."""
        name = Path(id).as_posix() if isinstance(id, os.PathLike) else checks.text("id", id)
        return self._collection.passages(name)

    def as_tool(
        self,
        name: str = "search_documents",
        description: str = "Search the documents. Gives the best passages, with their sources.",
        *,
        top_k: int = 5,
        where: Mapping[str, Any] | None = None,
        rerank: Rerank | None = None,
        format: Callable[[Hit], str] | None = None,
    ) -> Tool[..., str]:
        """A tool with which a model searches this index, and gets numbered passages with sources.

        The model cannot get past `where`. `rerank` is as for `search`.
        `format(hit)` gives the text that follows each hit's number, in place of source and passage.
        A run then records only that text.
        """
        from brain.retrieval._documents import checked

        search = _Search(self, checks.whole_number("top_k", top_k), checked(where, "where"))
        if rerank is not None:
            search.rerank = checks.function("rerank", rerank, "query", "passages")
        if format is not None:
            search.format = checks.function("format", format, "hit")
        return Tool(search, name=name, description=description, idempotent=True)

    def close(self) -> None:
        """Let go of the file, or of the memory. All that was added is already saved."""
        self._collection.close()

    def __len__(self) -> int:
        """The number of documents."""
        return self._collection.count()

    def __bool__(self) -> bool:
        return True  # `index or Index()` must not replace one that is still empty

    def __repr__(self) -> str:
        path = self._collection.database.path
        return f"<Index {'in memory' if path is None else repr(str(path))}>"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        collection = state.pop("_collection")
        path = collection.database.path
        content = None if path else collection.database.content()
        return {**state, "_saved": (path and str(path), collection.embedder.given, content)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from brain.retrieval._collection import Collection

        vars(self).update(state)
        path, embedder, content = vars(self).pop("_saved")
        if path and not os.path.exists(path):
            raise ConfigError(
                f"The index {path!r} is not here. An index in a file travels by its path:"
                " put the file there, or use an index in memory."
            )
        self._collection = Collection(Path(path) if path else None, embedder, None, content)


class _Search:
    """The function behind `Index.as_tool`; a class, so that it pickles."""

    # On the class, so that a tool without one has no such attribute in a batch's fingerprint.
    format: Callable[[Hit], str] | None = None
    rerank: Rerank | None = None

    def __init__(self, index: Index, top_k: int, where: dict[str, Any]) -> None:
        self.index, self.top_k, self.where = index, top_k, where

    def __call__(self, query: str) -> str:
        """Search the documents.

        Args:
            query: A question, or the words to look for.
        """
        # `retrieve` records what was found. A run that an earlier release paused has no such step.
        if changed("recorded search"):
            sources = retrieve(self.search, query, self.top_k, where=self.where)
        else:
            sources = self.search(query, self.top_k, self.where)
        texts = (
            each["text"] if self.format else f"{_citation(Hit(**each))}\n{each['text']}"
            for each in sources
        )
        found = (f"[{number}] {text}" for number, text in enumerate(texts, 1))
        return "\n\n".join(found) or "No passage matches. Try other words."

    def search(self, query: str, top_k: int, where: dict[str, Any]) -> list[dict[str, Any]]:
        """The hits, or only what `format` makes of them, since it may hide what is private."""
        hits = self.index.search(query, pool_size(top_k, self.rerank), where=where)
        hits = _best(hits, top_k, self.rerank, query)
        if self.format is None:
            return [{name: getattr(hit, name) for name in attrs.fields_dict(Hit)} for hit in hits]
        texts = [self.format(hit) for hit in hits]
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ToolError(f"What format gives must be text, got {checks.describe(wrong[0])}.")
        return [{"text": text} for text in texts]


def _best(hits: list[Hit], top_k: int, rerank: Rerank | None, query: str) -> list[Hit]:
    if rerank is None:
        return hits
    hits = list(hits)  # a subclass's search may give any iterable
    best = reranked(rerank, query, hits)[:top_k]
    return [attrs.evolve(hits[place], score=score) for place, score in best]


def _citation(hit: Hit) -> str:
    """Where a hit is from: its source, title, heading, and page or the like."""
    about = hit.metadata
    heading = "heading_path" if "heading_path" in about else "heading"
    parts = [hit.source, *(str(about[name]) for name in ("title", heading) if about.get(name))]
    parts += (
        f"{name} {about[name]}"
        for name in ("page", "slide", "sheet", "row", "message")
        if name in about
    )
    return ", ".join(dict.fromkeys(parts))


def _path(path: Any) -> Path:
    checks.instance("path must be text or a Path", path, str | os.PathLike)
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise ConfigError(f"{path!r} is not a path. Name a file or folder.")
    return Path(os.path.expanduser(path))
