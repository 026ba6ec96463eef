"""Where each child and model is in a pattern. A chat tells its readers apart by this.

The rule: a place is the same in every process. What a pattern's own methods and functions refer to
has one too, under its name there.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import deque
from typing import Any

from brain._runtime.dispatch import Runnable
from brain._values.functions import closure_of
from brain.authoring._child import Child, Named
from brain.authoring._settings import is_labelled, items, parts, pattern_of

# What was last found in each pattern that still exists, by the pattern's id and the depth.
_KNOWN: dict[tuple[int, bool], dict[int, tuple[str, weakref.ref[Any]]]] = {}


class Places:
    """Call it with a child or a model, for its place in the pattern or else None.

    To look through a tree takes longer than a turn of a chat, so that is done again only for a
    thing that was not there last time.
    """

    def __init__(self, pattern: Runnable, at_any_depth: bool) -> None:
        self._pattern, self._key = pattern, (id(pattern), at_any_depth)
        self._found: dict[int, tuple[str, Any]] | None = None

    def __call__(self, thing: object) -> str | None:
        if self._found is None:
            place, known = _KNOWN.get(self._key, {}).get(id(thing), (None, None))
            if known is not None and known() is thing:
                return place
            self._found = _places_in(self._pattern, self._key[1])
            self._remember(self._found)
        return self._found.get(id(thing), (None,))[0]

    def _remember(self, found: dict[int, tuple[str, Any]]) -> None:
        held = ((id, *each) for id, each in found.items() if type(each[1]).__weakrefoffset__)
        with contextlib.suppress(TypeError):  # a pattern with slots may allow no weak reference
            if self._key not in _KNOWN:
                weakref.finalize(self._pattern, _KNOWN.pop, self._key, None)
            _KNOWN[self._key] = {id: (place, weakref.ref(thing)) for id, place, thing in held}


def _places_in(pattern: Runnable, at_any_depth: bool) -> dict[int, tuple[str, Any]]:
    """Each thing in a pattern with its place, by its `id`."""
    found: dict[int, tuple[str, Any]] = {}
    todo = deque[tuple[str, Any]](_parts_and_methods(pattern))
    while todo:
        place, value = todo.popleft()
        value = value[1] if is_labelled(value) else value
        value = value.target if isinstance(value, Child) else value
        value = value.pattern if isinstance(value, Named) else value
        if isinstance(value, str | int | float | None) or id(value) in found:
            continue
        found[id(value)] = place, value
        inside = _names_in(value) if inspect.isfunction(value) else items(value)
        if at_any_depth and (child := pattern_of(value)) is not None:
            inside = _parts_and_methods(child)
        todo += ((f"{place}.{key}", item) for key, item in inside)
    return found


def _parts_and_methods(pattern: Runnable) -> list[tuple[str, Any]]:
    own = (cls for cls in type(pattern).__mro__ if not cls.__module__.startswith("brain."))
    methods = [pair for cls in own for pair in vars(cls).items() if inspect.isfunction(pair[1])]
    return [*parts(pattern).items(), ("run", type(pattern).run), *methods]


def _names_in(function: Any) -> list[tuple[str, Any]]:
    """The patterns, models and helpers that a user's function refers to, by their names there."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or str(function.__module__).startswith("brain."):
        return []
    code, known = function.__code__, function.__globals__
    names = [(name, known[name]) for name in code.co_names if name in known]
    names += [(name, value) for name, (_, value) in closure_of(function).items()]
    # Only one level down, since more could lead through all the program's data.
    small = [(k, v) for k, v in names if isinstance(v, dict | list | tuple) and len(v) <= 100]
    names += [(f"{name}.{key}", item) for name, many in small for key, item in items(many)]
    helpers = [(k, v) for k, v in names if inspect.isfunction(v) and v.__globals__ is known]
    found = [(k, v) for k, v in names if isinstance(v, Runnable) or hasattr(type(v), "complete")]
    return [*found, *helpers]
