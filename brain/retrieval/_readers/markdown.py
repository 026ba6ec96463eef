"""Reading Markdown: its headings, paragraphs, tables and fenced code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from brain.retrieval._readers.outline import Outline

_HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
_HEADING_END = re.compile(r"[ \t](?:#+|\{ ?#[^{}]*\})$")
_UNDERLINE = re.compile(r" {0,3}(?:={2,}|-{2,})\s*")
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}+(?!.*`)|~{3,})")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|:\s]+")
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+) *\n(?!\n+#)"  # that is a rule above a heading
    r"((?:(?: *#.*)?\n)*+"  # comments and empty lines may come before the first setting
    r"""(?:(?:["']?[\w.-]+["']? ?[:=]|\[[\w.]+\]\n)(?s:.*?)\n)??)"""
    r"(?:\1|\.\.\.) *(?:\n|\Z)"
)
_TITLE = re.compile(r"^title ?[:=] *([^>|\s].*)", re.MULTILINE)
_EMBEDDED_IMAGE = re.compile(r"data:image/[\w.+-]{1,20};base64,[A-Za-z0-9+/=]+")
_NOT_A_TITLE = re.compile(r"\s*(?:[-*+>|]|\d+[.)])\s| {4}")


def read_file(text: str, outline: Outline) -> None:
    """A file may also open with front matter."""
    if matter := _FRONT_MATTER.match(text):
        if title := _TITLE.search(matter[2]):
            outline.title = title[1].strip().strip("\"'")
        text, rest = text[matter.end() :], _TITLE.sub("", matter[2], count=1)
        outline.paragraph(rest if text.strip() else matter[2])
    read(text, outline)


def read(text: str, outline: Outline) -> None:
    held: list[str] = []

    def flush() -> None:
        if len(held) > 1 and _TABLE_RULE.fullmatch(held[1]):
            outline.table(held, header=2)
        elif not (len(held) == 1 and _UNDERLINE.fullmatch(held[0])):
            outline.paragraph("\n".join(held))
        held.clear()

    lines = iter(_EMBEDDED_IMAGE.sub("", text).split("\n"))
    for line in lines:
        if fence := _FENCE.match(line):
            flush()
            code = "\n".join(_fenced(lines, fence[1]))
            if code.strip():
                outline.code(code, f"{line}\n", f"\n{' ' * fence.start(1)}{fence[1]}")
            elif line[fence.end() :].strip():
                outline.paragraph(line)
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


def _fenced(lines: Iterator[str], fence: str) -> Iterator[str]:
    for line in lines:
        if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
            return
        yield line
