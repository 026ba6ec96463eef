"""Cutting a document into passages that are short enough for a small model."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

LIMIT = 1000  # characters of English: about 220 tokens
SHORT = 0.3  # a block below this share of the limit says too little alone, so it joins a neighbour

# A character of Chinese, Japanese or Korean says about as much as three letters.
_DENSE = re.compile("[\u3040-\u9fff\uac00-\ud7af]+")
_SENTENCE = re.compile(
    r"""[.!?…](?<!\b[A-Z]\.)(?<!\b[DMS][rt]\.)(?<!\bMrs\.)["'”’»)\]]*\s+(?=[^\sa-z])"""
    r"|[。！？｡।॥؟۔։።။។][」』”）]*\s*"
    r"|\n(?=[ \t]*(?:[-*+•]|\d+[.)])\s)"
)
_STOP = re.compile(r"[.!?]\s+")  # in text without capitals
_CLAUSE = re.compile(r"[,;:]\s+|[，、；：،؛]\s*")
_LINE = re.compile(r"\n")
_SPACE = re.compile(r"\s+")
_LABEL = re.compile(r".{0,79}[^\s.!?…。！？\"”)]|.{0,200}:")  # one line that names what follows
_PROSE = (_SENTENCE, _STOP, _LINE, _CLAUSE, _SPACE)
_LINES = (re.compile(r"\n\n+"), _LINE, _SENTENCE, _CLAUSE, _SPACE)


@attrs.frozen
class Block:
    """A paragraph, table or piece of code, as a reader found it.

    A block with `lines` is cut between lines, and each piece gets its `opening` and `closing`:
    a table's header, or the fences around code.
    """

    text: str
    headings: tuple[str, ...] = ()
    place: dict[str, Any] = attrs.field(factory=dict)
    lines: bool = False
    opening: str = ""
    closing: str = ""


@attrs.frozen
class Passage:
    text: str
    headings: tuple[str, ...]
    place: dict[str, Any]

    @property
    def subjects(self) -> tuple[str, ...]:
        """What it stands under, which is searched along with it."""
        return (self.place["sheet"],) if "sheet" in self.place else self.headings

    @property
    def metadata(self) -> dict[str, Any]:
        found = {**self.place, "heading": self.headings[-1]} if self.headings else {**self.place}
        if len(self.headings) > 1:
            found["heading_path"] = " > ".join(self.headings)
        return found


def passages(blocks: Iterable[Block], limit: int = LIMIT) -> list[Passage]:
    found: list[Passage] = []
    label = ""  # with which the last passage ends, after other text
    for block in blocks:
        for piece in _pieces(block, limit):
            text, last = piece, found[-1] if found else None
            if last and (last.headings, last.place) == (block.headings, block.place):
                sizes = size(last.text), size(text)
                leads_in = label or last.text.endswith(":")
                if sum(sizes) + 2 <= limit and (min(sizes) < SHORT * limit or leads_in):
                    text = f"{found.pop().text}\n\n{text}"
                elif label and size(label) + 2 + sizes[1] <= limit:
                    found[-1] = attrs.evolve(last, text=last.text[: -len(label) - 2])
                    text = f"{label}\n\n{text}"
            label = piece if text != piece and not block.lines and _LABEL.fullmatch(piece) else ""
            found.append(Passage(text, block.headings, block.place))
    return found


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text) + 2 * sum(map(len, _DENSE.findall(text)))


def _pieces(block: Block, limit: int) -> Iterator[str]:
    opening, closing, text = block.opening, block.closing, block.text
    if size(opening + closing) > limit // 2:  # too long to repeat
        opening, closing, text = "", "", opening + text + closing
    limit -= size(opening + closing)
    for piece in _packed(_split(text, _LINES if block.lines else _PROSE, limit), size(text), limit):
        if piece.strip():
            yield (
                opening + (piece.lstrip("\n").rstrip() if block.lines else piece.strip()) + closing
            )


def _split(text: str, breaks: tuple[re.Pattern[str], ...], limit: int) -> Iterator[str]:
    """Parts that fit, cut at the mildest of the `breaks` that will do."""
    if size(text) <= limit:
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
        more = size(part)
        if piece and (used + more > limit or used >= target):
            yield "".join(piece)
            piece, used = [], 0
        piece.append(part)
        used += more
    yield "".join(piece)
