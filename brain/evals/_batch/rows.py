"""A DataFrame's rows as the tasks of a batch, and the batch's results as a DataFrame."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from typing import Any

from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import clip, fields_of, is_subclass, to_text
from brain._values.usage import NOTHING, Usage, summed
from brain.errors import ConfigError, WrongTypeError
from brain.evals._case import is_blank

_BRACES = re.compile(r"\{([^{}\n]+)\}")


class Results(list[PatternResult]):
    """What `run_batch` gives: a list with each task's result.

    Attributes:
        spent: What this call paid for, so without what a store or a cache already had.
    """

    spent: Usage = NOTHING
    _index: Any = None
    _rows: tuple[tuple[PatternResult, bool], ...] = ()  # each with whether the store had it

    @property
    def usage(self) -> Usage:
        """What all the runs cost, stored ones included."""
        return summed([result.usage for result in self])

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each task, under the index that the tasks had.

        It has a column for each field of `value`, then `answer`, `ok`, `error`, `usd`, and
        `cached`: whether the store had the run, or the cache had all its replies.
        """
        values, outcomes = [], []
        for result, stored in self._rows:
            calls = [span.cached for span in result.trace.walk() if span.kind == "model"]
            outcome = {
                "answer": result.answer,
                "ok": result.ok,
                "error": result.error,
                "usd": result.usage.usd,
                "cached": stored or (bool(calls) and all(calls)),
            }
            fields = _fields(result.value).items()
            values.append({f"value_{k}" if k in outcome else k: v for k, v in fields})
            outcomes.append(outcome)
        columns = [*dict.fromkeys(name for row in values for name in row), *_OUTCOME]
        rows = [value | outcome for value, outcome in zip(values, outcomes, strict=True)]
        return importlib.import_module("pandas").DataFrame(rows, self._index, columns)


_OUTCOME = ("answer", "ok", "error", "usd", "cached")


def _fields(value: Any) -> Mapping[Any, Any]:
    fields = value if isinstance(value, Mapping) else fields_of(value)
    return fields if fields is not None else {} if value is None else {"value": value}


def has_rows(tasks: Any) -> bool:
    return any(is_subclass(type(tasks), "pandas", name) for name in ("DataFrame", "Series"))


def tasks_in(table: Any, template: str | None) -> list[Any]:
    """Each row's task, or None if the row is empty."""
    if is_subclass(type(table), "pandas", "Series") and template is None:
        return [None if is_blank(cell) else _number_as_text(cell) for cell in table.tolist()]
    if not is_subclass(type(table), "pandas", "DataFrame"):
        raise WrongTypeError(
            f"task= is a template for the rows of a pandas DataFrame, got {checks.describe(table)}."
        )
    names = [str(name) for name in table.columns]
    known = clip(", ".join(f"{{{name}}}" for name in names), 300)
    fields = _BRACES.findall("" if template is None else checks.text("task", template))
    # Braces around quotes, as in a JSON example, are text.
    used = [name for name in fields if name in names or not {*name} & {*"\"'"}]
    if template is None or not used:
        raise WrongTypeError(f'A DataFrame needs task="...", a template with any of {known}.')
    for name in used:
        if (times := names.count(name)) != 1:
            raise ConfigError(
                f"task= has {{{name}}}, but {times or 'no'} columns have that name. "
                f"There are {known}."
            )
    columns = [table.iloc[:, names.index(name)].tolist() for name in used]
    rows = (dict(zip(used, row, strict=True)) for row in zip(*columns, strict=True))
    return [None if all(map(is_blank, row.values())) else _filled(template, row) for row in rows]


def _number_as_text(cell: Any) -> Any:
    """One gap turns a column of whole numbers into floats, but order 1001 is not order 1001.0."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return to_text(cell).removesuffix(".0")
    return cell


def _filled(template: str, row: dict[str, Any]) -> Any:
    files = [cell for cell in row.values() if isinstance(cell, Attachment)]
    texts = {
        name: ""
        if is_blank(cell) or isinstance(cell, Attachment)
        else to_text(_number_as_text(cell))
        for name, cell in row.items()
    }
    text = _BRACES.sub(lambda field: texts.get(field[1], field[0]), template)
    return [text, *files] if files else text
