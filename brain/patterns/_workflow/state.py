"""A workflow's state: private views of it, merging writes into it, and checking it."""

from __future__ import annotations

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from brain._values import checks
from brain._values.plain import fields_of
from brain.errors import ConfigError, WrongTypeError
from brain.patterns._author import BasePattern, Child, PatternResult
from brain.patterns._callbacks import call, objection

Values = dict[str, Any]
Reducer = Callable[[Any, Any], Any]

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


class StateError(Exception):
    """The state is not as a node, a route, a reducer or an invariant needs it."""


def detached(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of the data in `value`. Other objects, such as a DataFrame or a client, are shared."""
    cls = type(value)
    if cls in _ATOMS:
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    twin: Any
    if isinstance(value, dict | list | deque):
        twin = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _ATOMS:
                twin[key] = detached(item, copies)
        return twin
    if isinstance(value, set | bytearray):
        return copy.copy(value)
    if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        return tuple.__new__(cls, [detached(item, copies) for item in value])
    if isinstance(value, BasePattern | PatternResult) or (fields := fields_of(value)) is None:
        return value
    twin = copies[id(value)] = copy.copy(value)
    for name, item in fields.items():
        if (own := detached(item, copies)) is not item:
            _set_field(twin, name, own)
    return twin


def _set_field(record: Any, name: str, value: Any) -> None:
    """The record may be frozen."""
    if hasattr(record, "__struct_fields__"):
        from msgspec.structs import force_setattr

        force_setattr(record, name, value)
    else:
        object.__setattr__(record, name, value)


def _append(old: Any, new: Any) -> list[Any]:
    return _extend(old, [new])


def _extend(old: Any, new: Any) -> list[Any]:
    for items in (old, new):
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"expected a list, got {checks.describe(items)}")
    return [*(() if old is None else old), *new]


def _merge_dict(old: Any, new: Any) -> dict[Any, Any]:
    return {**({} if old is None else old), **new}


def _add(old: Any, new: Any) -> Any:
    return new if old is None else operator.add(old, new)


def _last(old: Any, new: Any) -> Any:
    return new


_NAMED: dict[str, Reducer] = {
    "append": _append,
    "extend": _extend,
    "merge_dict": _merge_dict,
    "add": _add,
    "last": _last,
}


def checked_reducers(given: Mapping[str, str | Reducer] | None) -> dict[str, str | Reducer]:
    if given is not None and not isinstance(given, Mapping):
        raise WrongTypeError(f"reducers must be {{key: reducer}}, got {checks.describe(given)}.")
    for key, reducer in (given or {}).items():
        if not callable(reducer) and reducer not in list(_NAMED):
            raise ConfigError(
                f"The reducer for {key!r} is {checks.describe(reducer)}. "
                f"Use a function of (old, new), or one of {list(_NAMED)}."
            )
    return dict(given or {})


def merge(
    state: Values, writes: Iterable[tuple[str, Values]], reducers: Mapping[str, str | Reducer]
) -> None:
    """Apply one step's `(node, updates)`: all or, on an error, none.

    A value is replaced and never changed in place, because the record of the run shares it.
    """
    changes: Values = {}
    writers: dict[str, str] = {}
    for node, updates in writes:
        for key, value in updates.items():
            if key in reducers:
                before = changes if key in changes else state
                value = _reduced(reducers[key], before, key, value, node)
            elif writers.setdefault(key, node) != node:
                raise StateError(
                    f"The nodes {writers[key]!r} and {node!r} both wrote {key!r} in one step. "
                    f'Give it a reducer, such as Workflow(reducers={{{key!r}: "append"}}).'
                )
            changes[key] = value
    state.update(changes)


def _reduced(reducer: str | Reducer, before: Values, key: str, value: Any, node: str) -> Any:
    try:
        if isinstance(reducer, str):
            return _NAMED[reducer](before.get(key), value)
        if key not in before:
            return value
        return call(reducer, detached(before[key]), detached(value))
    except ConfigError:
        raise
    except Exception as error:
        raise StateError(f"The reducer for {key!r} failed on {node!r}'s write: {error}") from error


def check(state: Values, invariants: Iterable[Child], nodes: list[str]) -> None:
    """An invariant fails by giving False, by giving a reason as text, or by raising."""
    for invariant in invariants:
        broken = f"The invariant {invariant.name} failed after {', '.join(map(repr, nodes))}"
        try:
            reason = objection("invariant", invariant.target, detached(state))
        except ConfigError:
            raise
        except Exception as error:
            raise StateError(f"{broken}: {error!r}") from error
        if reason is not None:
            raise StateError(f"{broken}: {reason}" if reason else f"{broken}.")
