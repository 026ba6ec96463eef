"""Reading cases from a file, a table or a list."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from brain._files.text import UnreadableError, decode, unfenced
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.depth import TooDeepError, check_depth
from brain._values.plain import fields_of, is_subclass
from brain.errors import ConfigError, WrongTypeError
from brain.evals import _sheets
from brain.evals._case import USUAL, Case, from_records, is_chat, plain_name
from brain.evals._sheets import Records

MAX_BYTES = 50_000_000
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,\x1e\ufeff]*")


def load_cases(
    path: str | os.PathLike[str] | Any,
    *,
    task: str | None = None,
    expected: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> list[Case]:
    """Read cases from CSV, TSV, JSON, JSON Lines or xlsx (the `xlsx` extra).

    Args:
        path: The file. Or a DataFrame.
        task: The column of tasks. By default `task`, `question`, `input` or `prompt`.
        expected: The column of right answers. By default `expected`, `answer`, `answers`,
            `output` or `target`. The other columns become `metadata`.
        max_bytes: The size of the largest file to read, packed or unpacked.

    Raises:
        ConfigError: The file cannot be read, or is ambiguous. The message says where and why.
    """
    for name, given in (("task", task), ("expected", expected)):
        if given is not None:
            checks.text(name, given)
    if (rows := _rows(path)) is not None:
        return as_cases(
            from_records(((f"case {n}", r) for n, r in enumerate(rows)), task, expected)
        )
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"path must be text or a Path, got {checks.describe(path)}.")
    limit, file = checks.whole_number("max_bytes", max_bytes), Path(os.path.expanduser(path))
    try:
        cases = from_records(_records(file, task, expected, limit), task, expected)
        if not cases:
            raise ConfigError("It has no cases.")
    except (ConfigError, TooDeepError, UnreadableError) as error:
        why = str(error).rstrip(".")
        raise ConfigError(f"Cannot read cases from {file}. {why[:1].upper()}{why[1:]}.") from None
    return cases


def _rows(table: Any) -> Any:
    """A DataFrame's rows, as dicts. None for anything else."""
    if is_subclass(type(table), "pandas", "DataFrame"):
        return table.to_dict("records")
    return table.to_dicts() if is_subclass(type(table), "polars", "DataFrame") else None


def _records(file: Path, task: str | None, expected: str | None, limit: int) -> Records:
    try:
        with open(file, "rb") as opened:
            data = opened.read(limit + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(getattr(error, "strerror", None) or str(error)) from None
    if len(data) > limit:
        raise _sheets.too_large(limit)
    if data.startswith(b"PK\x03\x04"):
        return _sheets.from_workbook(data, task, expected, limit)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ConfigError("It is an old or a protected Excel file. Save it as xlsx or CSV.")
    text, kind = unfenced(decode(data).rstrip("\0\x1a")), file.suffix.lower()
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    if kind in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _from_json(text, task)
    return _sheets.from_text(text, task, expected, limit)


def _from_json(text: str, task: str | None) -> Records:
    found = list(_values(text))
    if len(found) == 1 and (listed := _listed(found[0][1], task)) is not None:
        found = [(f"item {number}", item) for number, item in enumerate(listed, 1)]
    for place, item in found:
        if item is not None and not isinstance(item, dict):
            raise ConfigError(
                f'{place} is a JSON {type(item).__name__}. Write each case as {{"task": ..., '
                '"expected": ...}.'
            )
    return [(place, item) for place, item in found if item]


def _values(text: str) -> Iterator[tuple[str, Any]]:
    """One value after another, each on a line or spread over several."""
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


def _listed(value: Any, task: str | None) -> list[Any] | None:
    """The cases of a whole document: a list, an object around one, or an object of columns."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    names = USUAL["task"] if task is None else (plain_name(task),)
    tasks = next((column for name, column in value.items() if plain_name(name) in names), None)
    if is_chat(tasks):
        return None
    lists = {k: v for k, v in value.items() if isinstance(v, list) and v and type(v[0]) is dict}
    if len(lists) == 1 and (tasks is None or _has_task(next(iter(lists.values())), names)):
        return next(iter(lists.values()))
    if tasks is None and lists:
        raise ConfigError(f"It is ambiguous which list holds the cases: {', '.join(lists):.200}.")
    if tasks is None or not all(isinstance(column, list | dict) for column in value.values()):
        return None  # it is one case
    if any(
        type(column) is not type(tasks) or len(column) != len(tasks) for column in value.values()
    ):
        raise ConfigError(
            "Its columns differ in length. Write a list with an object for each case."
        )
    if isinstance(tasks, list):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [{name: column.get(key) for name, column in value.items()} for key in tasks]


def _has_task(items: list[Any], names: tuple[str, ...]) -> bool:
    return any(plain_name(name) in names for name in items[0])


def as_cases(given: Any) -> list[Case]:
    """Cases from `Case`s, dicts, `(task, expected)` pairs, a DataFrame or the path of a file."""
    if isinstance(given, str | os.PathLike):
        return load_cases(given)
    if (rows := _rows(given)) is not None:
        given = rows
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise WrongTypeError(
            f"cases must be a list of Cases or dicts, or a DataFrame, got {checks.describe(given)}."
        )
    items = list(given)
    if all(isinstance(item, Mapping) for item in items):
        cases = from_records((f"case {number}", item) for number, item in enumerate(items))
    else:
        cases = [case for number, item in enumerate(items) for case in _one(number, item)]
    if not cases:
        raise ConfigError("There are no cases. Give at least one.")
    return cases


def _one(number: int, item: Any) -> list[Case]:
    if isinstance(item, Case):
        return [item]
    if isinstance(item, Mapping):
        return from_records([(f"case {number}", item)])
    parts = item if isinstance(item, tuple | list) else [item]
    has_file = any(isinstance(part, Attachment) for part in parts[-1:])  # never a right answer
    if isinstance(item, str) or has_file or fields_of(item) is not None:
        return [Case(item)]
    if isinstance(item, tuple | list) and len(item) == 2:
        return [Case(*item)]
    raise WrongTypeError(
        f"Case {number} is {checks.describe(item)}. Use Case(task, expected), a dict or a pair."
    )
