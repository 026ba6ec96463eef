"""Fitting text to a terminal: to its encoding, and to its width."""

from __future__ import annotations

import unicodedata

from brain._values.visible import visible


def printable(text: str, stream: object = None) -> str:
    """`text` with nothing that a terminal would obey, or that the stream cannot encode."""
    return encodable_for(stream, visible(text))


def encodable_for(stream: object, text: str) -> str:
    """What the stream cannot encode is written as `\\uXXXX`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def fitted(text: str, width: int) -> str:
    """As much of `text` as fits in so many columns."""
    text = text[: max(width, 0)]
    while columns(text) > max(width, 0):
        text = text[:-1]
    return text
