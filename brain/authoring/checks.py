"""Checks of arguments and of what callbacks give. Each gives the value, or a `ConfigError`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sized
from typing import Any

from brain._values.checks import (
    amount,
    describe,
    function,
    import_extra,
    instance,
    iterable,
    misfit,
    optional_cap,
    owner,
    reminder,
    text,
    whole_number,
    wrong_type,
)
from brain.errors import ConfigError

__all__ = [
    "amount",
    "at_least_one",
    "describe",
    "function",
    "functions",
    "import_extra",
    "instance",
    "instructions",
    "iterable",
    "memory",
    "misfit",
    "optional_cap",
    "output",
    "output_schema",
    "owner",
    "reminder",
    "retriever",
    "score",
    "text",
    "texts",
    "whole_number",
    "wrong_type",
]


def at_least_one(pattern: str, item: str, given: Sized) -> int:
    """How many there are in `given`, which must not be empty. The two names are for the error."""
    if not given:
        raise ConfigError(f"{pattern} needs at least one {item}, but got none.")
    return len(given)


def functions(name: str, given: Any, *parameters: str) -> list[Any]:
    """None, one function or several, as a list. Each is checked as by `function`."""
    many = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    return [function(name, f, *parameters) for f in (given if many else [given]) if f is not None]


def score(name: str, value: Any) -> float | None:
    """What the function `name` gave, as a float. None and NaN are no score."""
    if value is not None and not hasattr(value, "__float__"):
        raise wrong_type(f"{name} must give a number", value)
    return None if value is None or math.isnan(value) else float(value)


def texts(name: str, value: Any) -> list[str]:
    """What the function `name` gave, as a list of texts."""
    iterable(f"{name} must give a list of texts", value)
    return [text(f"Each item that {name} gives", item) for item in value]


def output(given: Any) -> Any:
    """None, or a type that `ask_model` can ask for."""
    if given is not None:
        from brain.models._ask import output_for

        output_for(given)
    return given


def output_schema(given: Any) -> Any:
    """The JSON schema that a model is sent for the type `given`."""
    from brain.models._ask import output_for

    return output_for(given).schema


def instructions(given: Any) -> Any:
    """Text, or a function of no arguments that gives it."""
    if not callable(given):
        return text("instructions", given)
    if misfit(given, 0):
        rule = "instructions must be text, or a function of no arguments"
        advice = "A function can read current_run().state and current_run().context."
        raise wrong_type(rule, given, advice)
    return given


def memory(given: Any) -> Any:
    """None, or a `Conversation`."""
    from brain.memory._conversation import Conversation

    advice = "A SemanticMemory goes to an agent as tools: memory.as_tools()."
    return instance("memory must be a Conversation", given, Conversation | None, advice)


def retriever(given: Any, where: Any = None) -> Any:
    """What `brain.retrieval.retrieve` can search, with this filter if there is one."""
    from brain.retrieval._retrieve import search_function

    search_function(given, where)
    return given
