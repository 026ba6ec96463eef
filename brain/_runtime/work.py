"""Doing a span's work: `with Work(parent, span):` runs it, and fills the span in however it ends.

The rule: when the block is left, the span says truly how the work ended, and a store has it before
any listener hears of it. A body cannot hide a pause or a stop by catching it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Self

import attrs

from brain._runtime import events
from brain._runtime import result as outcome
from brain._runtime.budget import Halt, Pause, Stop
from brain._runtime.events import emit, log_listeners
from brain._runtime.frame import CURRENT, Frame, current_frame
from brain._runtime.record import Record
from brain._runtime.result import PatternResult, is_rejection
from brain._runtime.threads import resolved
from brain._values.checks import instance
from brain._values.plain import error_text
from brain._values.secrets import mask_arguments
from brain._values.span import ASIDES, DONE, HALTED, HOOKED, RUNNING, Span
from brain._values.usage import NOTHING
from brain.errors import ConfigError

_NO_COMMIT = ("fork", "branch", "choice", *ASIDES)  # a crash loses nothing with these kinds


def any_frame() -> Frame:
    """The frame in progress, or a run of its own for a call made outside any."""
    return current_frame() or Frame.outermost(Record(None, "", {}), log_listeners())


class Work(Frame):
    """A frame as a `with` block. It is current inside, and its span is filled in on leaving."""

    def __enter__(self) -> Self:
        self._token = CURRENT.set(self)
        return self

    def __exit__(self, _type: object, raised: BaseException | None, _traceback: object) -> bool:
        error, self.ending = raised, True
        try:
            if self.helpers is not None:
                self.stop_helpers()
            for settle in self.to_settle:
                settle()
            if raised is not None or self.halt is not None or self.span._is_resumed:
                error = _real_outcome(self, raised)
            if self.at_end:
                error = _tell_of_end(self, error)
            error = _close(self, error)
        except Stop as stop:  # the store has failed
            error = stop
        finally:
            CURRENT.reset(self._token)
            self.closed = True
        if error is None:
            return True
        if isinstance(error, Halt):
            self.halt = error
            if not (isinstance(error, Stop) and error.meter in (*self.meters, self.parent.helpers)):
                self.parent.halt = error
        if error is not raised:
            raise error
        return False


def _real_outcome(frame: Frame, error: BaseException | None) -> BaseException | None:
    """How the body ended, whatever it caught or raised on the way."""
    if error is not None and not isinstance(error, Exception | Halt | BaseExceptionGroup):
        frame.run.meter.stop("cancelled", "The run was interrupted.")  # Ctrl-C, or an exit
    elif frame.halt is not None and not isinstance(error, Stop):
        error = frame.halt
    elif not isinstance(error, Halt | ConfigError):
        # A body that raises before reaching its recorded steps has changed, and has not failed.
        error = frame.error_if_steps_skipped(error) or error
    return error


def _tell_of_end(frame: Frame, error: BaseException | None) -> BaseException | None:
    """Call the frame's `at_end` functions. If a store fails in one, the span is still closed."""
    try:
        for hear in frame.at_end:
            hear(error)
    except Stop as stop:
        return stop
    return error


def _close(frame: Frame, error: BaseException | None) -> BaseException | None:
    """Fill the span in and store it. Gives the exception that is to go on unwinding, if any."""
    span, run, state = frame.span, frame.run, frame.span._state
    try:
        live = None  # the run's state, unless Ctrl-C may have come half way through a change to it
        if (run.state or span._changes) and isinstance(error, Exception | Halt | None):
            live = frame.state()
            if span._changes:  # the state decides which of an earlier attempt's are kept
                live.now(frame)
            live.check(frame)
        span.seconds = time.perf_counter() - run.epoch - span.start
        if span._entries:
            outcome.total(span, deep=frame.helpers is not None)
        else:
            span.usage = span._own_usage
        if error is None:
            span._state = DONE
        else:
            error = _close_with_error(frame, error)
        if span._is_resumed and span._state == DONE:
            _restore_left_out(frame)
        if live is not None:
            live.end(frame)
        if span.kind == "pattern":
            outcome.conclude(span, span._result, run.id)
            if span._state != DONE:
                _show_questions(frame, span._result)
    except BaseException:  # Ctrl-C must not leave a span that is finished and half filled in
        span._state, span.exception = state, None
        raise
    try:
        if span._state != DONE and _never_began(span):
            frame.parent.span._entries.remove(span)
        elif span._changes and span._state == DONE:
            frame.state().store(frame, commit=span.kind not in _NO_COMMIT)
        elif run.record.store is not None and (span._entries or span.kind != "branch"):
            frame.write(commit=span._state == DONE and span.kind not in _NO_COMMIT)
    except BaseException as unkept:
        if run.record.store is not None:  # a resume may do it again, so nobody hears of a success
            span.ok, span.answer, span.error = False, "", error_text(unkept)
            if not isinstance(unkept, Exception | Halt):  # Ctrl-C must not be stored as its failure
                span._state, span.exception = state, None
            if span.kind == "pattern":
                outcome.conclude(span, PatternResult(ok=False, error=span.error), run.id)
        raise
    finally:
        if frame.announced:
            emit(frame, *events.closing(span, isinstance(error, Pause)), span._result)
    return error


def _restore_left_out(frame: Frame) -> None:
    """Count the state's changes in recorded steps that were not reached, as a later resume will."""
    if frame.helpers is not None or (frame.past and frame.past.count_unreached()):
        frame.restore(frame.span._entries)


def _close_with_error(frame: Frame, error: BaseException) -> BaseException | None:
    span = frame.span
    if isinstance(error, Exception) and not is_rejection(error):  # a person's reason stays exact
        mask_arguments(error)
    span.ok, span.error = False, error_text(error)
    if isinstance(error, Exception) and not isinstance(error, ConfigError):
        span._state, span.exception = DONE, error
    elif span._state == RUNNING and isinstance(error, frame.safe_halts):
        span._state = HALTED
    if span.kind != "pattern":
        return error
    if not isinstance(error, Halt):
        span._result = PatternResult(ok=False, error=span.error, exception=error)
        return error
    span._result = _unfinished_result(frame, error)
    # If it was cancelled only because its parent is unwinding, as by asyncio.gather, it can go on.
    unwinding = error.reason == "cancelled" and frame.parent.halt is not None
    own = frame.meters + frame.parent.stops_children
    if isinstance(error, Stop) and error.meter in own and not unwinding:
        span._state, frame.halt = DONE, None
        return None
    return error


def _unfinished_result(frame: Frame, halt: Halt) -> PatternResult:
    """The result of a paused or stopped pattern: its progress, or that of its only child."""
    work = PatternResult() if frame.progress is None else frame.progress()
    children = [] if frame.span._notes.withheld else frame.span.patterns()
    if len(children) == 1 and children[0]._state != DONE and (inner := children[0]._result):
        work.steps, work.iterations = inner.steps, inner.iterations
        work.metadata = {**inner.metadata, **work.metadata}
    return PatternResult(
        "",
        work.steps,
        work.iterations,
        False,
        str(halt),
        work.metadata,
        stop_reason=halt.reason,
        exception=halt.cause,
    )


def _show_questions(frame: Frame, result: PatternResult) -> None:
    result.pending = outcome.open_questions(frame.span, frame.run.record.decisions)
    if result.stop_reason == Pause.reason:
        waits = outcome.open_waits(frame.span)
        frame.span.error = result.error = outcome.waiting_text(result.pending, waits)


def _never_began(span: Span) -> bool:
    """A call that a budget refused. It has no place in the trace."""
    is_call = HOOKED.get(span.kind, span.kind) in ("model", "tool")
    is_new = span.number is None and not span._is_resumed and not span._notes.wait
    return is_call and is_new and span._own_usage == NOTHING and not span._entries


def through_hooks(
    frame: Frame, name: str, given: Any, make: Callable[[Any], Any], gives: type
) -> Any:
    """Hand `given` to each hook in turn, the outermost first, and to `make` after the last."""
    scope = frame.scope
    hooks = getattr(scope, name)

    def proceed(place: int, passed: Any) -> Any:
        instance(f"In {name}, proceed() takes a {type(given).__name__}", passed, type(given))
        before = frame.scope
        try:
            if place == len(hooks):
                frame.scope = scope
                return make(passed)
            # A call that the hook makes by itself must not come back to it.
            frame.scope = attrs.evolve(scope, **{name: hooks[:place] + hooks[place + 1 :]})
            result = resolved(hooks[place](passed, lambda onward: proceed(place + 1, onward)))
        finally:
            frame.scope = before
        return instance(f"{name} must return a {gives.__name__}, as proceed() does", result, gives)

    return proceed(0, given)
