"""A route: the function that chooses the next nodes, and the branches that it declares."""

from __future__ import annotations

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

import attrs

from brain.authoring import Child, PatternResult, checks
from brain.errors import WrongTypeError
from brain.patterns._workflow.nodes import Reader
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
            labels = as_list(self.reader(state, skipped))
            names = [name for label in labels for name in self._names(label) if name != END]
            check(names)
            return PatternResult(", ".join(names) or "END", value=names)

        return Child((f"route after {self.after}", decide))

    def _names(self, label: Any) -> list[str]:
        plain = plain_label(label)
        for known, names in (self.table or {}).items():
            if known in (label, plain):
                return names
        if isinstance(plain, str) and (self.table is None or plain == END):
            return [plain]
        expected = "a node's name" if self.table is None else f"one of {list(self.table)}"
        raise StateError(f"It gave {checks.describe(label)}. Return {expected}, a list, or END.")


def route_for(after: str, choose: Any, to: Targets | None = None, by_name: bool = False) -> Route:
    reader = Reader(choose, f"The route after {after!r}", by_name=by_name)
    return Route(after, reader, _table(to, choose))


def _table(targets: Targets | None, function: Callable[..., Any]) -> dict[Any, list[str]] | None:
    """A route's table, from what was given or else from a `Literal` return annotation."""
    if targets is None:
        return {name: [name] for name in _literal_names(function)} or None
    if isinstance(targets, str) or not isinstance(targets, Iterable):
        raise WrongTypeError(
            f"A route leads to {{label: node}} or a list of nodes, got {checks.describe(targets)}."
        )
    pairs = targets.items() if isinstance(targets, Mapping) else ((name, name) for name in targets)
    return {
        label: [checks.text("A node's name", name) for name in as_list(names)]
        for label, names in pairs
    }


def plain_label(label: Any) -> Any:
    return label.value if isinstance(label, enum.Enum) else label


def as_list(given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        return sorted(given, key=repr)
    return list(given) if isinstance(given, list | tuple) else [given]


def _literal_names(function: Callable[..., Any]) -> list[str]:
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
