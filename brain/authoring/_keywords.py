"""Refusing a keyword of `run` that nothing would use.

`pattern.run(task, budget=...)` looks as if it set a budget, and would otherwise run without one.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from brain._runtime.budget import Budget
from brain._runtime.dispatch import Runnable, method_of
from brain._values.checks import is_model, keywords_of
from brain._values.recipe import parameters
from brain.authoring._settings import parts, patterns_through
from brain.errors import ConfigError

_TIME = "Runner(pattern, budget=Budget(seconds=...)).run(task)"
_HOOKS = ("permit", "on_event", "around_model", "around_tool")
_OF_RUNNER = ("budget", "model", "store", "cache", "tags", *_HOOKS)
_WAYS = {
    "deadline": _TIME,
    "timeout": _TIME,
    **{name: f"Chat(pattern).run(task, {name}=...)" for name in ("conversation", "history")},
    "where": "RAGAgent(index, where=...)",
    **{name: f"Runner(pattern).run(task, {name}=...)" for name in ("context", "run_id")},
    **{name: f"Runner(pattern, {name}=...).run(task)" for name in _OF_RUNNER},
}


def check_keywords(pattern: Runnable, kwargs: dict[str, Any], handed_on: bool) -> None:
    """Raise for a keyword that no pattern here can use, and say what to write instead.

    Keywords that a pattern has `handed_on` may be meant for its other children, so of those only
    the ones that look like settings are refused.
    """
    for name, value in kwargs.items():
        is_setting = _is_setting(name, value) and (name != "where" or bool(_takers(pattern, name)))
        is_for_others = handed_on and not is_setting
        if is_for_others or any(_may_use(each, name, is_setting) for each in _reached(pattern)):
            continue
        takers = (f"{type(p).__name__}({name}=...)" for p in _takers(pattern, name))
        way = _WAYS.get(name) or next(takers, None) or _nearest(name, pattern)
        raise ConfigError(f"run({name}=...) sets nothing. Write {way}.")


def users_of(pattern: Runnable, name: str) -> list[Runnable]:
    """The patterns that may use a keyword which `pattern.run` is given."""
    return [p for p in _reached(pattern, until=name) if name in _parameters(p) or _takes_any(p)]


def _may_use(pattern: Runnable, name: str, is_setting: bool) -> bool:
    if name in _parameters(pattern):
        return True
    return _takes_any(pattern) and (not is_setting or pattern._may_read(name))  # type: ignore[attr-defined]


def _is_setting(name: str, value: Any) -> bool:
    """Whether it is plainly meant for a constructor, and not for a subclass's `**kwargs`."""
    if name == "model":
        return is_model(value) and (not isinstance(value, str) or ":" in value or value == "local")
    if name in ("store", "cache"):
        return type(value).__name__ == "Store" or _is_location(value)
    if name in (*_HOOKS, "where"):
        return callable(value) or (name == "where" and isinstance(value, Mapping))
    return name.lower() == "runid" or (name == "budget" and isinstance(value, Budget))


def _is_location(value: Any) -> bool:
    text = str(value) if isinstance(value, str | os.PathLike) else ""
    return text.endswith(".db") or text.startswith(("sqlite:", "postgres"))


def _takers(root: Runnable, name: str) -> list[Runnable]:
    """The patterns whose constructor takes it."""
    return [pattern for pattern in _reached(root) if name in parameters(type(pattern))]


def _nearest(name: str, root: Runnable) -> str:
    known = {"run_id", *(each for pattern in _reached(root) for each in _parameters(pattern))}
    for close in difflib.get_close_matches(name.lower(), known, 1, cutoff=0.8):
        return _WAYS.get(close) or f"{close}=..."
    return "a pattern whose run() takes it, or leave it out"


def _reached(root: Runnable, until: str = "") -> Iterator[Runnable]:
    """The patterns that keywords are handed on to. Those called as tools get none."""

    def below(pattern: Runnable) -> list[Any]:
        own = {} if until in _parameters(pattern) else parts(pattern)
        return [part for name, part in own.items() if name != "tools"]

    return patterns_through(root, below)


def _parameters(pattern: Runnable) -> frozenset[str]:
    return keywords_of(method_of(pattern))[0]


def _takes_any(pattern: Runnable) -> bool:
    """Whether its `run` may use keywords that it does not name.

    A built-in's `**kwargs` only hands them on. What a subclass does with its own cannot be known.
    """
    is_ours = str(getattr(run := method_of(pattern), "__module__", "")).startswith("brain.")
    return keywords_of(run)[1] not in (None, "kwargs" if is_ours else None)
