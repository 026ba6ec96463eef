"""One task of a batch, as an ordinary run of a Runner, on whichever worker gets it."""

from __future__ import annotations

import contextlib
import copy
import os
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from brain._runtime.budget import LIMITS, Budget, Meter, Stop
from brain._runtime.dispatch import pattern_name
from brain._runtime.frame import Scope, current_frame
from brain._runtime.past import reopen_failures
from brain._runtime.record import BatchRow
from brain._values.span import Span
from brain.errors import ConfigError, RunBusyError, WrongTypeError
from brain.evals._batch.fingerprint import fingerprint
from brain.evals._batch.total import GrantMeter
from brain.models._choice import default_name, enclosing_model
from brain.patterns import PatternResult, Runner

if TYPE_CHECKING:
    from brain._values.messages import ModelLike
    from brain.authoring import ChildLike
    from brain.stores import Store

_BUSY_WAIT = 0.1


class Task(NamedTuple):
    number: int
    job: int
    text: str  # with any value and attachments on it
    run_id: str | None
    repeat: int  # how many of this job's tasks have been equal to it before
    row: BatchRow = BatchRow("")


class Job:
    """A pattern, set up to run many tasks.

    Attributes:
        prefix: How the ids of its stored runs begin. It holds the pattern's fingerprint.
    """

    def __init__(
        self,
        pattern: ChildLike,
        *,
        model: ModelLike | None,
        budget: Budget | None,
        store: str | os.PathLike[str] | Store | None,
        batch_id: str | None,
        retry_failed: bool,
    ) -> None:
        given = Runner(pattern, model=model, budget=budget, store=store)
        # A Runner is not wrapped in another, so that it can resume the batch's runs itself.
        runner: Any = copy.copy(pattern) if isinstance(pattern, Runner) else Runner(pattern)
        if runner.store and given.store and runner.store._location != given.store._location:
            raise ConfigError(
                f"The pattern is a Runner with the store {runner.store!r}, but store= names "
                f"{given.store!r}. Give only one of them."
            )
        runner.store = given.store or runner.store
        if runner.model is None and getattr(runner.pattern, "model", None) is None:
            # The default is settled here, since it is part of the fingerprint.
            runner.model = model or _default_model()
        self.prefix = f"{batch_id or 'batch'}-{fingerprint(runner)}-" if runner.store else ""
        runner.budget = _strictest(runner.budget, budget)
        self.runner: Runner = runner
        self._retry_failed = retry_failed

    def run(self, task: Task, meter: GrantMeter) -> PatternResult:
        """Run a task, go on with it, or give its stored result."""
        run: Any = self.runner.run
        run_id, own = task.run_id, Meter()
        variant = f"{task.job}.{task.repeat} " if task.job or task.repeat else ""
        scope = Scope(
            (meter, own, meter.receipt),
            variant=variant,
            batch_row=attrs.evolve(task.row, drafts={}),
        )
        while True:
            try:
                if self._retry_failed and run_id is not None:
                    self._reopen(run_id)
                return run.call(task.text, (), {"run_id": run_id}, scope)  # type: ignore[no-any-return]
            except WrongTypeError as error:  # such as a step that gave None for this one task
                trace = Span("pattern", pattern_name(self.runner), str(task.text), error=str(error))
                about: Any = {"usage": own.spent, "trace": trace, "run_id": run_id or ""}
                return PatternResult(ok=False, error=str(error), exception=error, **about)
            except RunBusyError:
                # Another process has the run. It will finish it, or die and lose its claim.
                if (stop := scope.stopped(in_flight=True)) is not None:
                    why: Any = {"error": str(stop), "stop_reason": stop.reason, "run_id": run_id}
                    return PatternResult(ok=False, **why)
                time.sleep(_BUSY_WAIT)

    def _reopen(self, run_id: str) -> None:
        store = self.runner.store
        if store and (row := store._tables.find(run_id)) and row.status == "failed":
            with contextlib.suppress(Stop):  # it was cancelled meanwhile
                store._journal(run_id).opened(
                    lambda record: record.rewrite(reopen_failures(record.tree)), reopen=True
                )


def _default_model() -> ModelLike | None:
    frame = current_frame()
    enclosing = None if frame is None else enclosing_model(frame)
    return enclosing or default_name()


def _strictest(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return first or second
    if any(callable(each) or each.key for each in (first, second)):
        raise ConfigError(
            "A shared budget cannot be joined with another. Give one of them to an inner Runner."
        )
    pairs = {n: (getattr(first, n), getattr(second, n)) for n in (*LIMITS, "tool_errors")}
    least = {n: min((x for x in pair if x is not None), default=None) for n, pair in pairs.items()}
    return Budget(**least)
