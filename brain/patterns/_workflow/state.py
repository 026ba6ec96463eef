"""A workflow's state: private views of it, merging writes into it, and checking it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from brain.authoring import Child, StepLog, awaited, checks, detached
from brain.errors import ConfigError, WrongTypeError

Values = dict[str, Any]
Reducer = Callable[[Any, Any], Any]


class StateError(Exception):
    """The state is not as a node, a route, a reducer or an invariant needs it."""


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
        return awaited(reducer(detached(before[key]), detached(value)))
    except ConfigError:
        raise
    except Exception as error:
        raise StateError(f"The reducer for {key!r} failed on {node!r}'s write: {error}") from error


def check(steps: StepLog, state: Values, invariants: Iterable[Child], nodes: list[str]) -> None:
    """An invariant fails by giving False, by giving a reason as text, or by raising."""
    for invariant in invariants:
        broken = f"The invariant {invariant.name} failed after {', '.join(map(repr, nodes))}"
        reason, error = steps.objection(invariant.target, detached(state))
        if error is not None:
            raise StateError(f"{broken}: {error!r}") from error
        if reason is not None:
            raise StateError(f"{broken}: {reason}" if reason else f"{broken}.")
