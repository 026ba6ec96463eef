"""Reading CSV and TSV: each row is a passage in which every value has its column's name."""

from __future__ import annotations

import re
from collections import Counter
from itertools import zip_longest

from brain._files.rows import Row, find_delimiter, read_rows
from brain._files.text import unfenced
from brain.retrieval._readers.outline import Outline

_NUMBER = re.compile(r"[-+]?[\d.,]+")


def read(text: str, outline: Outline) -> None:
    text = unfenced(text)
    delimiter, top = find_delimiter(text, _regularity)
    rows, start = list(read_rows(text, delimiter)), _header_position([row for _, row in top])
    for _, title in rows[:start]:
        outline.paragraph(" ".join(filter(None, title)))
    rows = rows[start:]
    names = rows.pop(0)[1] if len(rows) > 1 and _may_be_header(rows[0][1]) else []
    if len(names) == 1:  # a plain list's first line may be an item
        outline.paragraph(names[0])
    for number, row in rows:
        if row != names:
            outline.place = {"row": number}
            cells = zip_longest(names if len(names) > 1 else (), row, fillvalue="")
            outline.code("\n".join(f"{k}: {v}" if k else v for k, v in cells if v))


def _regularity(top: list[Row]) -> tuple[int, int]:
    """How many rows have the most common width, and whether the first row is split at all."""
    widths = [len(row) for _, row in top]
    split = Counter(width for width in widths if width > 1)
    if not split or (widths[0] == 1 and 2 * split.total() <= len(widths)):
        return 0, 0
    return max(split.values()), widths[0] > 1


def _header_position(rows: list[list[str]]) -> int:
    """Past the titles and notes that people put above a table."""
    filled = [sum(map(bool, row)) for row in rows]
    widest = max(filled, default=0)
    return next((at for at, n in enumerate(filled) if n >= min(widest, max(2, widest / 2))), 0)


def _may_be_header(row: list[str]) -> bool:
    """Years may name columns; other numbers are data."""
    return not any(_NUMBER.fullmatch(c) and not re.fullmatch(r"(19|20)\d\d", c) for c in row)
