"""Reads rows and records: CSV, TSV, the sheets of a workbook, JSON and JSON Lines.

Each row becomes a passage of `name: value` lines, so that it makes sense without the others.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

from brain._files.text import TOP, Row, UnreadableError, find_delimiter, read_rows, unfenced
from brain._values.checks import TooDeepError, check_depth
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.text import read_code

_NUMBER = re.compile(r"[-+]?[\d.,]+")
_FIGURE = re.compile(r"\W*\d[\d\W]*")  # also a date, a price or a percentage


def read_csv(text: str, outline: Outline) -> None:
    text = unfenced(text)
    delimiter, _ = find_delimiter(text, _regularity)
    read_table(list(read_rows(text, delimiter)), outline)


def read_table(rows: list[Row], outline: Outline, *, numbered: bool = True) -> None:
    """Read rows that may have titles above the header, a header of several rows, or none.

    With `numbered`, each passage gets its row's number.
    """
    top, place = [row for _, row in rows[:TOP]], outline.place
    start = _header_position(top)
    if start and sum(map(bool, top[start - 1])) > 1 and _is_subheader(top[start - 1], rows[start:]):
        start -= 1
    for title in top[:start]:
        outline.paragraph(" ".join(filter(None, title)))
    rows = rows[start:]
    names = rows.pop(0)[1] if len(rows) > 1 and _may_be_header(rows[0][1]) else []
    above = names
    while len(rows) > 1 and _is_subheader(above, rows):
        above = rows.pop(0)[1]
        names = _joined_names(names, above)
    if len(names) == 1:  # a plain list's first line may be an item
        outline.paragraph(names[0])
    for number, row in rows:
        if row != names:
            outline.place = {**place, "row": number} if numbered else place
            cells = zip_longest(names if len(names) > 1 else (), row, fillvalue="")
            outline.code("\n".join(f"{k}: {v}" if k else v for k, v in cells if v))


def _regularity(top: list[Row]) -> tuple[int, int]:
    """Scores a delimiter: how many rows have the commonest width, and if the first is split."""
    widths = [len(row) for _, row in top]
    split = Counter(width for width in widths if width > 1)
    if not split or (widths[0] == 1 and 2 * split.total() <= len(widths)):
        return 0, 0
    return max(split.values()), widths[0] > 1


def _header_position(rows: list[list[str]]) -> int:
    """The first row that is wide enough to be the header, and not a title or a note."""
    filled = [sum(map(bool, row)) for row in rows]
    widest = max(filled, default=0)
    return next((at for at, n in enumerate(filled) if n >= min(widest, max(2, widest / 2))), 0)


def _is_subheader(above: list[str], rows: list[Row]) -> bool:
    """Whether the first of `rows` continues the header `above`.

    The sign is a name above that is followed by empty cells, as a merged cell leaves them, while
    this row names each of those columns.
    """
    if len(rows) < 2 or not _may_be_header(rows[0][1]):
        return False
    pairs = list(zip_longest(above, rows[0][1], fillvalue=""))
    shared = [at for at, (a, b) in enumerate(pairwise(pairs), 1) if all(a) and not b[0] and b[1]]
    first = next((pair for pair in pairs if any(pair)), ("", ""))
    if all(first) and first[0] != first[1]:  # it may be a record, unless figures stand below it
        figures = (cell for at, cell in enumerate(rows[1][1]) if at in shared or at + 1 in shared)
        return any(map(_FIGURE.fullmatch, figures)) and not any(map(_FIGURE.fullmatch, rows[0][1]))
    return bool(shared)


def _joined_names(names: list[str], below: list[str]) -> list[str]:
    """The names from two header rows, as in `Sales / 2024`."""
    joined, group = [], ""
    for name, part in zip_longest(names, below, fillvalue=""):
        group = name or (group if part else "")
        joined.append(" / ".join(dict.fromkeys(filter(None, (group, part)))))
    return joined


def _may_be_header(row: list[str]) -> bool:
    """Years may name columns; other numbers are data."""
    return not any(_NUMBER.fullmatch(c) and not re.fullmatch(r"(19|20)\d\d", c) for c in row)


# Numbers stay as they were written, which is how they will be searched for.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
_BETWEEN = re.compile(r"[\s,\x1e]*")


def read_json_lines(text: str, outline: Outline) -> None:
    """Read JSON Lines. A record may also span several lines.

    A comment or a cut-off line among the records is read as text.
    """
    try:
        records = list(_json_values(text))
    except (json.JSONDecodeError, TooDeepError) as error:  # cut-off lines leave brackets open
        records = [_record_or_text(line) for line in text.split("\n")]
        if all(isinstance(record, str) for record in records):
            if isinstance(error, TooDeepError):
                raise
            raise UnreadableError(f"line {error.lineno} is not JSON ({error.msg})") from None
    _read_records(records, outline)


def read_json(text: str, outline: Outline) -> None:
    try:
        _read_records(list(_json_values(text)), outline)
    except json.JSONDecodeError:  # settings files have comments
        read_code(text, outline)


def _read_records(records: list[Any], outline: Outline) -> None:
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    for number, record in enumerate(records, 1):
        outline.place = {"row": number}
        outline.code(tidy("\n".join(_fields(record, ""))))


def _record_or_text(line: str) -> Any:
    check_depth(line)
    try:
        return _DECODER.decode(line.rstrip(","))
    except json.JSONDecodeError:
        return line


def _json_values(text: str) -> Iterator[Any]:
    check_depth(text)
    at = 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        value, at = _DECODER.raw_decode(text, gap.end())
        yield value


def _fields(value: Any, name: str) -> Iterator[str]:
    """A value as `name: value` lines, with dotted names for nested objects."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _fields(each, f"{name}.{key}"[-100:] if name else key[:100])
    elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        for each in value:
            yield from _fields(each, name)
    elif text := ", ".join(map(_scalar, value)) if isinstance(value, list) else _scalar(value):
        yield f"{name}: {text}" if name else text


def _scalar(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)
