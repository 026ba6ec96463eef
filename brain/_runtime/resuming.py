"""Going on with a run that was paused, stopped or has failed."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from brain._runtime import decisions
from brain._runtime.attempt import attempt
from brain._runtime.calls import Call, Runnable, method_of
from brain._runtime.halts import Stop
from brain._runtime.record import Record
from brain._runtime.result import PatternResult
from brain._runtime.retrying import reopen_failures
from brain._runtime.scope import Scope
from brain._values import checks
from brain.errors import ConfigError, WrongTypeError


def record_of(paused: object) -> Record:
    if not isinstance(paused, PatternResult):
        raise WrongTypeError(
            f"resume() takes the result that run() gave, got {checks.describe(paused)}. "
            "To resume by id, use a Runner."
        )
    if not isinstance(paused._record, Record):
        raise ConfigError(
            f"This result ({paused.stop_reason}) holds no run to go on with. Pass the unfinished "
            "result that the outermost run() gave, not a copy or a child's. A stored run is "
            "resumed by a Runner with that store=."
        )
    return paused._record


def go_on(
    pattern: Runnable,
    record: Record,
    decision: Any,
    answers: Mapping[str, Any] | None,
    by: str | None,
    retry_failed: bool,
    scope: Scope | None = None,
) -> PatternResult:
    """Take the decisions, then make another attempt at a run that the caller owns."""
    if record.final is not None:
        return record.final
    if retry_failed or not record.is_over:
        record.check_context()
    # If a store fails here, the attempt stops on that at once.
    with contextlib.suppress(Stop):
        decisions.apply(record, decision, answers, by)
        if retry_failed:
            record.rewrite(reopen_failures(record.tree))
    return attempt(record, Call(pattern, method_of(pattern), record.task, (), record.kwargs, scope))
