"""Noticing a keyword of `run` that nothing would use."""

from __future__ import annotations

import inspect
from typing import Any

from brain._runtime.budget import Budget
from brain._runtime.calls import Runnable, method_of
from brain._runtime.log import warn
from brain._values.checks import is_model
from brain._values.recipe import parameters
from brain.authoring._tree import parts, pattern_of, runnables
from brain.errors import ConfigError

_TIME = "Runner(pattern, budget=Budget(seconds=...)).run(task)"
_WAYS = {
    "deadline": _TIME,
    "timeout": _TIME,
    **{name: f"Chat(pattern).run(task, {name}=...)" for name in ("conversation", "history")},
    "where": "RAGAgent(index, where=...)",
    **{name: f"Runner(pattern).run(task, {name}=...)" for name in ("context", "run_id")},
    **{
        name: f"Runner(pattern, {name}=...).run(task)"
        for name in ("budget", "model", "store", "on_event", "permit", "cache", "tags")
    },
}


def check_keywords(pattern: Runnable, kwargs: dict[str, Any]) -> None:
    own = inspect.signature(method_of(pattern)).parameters
    names = [name for name in kwargs if name not in own]
    reached = _reached(pattern) if names else []
    for name in names:
        if not _is_for_runner(name, kwargs[name]) and any(_may_use(p, name) for p in reached):
            continue
        takers = (f"{type(p).__name__}({name}=...)" for p in reached if name in parameters(type(p)))
        way = _WAYS.get(name) or next(takers, "a pattern whose run() takes it, or leave it out")
        message = f"run({name}=...) sets nothing. Write {way}."
        if name == "budget" and isinstance(kwargs[name], Budget):
            raise ConfigError(message)  # to go on would spend what the caller meant to cap
        warn(message)


def _is_for_runner(name: str, value: Any) -> bool:
    """Such a value is hardly meant for a subclass's `**kwargs`."""
    if name == "model":
        return is_model(value) and (not isinstance(value, str) or ":" in value or value == "local")
    if name == "store":
        return str(value).endswith(".db") or "://" in str(value)
    return name == "budget" and isinstance(value, Budget)


def _reached(root: Runnable) -> list[Runnable]:
    """The patterns that keywords are handed on to. Those called as tools get none."""
    found = {id(root): root}
    for pattern in (todo := [root]):
        for each in runnables([part for name, part in parts(pattern).items() if name != "tools"]):
            if (child := pattern_of(each)) is not None and id(child) not in found:
                todo.append(found.setdefault(id(child), child))
    return todo


def _may_use(pattern: Runnable, name: str) -> bool:
    """A built-in's `**kwargs` only hands on. What a subclass does with its own cannot be known."""
    run = method_of(pattern)
    is_ours = str(getattr(run, "__module__", "")).startswith("brain.")
    return any(
        each.name == name
        or (each.kind is each.VAR_KEYWORD and not (is_ours and each.name == "kwargs"))
        for each in inspect.signature(run).parameters.values()
    )
