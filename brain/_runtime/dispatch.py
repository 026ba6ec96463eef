"""What happens around every call of a pattern's `run`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from brain._runtime import outcome
from brain._runtime.deliveries import hand_to, text_for
from brain._runtime.frame import Frame
from brain._runtime.result import PatternResult
from brain._runtime.scope import MAX_DEPTH, Scope
from brain._runtime.telling import announce
from brain._runtime.threads import in_thread
from brain._runtime.work import Work
from brain._values.checks import describe
from brain._values.plain import digest
from brain._values.prompt import Filled
from brain._values.span import DONE, Span
from brain._values.task import Task, read_task
from brain.errors import ConfigError, PatternError, RejectedError, WrongTypeError

_SHALLOW = 16


class Ended(PatternError):
    """Ends the `run` that it is raised in, which then gives `.result`."""


def pattern_name(pattern: object) -> str:
    name = getattr(pattern, "name", None)
    return name if name and isinstance(name, str) else type(pattern).__name__


def checked_task(name: str, given: object) -> str:
    if (task := read_task(given)) is None:
        fix = "Convert it to a str, or give an attrs, dataclass, msgspec or pydantic value."
        if isinstance(given, PatternResult):
            fix = "Pass its .answer."
        elif isinstance(given, os.PathLike | bytes | list | tuple):
            fix = 'For a file, write ["What is this?", Attachment(file)].'
        shown = type(given).__name__ if isinstance(given, bytes | list | tuple) else describe(given)
        raise WrongTypeError(f"The task for {name} must be text, got {shown}. {fix}")
    return task


def run_span(
    parent: Frame,
    pattern: object,
    name: str,
    body: Callable[[str], object],
    task: str,
    scope: Scope | None,
    handover: Any,
    in_place: bool = True,
    target: object = None,
) -> Span:
    """Run `body` as a child of `parent`, unless it is on record, and give its finished span.

    A failure of the body is left in the span. For a function step `pattern` is None, and `target`
    is the function. `scope` is what to put in force for it, beyond what already is.
    """
    basis = given = None
    as_handed = task
    if type(task) is not str:
        task = checked_task(name, task)
        given = task if isinstance(task, Task) else None
        basis = digest(task.fields) if isinstance(task, Filled) else None
        task = str.__str__(task)
    span = parent.next("pattern", name, task, basis)
    if span.state == DONE:
        return span
    frame = Work(parent, span)
    frame.pattern, frame.handover = pattern, handover
    if given is not None:
        frame.given = given
        if given.attachments:
            frame.run.has_attachments = True
            span._note("attachments", list(given.attachments))
    if scope is not None:
        _narrow(frame, scope)
    try:
        with frame:
            if pattern is not None and in_place:
                _descend(frame)
            frame.in_place = in_place
            if frame.scope.listeners:
                announce(frame)
            task = span.task
            if frame.run.has_history:
                task = hand_to(frame, target if pattern is None else pattern, as_handed)
            elif getattr(pattern, "_begins_chat", False):
                task = frame.handed = Task(task)
            try:
                if frame.depth > _SHALLOW and _stack_is_short():
                    result = in_thread(functools.partial(body, task))
                else:
                    result = body(task)
            except Ended as ended:
                result = ended.result
            except RejectedError as error:
                if pattern is not None:
                    raise
                result = PatternResult.from_error(error)  # a step's refused tool call is no bug
            # A function step makes its own result. A pattern's may be a child's, or shared.
            span.value = result if pattern is None else outcome.copy(checked_result(name, result))
            if frame.delivery is not None:
                span.value.answer = text_for(None, span.value.answer)
    except Exception as error:
        if span.exception is not error:
            raise
    return span


def _descend(frame: Frame) -> None:
    frame.depth += 1
    if frame.depth > (limit := frame.scope.max_depth or MAX_DEPTH):
        raise ConfigError(
            f"Patterns are nested more than {limit} deep, at {frame.span.name}. Look for a pattern "
            "that runs itself without end, or raise Runner(max_depth=)."
        )


def _stack_is_short() -> bool:
    """Deep nesting can reach Python's recursion limit before ours. A new thread has a new stack."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def result_of(span: Span) -> PatternResult:
    """What a direct call of `run` gives: the result, or the exception."""
    if span.exception is not None:
        raise span.exception
    return outcome.copy(span.value)


def _narrow(frame: Frame, scope: Scope) -> None:
    span = frame.span
    timed = any(meter.budget.seconds is not None for meter in scope.meters)
    waited = sum(map(_waited, span.entries)) if timed else 0.0
    for meter in scope.meters:
        meter.start(span.usage, frame.run.clock() - span.start - waited)
        if meter.budget.tool_errors is not None:
            meter.tool_errors = sum(each._is_tool_error for each in span._everything())
    frame.scope = frame.scope.narrowed(scope)
    if frame.parent.span.kind != "run":  # the outermost stop leaves the run open for a resume
        frame.meters = scope.meters
        for meter in scope.meters:
            meter.is_inner = True


def _waited(span: Span) -> float:
    own = span.details.get("waited", 0.0) if span.details else 0.0
    return own + sum(_waited(entry) for entry in span.entries)


def checked_result(name: str, result: object) -> PatternResult:
    if not isinstance(result, PatternResult):
        fix = "Return PatternResult(answer=...)."
        if hasattr(result, "__await__"):
            getattr(result, "close", lambda: None)()
            fix = "Write run() as a plain function; async callers use `await pattern.arun(...)`."
        raise WrongTypeError(
            f"{name}.run() must return a PatternResult, got {describe(result)}. {fix}"
        )
    if not isinstance(result.answer, str):
        raise WrongTypeError(
            f"The answer of {name} must be text, got {describe(result.answer)}. "
            "Give other data as PatternResult(value=...)."
        )
    return result
