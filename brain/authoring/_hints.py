"""Giving a function text, or the typed value that its hint asks for.

Patterns pass text to each other. A function whose hint is another type gets the value that the text
stands for, if the run has it, and else the text parsed as that type.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from brain._runtime.deliveries import text_for, value_behind
from brain._runtime.frame import current_frame
from brain._runtime.result import PatternResult
from brain._values.functions import hint_of, name_of
from brain._values.plain import clip, detached, to_plain, to_text
from brain.errors import ConfigError

_UNREAD: Any = object()  # a hint that names what cannot be found, such as a function's own class
_LISTS = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)


def argument_for(
    function: Callable[..., Any], given: str | Sequence[PatternResult], parameter: str | None = None
) -> Any:
    """What to pass to a function for a text, or for a list of results.

    That is the text, or the list of answers, unless the hint of `parameter` (by default the first)
    is another type. Then it is the value behind the text, or else the text parsed as that type.
    A hint that names what cannot be found, such as a class inside a function, takes the value if
    there is one, and else the text.

    Raises:
        ValueError: It does not fit the hint.
    """
    hint = _hint(function, parameter)
    if isinstance(given, str):
        if _is_text(hint):
            return text_for(function, given)
        value = (frame := current_frame()) and value_behind(frame, given)
        return _as(hint, function, text_for(None, given), value)
    answers = [result.answer for result in given]
    if (typing.get_origin(hint) or hint) in _LISTS or hint is _UNREAD:
        [item] = typing.get_args(hint) or [hint if hint is _UNREAD else Any]
        values = (_as(item, function, result.answer, result.value) for result in given)
        return answers if _is_text(item) else list(values)
    if _is_text(hint) or _fits(answers, hint) or _fits(tuple(answers), hint):
        return answers
    whole = [result.answer if result.value is None else result.value for result in given]
    return _as(hint, function, to_text(whole), whole)


def parse_as(hint: Any, text: str) -> Any:
    """The value of this type that a text holds, or a `ValueError` that says what is wrong."""
    from brain.models._ask import output_for

    return output_for(hint).read(text_for(None, text))


def takes_value(function: Callable[..., Any]) -> bool:
    """Whether the hint of its first parameter is another type than text."""
    return not _is_text(_hint(function, None))


def gives_value(function: Callable[..., Any]) -> bool:
    """Whether its return hint is another type than text, so that it gives a `value`."""
    hint = _hint(function, "return")
    options = typing.get_args(hint) if _is_union(hint) else [hint]
    plain = (PatternResult, type(None))
    return not all(_is_text(each) or (typing.get_origin(each) or each) in plain for each in options)


def is_plain(function: Any) -> bool:
    """Whether it surely has no hint but `str`. It reads no signature, which is slow."""
    while type(function) is functools.partial and not vars(function):
        function = function.func
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType and not vars(function):
        return all(hint is str or hint == "str" for hint in function.__annotations__.values())
    return type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType)


def _as(hint: Any, function: Callable[..., Any], text: str, value: Any) -> Any:
    """The argument for a hint: `value` if that fits, or else `text`, parsed if need be."""
    if value is not None and (hint is _UNREAD or _fits(value, hint)):
        if hint is not _UNREAD and _was_not_kept(value):
            with contextlib.suppress(ValueError):
                return parse_as(hint, text)
        return detached(value)  # a copy, since the record and other branches have it too
    if hint is _UNREAD or _fits(text, hint):
        return text
    try:
        return parse_as(hint, text)
    except ValueError as error:
        got = f"the text {clip(text, 80)!r}" if value is None else f"a {type(value).__name__}"
        why = "that type cannot be read from text" if isinstance(error, ConfigError) else error
        wanted = hint.__name__ if type(hint) is type else str(hint).replace("__main__.", "")
        raise ValueError(f"{name_of(function)} takes {wanted}, but got {got}: {why}") from None


def _was_not_kept(value: Any) -> bool:
    """Whether a resume has given it with a stand-in for some part that a store could not keep."""
    frame, others = current_frame(), list[object]()
    if frame is not None and (root := frame.run.record.root) is not None and root._is_resumed:
        to_plain(value, lambda part: others.append(part) or "")  # type: ignore[func-returns-value]
    return any(hasattr(type(part), "_refuse") for part in others)


def _is_text(hint: Any) -> bool:
    if hint is str or hint is Any or hint is typing.LiteralString or type(hint) is typing.TypeVar:
        return True
    if _is_union(hint):
        return all(_is_text(each) or each is type(None) for each in typing.get_args(hint))
    if typing.get_origin(hint) is typing.Annotated or hasattr(hint, "__supertype__"):
        return _is_text(getattr(hint, "__supertype__", None) or hint.__origin__)
    cls = typing.get_origin(hint) or hint  # such as `object`, `Sized` or `Sequence[str]`
    return _fits("", cls) and all(map(_is_text, typing.get_args(hint)))


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def _fits(value: Any, hint: Any) -> bool:
    """Whether it is of that type as it stands. Where that cannot be told, it is not."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or _is_union(hint):
        return hint is Any or any(_fits(value, each) for each in args)
    try:
        if origin is typing.Annotated or not isinstance(value, origin or hint):
            return False
    except TypeError:  # a Literal, or a TypedDict
        return False
    if args and isinstance(value, collections.abc.Mapping):
        return all(_fits(k, args[0]) and _fits(v, args[-1]) for k, v in value.items())
    if args and origin is tuple and args[-1] is not ...:
        return len(value) == len(args) and all(map(_fits, value, args))
    is_collection = args and isinstance(value, list | tuple | set | frozenset | str)
    return not is_collection or (type(value) is not str and all(_fits(v, args[0]) for v in value))


def _hint(function: Any, name: str | None) -> Any:
    try:
        return Any if is_plain(function) else hint_of(function, name)
    except Exception:
        return _UNREAD
