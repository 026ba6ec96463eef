"""One attempt at a run: the outermost call, which turns a pause or a stop into a result."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from brain._runtime import outcome
from brain._runtime.frame import CURRENT, Frame, current_frame
from brain._runtime.halts import Halt
from brain._runtime.log import log_listeners
from brain._runtime.record import Record
from brain._runtime.result import PatternResult
from brain._values.span import DONE
from brain.errors import ConfigError, StoreError

_IN_PROGRESS: set[Frame] = set()


def any_in_progress() -> bool:
    """Whether this process is working on a run, in any thread."""
    return bool(_IN_PROGRESS)


def _after_fork() -> None:
    """A stored run has one writer, so a process that is forked inside it is outside it."""
    if (frame := current_frame()) is None:
        _IN_PROGRESS.clear()
    elif frame.run.record.store is not None:
        CURRENT.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def using_store() -> Iterator[None]:
    """A store's failure in here ends the run. As a child's failure it could repeat an effect."""
    try:
        yield
    except StoreError as error:
        if isinstance(error, ConfigError) or not (frame := current_frame()) or not frame.in_run:
            raise
        raise frame.run.meter.stop("error", str(error), error) from None


def attempt(record: Record, call: Callable[[Frame], PatternResult]) -> PatternResult:
    """Run the outermost pattern, by `call`, against what `record` has of it."""
    if record.final is not None:
        return record.final
    if record.root is not None and record.root.state == DONE and record.root.exception is None:
        record.end(record.root.value, None)  # its owner may have died just before saying so
        return _handed_out(outcome.copy(record.root.value), record)
    record.check_context()
    frame, outside = Frame.outermost(record, log_listeners()), CURRENT.get()
    try:
        try:
            _IN_PROGRESS.add(frame)
            record.begin(frame.run.meter)
            result = call(frame)
        except Halt as halt:
            if isinstance(halt.cause, StoreError):
                raise halt.cause from None
            result = _halted(frame, halt)
    except BaseException as error:
        if not isinstance(error, Exception):  # Ctrl-C may have come where no frame could see it
            frame.run.meter.stop("cancelled", "The run was interrupted.")
        record.end(None, error)
        if isinstance(error, KeyboardInterrupt):
            _tell_of(error, record)
        raise
    finally:
        CURRENT.set(outside)
        _IN_PROGRESS.discard(frame)
    record.end(result, None)
    return _handed_out(result, record)


def _tell_of(interrupt: KeyboardInterrupt, record: Record) -> None:
    """Name the run. A notebook shows that line in place of the traceback."""
    line = f"Run {record.id!r} was interrupted."
    if record.store is not None:
        line += f" Its finished steps are kept. Go on with runner.resume({record.id!r})."
        interrupt.add_note(line)
    vars(interrupt)["_render_traceback_"] = [line].copy


def _halted(frame: Frame, halt: Halt) -> PatternResult:
    root = frame.run.record.root
    if root is not None and root.value is not None and root.state != DONE:
        return outcome.copy(root.value)
    return PatternResult(  # stopped before the pattern began, or before its end was kept
        ok=False,
        error=str(halt),
        stop_reason=halt.reason,
        exception=halt.cause,
        usage=frame.run.meter.spent,
        run_id=frame.run.id,
    )


def _handed_out(result: PatternResult, record: Record) -> PatternResult:
    if record.store is None and (record.decisions or not result.ok):
        result._record = record
    return result
