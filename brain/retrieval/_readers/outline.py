"""Keeping track of the headings above each block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from brain.retrieval._passages import Block

LONGEST_HEADING = 200  # every passage below repeats it; a longer one is really a paragraph


class Outline:
    """Collects a document's blocks, in order."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._open: list[tuple[int, str]] = []
        self._bare = False  # whether the last heading has nothing below it yet
        self.place: dict[str, Any] = {}

    def heading(self, level: int, text: str) -> None:
        text = " ".join(text.split())
        if not text or len(text) > LONGEST_HEADING:
            self.paragraph(text)
            return
        if self._open and self._open[-1][0] >= level:
            self._keep_bare_heading()
        self._open = [*(each for each in self._open if each[0] < level), (level, text)]
        self._bare = True

    def paragraph(self, text: str) -> None:
        self._add(text)

    def code(self, text: str, opening: str = "", closing: str = "") -> None:
        self._add(text, lines=True, opening=opening, closing=closing)

    def table(self, rows: Sequence[str], header: int = 1) -> None:
        if len(rows) <= header:
            header = 0
        self.code("\n".join(rows[header:]), "".join(f"{row}\n" for row in rows[:header]))

    def blocks(self) -> list[Block]:
        self._keep_bare_heading()
        return self._blocks

    def _keep_bare_heading(self) -> None:
        if self._bare:
            self._add(self._open[-1][1])

    def _add(self, text: str, **form: Any) -> None:
        if text.strip():
            headings = tuple(heading for _, heading in self._open)
            self._blocks.append(Block(text, headings, self.place, **form))
            self._bare = False
