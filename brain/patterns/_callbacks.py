"""The user's functions that are not steps: checks, keys, scores and the like."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from brain._runtime.awaiting import resolved
from brain._values import checks
from brain.errors import WrongTypeError
from brain.patterns._author import BasePattern, Child, PatternResult, StepLog
from brain.tools._tool import Tool


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """What it gives, awaited if need be: a coroutine is truthy, and would pass every check."""
    return resolved(function(*arguments))


def holds(condition: Callable[..., object], *arguments: Any) -> bool:
    return bool(_opened(call(condition, *arguments))[0])


def objection(check: Callable[[Any], object], subject: object) -> str | None:
    """None if a check passes. It fails by giving a reason as text, or False for no reason."""
    verdict, reason = _opened(call(check, subject))
    if isinstance(verdict, str):
        return verdict or None
    return None if verdict is None or verdict else reason


def _opened(verdict: Any) -> tuple[Any, str]:
    """`(False, "why")` and a failed result are truthy, though they plainly say no."""
    if isinstance(verdict, PatternResult):
        return verdict.ok, verdict.error or ""
    if isinstance(verdict, tuple) and len(verdict) == 2 and isinstance(verdict[0], bool):
        return verdict[0], str(verdict[1] or "")
    return verdict, ""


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
    return steps.failed(error, f"{who} raised {type(error).__name__}: {error}", answer=work)
