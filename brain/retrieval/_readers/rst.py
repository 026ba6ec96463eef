"""Reading reStructuredText: its section titles, paragraphs and definitions."""

from __future__ import annotations

import re

from brain.retrieval._readers.outline import Outline

_RULE = re.compile(r"([!-/:-@\[-`{-~])\1+\s*")
_BLANK_LINES = re.compile(r"\n\s*\n")
_DIRECTIVE = re.compile(r"\.\. +[\w:.+-]+::")
_MEMBER = re.compile(  # what is defined inside another definition
    r" +\.\. +(?:\w+:\w+|(?:auto)?(?:class|\w*method|attribute|property|function|data)|option)::"
)
_TERM = re.compile(r"(?![-*+|] |#\. |\d+[.)] |\.\. )\S.*\n +\S")


def read(text: str, outline: Outline) -> None:
    styles: list[tuple[str, bool]] = []  # a title's level is the order in which its style came
    definitions = _Definitions(outline)
    for block in _BLANK_LINES.split(text):
        lines, start = block.strip("\n").split("\n"), 0
        definitions.close(_indent(lines[0]))
        while title := _title(lines[start : start + 3]):
            name, style = title
            if style not in styles:
                styles.append(style)
            outline.heading(styles.index(style) + 1, name)
            start += 3 if style[1] else 2
        del lines[:start]
        if not lines or (len(lines) == 1 and _RULE.fullmatch(lines[0])) or definitions.take(lines):
            continue
        (outline.code if _indent(lines[0]) else outline.paragraph)("\n".join(lines))
    definitions.close(0)


class _Definitions:
    """Keeps a directive or a term with its indented body, by opening each piece of that with it."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._names: list[str] = []
        self._body: list[str] = []
        self._shown = True  # whether the last name is in the outline yet

    def take(self, lines: list[str]) -> bool:
        """Whether the paragraph opens a definition or belongs to one."""
        first, text = lines[0], "\n".join(lines)
        if _DIRECTIVE.match(first) or _MEMBER.match(first) or _TERM.match(text):
            self._flush()
            self._names.append(first)
            self._body, self._shown = ["\n".join(lines[1:])], False
        elif self._names:
            self._body.append(text)
        return bool(self._names)

    def close(self, indent: int) -> None:
        """Ends the definitions that a paragraph with this indent is outside of."""
        while self._names and _indent(self._names[-1]) >= indent:
            self._flush()
            self._names.pop()

    def _flush(self) -> None:
        names, body = "\n".join(self._names[-3:]), "\n\n".join(self._body)
        if body.strip():
            self._outline.code(body, f"{names}\n")
        elif not self._shown:
            self._outline.code(names)
        self._body, self._shown = [], True


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _title(lines: list[str]) -> tuple[str, tuple[str, bool]] | None:
    """The title with which these lines open, its rule's character, and whether one is above."""
    if len(lines) > 2 and _RULE.fullmatch(lines[0]) and lines[2].rstrip() == lines[0].rstrip():
        return lines[1], (lines[0][0], True)
    if len(lines) > 1 and _RULE.fullmatch(lines[1]) and not lines[0][:1].isspace():
        long_enough = len(lines[1].rstrip()) >= min(len(lines[0].rstrip()), 4)
        return (lines[0], (lines[1][0], False)) if long_enough else None
    return None
