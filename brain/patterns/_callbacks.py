"""The user's functions that are not steps: checks, keys, scores and the like."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from brain._runtime.awaiting import resolved
from brain._runtime.choices import choose
from brain._runtime.effects import name_of
from brain._values import checks
from brain.errors import WrongTypeError
from brain.patterns._author import BasePattern, Child, PatternResult, StepLog
from brain.tools._tool import Tool

Reader = Callable[[Any], Any]


def _same(value: Any) -> Any:
    return value


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """What it gives, awaited if need be: a coroutine is truthy, and would pass every check."""
    return resolved(function(*arguments))


def ask(role: str, function: Callable[..., Any], *arguments: Any, read: Reader = _same) -> Any:
    """`read(function(*arguments))`, for a callback that steers. A resume keeps what it gave."""
    first = arguments[0]
    subject = first.answer if isinstance(first, PatternResult) else first
    about = subject if isinstance(subject, str) else ""
    return choose(role, about, lambda: read(call(function, *arguments)))


def holds(role: str, condition: Callable[..., object], *arguments: Any) -> bool:
    return bool(ask(role, condition, *arguments, read=lambda verdict: bool(_opened(verdict)[0])))


def objection(role: str, check: Callable[[Any], object], subject: object) -> str | None:
    """None if a check passes. It fails by giving a reason as text, or False for no reason."""
    return ask(f"{role} {name_of(check)}", check, subject, read=_reason)  # type: ignore[no-any-return]


def _reason(given: Any) -> str | None:
    verdict, reason = _opened(given)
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
