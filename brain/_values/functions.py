"""Looking into a user's function: its name, its hints, and the variables that it holds."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
import typing
from typing import Any


def without_partial(function: Any) -> Any:
    """The function inside any `functools.partial`s, or else the function itself."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(fn: object) -> str:
    """The name of a function, a partial or a callable object."""
    fn = getattr(fn, "func", fn) if not hasattr(fn, "__name__") else fn
    return str(getattr(fn, "__name__", type(fn).__name__))


def hint_of(function: Any, parameter: str | None = None) -> Any:
    """The hint of a parameter, by default the first, or of `"return"`. `Any` if there is none.

    Only this one is evaluated, since the others may name what only a type checker can import.

    Raises:
        NameError: The hint is text, and names something that the function's module does not have.
    """
    if type(function) is types.FunctionType and not hasattr(function, "__wrapped__"):
        code = function.__code__  # reading a signature would be the main cost of the usual step
        parameter = parameter or (code.co_varnames[0] if code.co_argcount else "")
        hint = function.__annotations__.get(parameter, Any)
    else:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # a built-in function that does not tell it
            return Any
        hints = {name: each.annotation for name, each in signature.parameters.items()}
        hints["return"] = signature.return_annotation
        hint = hints.get(parameter, Any) if parameter else next(iter(hints.values()))
    if hint is inspect.Parameter.empty or hint is Any:
        return Any
    return str if hint == "str" else hint if type(hint) is type else evaluated(hint, function)


def evaluated(hint: Any, function: Any) -> Any:
    """One of a function's hints, with the names in it looked up where the function was written."""
    while (inner := inspect.unwrap(without_partial(function))) is not function:
        function = inner
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = inspect.unwrap(type(function).__call__)
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, names, include_extras=True)["hint"]


def keywords_of(method: Any) -> tuple[frozenset[str], str | None]:
    """The names of a method's parameters, and apart from them that of its `**kwargs`, if any."""
    return _keywords(method.__func__) if inspect.ismethod(method) else _keywords.__wrapped__(method)


@functools.lru_cache(maxsize=1024)
def _keywords(function: Any) -> tuple[frozenset[str], str | None]:
    listed = inspect.signature(function).parameters.values()
    rest = next((each.name for each in listed if each.kind is each.VAR_KEYWORD), None)
    return frozenset(each.name for each in listed if each.name != rest), rest


def closure_of(function: Any) -> dict[str, tuple[types.CellType, Any]]:
    """The cell and value of each variable that a function takes from the one around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell, cell.cell_contents
    return found
