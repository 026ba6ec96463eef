"""Readers: one module per file type, each turning a file into blocks.

What every reader fills in: a document's blocks, each with the headings above it.

Plain text for formatting that changes what is meant: exponents, links, crossing out, numbers.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from brain._files.text import UnreadableError, decode
from brain._values.plain import encodable
from brain.retrieval._passages import Block

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # a terminal's codes, which stick to the next word
_LONGEST_HEADING = 200  # every passage below repeats it; a longer one is really a paragraph
_LONGEST_REPEAT = 200  # a longer merged cell is prose, not a value of each row and column


def tidy(text: str) -> str:
    """The same text, whichever system saved it."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", " ")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return unicodedata.normalize("NFC", encodable(text))


def text_of(data: bytes) -> str:
    """A document's text, without what differs between the programs that may have saved it."""
    text = tidy(decode(data).rstrip("\0\x1a")).replace("\xa0", " ")
    return "\n".join(line.rstrip(" ") for line in text.split("\n"))


def repeated(cell: str) -> str:
    """What stands in the further places that a merged cell covers."""
    return cell if len(cell) <= _LONGEST_REPEAT else ""


class Outline:
    """Collects a document's blocks, in order. `place` goes with those that follow."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.title = ""
        self.left_out: list[str] = []
        self._max_bytes, self._unpacked = max_bytes, 0
        self._blocks: list[Block] = []
        self._open: list[tuple[int, str]] = []
        self._bare = False  # whether the last heading has nothing below it yet
        self.place: dict[str, Any] = {}

    def check_size(self, size: int, *, unpacked: bool = False) -> None:
        if size > self._max_bytes:
            raise UnreadableError(
                f"it {'unpacks to at least' if unpacked else 'has'} {size:,} bytes, over the limit"
                f" of max_bytes={self._max_bytes:_}; raise that to read it"
            )

    def count_unpacked(self, size: int) -> None:
        """For text that a small file may repeat without end, as by merged cells."""
        self._unpacked += size
        self.check_size(self._unpacked, unpacked=True)

    def leave_out(self, what: str) -> None:
        """Note, for the report, a part of the file that is not read."""
        if what not in self.left_out:
            self.left_out.append(what)

    def heading(self, level: int, text: str) -> None:
        text = " ".join(text.split())
        if not text or len(text) > _LONGEST_HEADING:
            self.paragraph(text)
            return
        if self._open and self._open[-1][0] >= level:
            self._keep_bare_heading()
        self._open = [*(each for each in self._open if each[0] < level), (level, text)]
        self._bare = True

    def leave_headings(self) -> None:
        self._keep_bare_heading()
        self._open = []

    def paragraph(self, text: str) -> None:
        self._add(text)

    def code(self, text: str, opening: str = "", closing: str = "") -> None:
        self._add(text, lines=True, opening=opening, closing=closing)

    def cells(self, rows: Iterable[Sequence[str]], header: int = 1) -> None:
        """A table, given as the text of each cell."""
        escaped = ((" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in rows)
        self.table([line for line in map(" | ".join, escaped) if line.strip(" |")], header)

    def table(self, rows: Sequence[str], header: int) -> None:
        if len(rows) <= header:
            header = 0
        self.code("\n".join(rows[header:]), "".join(f"{row}\n" for row in rows[:header]))

    def blocks(self) -> list[Block]:
        self._keep_bare_heading()
        if not self._blocks:
            self.paragraph(self.title)
        return self._blocks

    def _keep_bare_heading(self) -> None:
        if self._bare:
            self._add(self._open[-1][1])

    def _add(self, text: str, **form: Any) -> None:
        if text.strip():
            headings = tuple(heading for _, heading in self._open)
            self._blocks.append(Block(text, headings, self.place, **form))
            self._bare = False


_PLAIN = "0123456789+-−–=()"
_UP, _DOWN = (str.maketrans(_PLAIN, to) for to in ("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎"))
_CLEAR_AS_IT_IS = re.compile(r"st|nd|rd|th|\W*|\[.*\]")  # 1st, a ® or a *, a reference
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


def shifted(text: str, *, up: bool) -> str:
    """A superscript or subscript, such as `10⁻⁴`, `H₂O` or `x^(n+1)`."""
    core = text.strip()
    if not core.strip(_PLAIN):
        return text.translate(_UP if up else _DOWN)
    if _CLEAR_AS_IT_IS.fullmatch(core):
        return text
    return text.replace(core, ("^" if up else "_") + (core if len(core) == 1 else f"({core})"))


def struck(text: str) -> str:
    core = text.strip()
    return text.replace(core, f"~~{core}~~") if core else text


def linked(text: str, address: str) -> str:
    """With the address, unless the text shows it."""
    bare = re.sub(r"^(https?://|mailto:)", "", address).rstrip("/")
    return text if bare in text or not text.strip() else f"{text} ({address})"


def ordinal(number: int, style: str) -> str:
    """An item's number in a style such as "decimal", "lower_alpha" or "upper_roman"."""
    if style == "decimal" or not 0 < number < 4000:
        return str(number)
    text = ""
    if style.endswith("alpha"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.startswith("upper") else text
