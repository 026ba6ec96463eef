"""Reading reStructuredText: its section titles and paragraphs."""

from __future__ import annotations

import re

from brain.retrieval._readers.outline import Outline

_RULE = re.compile(r"([!-/:-@\[-`{-~])\1+\s*")
_BLANK_LINES = re.compile(r"\n\s*\n")


def read(text: str, outline: Outline) -> None:
    styles: list[tuple[str, bool]] = []  # a title's level is the order in which its style came
    for block in _BLANK_LINES.split(text):
        lines, start = block.strip("\n").split("\n"), 0
        while title := _title(lines[start : start + 3]):
            name, style = title
            if style not in styles:
                styles.append(style)
            outline.heading(styles.index(style) + 1, name)
            start += 3 if style[1] else 2
        del lines[:start]
        if len(lines) == 1 and _RULE.fullmatch(lines[0]):
            continue
        indented = lines and lines[0][:1].isspace()
        (outline.code if indented else outline.paragraph)("\n".join(lines))


def _title(lines: list[str]) -> tuple[str, tuple[str, bool]] | None:
    """The title with which these lines open, its rule's character, and whether one is above."""
    if len(lines) > 2 and _RULE.fullmatch(lines[0]) and lines[2].rstrip() == lines[0].rstrip():
        return lines[1], (lines[0][0], True)
    if len(lines) > 1 and _RULE.fullmatch(lines[1]) and not lines[0][:1].isspace():
        long_enough = len(lines[1].rstrip()) >= min(len(lines[0].rstrip()), 4)
        return (lines[0], (lines[1][0], False)) if long_enough else None
    return None
