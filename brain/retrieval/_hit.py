"""What a search finds."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import attrs

from brain._values.plain import digest


@attrs.frozen
class Hit:
    """A passage that a search found. A list of them makes a DataFrame, with these columns.

    Attributes:
        id: The id of its document.
        text: The passage.
        score: Higher is better. Compare only the scores of one search.
        source: Its file; else the document's `metadata["source"]`; else the id.
        metadata: The document's metadata, and the passage's `heading` and `page` if it has them.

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
    """Whether it has the form of what a `SemanticMemory` keeps for one user."""
    return "namespace" in metadata and re.fullmatch("[0-9a-f]{24}", str(id)) is not None


def is_fact(id: object, text: str, metadata: dict[str, Any]) -> bool:
    """Whether its id proves that it is one. That of a text which was cut or reworded cannot."""
    return "namespace" in metadata and id == digest(metadata["namespace"], text)
