"""The diagram of any pattern: the flow that it draws, and any children that this leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from brain._runtime.dispatch import Runnable, pattern_name
from brain._runtime.frame import MAX_DEPTH
from brain._views.diagram import Diagram, Part, Pen
from brain.authoring._child import Child
from brain.authoring._tree import items, parts, pattern_of, runnables
from brain.tools._tool import Tool


def diagram_of(pattern: Runnable) -> Diagram:
    """What a pattern is made of. Nothing is run."""
    pen = Pen(pattern_name(pattern), _Survey().draw)
    pen.child(pattern)
    return pen.diagram


class _Survey:
    def __init__(self) -> None:
        self._inside: list[int] = []
        self._met: list[int] = []
        self._opened: dict[int, Runnable] = {}

    def draw(self, pen: Pen, given: Any) -> Part:
        # A Child would refuse a tool of several arguments.
        child = given if isinstance(given, Tool) else Child(given)
        target: Any = pattern_of(child) or (child.target if isinstance(child, Child) else child)
        self._met += id(target), id(pattern_of(given))
        if isinstance(target, Tool):
            return pen.node(child.name + " (needs approval)" * bool(target.approval), "tool")
        if id(target) in self._inside or id(target) in self._opened:
            return pen.node(f"{child.name} (as above)")
        if not isinstance(target, Runnable) or len(self._inside) > MAX_DEPTH:
            return pen.node(child.name)
        self._inside.append(id(target))
        try:
            return self._pattern(pen, target, child.name)
        finally:
            self._inside.pop()

    def _pattern(self, pen: Pen, pattern: Any, name: str) -> Part:
        cls = type(pattern)
        title = name if name == cls.__name__ else f"{name} ({cls.__name__})"
        if "draw_flow" in vars(cls):
            with pen.group(title):
                return pattern.draw_flow(pen)  # type: ignore[no-any-return]
        members = list(_members(pattern))
        if members:  # patterns that all know each other would else be drawn along every path
            self._opened[id(pattern)] = pattern
        if sum("draw_flow" in vars(base) for base in cls.__mro__) > 1:  # beside BasePattern's
            # A subclass may not have called its base's __init__.
            with contextlib.suppress(AttributeError), pen.group(title):
                first = len(self._met)
                part: Part = pattern.draw_flow(pen)
                drawn = set(self._met[first:])
                more = [(k, m) for k, m in members if id(next(runnables(m))) not in drawn]
                pen.hub(Part(part.entry, [part.entry]), [(k, pen.child(m)) for k, m in more])
                return part
        if not members:
            return pen.node(name)
        with pen.group(title):
            return pen.hub(pen.node("run"), [(key, pen.child(each)) for key, each in members])


def _members(pattern: Runnable) -> Iterator[tuple[str, Any]]:
    """The patterns, children and tools among its parts, each with where it was found."""
    todo, seen = list(parts(pattern).items())[::-1], set[int]()
    while todo:
        where, value = todo.pop()
        if id(value) in seen or not any(True for _ in runnables(value)):
            continue
        seen.add(id(value))
        if pattern_of(value) is not None or isinstance(value, Child | Tool):
            yield where, value
        else:
            by_key = hasattr(value, "keys")
            todo += [(f"{where}: {k}" if by_key else where, v) for k, v in items(value)][::-1]
