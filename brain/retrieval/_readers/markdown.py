"""Reading Markdown: its headings, paragraphs, tables and fenced code."""

from __future__ import annotations

import re
from itertools import takewhile

from brain.retrieval._readers.outline import Outline

_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(.*)")
_HEADING_END = re.compile(r"[ \t](?:#+|\{ ?#[^{}]*\})$")
_UNDERLINE = re.compile(r" {0,3}(?:={2,}|-{2,})\s*")
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}+(?!.*`)|~{3,})")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: \t]+")
_NOT_A_TITLE = re.compile(r"\s*(?:[-*+>|]|\d+[.)])\s| {4}")


def read(text: str, outline: Outline) -> None:
    held: list[str] = []

    def flush() -> None:
        if len(held) > 1 and _TABLE_RULE.fullmatch(held[1]):
            outline.table(held, header=2)
        elif not (len(held) == 1 and _UNDERLINE.fullmatch(held[0])):
            outline.paragraph("\n".join(held))
        held.clear()

    lines = iter(text.split("\n"))
    for line in lines:
        if fence := _FENCE.match(line):
            flush()
            closing = re.compile(rf"\s*{fence[1]}{fence[1][0]}*\s*")
            code = takewhile(lambda each, end=closing: not end.fullmatch(each), lines)  # type: ignore[misc]
            outline.code("\n".join(code), f"{line}\n", f"\n{' ' * fence.start(1)}{fence[1]}")
        elif heading := _HEADING.fullmatch(line):
            flush()
            outline.heading(len(heading[1]), _HEADING_END.sub("", heading[2].rstrip()))
        elif len(held) == 1 and _UNDERLINE.fullmatch(line) and not _NOT_A_TITLE.match(held[0]):
            outline.heading(1 if "=" in line else 2, held.pop())
        elif line.strip():
            held.append(line)
        else:
            flush()
    flush()
