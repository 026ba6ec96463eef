"""What an index gives back: the hits of a search, and the report of adding files."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import attrs

from brain._values.plain import digest, visible


@attrs.frozen
class Hit:
    """A passage that a search found. A list of them makes a DataFrame, with these columns.

    Attributes:
        id: The id of its document.
        text: The passage.
        score: Higher is better. Compare only the scores of one search.
        source: Its file; else the document's `metadata["source"]`; else the id.
        metadata: The document's metadata, and the passage's own, such as its `heading`, or its
            `page` or `slide`, counted from 1. Below several headings it also has a `heading_path`,
            such as `Kettle > Warranty`, which is what a model sees.

    >>> Hit("faq", "Refunds take five days.", 1.5, "faq.md").source
    'faq.md'
    """

    id: str
    text: str
    score: float = 0.0
    source: str = ""
    metadata: dict[str, Any] = attrs.field(factory=dict, hash=False)


# It is also a dataclass, since that is what pandas takes for a row.
dataclasses.dataclass(init=False, repr=False, eq=False)(Hit)


def may_be_fact(id: object, metadata: dict[str, Any]) -> bool:
    """Whether a document has the form in which a `SemanticMemory` keeps a user's fact.

    Facts are private to their namespace, so a search of ordinary documents must leave them out.
    """
    return "namespace" in metadata and re.fullmatch("[0-9a-f]{24}", str(id)) is not None


def is_fact(id: object, text: str, metadata: dict[str, Any]) -> bool:
    """Whether a document is certainly a fact: its id is the hash of its namespace and text.

    This misses a fact that was cut into passages or reworded.
    """
    return "namespace" in metadata and id == digest(metadata["namespace"], text)


@attrs.frozen
class FileReport:
    """What `Index.add_files` did. Files are named by the path through which they were reached.

    Attributes:
        added: The files that were new or had changed.
        unchanged: Those that the index already had.
        removed: Those that were dropped: gone from their folder, or now also `unreadable`.
        unreadable: The reason for each file that could not be read.
        partial: What was left out of each file that was read only in part, such as scanned pages.

    >>> print(FileReport(added=["a.md"], unreadable={"b.pdf": "it needs a password"}))
    1 added, 0 unchanged, 0 removed, 1 unreadable
    b.pdf: it needs a password
    """

    added: list[str] = attrs.field(factory=list)
    unchanged: list[str] = attrs.field(factory=list)
    removed: list[str] = attrs.field(factory=list)
    unreadable: dict[str, str] = attrs.field(factory=dict)
    partial: dict[str, str] = attrs.field(factory=dict)

    def __str__(self) -> str:
        groups = attrs.asdict(self).items()
        counts = (f"{len(files)} {name}" for name, files in groups if files or name != "partial")
        reasons = (f"{file}: {why}" for file, why in (self.unreadable | self.partial).items())
        return visible("\n".join([", ".join(counts), *reasons]))
