"""Fitting text to a terminal: to its encoding, and to its width."""

from __future__ import annotations

from rich.cells import cell_len, set_cell_size

from brain._values.plain import visible


def printable(text: str, stream: object = None) -> str:
    """`text` with nothing that a terminal would obey, or that the stream cannot encode."""
    return encodable_for(stream, visible(text))


def encodable_for(stream: object, text: str) -> str:
    """What the stream cannot encode is written as `\\uXXXX`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def fitted(text: str, width: int) -> str:
    """As much of `text` as fits in so many columns."""
    return text if cell_len(text) <= width else set_cell_size(text, max(width, 0))
