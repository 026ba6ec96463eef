"""Reading CSV and TSV: each row is a passage in which every value has its column's name."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest

from brain.retrieval._readers.outline import Outline, UnreadableError

_DELIMITERS = "\t;,|"  # on a tie, the one less likely to be part of a value
_DECLARED = re.compile(r'"?sep=(.)"?.*\n', re.IGNORECASE)  # Excel's first line
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_SAMPLE = 50


def read(text: str, outline: Outline) -> None:
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := _DECLARED.match(text):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda each: _regularity(text, each))
    _check_quotes(text, delimiter)
    rows = [(number, row) for number, row in enumerate(_rows(text, delimiter), 1) if any(row)]
    start = _header_position([row for _, row in rows[:_SAMPLE]])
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


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows this delimiter gives one width, and whether it splits the top."""
    widths = [len(row) for row in islice(filter(any, _rows(text, delimiter)), _SAMPLE)]
    split = Counter(width for width in widths if width > 1)
    if not split or (widths[0] == 1 and 2 * split.total() <= len(widths)):
        return 0, 0
    return max(split.values()), widths[0] > 1


def _check_quotes(text: str, delimiter: str) -> None:
    """An open quote would swallow all later rows without a word."""
    rows = csv.reader(io.StringIO(f"{text}\n\0"), delimiter=delimiter, skipinitialspace=True)
    *_, (number, last) = enumerate(row[-1:] for row in rows)
    if last != ["\0"]:
        raise UnreadableError(f"a quote in row {number + 1} is never closed")


def _header_position(rows: list[list[str]]) -> int:
    """Past the titles and notes that people put above a table."""
    filled = [sum(map(bool, row)) for row in rows]
    widest = max(filled, default=0)
    return next((at for at, n in enumerate(filled) if n >= min(widest, max(2, widest / 2))), 0)


def _may_be_header(row: list[str]) -> bool:
    """Years may name columns; other numbers are data."""
    return not any(_NUMBER.fullmatch(c) and not re.fullmatch(r"(19|20)\d\d", c) for c in row)
