"""Text from a model, a tool or a user, made safe to show on a terminal or a page."""

from __future__ import annotations

import re

# What a terminal would obey, what HTML or UTF-8 cannot hold, and the marks that reorder the text
# around them. Tabs and line ends stay.
_UNFIT = (
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
    r"|\r(?!\n)"
)


def visible(text: str) -> str:
    r"""`text` with what would be lost or would mislead spelt out, such as NUL as `\x00`."""
    return re.sub(_UNFIT, lambda found: ascii(found[0])[1:-1], text)
