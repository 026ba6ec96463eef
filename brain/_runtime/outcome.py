"""Turning a span that has ended into the result that callers see."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import attrs

from brain._values.plain import snapshot
from brain._values.result import PatternResult
from brain._values.span import DONE, Span
from brain.errors import PatternError, RejectedError


def total(span: Span) -> None:
    usage = span.own
    for entry in span.entries:
        usage += entry.usage
    span.usage = usage


def conclude(span: Span, given: PatternResult, run_id: str) -> None:
    """Record a copy of `given`, which may be a child's or a shared object, as the span's result."""
    result = copy(given)
    result.usage, result.trace, result.run_id, result.pending = span.usage, span, run_id, []
    result.children = (
        [child.value for child in span.patterns() if child.value] if span.entries else []
    )
    if not result.ok and result.stop_reason in ("error", "done"):
        # A rejection is final also through a subclass that passes on only "it failed".
        rejected = span.state == DONE and _ends_on_rejection(span, result)
        result.stop_reason = "rejected" if rejected else "error"
    if span._withheld:
        result.children = []
    span.value = result
    span.answer, span.ok, span.error = result.answer, result.ok, result.error


def _ends_on_rejection(span: Span, result: PatternResult) -> bool:
    """By its exception, or by its last child or set of parallel children."""
    error = result.exception
    last = next((e for e in reversed(span.entries) if e.kind == "pattern" or e.patterns()), None)
    spans = [] if last is None else [last] if last.kind == "pattern" else last.patterns()
    causes = [each.value for each in spans] + [isinstance(error, PatternError) and error.result]
    return isinstance(error, RejectedError) or any(
        c and c.stop_reason == "rejected" for c in causes
    )


def copy(result: PatternResult) -> PatternResult:
    """A result that its receiver may change without changing the record."""
    if type(result) is not PatternResult:
        return _copy_subclass(result)
    return _copy(result)


def _copy_subclass(result: PatternResult) -> PatternResult:
    own = object.__new__(type(result))
    state = attrs.asdict(result, recurse=False) | attrs.asdict(_copy(result), recurse=False)
    own.__setstate__(getattr(result, "__dict__", {}) | state)
    return own


def _copy(result: PatternResult) -> PatternResult:
    return PatternResult(
        result.answer,
        list(result.steps),
        result.iterations,
        result.ok,
        result.error,
        dict(result.metadata),
        stop_reason=result.stop_reason,
        value=snapshot(result.value),
        exception=result.exception,
        usage=result.usage,
        trace=result.trace,
        children=list(result.children),
        run_id=result.run_id,
        pending=list(result.pending),
    )


def failure(error: BaseException) -> PatternResult:
    """The result of a `run` that raised."""
    return PatternResult(ok=False, error=error_text(error), exception=error)


def error_text(error: BaseException) -> str:
    return str(error) or type(error).__name__


def open_questions(span: Span, decided: Container[str]) -> list[dict[str, Any]]:
    """The questions at or below `span` that still wait for a decision."""
    if span.state == DONE:
        return []
    if span.kind == "human":
        return [] if span.value is None or span.value["id"] in decided else [snapshot(span.value)]
    return [question for entry in span.entries for question in open_questions(entry, decided)]


def waiting_text(pending: list[dict[str, Any]]) -> str:
    more = f" (and {len(pending) - 1} more)" if len(pending) > 1 else ""
    return f"Waiting for a person{more}: {pending[0]['question']}" if pending else "Waiting."
