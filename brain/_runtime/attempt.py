"""One attempt at a run: the outermost call, which turns a pause or a stop into a result."""

from __future__ import annotations

from collections.abc import Callable

from brain._runtime import outcome
from brain._runtime.frame import Frame
from brain._runtime.halts import Halt
from brain._runtime.record import Record
from brain._values.result import PatternResult
from brain._values.span import DONE


def attempt(record: Record, call: Callable[[Frame], PatternResult]) -> PatternResult:
    """Run the outermost pattern, by `call`, against what `record` has of it."""
    if record.root is not None and record.root.state == DONE and record.root.exception is None:
        return _handed_out(outcome.copy(record.root.value), record)
    frame, result = Frame.outermost(record), None
    try:
        record.begin(frame.run.meter)
        result = call(frame)
    except Halt as halt:
        result = _halted(frame, halt)
    finally:
        if record.root is None and frame.past is not None:
            record.tree.entries = frame.past.unreached()
        record.end(result)
    return _handed_out(result, record)


def _halted(frame: Frame, halt: Halt) -> PatternResult:
    if (root := frame.run.record.root) is not None and root.value is not None:
        return outcome.copy(root.value)
    return PatternResult(  # it was stopped before the pattern was entered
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
