"""Turning a span that has ended into the result that callers see."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import attrs

from brain._runtime.result import PatternResult, is_rejection
from brain._values.plain import snapshot
from brain._values.result import Step
from brain._values.secrets import masked
from brain._values.span import DONE, Span
from brain._values.usage import summed
from brain.errors import PatternError, RejectedError


def total(span: Span, *, deep: bool = False) -> None:
    """Sum its usage. With `deep`, also that of entries which other threads have not yet closed."""
    for entry in span.entries if deep else ():
        if entry.state != DONE:
            total(entry, deep=True)
    span.usage = summed([span.own, *[entry.usage for entry in span.entries]])


def conclude(span: Span, result: PatternResult, run_id: str) -> None:
    """Fill in `result`, which nobody else may hold, and record it as the span's."""
    result.usage, result.trace, result.run_id = span.usage, span, run_id
    if span.entries or result.children or result.pending:
        result.children, result.pending = [c.value for c in span.patterns() if c.value], []
    if not result.ok and result.stop_reason in ("error", "done"):
        # A rejection is final also through a subclass that passes on only "it failed".
        rejected = span.state == DONE and (is_rejection(result.exception) or last_rejection(span))
        result.stop_reason = "rejected" if rejected else "error"
        if not rejected and isinstance(result.error, str):  # its author may have quoted an error
            result.error = masked(result.error)
    if span.details and span._withheld:
        result.children = []
    span.value = result
    span.answer, span.ok, span.error = result.answer, result.ok, result.error


def last_rejection(span: Span) -> Exception | None:
    """The rejection of its last child, tool call or set of parallel children, if there is one."""
    kinds = ("pattern", "tool", "around_tool") if span.kind == "choice" else ("pattern",)
    works = (e for e in reversed(span.entries) if e.kind in kinds or e.patterns())
    if (last := next(works, None)) is None:
        return None
    if isinstance(last.exception, RejectedError):
        return last.exception
    results = [each.value for each in ([last] if last.kind == "pattern" else last.patterns())]
    rejected = next((each for each in results if each and each.stop_reason == "rejected"), None)
    return rejected and PatternError(str(rejected), rejected)


def of_text(answer: str) -> PatternResult:
    """The result of a step that gave text, for `conclude` to fill in. The constructor is slower."""
    new = object.__new__(PatternResult)
    new.answer, new.steps, new.iterations = answer, [Step(0, "", None, None, None, answer)], 1
    new.ok, new.stop_reason, new.metadata, new.children, new.pending = True, "done", {}, [], []
    new.error = new.value = new.exception = new._record = None
    return new


def copy(result: PatternResult) -> PatternResult:
    """A result that its receiver may change without changing the record."""
    new = object.__new__(type(result))  # field by field, since every step of every run pays for it
    if type(result) is not PatternResult:
        new.__setstate__(getattr(result, "__dict__", {}) | attrs.asdict(result, recurse=False))
    new.answer, new.iterations, new.ok = result.answer, result.iterations, result.ok
    new.error, new.stop_reason, new.exception = result.error, result.stop_reason, result.exception
    new.usage, new.trace, new.run_id = result.usage, result.trace, result.run_id
    new.steps, new.children, new.pending = [*result.steps], [*result.children], [*result.pending]
    new.metadata, new._record = {**result.metadata}, None
    new.value = None if result.value is None else snapshot(result.value)
    return new


def open_questions(span: Span, decided: Container[str]) -> list[dict[str, Any]]:
    """The questions at or below `span` that still wait for a decision."""
    if span.state == DONE:
        return []
    if span.kind == "human":
        return [] if span.value is None or span.value["id"] in decided else [snapshot(span.value)]
    unfinished = [entry for entry in span.entries if entry.state != DONE]
    return [question for entry in unfinished for question in open_questions(entry, decided)]


def waiting_text(pending: list[dict[str, Any]]) -> str:
    more = f" (and {len(pending) - 1} more)" if len(pending) > 1 else ""
    return f"Waiting for a person{more}: {pending[0]['question']}" if pending else "Waiting."
