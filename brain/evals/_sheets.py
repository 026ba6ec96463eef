"""Records from the rows of a CSV, TSV or xlsx file, wherever its header is."""

from __future__ import annotations

import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from brain._files.text import TOP, Row, find_delimiter, read_rows
from brain._values.checks import import_extra
from brain._values.depth import check_depth
from brain.errors import ConfigError
from brain.evals._case import USUAL, column, plain_name

Records = list[tuple[str, dict[str, Any]]]
_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_TEXT = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_PYTHON_LIST = re.compile(rf"\[{_TEXT}(?:,? {_TEXT})*+\]")


def too_large(limit: int, how: str = "") -> ConfigError:
    return ConfigError(f"It is larger than max_bytes={limit:,}{how}. Raise that, or split it.")


def from_text(text: str, task: str | None, expected: str | None, limit: int) -> Records:
    def fit(row: Row) -> tuple[bool, bool, int]:
        return _fit(row, task, expected)

    delimiter, top = find_delimiter(text, lambda rows: max(map(fit, rows), default=()))
    header = max(top, key=fit, default=(0, []))
    if len(header[1]) == 1 and fit(header)[0]:  # with one column, a comma separates nothing
        delimiter = "\x1f"
    return _records(read_rows(text, delimiter), task, expected, limit, delimiter)


def from_workbook(data: bytes, task: str | None, expected: str | None, limit: int) -> Records:
    openpyxl = import_extra("openpyxl", "xlsx")
    import_extra("defusedxml", "xlsx")  # with which openpyxl refuses entities that expand
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that it cannot keep
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise too_large(limit, " when unpacked")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            room = [limit]
            sheets = {
                sheet.title: list(_sheet_rows(sheet, room, limit))
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
    except ConfigError:
        raise
    except Exception as error:  # a damaged workbook raises all kinds
        raise ConfigError(f"It is not a sound xlsx workbook ({error!r:.120}).") from None
    fits = {
        title: max((_fit(row, task, expected)[:2] for row in rows[:TOP]), default=(False, False))
        for title, rows in sheets.items()
    }
    best = max(fits.values(), default=(False, False))
    titles = [title for title in sheets if fits[title] == best and sheets[title]]
    if best[0] and len(titles) > 1:
        raise ConfigError(
            f"It is ambiguous which sheet holds the cases: {', '.join(map(repr, titles))}. "
            "Hide the others, or save that one by itself."
        )
    return _records(sheets[titles[0]], task, expected, limit) if titles else []


def _sheet_rows(sheet: Any, room: list[int], limit: int) -> Iterator[Row]:
    sheet.reset_dimensions()  # which some programs state wrongly
    for number, cells in enumerate(sheet.iter_rows(), 1):
        # A few bytes can name a cell very far away, or repeat a long text.
        room[0] -= 8 + sum(len(c.value) if type(c.value) is str else 8 for c in cells)
        if room[0] < 0:
            raise too_large(limit, " when unpacked")
        if any(texts := [_shown(cell) for cell in cells]):
            yield number, texts


def _shown(cell: Any) -> str:
    """A cell as text, so that it reads as it does from a CSV."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if re.fullmatch(r"0+", cell.number_format or "") and value == int(value):  # 7 shown as 007
        return str(int(value)).zfill(len(cell.number_format))
    if (cell.number_format or "").endswith("%"):
        return f"{value * 100:.15g}%"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _fit(row: Row, task: str | None, expected: str | None) -> tuple[bool, bool, int]:
    """How much a row looks like the header: it names the tasks, the answers, and many columns."""
    names = {plain_name(cell) for cell in row[1][:1000] if cell}
    tasks, answers = (
        not names.isdisjoint(USUAL[role] if given is None else (plain_name(given),))
        for role, given in (("task", task), ("expected", expected))
    )
    return tasks, answers, len(names)


def _records(
    given: Iterable[Row], task: str | None, expected: str | None, limit: int, delimiter: str = ""
) -> Records:
    rows = list(given)
    if not rows:
        return []
    fits = [_fit(row, task, expected) for row in rows[:TOP]]
    # A row with "Question" alone may be a title, so prefer one that has other names too.
    start = max(range(len(fits)), key=lambda at: (*fits[at][:2], fits[at][2] > 1))
    header = rows[start][1]
    names = _names(header)
    asked = column(names, "task", task, expected)
    right = column(names, "expected", expected, asked)
    if 8 * sum(max(0, len(names) - len(cells)) for _, cells in rows) > limit:
        raise too_large(limit, " with its empty cells")
    named = [(at, name) for at, name in enumerate(names) if header[at]]
    records, width = [], named[-1][0] + 1
    for number, cells in rows[start + 1 :]:
        if [cells[0].lstrip("\ufeff"), *cells[1:]] == header:  # files that were joined
            continue
        if delimiter and any(cells[width:]):
            raise ConfigError(
                f"Row {number} has more cells than the header, so it is ambiguous which is which. "
                f"Put quotes around any text that holds {delimiter!r}."
            )
        record: dict[str, Any] = {name: cells[at] if at < len(cells) else "" for at, name in named}
        if not delimiter and (errors := _ERRORS & {record.get(asked), record.get(right)}):
            raise ConfigError(f"Row {number} holds the error {min(errors)}. Mend its formula.")
        if right is not None:
            record[right] = _answers(record[right], plain_name(right) == "answers")
        records.append((f"row {number}", record))
    return records


def _names(header: list[str]) -> list[str]:
    """The second of two columns with one name is `Name (2)`, unless it is in doubt for a role."""
    names: dict[str, None] = {}
    for at, name in enumerate(header):
        if name in names and any(plain_name(name) in usual for usual in USUAL.values()):
            raise ConfigError(f"It is ambiguous which {name!r} column is meant. Rename one.")
        while name in names:
            name = f"{name} ({at + 1})"
        names[name] = None
    return list(names)


def _answers(cell: str, is_plural: bool) -> Any:
    """A list of texts, as JSON or as pandas writes it. `[1, 2]` may be one answer, and stays."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    if _PYTHON_LIST.fullmatch(cell):
        return [text[1:-1] for text in re.findall(_TEXT, cell)]
    try:
        check_depth(cell)
        listed = json.loads(cell)
    except ValueError:
        return cell
    return listed if is_plural or (listed and all(type(e) is str for e in listed)) else cell
