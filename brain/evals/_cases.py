"""`Case`, a task with its right answer, and reading cases from lists, tables and files.

Every source but a store is first turned into records: a dict for each row, with its place for error
messages. Then the columns of the task and the right answer are found by their names. Where a file
could mean two things, it is refused with the reason, and never guessed at.
"""

from __future__ import annotations

import contextlib
import datetime
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from brain._files.spreadsheet import CONTINUED, unmarked
from brain._files.text import TOP, Row, UnreadableError, decode, find_delimiter, read_rows, unfenced
from brain._runtime.dispatch import checked_task
from brain._runtime.events import logger
from brain._runtime.record import Decision
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.checks import TooDeepError, check_depth, import_extra
from brain._values.messages import Message
from brain._values.plain import clip, digest, fields_of, is_subclass, to_text
from brain._values.span import DONE
from brain._values.task import Task, as_task, attachments_beside, read_task, with_tags
from brain.errors import ConfigError, UnknownRunError, WrongTypeError
from brain.memory._timeline import KEPT
from brain.patterns import Runner
from brain.patterns._examples import ANSWER_KEYS, TASK_KEYS
from brain.stores import Store, _run_tables, _turn_tables
from brain.stores._database import Database, database, from_key, is_sqlite_file
from brain.stores._store import LEASE
from brain.stores._stored_run import StoredRun

_COLUMN_NAMES = {"task": TASK_KEYS, "expected": ANSWER_KEYS}
_SAVED_COLUMNS = {"ok", "reply", "usd"}  # every file that `save` writes has these

MAX_BYTES = 50_000_000
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,\x1e\ufeff]*")

_Records = Sequence[tuple[str, Mapping[Any, Any]]]  # each row with its place
_QUOTED = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_PYTHON_LIST = re.compile(rf"\[{_QUOTED}(?:,? {_QUOTED})*+\]")


class _FormulaError(str):
    """A workbook's cell that holds an error, such as `#N/A`, and not just that text."""


def attachments_of(task: str) -> tuple[Attachment, ...]:
    return getattr(task, "attachments", ())


def task_key(task: str) -> str:
    """A hash that tells tasks apart by their text, attachments and the classes in their value.

    It is part of the id of a batch's stored run, so it must stay the same.
    """
    files, value = attachments_beside(task), getattr(task, "value", None)
    return digest(task, files, _classes(value)) if files or value is not None else digest(task)


def _classes(value: Any, depth: int = 20) -> list[Any]:
    """The class names in a value, since `Cat("Tom")` and `Dog("Tom")` have the same JSON."""
    fields = value if isinstance(value, Mapping) else fields_of(value)
    parts = fields.values() if fields else value if isinstance(value, list | tuple) else ()
    return [type(value).__qualname__, *(_classes(part, depth - 1) for part in parts if depth)]


def _as_task(given: Any) -> str:
    return checked_task("a case", given)


@attrs.frozen
class Case:
    """One task to score.

    Attributes:
        task: What the pattern is given: text, a typed value, or a list of texts and attachments.
            It reads as its text, and carries the rest along.
        expected: The right answer, or a list of right answers.
        metadata: Anything else, such as the other columns of its row.

    >>> Case("2 + 2?", ["4", "four"]).expected
    ['4', 'four']
    """

    task: str = attrs.field(converter=_as_task, eq=task_key)
    expected: Any = None
    metadata: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class _Wanted:
    """The names that the user gave for the columns of tasks and of right answers, if any."""

    task: str | None = None
    expected: str | None = None

    def names(self, role: str) -> tuple[str, ...]:
        """The plain names that mark the column for "task" or "expected"."""
        given = getattr(self, role)
        return _COLUMN_NAMES[role] if given is None else (_plain_name(given),)

    def header_score(self, row: Row) -> tuple[bool, bool, int]:
        """How much a row looks like the header: whether it names each role, and its name count."""
        names = {_plain_name(cell) for cell in row[1][:1000] if cell}
        has_task, has_answer = (not names.isdisjoint(self.names(role)) for role in _COLUMN_NAMES)
        return has_task, has_answer, len(names)

    def columns_in(self, names: Sequence[Any]) -> tuple[Any, Any]:
        """Which of these is the column of tasks, and which, if any, that of right answers."""
        task = self._column(names, "task", taken=self.expected)
        return task, self._column(names, "expected", taken=task)

    def _column(self, names: Sequence[Any], role: str, taken: Any) -> Any:
        """An exact match wins over other spellings. `taken` is the column of the other role."""
        given, wanted = getattr(self, role), self.names(role)
        if given is not None and given in names:
            return given
        found = [name for name in names if _plain_name(name) in wanted and name != taken]
        if len(found) > 1:
            raise ConfigError(
                f"It is ambiguous which column is the {role}: {_quoted(found)}. "
                f"Name one with {role}= in load_cases, or rename the others."
            )
        if not found and (given is not None or role == "task"):
            what = repr(given) if given is not None else f"for the task ({', '.join(wanted)})"
            raise ConfigError(
                f"There is no column {what}. The columns are {_quoted(names)}. "
                f"Name one with {role}= in load_cases."
            )
        return found[0] if found else None


def load_cases(
    path: str | os.PathLike[str] | Any,
    *,
    task: str | None = None,
    expected: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> list[Case]:
    """Read cases from CSV, TSV, JSON, JSON Lines or xlsx (the `xlsx` extra), or from a store.

    **In a file**, the delimiter, empty rows and a title above the header change nothing, and the
    encoding is found as for documents. Cells stay text, but one such as `["Paris", "Lutetia"]` is a
    list of right answers. A task that is a list of chat messages is read as one text, with their
    roles if there are replies among them. In a column of right answers that has a gap, a float from
    2⁵³ to 2⁶⁴ is refused, since pandas may have rounded it.

    **A store** is only read, and gives a case for each run, oldest first.

    - `task` has the run's attachments and value, after any system prompt that the client sent. The
      keywords of `run` are not kept.
    - `expected` is the run's final answer if a reviewer, or a `reviewer=` function, approved or
      wrote just that, and nobody then rejected it. Otherwise it is None.
    - `metadata` has `run_id`, `status`, `runner` and a `tag_NAME` for each tag.

    Forks and measurements are left out, except measurements that release 0.2 stored, which bear no
    mark. So are later turns of conversations, which a warning counts.

    Args:
        path: The file, or a DataFrame. Or a `Store`, a store's path or URL, or a `Runner` that has
            a store, which gives only its own runs.
        task: The column of tasks. By default `task`, `question`, `input` or `prompt`, in any case.
        expected: The column of right answers. By default `expected`, `answer`, `answers`,
            `output` or `target`. The other columns become `metadata`.
        max_bytes: The size of the largest file to read, packed or unpacked.

    Raises:
        ConfigError: The store has no runs, or the file is unreadable, too large or ambiguous, as
            with two columns or sheets that could be meant, a row longer than the header, an open
            quote or an empty task. The message says where and why.
    """
    for name, given in (("task", task), ("expected", expected)):
        if given is not None:
            checks.text(name, given)
    wanted = _Wanted(task, expected)
    if (rows := _frame_rows(path)) is not None:
        return as_cases(rows, wanted)
    if is_store(path):
        if task is not None or expected is not None:
            raise ConfigError(
                "task= and expected= name the columns of a file, and a store has none. Leave them "
                "out: its cases have the runs' tasks, and the answers that reviewers gave."
            )
        return [Case(*parts) for parts in read_store(path)]
    checks.instance("path must be text or a Path", path, str | os.PathLike)
    limit, file = checks.whole_number("max_bytes", max_bytes), Path(os.path.expanduser(path))
    try:
        cases = _from_records(_file_records(file, wanted, limit), wanted)
        if not cases:
            raise ConfigError("It has no cases.")
    except (ConfigError, TooDeepError, UnreadableError) as error:
        why = str(error).rstrip(".")
        raise ConfigError(f"Cannot read cases from {file}. {why[:1].upper()}{why[1:]}.") from None
    return cases


def as_cases(given: Any, wanted: _Wanted = _Wanted()) -> list[Case]:
    """Cases from `Case`s, dicts, `(task, expected)` pairs, or whatever `load_cases` takes.

    `wanted` names the columns, for a list of dicts.
    """
    if isinstance(given, str | os.PathLike) or is_store(given):
        return load_cases(given)
    if (rows := _frame_rows(given)) is not None:
        given = rows
    rule = "cases must be a list of Cases or dicts, or a DataFrame"
    items = list(checks.iterable(rule, given, refused=Mapping | bytes))
    if all(isinstance(item, Mapping) for item in items):
        cases = _from_records([(f"case {n}", item) for n, item in enumerate(items)], wanted)
    else:
        cases = [case for number, item in enumerate(items) for case in _item_cases(number, item)]
    if not cases:
        raise ConfigError("There are no cases. Give at least one.")
    return cases


def _item_cases(number: int, item: Any) -> list[Case]:
    """The case for one item of a mixed list. An empty dict gives none."""
    if isinstance(item, Case):
        return [item]
    if isinstance(item, Mapping):
        return _from_records([(f"case {number}", item)], _Wanted())
    parts = item if isinstance(item, tuple | list) else [item]
    has_file = any(isinstance(part, Attachment) for part in parts[-1:])  # never a right answer
    if isinstance(item, str) or has_file or fields_of(item) is not None:
        return [Case(item)]
    if isinstance(item, tuple | list) and len(item) == 2:
        return [Case(*item)]
    raise WrongTypeError(
        f"Case {number} is {checks.describe(item)}. Use Case(task, expected), a dict or a pair."
    )


def is_blank(value: object) -> bool:
    """Whether a cell is empty: None, white space, or one of pandas' missing values."""
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def check_not_rounded(*cells: object) -> None:
    """Refuse a float that pandas may have made of a long whole number, and so rounded."""
    for cell in cells:
        if isinstance(cell, float) and 2**53 <= abs(cell) <= 2**64:
            raise ConfigError(
                f"A cell holds the float {cell:.0f}, whose last digits may be wrong: pandas rounds "
                "long whole numbers in a column that has a gap. Read that column as text, as with "
                "read_csv(path, dtype=str)."
            )


def _frame_rows(table: Any) -> Any:
    """A DataFrame's rows, as dicts. None for anything else."""
    if is_subclass(type(table), "pandas", "DataFrame"):
        return table.to_dict("records")
    return table.to_dicts() if is_subclass(type(table), "polars", "DataFrame") else None


def _from_records(records: _Records, wanted: _Wanted) -> list[Case]:
    """A case for each record that is not empty. Each comes with its place, such as `row 3`."""
    filled = [(place, row) for place, row in records if not all(map(is_blank, row.values()))]
    if not filled:
        return []
    column_of = _merged_spellings([row for _, row in filled], wanted)
    asked, right = wanted.columns_in(list(dict.fromkeys(column_of.values())))
    rows = [(place, {column_of[k]: v for k, v in record.items()}) for place, record in filled]
    floats = [cell for _, row in rows if isinstance(cell := row.get(right), float)]
    if any(map(is_blank, floats)):  # without pandas' mark of a gap, a large float may be meant
        check_not_rounded(*floats)
    cases = []
    for place, row in rows:
        if is_blank(task := row.pop(asked, None)):
            raise ConfigError(f"The task is empty in {place}. Fill in {asked!r}, or remove it.")
        answer = None if right is None else _expected_value(row.pop(right, None))
        cases.append(Case(_task_value(task, place), answer, row))
    return cases


def _merged_spellings(rows: list[Mapping[Any, Any]], wanted: _Wanted) -> dict[Any, Any]:
    """The column for each name. Spellings such as "Question" and "question" are one column.

    If a single row has two such spellings, though, all names are separate columns.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    plain = {name: _plain_name(name) or name for name in names}
    has_clash = any(len({plain[name] for name in row}) < len(row) for row in rows)
    own = names if has_clash else (wanted.task, wanted.expected)
    first: dict[Any, Any] = {}
    return {name: name if name in own else first.setdefault(plain[name], name) for name in names}


def _task_value(cell: Any, place: str) -> str:
    """A cell as a task. It may be text, a number, chat messages, a record or attachments."""
    check_not_rounded(cell)
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return str(cell)
    if is_subclass(type(cell), "numpy", "ndarray"):
        cell = cell.tolist()
    if _is_chat(cell):
        return _chat_text(cell, place)
    # In a file, a list of texts alone is more likely a mistake than one task.
    only_texts = isinstance(cell, list) and all(isinstance(part, str) for part in cell)
    if only_texts or (task := read_task(cell)) is None:
        raise checks.wrong_type(f"The task in {place} must be text", cell)
    return task if type(task) is Task else str(task)


def _plain_name(name: object) -> str:
    """A column's name without case or punctuation."""
    return " ".join(re.split(r"[\W_]+", str(name)[:200].casefold())).strip()


def _quoted(names: Sequence[Any]) -> str:
    return ", ".join(repr(clip(str(name), 40)) for name in names[:20]) or "none"


def _is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(each, dict) and "role" in each for each in messages)


def _chat_text(messages: list[dict[str, Any]], place: str) -> str:
    """Chat messages as one task. If there are replies among them, each text gets its role."""
    has_replies = any(each["role"] not in ("system", "developer", "user") for each in messages)
    texts = []
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        parts: list[Any] = content if isinstance(content, list) else [content]
        parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if message.get("tool_calls") or not all(isinstance(part, str) for part in parts):
            raise ConfigError(
                f"The task in {place} is a list of chat messages, and message {number} is not "
                "text alone. Give the task as text, or make a Case with attachments."
            )
        texts.append(f"{message['role']}: " * has_replies + "\n".join(parts))
    if is_blank(text := "\n\n".join(texts)):
        raise ConfigError(f"The task is empty in {place}. Fill in its messages, or remove it.")
    return text


def _expected_value(value: Any) -> Any:
    if is_subclass(type(value), "numpy", "ndarray"):
        return value.tolist()
    if isinstance(value, dict) and value.keys() == {"text", "answer_start"}:  # SQuAD's layout
        return _expected_value(value["text"])
    return None if is_blank(value) else value


def _file_records(file: Path, wanted: _Wanted, limit: int) -> _Records:
    """A file's records. Its content tells the format where its name does not."""
    try:
        with open(file, "rb") as opened:
            data = opened.read(limit + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(getattr(error, "strerror", None) or str(error)) from None
    if len(data) > limit:
        raise _too_large(limit)
    if data.startswith(b"PK\x03\x04"):
        return _from_workbook(data, wanted, limit)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ConfigError("It is an old or a protected Excel file. Save it as xlsx or CSV.")
    text, kind = unfenced(decode(data).rstrip("\0\x1a")), file.suffix.lower()
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    if kind in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _from_json(text, wanted)
    return _from_csv(text, wanted, limit)


def _from_json(text: str, wanted: _Wanted) -> _Records:
    found = list(_json_values(text))
    if len(found) == 1 and (listed := _cases_in_document(found[0][1], wanted)) is not None:
        found = [(f"item {number}", item) for number, item in enumerate(listed, 1)]
    for place, item in found:
        if item is not None and not isinstance(item, dict):
            raise ConfigError(
                f'{place} is a JSON {type(item).__name__}. Write each case as {{"task": ..., '
                '"expected": ...}.'
            )
    return [(place, item) for place, item in found if item]


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value in the text, with its line. A value may be spread over several lines."""
    check_depth(text)
    at, line, counted = 0, 1, 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise ConfigError(f"Line {error.lineno} is not JSON: {error.msg}.") from None
        except ValueError:
            raise ConfigError(f"Line {line} has a number with too many digits.") from None
        yield f"line {line}", value


def _cases_in_document(value: Any, wanted: _Wanted) -> list[Any] | None:
    """The cases in one JSON value: a list, an object around a list, or an object of columns.

    None if the value is itself a single case.
    """
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    names = wanted.names("task")
    tasks = next((column for name, column in value.items() if _plain_name(name) in names), None)
    if _is_chat(tasks):
        return None
    lists = {k: v for k, v in value.items() if isinstance(v, list) and v and type(v[0]) is dict}
    only = next(iter(lists.values())) if len(lists) == 1 else None
    if only and (tasks is None or any(_plain_name(name) in names for name in only[0])):
        return only
    if tasks is None and lists:
        raise ConfigError(f"It is ambiguous which list holds the cases: {', '.join(lists):.200}.")
    if tasks is None or not all(isinstance(column, list | dict) for column in value.values()):
        return None  # it is one case
    if len({(type(column), len(column)) for column in value.values()}) > 1:
        raise ConfigError(
            "Its columns differ in length. Write a list with an object for each case."
        )
    if isinstance(tasks, list):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [{name: column.get(key) for name, column in value.items()} for key in tasks]


def _too_large(limit: int, how: str = "") -> ConfigError:
    return ConfigError(f"It is larger than max_bytes={limit:,}{how}. Raise that, or split it.")


def _from_csv(text: str, wanted: _Wanted, limit: int) -> _Records:
    """The records of CSV or TSV text, split at the delimiter that gives the best header."""
    fit = wanted.header_score
    delimiter, top = find_delimiter(text, lambda rows: max(map(fit, rows), default=()))
    header = max(top, key=fit, default=(0, []))
    if len(header[1]) == 1 and fit(header)[0]:  # with one column, a comma separates nothing
        delimiter = "\x1f"
    rows = list(read_rows(text, delimiter))
    if {*map(_plain_name, header[1])} >= _SAVED_COLUMNS:  # in any other file, a `'` is the user's
        rows = [(number, [*map(unmarked, cells)]) for number, cells in rows]
    return _table_records(rows, wanted, limit, delimiter)


def _from_workbook(data: bytes, wanted: _Wanted, limit: int) -> _Records:
    """The records of the one visible sheet that has the best header.

    An index reads workbooks with anydoc, which gives a cell as Excel displays it. That would round
    a right answer of 3.14159 to 3.14, and take the line breaks out of a task. So cases are read
    with openpyxl.
    """
    openpyxl = import_extra("openpyxl", "xlsx")
    import_extra("defusedxml", "xlsx")  # with which openpyxl refuses entities that expand
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that it cannot keep
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise _too_large(limit, " when unpacked")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = _visible_sheets(book, limit)
    except ConfigError:
        raise
    except Exception as error:  # a damaged workbook raises all kinds
        raise ConfigError(f"It is not a sound xlsx workbook ({error!r:.120}).") from None
    fits = {
        title: max(wanted.header_score(row)[:2] for row in rows[:TOP])
        for title, rows in sheets.items()
    }
    best = max(fits.values(), default=(False, False))
    titles = [title for title in sheets if fits[title] == best]
    if best[0] and len(titles) > 1:
        raise ConfigError(
            f"It is ambiguous which sheet holds the cases: {', '.join(map(repr, titles))}. "
            "Hide the others, or save that one by itself."
        )
    return _table_records(sheets[titles[0]], wanted, limit) if titles else []


def _visible_sheets(book: Any, limit: int) -> dict[str, list[Row]]:
    """The rows that have text, by the title of their sheet. Empty sheets are left out."""
    sheets: dict[str, list[Row]] = {}
    size = 0
    for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
        sheet.reset_dimensions()  # which some programs state wrongly
        for number, cells in enumerate(sheet.iter_rows(), 1):
            # A few bytes can name a cell very far away, or repeat a long text.
            size += 8 + sum(len(c.value) if type(c.value) is str else 8 for c in cells)
            if size > limit:
                raise _too_large(limit, " when unpacked")
            if any(texts := [_cell_text(cell) for cell in cells]):
                sheets.setdefault(sheet.title, []).append((number, texts))
    return sheets


def _cell_text(cell: Any) -> str:
    """A cell as text, as it would read in a CSV file, but with all its digits."""
    value = cell.value
    if cell.data_type == "e" and value:
        return _FormulaError(value)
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


def _table_records(rows: list[Row], wanted: _Wanted, limit: int, delimiter: str = "") -> _Records:
    """Find the header, and give a record for each row below it. A sheet has no `delimiter`."""
    if not rows:
        return []
    fits = [wanted.header_score(row) for row in rows[:TOP]]
    # A row with "Question" alone may be a title, so prefer one that has other names too.
    start = max(range(len(fits)), key=lambda at: (*fits[at][:2], fits[at][2] > 1))
    header = rows[start][1]
    names = _unique_names(header)
    asked, right = wanted.columns_in(names)
    if 8 * sum(max(0, len(names) - len(cells)) for _, cells in rows) > limit:
        raise _too_large(limit, " with its empty cells")
    named = [(at, name) for at, name in enumerate(names) if header[at]]
    # `save` continues a text that is too long for a workbook's cell in further columns.
    found = () if delimiter else filter(None, map(CONTINUED.fullmatch, names))
    pieces = {match[0]: match[1] for match in found if match[1] and match[1] in names}
    records, width = [], named[-1][0] + 1
    for number, cells in rows[start + 1 :]:
        if [cells[0].lstrip("\ufeff"), *cells[1:]] == header:  # repeated, in joined files
            continue
        if delimiter and any(cells[width:]):
            raise ConfigError(
                f"Row {number} has more cells than the header, so it is ambiguous which is which. "
                f"Put quotes around any text that holds {delimiter!r}."
            )
        record: dict[str, Any] = {name: cells[at] if at < len(cells) else "" for at, name in named}
        for cell in (record.get(asked), record.get(right)):
            if isinstance(cell, _FormulaError):
                raise ConfigError(f"Row {number} holds the error {cell}. Mend its formula.")
        for name, whole in pieces.items():
            record[whole] += record.pop(name)
        if right is not None:
            record[right] = _listed_answers(record[right], _plain_name(right) == "answers")
        records.append((f"row {number}", record))
    return records


def _unique_names(header: list[str]) -> list[str]:
    """Add its position to a repeated name, as in `Name (3)`. A task or answer may not repeat."""
    names: dict[str, None] = {}
    for at, name in enumerate(header):
        if name in names and any(_plain_name(name) in usual for usual in _COLUMN_NAMES.values()):
            raise ConfigError(f"It is ambiguous which {name!r} column is meant. Rename one.")
        while name in names:
            name = f"{name} ({at + 1})"
        names[name] = None
    return list(names)


def _listed_answers(cell: str, is_plural: bool) -> Any:
    """A cell's list of right answers, written as JSON or as pandas writes it; or else the cell.

    A list of numbers such as `[1, 2]` may be one answer, so it is split only in a column called
    `answers`.
    """
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    if _PYTHON_LIST.fullmatch(cell):
        return [text[1:-1] for text in re.findall(_QUOTED, cell)]
    try:
        check_depth(cell)
        listed = json.loads(cell)
    except ValueError:
        return cell
    return listed if is_plural or (listed and all(type(e) is str for e in listed)) else cell


# Cases from a store: the tasks that were really asked, and the answers that reviewers gave.
#
# The rule: the store is only read. Nothing is created, and an older format stays as it is.


Parts = tuple[str, str | None, dict[str, str]]  # a case's task, right answer and metadata
_REFUSALS = "reject", "revise"


def is_store(source: object) -> bool:
    """Whether it is a `Store`, a `Runner`, a URL or the path of an SQLite file."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return bool(re.match(r"[\w+]+://", path)) or is_sqlite_file(os.path.expanduser(path))
    return isinstance(source, Store | Runner)


def read_store(source: Any) -> list[Parts]:
    """The parts of a case for each run that a user asked for, oldest first."""
    runner = source if isinstance(source, Runner) else None
    place = source if runner is None else runner._store_for("load_cases")
    location = place._location if isinstance(place, Store) else place
    db, turns = (database(location, each.SCHEMA) for each in (_run_tables, _turn_tables))
    db.only_reads = turns.only_reads = True
    cases, later_turns = list[Parts](), 0
    with contextlib.closing(db), contextlib.closing(turns):
        for run, tags in _users_runs(db, runner) if db.exists() else ():
            if (task := _whole_task(run, turns)) is None:
                later_turns += 1
                continue
            about = {"run_id": run.id, "status": run.row.status, "runner": from_key(run.row.runner)}
            about |= {f"tag_{name}": value for name, value in sorted(tags.items())}
            cases.append((with_tags(task, tags), _reviewed_answer(run), about))
    if later_turns:
        logger().warning(
            f"{later_turns} of the runs in {db.name} were left out: a later turn of a conversation "
            "means nothing without the earlier ones"
        )
    if not cases:
        whose = "" if runner is None else f" of the Runner {runner._run_name!r}"
        raise ConfigError(
            f"The store {db.name} has no runs{whose} to make cases of. Measurements, forks and "
            "later turns of conversations do not count. Give the store that your Runner writes to."
        )
    return cases


def _users_runs(db: Database, runner: Any) -> Iterator[tuple[StoredRun, dict[str, str]]]:
    """Each run with its tags, apart from other Runners' runs, measurements and forks."""
    tables = _run_tables.Tables(db, LEASE)
    rows = [row for row, _ in tables.listed(None, {}, None, None, oldest_first=True)]
    rows = [row for row in rows if runner is None or from_key(row.runner) in ("", runner._run_name)]
    tags = tables.tags(rows)
    for row in rows:
        with contextlib.suppress(UnknownRunError):  # it was deleted meanwhile
            run = StoredRun(tables, row.id).read()
            # A run of an earlier release bears no name, so it goes by that of its pattern.
            is_wanted = runner is None or row.runner or runner._has_pattern_of(run)
            is_measured = run.batch_row and run.batch_row.is_measured
            if is_wanted and not (is_measured or run.origin.first_run):
                yield run, tags[row.key]


def _whole_task(run: StoredRun, turns: Database) -> str | None:
    """The run's task, after any system prompt that its client sent. None for a later turn."""
    opening, history = list[Message](), run.kwargs.get("history")
    if isinstance(history, dict) and KEPT in history:
        kept = _turn_tables.StoredTurns(turns)
        has_turns = turns.exists() and kept.get(None, [history[KEPT]])
        for turn in kept.history(history[KEPT]) if has_turns else ():  # the newest is first
            # A server keeps a client's system prompt as a message of the user's with no answer.
            if not turn.is_foreign or any(message.role != "user" for message in turn.messages):
                return None
            opening[:0] = turn.messages
    elif history or _follows_other_runs(run):
        return None
    if not opening:
        return run.task
    files = [file for each in (*opening, run.task) for file in getattr(each, "attachments", ())]
    return as_task("\n\n".join([*(message.text for message in opening), run.task]), files or None)


def _follows_other_runs(run: StoredRun) -> bool:
    """Whether a conversation that it took part in already had a turn from another run."""
    notes = [span._notes for span in run.tree._everything()]
    # `began` has one more than the number of the conversation's last turn, or 0 if it had none.
    ends = {end for note in notes for end in note.began.values()}
    if not ends:  # a queued run, or one of an earlier release, does not say which turn it is
        return run.kwargs.get("conversation") is not None
    after_own_turns = {number + 1 for note in notes for _, number in note.turns.values()}
    return bool(ends - after_own_turns - {0})


def _reviewed_answer(run: StoredRun) -> str | None:
    """The run's final answer, if the last reviewer to decide on that text approved or wrote it."""
    if run.row.status != "done" or run.root is None:
        return None
    # A tool's approval is a question with another name.
    asked = (span for span in run.tree._everything() if span.name == "question")
    made = (run.decisions.get(s._question["id"]) for s in asked if s._question and s._state == DONE)
    for decision in sorted(filter(None, made), key=lambda each: each.at, reverse=True):
        if decision.has_expired:
            continue
        if (given := _answer_in(decision)) is not None and to_text(given) == run.root.answer:
            return str.__str__(run.root.answer) or None
        is_refusal = _choice_in(decision) in _REFUSALS
        if is_refusal and to_text(decision.question["draft"]) == run.root.answer:
            break
    return None


def _choice_in(decision: Decision) -> Any:
    said = decision.answer
    return said.get("decision", said) if isinstance(said, dict) else said


def _answer_in(decision: Decision) -> Any:
    """The draft that was approved, the text of an edit, or else what the reviewer answered."""
    said, question, choice = decision.answer, decision.question, _choice_in(decision)
    if choice == "approve":
        return question["draft"]
    if choice == "edit" and isinstance(said, dict):
        return said.get(question.get("choices", {}).get("edit") or "text")
    return None if choice in _REFUSALS else choice
