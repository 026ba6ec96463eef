"""Telling whether two calls are of the same function, where both have one name.

`paypal.charge` and `stripe.charge` are different tools, and so are two functions that one factory
made. But a function that each try makes anew is the same. So a function is known by where it was
written, and by the texts and numbers that it holds.
"""

from __future__ import annotations

import functools
import os
import sys
import types
import weakref
from itertools import islice
from typing import Any

from brain._values.functions import closure_of
from brain._values.plain import digest, state_of

_PLAIN = (str, int, float, type(None))
_DEPTH, _MOST_ATTRIBUTES = 4, 50
# What each live object held when it was first seen, by its id and how deep it was read. A call may
# change what it holds.
_FIRST_SEEN: dict[tuple[int, int], Any] = {}


def source_of(function: object) -> str:
    """A digest of a function, with all that it holds."""
    return digest(_held_by(function, _DEPTH))


def taken_apart(function: Any) -> tuple[str, list[Any]]:
    """As `source_of`, for a function that is called once, and the values that stand for arguments.

    Those are what a partial has fixed, and the texts and numbers that a lambda uses.
    """
    if isinstance(function, functools.partial):
        source, values = taken_apart(function.func)
        return source, [*values, function.args, function.keywords]
    if getattr(function, "__name__", "") != "<lambda>":
        return source_of(function), []
    values = [value for value in _variables(function) if isinstance(value, _PLAIN)]
    return digest(_read(function, _DEPTH - 1, _PLAIN)), values


def _held_by(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, type | types.ModuleType) or depth == 0:
        return getattr(value, "__name__", "")
    if isinstance(value, functools.partial):
        return [
            _held_by(part, depth) for part in (value.func, *value.args, *value.keywords.values())
        ]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__qualname__, _held_by(value.__self__, depth - 1)]
    if (key := (id(value), depth)) not in _FIRST_SEEN:
        try:
            weakref.finalize(value, _FIRST_SEEN.pop, key, None).atexit = False
        except (
            TypeError
        ):  # it cannot be remembered, so leave out its numbers, which may count calls
            return _read(value, depth - 1, int | float)
        times = () if isinstance(value, types.FunctionType) else float  # as an object may keep
        _FIRST_SEEN[key] = _read(value, depth - 1, times)
    return _FIRST_SEEN[key]


def _read(value: Any, depth: int, left_out: Any) -> list[Any]:
    is_function = isinstance(value, types.FunctionType)
    parts = _variables(value) if is_function else islice(state_of(value).values(), _MOST_ATTRIBUTES)
    held = [_held_by(part, depth) for part in parts if not isinstance(part, left_out)]
    if not is_function:
        return [type(value).__qualname__, *held]
    code, module = value.__code__, value.__module__ or ""
    if module in ("__main__", "__mp_main__"):  # another process may import that script by its name
        module = os.path.basename(getattr(sys.modules[module], "__file__", "")).removesuffix(".py")
    constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
    body = [code.co_names, code.co_freevars, constants] if code.co_name == "<lambda>" else []
    return [module.rpartition(".")[2], value.__qualname__, body, *held]


def _variables(function: types.FunctionType) -> list[Any]:
    return [*(value for _, value in closure_of(function).values()), *(function.__defaults__ or ())]
