"""Reads rows and records: CSV, TSV, JSON and JSON Lines.

Each row becomes a passage of `name: value` lines, so that it makes sense without the others.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from brain._files.text import Row, UnreadableError, find_delimiter, read_rows, unfenced
from brain._values.checks import TooDeepError, check_depth
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.headers import Line
from brain.retrieval._readers.sheets import Sheet
from brain.retrieval._readers.text import read_code


def read_csv(text: str, outline: Outline) -> None:
    text = unfenced(text)
    delimiter, _ = find_delimiter(text, _regularity)
    rows = read_rows(text, delimiter)
    Sheet(outline).read([Line(n, {at: c for at, c in enumerate(row) if c}) for n, row in rows])


def _regularity(top: list[Row]) -> tuple[int, int]:
    """Scores a delimiter: how many rows have the commonest width, and if the first is split."""
    widths = [len(row) for _, row in top]
    split = Counter(width for width in widths if width > 1)
    if not split or (widths[0] == 1 and 2 * split.total() <= len(widths)):
        return 0, 0
    return max(split.values()), widths[0] > 1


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
