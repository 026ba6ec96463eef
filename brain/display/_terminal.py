"""Making text that a model or a document wrote safe for any terminal."""

from __future__ import annotations

import re
import unicodedata

_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x90\x98\x9c-\x9f\n]*(?:\x07|\x1b\\|\x9c)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"  # what is left can start no sequence
)


def printable(text: str, stream: object = None) -> str:
    """`text` with no escape codes. What the stream cannot encode is written as `\\uXXXX`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return _ESCAPES.sub("", text).encode(encoding, "backslashreplace").decode(encoding)


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def fitted(text: str, width: int) -> str:
    """As much of `text` as fits in so many columns."""
    text = text[: max(width, 0)]
    while columns(text) > max(width, 0):
        text = text[:-1]
    return text
