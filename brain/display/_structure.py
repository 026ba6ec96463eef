"""The diagram of any pattern: by its layout if it is built in, else from its attributes."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from types import MappingProxyType, MemberDescriptorType
from typing import Any

from brain._runtime.dispatch import pattern_name
from brain._runtime.scope import MAX_DEPTH
from brain.display._diagram import Diagram
from brain.display._layouts import LAYOUTS
from brain.display._pen import Part, Pen
from brain.patterns import BasePattern, Child
from brain.tools._pattern import _Delegate
from brain.tools._tool import Tool


def structure(pattern: BasePattern) -> Diagram:
    """What a pattern is made of. Nothing is run."""
    pen = Pen(pattern_name(pattern), _Survey().draw)
    pen.child(pattern)
    return pen.diagram


class _Survey:
    def __init__(self) -> None:
        self._inside: list[int] = []
        self._met: list[int] = []
        self._opened: dict[int, BasePattern] = {}

    def draw(self, pen: Pen, given: Any) -> Part:
        # A Child would refuse a tool of several arguments.
        child = given if isinstance(given, Tool) else Child(given)
        target = child.target if isinstance(child, Child) else child
        self._met.append(id(target))
        if isinstance(target, Tool):
            if not isinstance(target.function, _Delegate):
                return pen.node(child.name + " (needs approval)" * target.approval, "tool")
            target = target.function.pattern
        if not isinstance(target, BasePattern):
            return pen.node(child.name)
        if id(target) in self._inside or id(target) in self._opened:
            return pen.node(f"{child.name} (as above)")
        if len(self._inside) > MAX_DEPTH:
            return pen.node(child.name)
        self._inside.append(id(target))
        try:
            return self._pattern(pen, target, child.name)
        finally:
            self._inside.pop()

    def _pattern(self, pen: Pen, pattern: BasePattern, name: str) -> Part:
        cls = type(pattern)
        title = name if name == cls.__name__ else f"{name} ({cls.__name__})"
        if cls in LAYOUTS:
            with pen.group(title):
                return LAYOUTS[cls](pen, pattern)
        members = list(_members(pattern))
        if members:  # patterns that all know each other would else be drawn along every path
            self._opened[id(pattern)] = pattern
        if layout := next((LAYOUTS[base] for base in cls.__mro__ if base in LAYOUTS), None):
            # A subclass may not have called its base's __init__.
            with contextlib.suppress(AttributeError), pen.group(title):
                first = len(self._met)
                part = layout(pen, pattern)
                drawn = set(self._met[first:])
                more = [(k, m) for k, m in members if id(getattr(m, "target", m)) not in drawn]
                pen.hub(Part(part.entry, [part.entry]), [(k, pen.child(m)) for k, m in more])
                return part
        if not members:
            return pen.node(name)
        with pen.group(title):
            return pen.hub(pen.node("run"), [(key, pen.child(each)) for key, each in members])


def _members(pattern: BasePattern) -> Iterator[tuple[str, Any]]:
    """The patterns, children and tools in its attributes, each with where it was found."""
    todo, seen = list(_attributes(pattern).items())[::-1], set[int]()
    while todo:
        where, value = todo.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, BasePattern | Child | Tool):
            yield where, value
        elif isinstance(value, dict | MappingProxyType):
            todo += [(f"{where}: {k}", v) for k, v in value.items() if type(v) not in _PLAIN][::-1]
        elif isinstance(value, set | frozenset):
            todo += [(where, item) for item in sorted(value, key=repr, reverse=True)]
        elif isinstance(value, list | tuple | deque):
            todo += [(where, item) for item in reversed(value) if type(item) not in _PLAIN]


_PLAIN = (str, int, float)


def _attributes(pattern: BasePattern) -> dict[str, Any]:
    """Those of its classes, its slots and its own. No property is evaluated."""
    found: dict[str, Any] = {}
    for cls in reversed(type(pattern).__mro__):
        for name, value in vars(cls).items():
            if isinstance(value, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = value.__get__(pattern)
            elif not name.startswith("__"):
                found[name] = value
    return found | vars(pattern)
