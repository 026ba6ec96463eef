"""The readers, each of which turns one family of file formats into blocks of text.

A reader is a function of a file's bytes or text and an `Outline`, which it fills in. If it cannot
read the file it raises `UnreadableError`, and a part that it skips it notes with `leave_out`.

This module has what they all share: `Outline`, the tidying of text, and plain-text forms for
formatting that carries meaning, such as exponents, links and crossed-out words. It imports none of
the readers, so that each loads only when it is needed.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from brain._files.text import UnreadableError, decode
from brain._values.plain import encodable
from brain.retrieval._documents import Block

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # a terminal's codes, which stick to the next word
_LONGEST_HEADING = 200  # every passage below repeats it; a longer one is really a paragraph
_LONGEST_REPEAT = 200  # a longer merged cell is prose, not a value of each row and column

_PLAIN = "0123456789+-−–=()"
_UP, _DOWN = (str.maketrans(_PLAIN, to) for to in ("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎"))
_CLEAR_AS_IT_IS = re.compile(r"st|nd|rd|th|\W*|\[.*\]")  # 1st, a ® or a *, a reference
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


class ReadFailedError(UnreadableError):
    """Reading failed or met `max_bytes`, which says nothing against the file's content."""


class Outline:
    """Collects a document's blocks in order, each with the headings above it.

    Attributes:
        title: The document's own title, if it has one.
        left_out: What was not read, for the report.
        place: Where the blocks that follow are in the file, such as `{"page": 3}`.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.title = ""
        self.left_out: list[str] = []
        self._max_bytes, self._unpacked = max_bytes, 0
        self._blocks: list[Block] = []
        self._open: list[tuple[int, str]] = []  # the headings above this point, with their levels
        self._bare = False  # whether the last heading has nothing below it yet
        self.place: dict[str, Any] = {}

    def check_size(self, size: int, *, unpacked: bool = False) -> None:
        """Raise if the file, or what it unpacks to, is over `max_bytes`."""
        if size > self._max_bytes:
            raise ReadFailedError(
                f"it {'unpacks to at least' if unpacked else 'has'} {size:,} bytes, over the limit"
                f" of max_bytes={self._max_bytes:_}; raise that to read it"
            )

    def count_unpacked(self, size: int) -> None:
        """Count text towards `max_bytes`. Merged cells let a small file repeat a lot of it."""
        self._unpacked += size
        self.check_size(self._unpacked, unpacked=True)

    def leave_out(self, what: str) -> None:
        """Note, for the report, a part of the file that is not read."""
        if what not in self.left_out:
            self.left_out.append(what)

    def leave_out_attachment(self, name: str) -> None:
        self.leave_out(f"the attachment {name!r} is not read; save it as a file")

    def leave_out_pages(self, numbers: Sequence[int], fault: str) -> None:
        """Note the pages, if there are any, that have a fault such as "no text"."""
        if len(numbers) == 1:
            self.leave_out(f"page {numbers[0]} has {fault}")
        elif numbers:
            self.leave_out(f"pages {', '.join(map(str, numbers))} have {fault}")

    def heading(self, level: int, text: str) -> None:
        """Start a section, which ends the open ones of this level or deeper."""
        text = " ".join(text.split())
        if not text or len(text) > _LONGEST_HEADING:
            self.paragraph(text)
            return
        if self._open and self._open[-1][0] >= level:
            self._keep_bare_heading()
        self._open = [*(each for each in self._open if each[0] < level), (level, text)]
        self._bare = True

    def leave_headings(self) -> None:
        """End all the open sections, as at a new slide or message."""
        self._keep_bare_heading()
        self._open = []

    def paragraph(self, text: str, **form: Any) -> None:
        """Add a block, unless it is blank. `form` is for the other attributes of `Block`."""
        if text.strip():
            headings = tuple(heading for _, heading in self._open)
            self._blocks.append(Block(text, headings, self.place, **form))
            self._bare = False

    def code(self, text: str, opening: str = "", closing: str = "") -> None:
        """Text that may be cut only between lines. Each piece gets `opening` and `closing`."""
        self.paragraph(text, lines=True, opening=opening, closing=closing)

    def cells(self, rows: Iterable[Sequence[str]], header: int = 1) -> None:
        """A table, given as the text of each cell. Its first `header` rows are its header."""
        escaped = ((" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in rows)
        lines = [(at, line) for at, line in enumerate(map(" | ".join, escaped)) if line.strip(" |")]
        self.table([line for _, line in lines], sum(at < header for at, _ in lines))

    def table(self, rows: Sequence[str], header: int) -> None:
        """A table, given as lines. Its first `header` lines are repeated above each piece."""
        if len(rows) <= header:
            header = 0
        self.code("\n".join(rows[header:]), "".join(f"{row}\n" for row in rows[:header]))

    def blocks(self) -> list[Block]:
        """All the blocks. A document with nothing but a title has that as its text."""
        self._keep_bare_heading()
        if not self._blocks:
            self.paragraph(self.title)
        return self._blocks

    def _keep_bare_heading(self) -> None:
        """Add a heading that has no text below it as a block, or it could not be found."""
        if self._bare:
            self.paragraph(self._open[-1][1])


def tidy(text: str) -> str:
    """Normalize line ends and Unicode, and drop byte order marks and terminal colours."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", " ")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return unicodedata.normalize("NFC", encodable(text))


def text_of(data: bytes) -> str:
    """A document's text, without what differs between the programs that may have saved it."""
    text = tidy(decode(data).rstrip("\0\x1a")).replace("\xa0", " ")
    return "\n".join(line.rstrip(" ") for line in text.split("\n"))


def repeated(cell: str) -> str:
    """The text for the other rows and columns that a merged cell covers."""
    return cell if len(cell) <= _LONGEST_REPEAT else ""


def shifted(text: str, *, up: bool) -> str:
    """A superscript or subscript, such as `10⁻⁴`, `H₂O` or `x^(n+1)`."""
    core = text.strip()
    if not core.strip(_PLAIN):
        return text.translate(_UP if up else _DOWN)
    if _CLEAR_AS_IT_IS.fullmatch(core):
        return text
    return text.replace(core, ("^" if up else "_") + (core if len(core) == 1 else f"({core})"))


def struck(text: str) -> str:
    """Crossed-out text, as Markdown writes it."""
    core = text.strip()
    return text.replace(core, f"~~{core}~~") if core else text


def linked(text: str, address: str) -> str:
    """A link's text with its address, unless the text already shows that."""
    bare = re.sub(r"^(https?://|mailto:)", "", address).rstrip("/")
    return text if bare in text or not text.strip() else f"{text} ({address})"


def comment_line(text: str, author: str = "", about: str = "") -> str:
    """A comment, with its author and the text that it is about, if those are known."""
    whose = (about and f' on "{about}"') + (author and f" by {author}")
    return f"Comment{whose}: {text}"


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
