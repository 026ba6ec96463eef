"""Batches, reports and comparisons as tables, and the columns of a typed answer."""

from __future__ import annotations

import contextlib
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from brain import patterns
from brain._files import spreadsheet
from brain._runtime.result import PatternResult
from brain._values.plain import count, fields_of, is_subclass
from brain._values.records import declared_fields
from brain._values.span import Span
from brain._values.table import Columns, cell, columns_of, data_frame
from brain._values.usage import NOTHING, Usage, summed
from brain._views.markup import ROWS, table_html
from brain.authoring import Child
from brain.patterns._children import own_type

# The setting that holds the child, or the possible children, whose value a pattern gives. For a
# pattern that is not listed, such as `Retry`, it is `pattern`.
_GIVES_VALUE_OF = {
    patterns.Critique: "generator",
    patterns.Debate: "judge",
    patterns.Fallback: "patterns",
    patterns.Loop: "body",
    patterns.Map: "reduce",
    patterns.Parallel: "synthesizer",
    patterns.PatternChain: "patterns",
    patterns.PatternRouter: "routes",
    patterns.PlanExecute: "synthesizer",
    patterns.Race: "patterns",
    patterns.Swarm: "agents",
    patterns.Vote: "voters",
}
_JSON_TYPES = {"boolean": bool, "integer": int, "number": float, "string": str}
_OUTCOME_TYPES = {
    "answer": str,
    "ok": bool,
    "error": str,
    "reply": str,
    "usd": float,
    "cached": bool,
}


class Table:
    """A base for results that have a row for each run."""

    def _records(self) -> Sequence[Mapping[str, Any]]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each run. One that failed has the model's `reply`.

        Whole numbers stay exact, as `Int64` or past 64 bits as Python objects. A column of bools
        with a gap is `boolean`. A `Decimal`, a date or a time is kept as it is.
        """
        return data_frame(columns_of(self._records()), types={"usd": float})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as `.csv`, or as `.xlsx` (the `xlsx` extra), with its text kept as text.

        It needs no pandas. If it fails, an earlier file at that path stays as it was.

        In any table, an enum is its value, and a list or a nested record is JSON. What no workbook
        can hold is spelt out: a control character as `\\x1b`, half a surrogate pair as `\\ud83d`.
        Tabs and line breaks stay.

        **A CSV file** is UTF-8 with the byte order mark that Excel needs. In LibreOffice, choose
        UTF-8. Dates are ISO text, and text that is a plain number, such as `42`, opens as a number.
        A cell or a header gets a `'` first if it is:

        - text that begins with `=`, `+`, `-`, `@`, a tab or a carriage return;
        - text that would be converted, such as `007`, `1.10`, `1e5`, `3/4`, `5%`, `MARCH1`, `true`
          or `#N/A`;
        - a whole number or a `Decimal` of over 15 digits.

        `load_cases` takes the `'` off if the file still has the columns `ok`, `reply` and `usd`.

        **A workbook** keeps all text as text, and those long numbers too. Of a float it keeps 15
        digits. A date is ISO text if it has a time zone or microseconds, or is before March 1900.
        Text of over 32,767 characters, which is more than Excel can open in a cell, goes on in
        columns such as `NAME (continued 1)`, which `load_cases` joins. Over 1,048,575 rows are
        refused.
        """
        spreadsheet.save(columns_of(self._records()), path)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the CSV of `save` straight to a path, which may have any name or be a pipe."""
        spreadsheet.write_csv(columns_of(self._records()), path)


class Row(NamedTuple):
    """One task's result, and whether the store already had it."""

    result: PatternResult
    is_stored: bool = False


class Results(list[PatternResult]):
    """What `run_batch` gives: a list with each task's result.

    Attributes:
        spent: What this call paid for, so without what a store or a cache already had.
    """

    spent: Usage = NOTHING
    _index: Any = None
    _rows: Sequence[Row] = ()  # in the order of the tasks, even if the list is sorted
    _tasks: Sequence[str | None] = ()  # None for an empty row
    _declared: Mapping[str, type] = {}  # the columns of the pattern's output type

    @property
    def usage(self) -> Usage:
        """What all the runs cost, stored ones included."""
        return summed([result.usage for result in self])

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each task, under the index that the tasks had.

        Its columns are:

        - one for each field of the `value`, or just `value` if that is no record. A field with the
          name of a later column becomes `value_NAME`;
        - `answer`, `ok` and `error`, as in the result;
        - `reply`: in a row that is not ok, what a model last said, as any `around_model` hook left
          it. It is empty if that call gave no text, if a `Guard` has objected since, or if it was
          inside one whose `after` checks never saw it;
        - `usd`: what the run cost, whenever it was made. It is empty if a price is unknown;
        - `cached`: whether the store had the run, or the cache had all its replies.

        Declared fields have their columns even if every row failed. They come from an agent's
        `output`, a function's return hint, or your own pattern's `output` attribute, also at the
        end of a chain or inside a pattern that passes its value on, such as `Retry`. A `Workflow`
        has the keys of its `Workflow[State]`, and the name of each `@flow.node`.

        Cells and their types are as in a `Report`'s table. The results keep the original values.
        """
        declared = _joined("value", self._declared, _OUTCOME_TYPES)
        return data_frame(self._columns(with_task=False), self._index, declared)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as `.csv`, or as `.xlsx` (the `xlsx` extra), with its text kept as text.

        Each row begins with its label in the index, if the tasks had one, and its `task`. It needs
        no pandas. If it fails, an earlier file at that path stays as it was. `Report.save` has the
        rules for cells.
        """
        spreadsheet.save(_joined("index", self._index_columns(), self._columns()), path)

    def _columns(self, most: int | None = None, *, with_task: bool = True) -> Columns:
        """The table's first `most` rows."""
        rows = self._rows[:most]
        first = {"task": [cell(task) for task in self._tasks[:most]]} if with_task else {}
        values = columns_of([_value_fields(result.value) for result, _ in rows], self._declared)
        outcomes = columns_of([_outcome(*row) for row in rows], _OUTCOME_TYPES)
        return first | _joined("value", values, first | outcomes)

    def _index_columns(self) -> Columns:
        levels = list(enumerate(() if self._index is None else self._index.names))
        columns: Columns = {}
        for level, name in reversed(levels):
            labels = [cell(label) for label in self._index.get_level_values(level).tolist()]
            columns = _joined("index", {"index" if name is None else cell(name): labels}, columns)
        return columns

    def _summary(self) -> str:
        failed = sum(not result.ok for result in self)
        return f"{count(len(self), 'result')}, {failed:,} failed; {self.usage}"

    def _repr_html_(self) -> str:
        return table_html(self._summary(), self._columns(ROWS), len(self._rows))

    def __repr__(self) -> str:
        return f"<Batch: {self._summary()}>"


def _outcome(result: PatternResult, is_stored: bool) -> dict[str, Any]:
    calls = [span.cached for span in result.trace.walk() if span.kind == "model"]
    return {
        "answer": result.answer,
        "ok": result.ok,
        "error": result.error,
        "reply": failed_reply(result),
        "usd": result.usage.usd,
        "cached": is_stored or (bool(calls) and all(calls)),
    }


def _value_fields(value: Any) -> Mapping[Any, Any]:
    """A record's fields as columns. Any other value is one column, called `value`."""
    fields = record_fields(value)
    return fields if fields is not None else {} if value is None else {"value": value}


def _joined(prefix: str, left: Mapping[str, Any], right: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of both. One on the left gets the prefix if its name is taken on the right."""
    joined = {}
    for name, column in left.items():
        free = name
        while free in right or free in joined or (free != name and free in left):
            free = f"{prefix}_{free}"
        joined[free] = column
    return {**joined, **right}


def failed_reply(result: PatternResult) -> str | None:
    """What a model last said in a run that is not ok, unless a `Guard` would hold that back."""
    return None if result.ok else _last_reply(result.trace) or None


def _last_reply(span: Span) -> str | None:
    """The last reply at or below `span`: None if there is none, and empty if it must not be shown.

    A reply that went through hooks, or through the work inside a `Guard` that then passed it,
    counts as they left it, since they may have redacted it.
    """
    metadata = getattr(span._result, "metadata", {})
    is_guard = type(metadata.get("violations")) is list
    if span._notes.withheld or (is_guard and metadata["violations"]):
        return ""
    if span.kind in ("model", "around_model"):
        return span.answer
    entries = span._entries[::-1]
    if span.kind == "fork":  # of parallel branches, look first in those that failed
        entries.sort(key=lambda branch: all(step.ok for step in branch._entries[-1:]))
    reply = next((found for found in map(_last_reply, entries) if found is not None), None)
    return span.answer if reply and is_guard and span.ok else reply


def record_fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, a named tuple or a record class. None for anything else."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else fields_of(value)


def output_columns(pattern: Any) -> dict[str, type]:
    """The columns that a pattern's value is declared to have, each with its type if it is empty."""
    # A user's class may hold anything as its `pattern`, and a hint may name what cannot be found.
    with contextlib.suppress(Exception):
        target = Child(pattern).target
        if (hint := own_type(target)) is not None:
            return _declared_columns(hint)
        if isinstance(target, patterns.Workflow):  # its value is the state, as in `Workflow[State]`
            nodes = [name for name, its in target.node_options.items() if its.get("by_name")]
            state = typing.get_args(getattr(target, "__orig_class__", None))
            return dict.fromkeys(nodes, object) | (_declared_columns(*state) if state else {})
        setting = next((v for k, v in _GIVES_VALUE_OF.items() if isinstance(target, k)), "pattern")
        held = getattr(target, setting, None) or []
        children = [*held.values()] if isinstance(held, dict) else held
        children = children if isinstance(children, list) else [children]
        if isinstance(target, patterns.PatternChain | patterns.Loop):
            children = children[-1:]
        return {name: kind for child in children for name, kind in output_columns(child).items()}
    return {}


def _declared_columns(hint: Any) -> dict[str, type]:
    """A column for each field of a type or a JSON schema. Any other type has one, `value`."""
    if isinstance(hint, dict):
        fields = hint.get("properties", {} if hint.get("type") == "object" else {"value": hint})
        return {name: _JSON_TYPES.get(str(s.get("type")), object) for name, s in fields.items()}
    columns = {}
    for option in _options(hint):
        if is_subclass(option, "pydantic", "BaseModel"):
            hints = {name: field.annotation for name, field in option.model_fields.items()}
        else:
            hints = {field.name: field.hint for field in declared_fields(option)}
        cls = typing.get_origin(option) or option
        if not (hints or (isinstance(cls, type) and issubclass(cls, Mapping))):
            hints = {"value": hint}
        for name, own in hints.items():
            first, *others = _options(own) or [object]
            columns[name] = first if first in _JSON_TYPES.values() and not others else object
    return columns


def _options(hint: Any) -> list[Any]:
    """The types that a hint allows, apart from None."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for part in parts for option in _options(part)]
    return _options(parts[0]) if origin is typing.Annotated else [hint] * (hint is not type(None))
