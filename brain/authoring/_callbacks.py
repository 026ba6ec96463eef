"""The user's functions that steer a pattern: routes, conditions, checks, keys and scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain._runtime.awaiting import resolved
from brain._runtime.choices import choose
from brain._runtime.frame import current_frame
from brain._runtime.outcome import last_rejection
from brain._runtime.result import PatternResult
from brain.authoring._hints import argument_for

Reader = Callable[[Any], Any]


def consult(
    role: str, function: Callable[..., Any], arguments: tuple[Any, ...], read: Reader | None
) -> Any:
    """`read(function(*arguments))`, which a resume keeps. A rejection that it gives is raised."""

    def decide() -> Any:
        first = [argument_for(function, a) if isinstance(a, str) else a for a in arguments[:1]]
        value = resolved(function(*first, *arguments[1:]))
        if isinstance(value, PatternResult) and value.stop_reason == "rejected":
            value.raise_for_error()
        return value if read is None else read(value)

    subject = arguments[0] if arguments else ""
    subject = subject.answer if isinstance(subject, PatternResult) else subject
    return choose(role, subject if isinstance(subject, str) else "", decide)


def truth(verdict: Any) -> bool:
    return bool(_opened(verdict)[0])


def reason(given: Any) -> str | None:
    """None if a check passes. It fails by giving a reason as text, or False for no reason."""
    verdict, why = _opened(given)
    if isinstance(verdict, str):
        return _objecting(verdict) if verdict else None
    return None if verdict is None or verdict else _objecting(why)


def acceptance(verdict: Any) -> bool:
    """As `truth`, for a check."""
    return truth(verdict) or bool(_objecting(""))


def _objecting(why: str) -> str:
    """A check that fails because a person said no has not undone that by giving False."""
    frame = current_frame()
    if frame and frame.span.kind == "choice" and (rejection := last_rejection(frame.span)):
        raise rejection
    return why


def _opened(verdict: Any) -> tuple[Any, str]:
    """`(False, "why")` and a failed result are truthy, though they plainly say no."""
    if isinstance(verdict, PatternResult):
        return verdict.ok, verdict.error or ""
    if isinstance(verdict, tuple) and len(verdict) == 2 and isinstance(verdict[0], bool):
        return verdict[0], str(verdict[1] or "")
    return verdict, ""
