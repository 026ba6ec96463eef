"""Cuts a document into passages that are short enough for a small model.

A reader gives blocks, such as paragraphs and tables. Long ones are cut at the most natural break
that will do, and short ones are joined. A passage never spans two headings or two pages.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

DEFAULT_SIZE = 1000  # characters of English: about 220 tokens
_SHORT = 0.3  # a block below this share of the limit says too little alone, and joins a neighbour

# A character of Chinese, Japanese or Korean says about as much as three letters.
_DENSE = re.compile("[\u3040-\u9fff\uac00-\ud7af]+")
_SENTENCE = re.compile(
    r"""[.!?…](?<!\b[A-Z]\.)(?<!\b[DMS][rt]\.)(?<!\bMrs\.)["'”’»)\]]*\s+(?=[^\sa-z])"""
    r"|[。！？｡।॥؟۔։።။។][」』”）]*\s*"
    r"|\n(?=[ \t]*(?:[-*+•]|\d+[.)])\s)"
)
_STOP = re.compile(r"[.!?]\s+")  # the end of a sentence, in text without capitals
_CLAUSE = re.compile(r"[,;:]\s+|[，、；：،؛]\s*")
_LINE = re.compile(r"\n")
_SPACE = re.compile(r"\s+")
_LABEL = re.compile(r".{0,79}[^\s.!?…。！？\"”)]|.{0,200}:")  # one line that names what follows
# Where to cut, from the best place to the worst.
_PROSE_BREAKS = (_SENTENCE, _STOP, _LINE, _CLAUSE, _SPACE)
_LINE_BREAKS = (re.compile(r"\n\n+"), _LINE, _SENTENCE, _CLAUSE, _SPACE)


@attrs.frozen
class Passage:
    """The unit that is searched: a piece of a block, or several short blocks.

    Attributes:
        headings: Those above it, from the outermost in.
        place: Where it is in the file, such as `{"page": 3}`.
    """

    text: str
    headings: tuple[str, ...]
    place: dict[str, Any]

    @property
    def subjects(self) -> tuple[str, ...]:
        """Its headings, or the name of its sheet, which are searched along with its text."""
        return (self.place["sheet"],) if "sheet" in self.place else self.headings

    @property
    def metadata(self) -> dict[str, Any]:
        found = {**self.place, "heading": self.headings[-1]} if self.headings else {**self.place}
        if len(self.headings) > 1:
            found["heading_path"] = " > ".join(self.headings)
        return found


@attrs.frozen
class Block(Passage):
    """A paragraph, table or piece of code, as a reader found it: a passage before any cutting.

    Attributes:
        lines: Whether to cut it between lines, and not between sentences.
        opening: Repeated before each piece, such as a table's header or a code fence.
        closing: Repeated after each piece.
    """

    lines: bool = False
    opening: str = ""
    closing: str = ""


def passages(blocks: Iterable[Block], limit: int) -> list[Passage]:
    """Cut and join the blocks into passages of at most `limit` characters."""
    found: list[Passage] = []
    label = ""  # a line such as "Steps:" that ends the last passage, and belongs with what follows
    for block in blocks:
        for piece in _pieces(block, limit):
            text, last = piece, found[-1] if found else None
            if last and (last.headings, last.place) == (block.headings, block.place):
                sizes = _size(last.text), _size(text)
                leads_in = label or last.text.endswith(":")
                if sum(sizes) + 2 <= limit and (min(sizes) < _SHORT * limit or leads_in):
                    text = f"{found.pop().text}\n\n{text}"
                elif label and _size(label) + 2 + sizes[1] <= limit:
                    found[-1] = attrs.evolve(last, text=last.text[: -len(label) - 2])
                    text = f"{label}\n\n{text}"
            label = piece if text != piece and not block.lines and _LABEL.fullmatch(piece) else ""
            found.append(Passage(text, block.headings, block.place))
    return found


def _size(text: str) -> int:
    """The length, with Chinese, Japanese and Korean characters counted three times."""
    return len(text) if text.isascii() else len(text) + 2 * sum(map(len, _DENSE.findall(text)))


def _pieces(block: Block, limit: int) -> Iterator[str]:
    """A block in pieces that fit, each with the block's opening and closing."""
    opening, closing, text = block.opening, block.closing, block.text
    room = limit - _size(opening + closing)
    if room < limit / 2 and room <= max(map(_size, text.split("\n"))):  # too long to repeat
        opening, closing, text = "", "", opening + text + closing
    limit -= _size(opening + closing)
    parts = _split(text, _LINE_BREAKS if block.lines else _PROSE_BREAKS, limit)
    for piece in _packed(parts, _size(text), limit):
        if trimmed := piece.lstrip("\n").rstrip() if block.lines else piece.strip():
            yield opening + trimmed + closing


def _split(text: str, breaks: tuple[re.Pattern[str], ...], limit: int) -> Iterator[str]:
    """Parts that fit, each cut at the first kind of `breaks` that makes it short enough."""
    if _size(text) <= limit:
        yield text
    elif not breaks:
        yield from _sliced(text, limit // 3)
    else:
        start = 0
        for match in breaks[0].finditer(text):
            yield from _split(text[start : match.end()], breaks[1:], limit)
            start = match.end()
        yield from _split(text[start:], breaks[1:], limit)


def _sliced(text: str, width: int) -> Iterator[str]:
    """Cut text that has no breaks at all, but never between a letter and its accent."""
    start = 0
    while start < len(text):
        end = start + width
        while start + width - 8 < end < len(text) and unicodedata.category(text[end])[0] == "M":
            end -= 1  # a mark stays with its letter
        yield text[start:end]
        start = end


def _packed(parts: Iterable[str], total: int, limit: int) -> Iterator[str]:
    """The parts joined into pieces of about one size, so that the last is no stub."""
    target = total / max(1, -(-total // limit))
    piece: list[str] = []
    used = 0
    for part in parts:
        more = _size(part)
        if piece and (used + more > limit or used >= target):
            yield "".join(piece)
            piece, used = [], 0
        piece.append(part)
        used += more
    yield "".join(piece)
