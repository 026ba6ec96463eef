"""Patterns by name."""

from __future__ import annotations

from collections.abc import Callable

from brain.errors import ConfigError
from brain.patterns._author import BasePattern
from brain.patterns._plan_execute import PlanExecute
from brain.patterns._react import ReActAgent
from brain.patterns._reflexion import ReflexionAgent

_BUILT_IN: dict[str, Callable[[], BasePattern]] = {
    "react": ReActAgent,
    "plan-and-execute": PlanExecute,
    "reflexion": ReflexionAgent,
}


def resolve(name: str) -> BasePattern:
    if name not in _BUILT_IN:
        raise ConfigError(f"No pattern is named {name!r}. Known: {sorted(_BUILT_IN)}.")
    return _BUILT_IN[name]()
