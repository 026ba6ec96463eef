"""One attempt at a run: the outermost call, which turns a pause or a stop into a result."""

from __future__ import annotations

from collections.abc import Callable

from brain._runtime import outcome
from brain._runtime.frame import Frame
from brain._runtime.halts import Halt
from brain._runtime.record import Record
from brain._values.result import PatternResult
from brain._values.span import DONE

_IN_PROGRESS: set[Frame] = set()


def any_in_progress() -> bool:
    """Whether this process is working on a run, in any thread."""
    return bool(_IN_PROGRESS)


def attempt(record: Record, call: Callable[[Frame], PatternResult]) -> PatternResult:
    """Run the outermost pattern, by `call`, against what `record` has of it."""
    if record.final is not None:
        return record.final
    if record.root is not None and record.root.state == DONE and record.root.exception is None:
        record.end(record.root.value, None)  # its owner may have died just before saying so
        return _handed_out(outcome.copy(record.root.value), record)
    frame = Frame.outermost(record)
    try:
        try:
            _IN_PROGRESS.add(frame)
            record.begin(frame.run.meter)
            result = call(frame)
        except Halt as halt:
            result = _halted(frame, halt)
        finally:
            _IN_PROGRESS.discard(frame)
            if record.root is None and frame.past is not None:
                record.tree.entries = frame.past.unreached()
    except BaseException as error:
        record.end(None, error)
        raise
    record.end(result, None)
    return _handed_out(result, record)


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
