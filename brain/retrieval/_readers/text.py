"""Reading plain text and source code."""

from __future__ import annotations

import re

from brain.retrieval._readers.outline import Outline

_BLANK_LINES = re.compile(r"\n\s*\n")
_BEFORE_TOP_LEVEL = re.compile(r"(?<!\n)\n\n++(?=[^\s})\]])")


def read(text: str, outline: Outline) -> None:
    for paragraph in _BLANK_LINES.split(text):
        outline.paragraph(paragraph)


def read_code(text: str, outline: Outline) -> None:
    """A definition stays in one piece if it fits, with its indentation."""
    for definition in _BEFORE_TOP_LEVEL.split(text):
        outline.code(definition)
