"""What a search finds."""

from __future__ import annotations

from typing import Any

import attrs


@attrs.frozen
class Hit:
    """A passage that a search found.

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
