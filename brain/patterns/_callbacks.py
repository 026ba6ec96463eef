"""The user's functions that are not steps: checks, keys, scores and the like."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from brain._values import checks
from brain.errors import WrongTypeError
from brain.patterns._author import BasePattern, Child, PatternResult, StepLog, parallel_map
from brain.tools._tool import Tool

F = TypeVar("F")


def taking(name: str, function: F, *parameters: str) -> F:
    """An optional function, refused now if it cannot be called with these arguments."""
    given: Any = checks.function(name, function)
    try:
        if given is not None:
            inspect.signature(given).bind(*parameters)
    except ValueError:
        pass  # a built-in that does not tell its signature
    except TypeError as error:
        wanted = ", ".join(parameters)
        raise WrongTypeError(f"{name} is called as {name}({wanted}), but: {error}.") from None
    return function


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """What it gives, awaited if need be: a coroutine is truthy, and would pass every check."""
    value = function(*arguments)
    return parallel_map(lambda _: value, [None])[0] if inspect.isawaitable(value) else value


def as_score(name: str, value: Any) -> float | None:
    """A function's score as a float. None and NaN are no score."""
    if value is not None and not hasattr(value, "__float__"):
        raise WrongTypeError(f"{name} must give a number, got {checks.describe(value)}.")
    return None if value is None or math.isnan(value) else float(value)


def texts(name: str, value: Any) -> list[str]:
    """A function's list of texts."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise WrongTypeError(f"{name} must give a list of texts, got {checks.describe(value)}.")
    return [checks.text(f"Each item that {name} gives", item) for item in value]


def is_function(child: Child) -> bool:
    """Whether a child is plain code, which wants data where a pattern wants a prompt."""
    return not isinstance(child.target, BasePattern | Tool)


def raised(steps: StepLog, who: str, error: Exception, work: str = "") -> PatternResult:
    """The failed result for a function that raised. The work so far stays as its answer."""
    result = steps.failed(error, f"{who} raised {type(error).__name__}: {error}")
    return attrs.evolve(result, answer=work)
