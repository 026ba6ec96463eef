"""Choosing the next nodes while a workflow runs, and knowing beforehand which could be chosen."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, Final

import attrs

from brain._values import checks
from brain.errors import RejectedError, WrongTypeError
from brain.patterns._author import Child, PatternResult
from brain.patterns._workflow.nodes import Reader, rejection
from brain.patterns._workflow.state import StateError, Values

END: Final = "__end__"
"""In place of a node's name, ends that line of work."""

Targets = Mapping[Any, str | Iterable[str]] | Iterable[str]


@attrs.frozen
class Route:
    """A decision after a node.

    Attributes:
        table: The nodes that each label leads to. Without one, a label is the name of any node.
    """

    after: str
    reader: Reader
    table: dict[Any, list[str]] | None

    def child(
        self, state: Values, skipped: Callable[[str], bool], check: Callable[[list[str]], None]
    ) -> Child:
        """The decision as a step of the run, so that a resume does not make it again."""

        def decide(task: str) -> PatternResult:
            try:
                labels = _several(self.reader(state, skipped))
            except RejectedError as error:
                return rejection(error)
            names = [name for label in labels for name in self._names(label) if name != END]
            check(names)
            return PatternResult(", ".join(names) or "END", value=names)

        return Child((f"route after {self.after}", decide))

    def _names(self, label: Any) -> list[str]:
        plain = label.value if isinstance(label, enum.Enum) else label
        for known, names in (self.table or {}).items():
            if known in (label, plain):
                return names
        if isinstance(plain, str) and (self.table is None or plain == END):
            return [plain]
        expected = "a node's name" if self.table is None else f"one of {list(self.table)}"
        raise StateError(f"It gave {checks.describe(label)}. Return {expected}, a list, or END.")

    def mentioned(self, nodes: Collection[str]) -> list[str]:
        """The nodes, and END, whose names the function's own code may return."""
        function = _innermost(self.reader.function)
        code = getattr(function, "__code__", None)
        if code is None:
            return []
        outer = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                outer[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        return list(dict.fromkeys(t for t in _texts_in(code, outer) if t in nodes or t == END))


def table_of(targets: Targets | None, function: Callable[..., Any]) -> dict[Any, list[str]] | None:
    """A route's table, from what was given or else from a `Literal` return annotation."""
    if targets is None:
        return {name: [name] for name in _annotated(function)} or None
    if isinstance(targets, str) or not isinstance(targets, Iterable):
        raise WrongTypeError(
            f"A route leads to {{label: node}} or a list of nodes, got {checks.describe(targets)}."
        )
    pairs = targets.items() if isinstance(targets, Mapping) else ((name, name) for name in targets)
    return {
        label: [checks.text("A node's name", name) for name in _several(names)]
        for label, names in pairs
    }


def _several(given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        return sorted(given, key=repr)
    return list(given) if isinstance(given, list | tuple) else [given]


def _annotated(function: Callable[..., Any]) -> list[str]:
    def names(hint: Any) -> list[Any]:
        if typing.get_origin(hint) is typing.Literal:
            return list(typing.get_args(hint))
        parts = [part for part in typing.get_args(hint) if part is not ...]
        return [name for part in parts for name in names(part)] or [None]

    try:
        found = names(typing.get_type_hints(_innermost(function)).get("return"))
    except Exception:  # an annotation that cannot be evaluated says nothing
        return []
    return found if all(isinstance(name, str) for name in found) else []


def _innermost(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def _texts_in(code: CodeType, outer: Values) -> Iterator[str]:
    """The texts that `code` loads, apart from those that it only looks up or compares with."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    for before, op, after in zip(ops, ops[1:], ops[2:], strict=False):
        if after.opname in ("BINARY_SUBSCR", "COMPARE_OP", "CONTAINS_OP") or after.argrepr == "[]":
            continue
        if before.opname in ("LOAD_ATTR", "LOAD_METHOD") and before.argval == "get":
            continue
        if op.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            yield from _texts_of(outer.get(op.argval))
        elif op.opcode in dis.hasconst and isinstance(op.argval, CodeType):
            yield from _texts_in(op.argval, outer)
        elif op.opcode in dis.hasconst:
            yield from _texts_of(op.argval)
    if ops[-1].opcode in dis.hasconst:
        yield from _texts_of(ops[-1].argval)


def _texts_of(value: Any) -> list[str]:
    """Lists are left out: one that is filled as runs go by would change the graph."""
    items = list(value.values()) if isinstance(value, dict) else [value]
    if isinstance(value, tuple | frozenset):
        items = _several(value)
    return [item for item in items if isinstance(item, str)]
