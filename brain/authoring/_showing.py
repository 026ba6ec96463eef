"""A pattern for people to look at: as the Python that builds it, and as a diagram.

Both are made from its settings, and run nothing. No key or password is ever shown.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import attrs

from brain._runtime.dispatch import Runnable, pattern_name
from brain._runtime.frame import MAX_DEPTH
from brain._values.plain import fields_of
from brain._values.recipe import (
    Call,
    Recipe,
    Remembered,
    as_given,
    parameters,
    recipe_of,
    same,
    spread,
)
from brain._values.secrets import is_secret, masked, masked_setting, without_passwords
from brain._views.diagram import Diagram, Part, Pen
from brain.authoring._child import Child, Named
from brain.authoring._settings import (
    assigned,
    attribute_key,
    dotted,
    edits,
    given_to,
    has_runnable,
    is_edited,
    items,
    parts,
    pattern_of,
    runnables,
)
from brain.tools._tool import Tool, chosen_options, pattern_in

# Whoever sets this sees each value that is printed, and may give other Python for it.
stand_in: ContextVar[Callable[[Any], str | None] | None] = ContextVar("stand_in", default=None)


def code_of(value: Any, above: tuple[int, ...] = (), cyclic: set[int] | None = None) -> str:
    """Functions and classes go by their names. A cycle is cut with `...`."""
    if (ask := stand_in.get()) and (text := ask(value)):
        return text
    cyclic = set() if cyclic is None else cyclic
    cyclic.update(above if id(value) in above else ())
    if id(value) in cyclic:
        return "..."
    code = functools.partial(code_of, above=(*above, id(value)), cyclic=cyclic)
    if isinstance(value, Runnable):
        return _pattern(value, code)
    if isinstance(value, Named) and is_edited(value.pattern):
        return code(value.pattern)
    if isinstance(value, Tool):
        return _tool(value, code)
    if isinstance(value, Remembered) and vars(value).get("_recipe", Recipe()).calls:
        call = recipe_of(value).calls[0]
        return _call(type(value).__name__, call, call.given, code)
    if (plain := as_given(value)) is not value:
        return code(plain)
    if type(value) in (list, tuple, set):
        inside = ", ".join(sorted(map(code, value)) if type(value) is set else map(code, value))
        for made_by, _, count in (e._kit for e in value if isinstance(e, Tool) and e._kit):
            every = ", ".join(f"{made_by}[{place}]" for place in range(count))
            inside = inside.replace(every, f"*{made_by}")
        if type(value) is tuple:
            return f"({inside}{',' * (len(value) == 1)})"
        return f"[{inside}]" if type(value) is list else f"{{{inside}}}" if value else "set()"
    if isinstance(value, dict):
        shown = {key: masked_setting(key, item) for key, item in value.items()}
        return "{" + ", ".join(f"{code(key)}: {code(item)}" for key, item in shown.items()) + "}"
    return _single(value, code)


def call_text(function: Any, /, *args: Any, **kwargs: Any) -> str:
    """A call as Python, without the arguments at their defaults. It serves a `__repr__`."""
    known = inspect.signature(function).parameters
    given = {k: v for k, v in kwargs.items() if not _is_default(as_given(v), known[k])}
    return _written(function.__name__, list(args), given, code_of)


def _single(value: Any, code: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str | os.PathLike):
        return repr(without_passwords(str(value)))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, functools.partial):
        return _written("partial", [value.func, *value.args], value.keywords, code)
    if (origin := typing.get_origin(value)) is not None:
        inside = list(map(code, typing.get_args(value)))
        is_union = origin in (typing.Union, types.UnionType)
        return " | ".join(inside) if is_union else f"{origin.__name__}[{', '.join(inside)}]"
    if value is type(None) or value is ...:
        return "..." if value is ... else "None"
    if isinstance(value, type) or inspect.isroutine(value):
        owner = getattr(value, "__self__", None)
        if isinstance(owner, str | Remembered):
            return f"{code(owner)}.{value.__name__}"
        return str(value.__qualname__).rpartition("<locals>.")[2]
    if (fields := fields_of(value)) is not None and not type(value).__name__.startswith("_"):
        known = parameters(type(value))
        given = {k: v for k, v in fields.items() if k in known and not _is_default(v, known[k])}
        return _written(type(value).__name__, [], given, code)
    return masked(repr(value))


def _pattern(pattern: Runnable, code: Any) -> str:
    """Its constructor's call, inside a `replace` if that leaves out a later change."""
    call = recipe_of(pattern).calls[0]
    built = _call(type(pattern).__name__, call, given_to(pattern, call), code)
    later = {  # `replace` would refuse an attribute that the constructor does not make
        attribute_key(pattern, name): value
        for name, value in assigned(pattern).items()
        if name in call.attributes or hasattr(type(pattern), name)
    }
    later |= {dotted(path): value for path, value in edits(pattern).items()}
    return f"replace({built}, {code(later)})" if later else built


def _tool(tool: Tool[..., Any], code: Any) -> str:
    if tool._kit is not None:
        return f"{tool._kit[0]}[{tool._kit[1]}]"
    if (pattern := pattern_in(tool)) is not None:
        if (options := chosen_options(tool)).keys() <= {"name", "description"}:
            return _written(f"{code(pattern)}.as_tool", [], options, code)
        return _written("tool", [pattern.as_tool()], options, code)
    name = getattr(tool, "__qualname__", "")
    if getattr(sys.modules.get(tool.__module__), name, None) is tool:
        return name
    given, known = recipe_of(tool).calls[0].given, parameters(Tool)
    options = {k: v for k, v in given.items() if k != "function" and not _is_default(v, known[k])}
    return _written("tool", [tool.function], options, code)


def _call(name: str, call: Call, given: dict[str, Any], code: Any) -> str:
    """A key is left out where it has a default, which is then looked for as usual."""
    optional = {k for k, each in parameters(call.cls).items() if each.default is not each.empty}
    secret = {k for k, value in given.items() if is_secret(k, value)}
    given = {k: masked_setting(k, v) for k, v in given.items() if k not in secret & optional}
    return _written(name, *spread(call, given), code)


def _written(name: str, args: list[Any], kwargs: dict[str, Any], code: Any) -> str:
    named = (f"{k}={code(masked_setting(k, v))}" for k, v in kwargs.items())
    return f"{name}({', '.join([*map(code, args), *named])})"


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return same(value, default) or (default is attrs.NOTHING and not value)


def diagram_of(pattern: Runnable) -> Diagram:
    """What a pattern is made of. Nothing is run."""
    pen = Pen(pattern_name(pattern), _Drawing().draw)
    pen.child(pattern)
    return pen.diagram


class _Drawing:
    """Draws each pattern by its `draw_flow`, and adds any children that this leaves out."""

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
        if members:  # or patterns that all hold each other are drawn along every path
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
        if id(value) in seen or not has_runnable(value):
            continue
        seen.add(id(value))
        if pattern_of(value) is not None or isinstance(value, Child | Tool):
            yield where, value
        else:
            by_key = hasattr(value, "keys")
            todo += [(f"{where}: {k}" if by_key else where, v) for k, v in items(value)][::-1]
