"""Exceptions as stored data, so that a resumed `except` clause takes the same course."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from brain._values.plain import is_subclass
from brain._values.secrets import masked, masked_setting
from brain.errors import BrainError
from brain.stores._classes import class_name

_PLAIN = (str, int, float, bool, bytes, type(None))
_NOTE = "Traceback of the recorded failure (most recent call last):"


def parts_of(error: BaseException) -> dict[str, Any]:
    """Another library's error may hold a request with its headers, so no dict or object is kept."""
    ours = isinstance(error, BrainError)
    state = {name: value for name, value in vars(error).items() if ours or _is_plain(value)}
    state.pop("__notes__", None)
    # The library's own errors were masked as they were raised, but for a person's reason.
    message = str(error) if ours else masked(str(error))
    if not ours:
        state = {name: _masked(masked_setting(name, value)) for name, value in state.items()}
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:
        arguments = (error.errno, error.strerror, str(error.filename), None, error.filename2)
    whole = all(_is_plain(argument) for argument in arguments)
    notes = [note for note in getattr(error, "__notes__", ()) if str(note).startswith(_NOTE)]
    lines = [
        f"  {module}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (module := str(frame.f_globals.get("__name__"))).startswith("brain.")
    ]
    return {
        "class": class_name(type(error)),
        "classes": [class_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)],
        "partial": not whole or bool(set(vars(error)) - {*state, "__notes__"}),
        "message": message,
        "args": [a if ours else _masked(a) for a in arguments] if whole else [message],
        "state": state,
        "traceback": notes[0] if notes else "\n".join([_NOTE, *lines]),
    }


def _masked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_masked, value))
    return masked(value) if type(value) is str else value


def _is_plain(value: object) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in _PLAIN for item in items)  # type: ignore[attr-defined]


def _worded(cls: type, message: str) -> type:
    """A class whose own wording would need attributes that were not kept."""
    return type(
        cls.__name__, (cls,), {"__str__": lambda self: message, "__module__": cls.__module__}
    )


def rebuilt_error(parts: dict[str, Any], find: Callable[[str], type | None]) -> Exception:
    """An error of the stored class, or else of its nearest loaded base. None of its code runs."""
    error = Exception(parts["message"])
    for name in parts["classes"]:
        cls = find(name)
        if cls is None or not issubclass(cls, Exception) or hasattr(cls, "__del__"):
            continue
        base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
        arguments = parts["args"] if name == parts["class"] else [parts["message"]]
        own_wording = isinstance(cls.__str__, types.FunctionType)
        try:
            if is_subclass(cls, "pydantic_core", "ValidationError"):  # a type of native code
                base = sys.modules["pydantic_core"].ValidationError
                arguments, cls = ["recorded", []], _worded(cls, parts["message"])
            elif own_wording and (parts.get("partial") or name != parts["class"]):
                cls = _worded(cls, parts["message"])
            made = base.__new__(cls, *arguments)
            base.__init__(made, *arguments)
        except TypeError:  # it cannot be made from plain arguments
            continue
        error = made
        break
    vars(error).update(parts["state"])
    error.__notes__ = [parts["traceback"]]
    return error
