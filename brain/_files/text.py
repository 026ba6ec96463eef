"""Reads text files as people really save them: in any encoding, and CSV with any delimiter.

Documents for an index and cases for an evaluation are both read through it.
"""

from __future__ import annotations

import codecs
import collections
import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

Row = tuple[int, list[str]]  # its number as a spreadsheet shows it, and its cells
TOP = 50  # how many rows are searched for the delimiter and the header
_DELIMITERS = "\t;,|"  # on a tie the first wins, as less likely to be part of a value
_DECLARED = re.compile(r'"?sep=([^\r\n"])"?[^\r\n]*(\r\n?|\n)', re.IGNORECASE)  # Excel's first line
_END = "\0end"  # a row added after the text, to detect a quote that is never closed
# What mail programs mean by a label, where that is more than chardet takes it for.
_SUPERSETS = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "euc_kr": "cp949",
    "shift_jis_2004": "cp932",
    "iso2022_jp_2": "iso2022_jp_ext",
}


class UnreadableError(Exception):
    """Why a file cannot be read, in words for its owner."""


def decode(data: bytes, label: str = "") -> str:
    """The text, in the encoding that a label such as a mail's names, if it fits. Or as detected."""
    from chardet.registry import lookup_encoding  # slow to import

    if label:
        named = lookup_encoding(label) or "ascii"
        exact = wider = _SUPERSETS.get(named, named)
        if wider not in ("cp1252", "cp1254", "cp874"):  # their subsets take any bytes
            with contextlib.suppress(LookupError, ValueError):
                exact = codecs.lookup(label).name
        # ISO 2022, which has escapes, is always valid UTF-8. Others may be so for a few letters.
        tries = [exact, wider] if b"\x1b$" in data else [exact, "utf-8", wider]
        if wider == "cp1252" or len(data) - len(data.decode(errors="replace")) > 5:
            tries.insert(0, "utf-8")
        for encoding in tries:
            with contextlib.suppress(LookupError, ValueError):
                return data.decode(encoding)
        text = data.decode(wider, "replace")
        if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
            return text  # the label is right, and some bytes are damaged
    return data.decode(encoding_of(data), "replace")


def encoding_of(data: bytes) -> str:
    """That in which a text was saved."""
    import chardet  # slow to import

    # Leave out the code pages of DOS and old Macs: a short Windows file is often mistaken for them.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    plain = data.replace(b"\x1b[", b"")  # a log in colour would pass for binary
    found = chardet.detect(plain, encoding_era=eras, max_bytes=len(data) + 1, prefer_superset=True)
    if found["encoding"] is None:
        raise UnreadableError("it is binary, not text")
    return found["encoding"]


def unfenced(text: str) -> str:
    """Without the Markdown fence around data that was pasted from a chat."""
    is_fenced = text.lstrip().startswith("```") and text.rstrip().endswith("```")
    return re.sub("```.*", "", text.rstrip()[:-3], count=1) if is_fenced else text


def find_delimiter(text: str, score: Callable[[list[Row]], Any]) -> tuple[str, list[Row]]:
    """The delimiter whose first rows get the highest `score`, and those rows."""
    declared = _DECLARED.match(text)
    delimiters = declared[1] if declared else _DELIMITERS
    tops = [(each, list(islice(read_rows(text, each, check=False), TOP))) for each in delimiters]
    return max(tops, key=lambda top: score(top[1]))


def read_rows(text: str, delimiter: str, *, check: bool = True) -> Iterator[Row]:
    """The rows that have text. With `check`, a quote that is never closed is an error."""
    # The limit on a cell's size is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text) + 9, 2**31 - 1)))
    if declared := _DECLARED.match(text):
        text = text[declared.end() :]
    is_unquoted = delimiter == "\t" and "\t" in text and _has_stray_quotes(text)
    reader = csv.reader(
        io.StringIO(f"{text}\n{_END}", newline=None),  # an open quote swallows this last row
        delimiter=delimiter,
        skipinitialspace=delimiter != " ",
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    for number, cells in enumerate(reader, 1):
        if cells and cells[-1].endswith(_END):
            if cells != [_END] and check:
                raise UnreadableError(f"a quote in row {number} is never closed")
        elif any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _has_stray_quotes(text: str) -> bool:
    """Whether the quotes in tab-separated text break the rules of CSV.

    Such files are often written with no quoting, so that `"Hi" he said` is meant as it stands.
    """
    lines = io.StringIO(text, newline=None)
    try:
        collections.deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False
