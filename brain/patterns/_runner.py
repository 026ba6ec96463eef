"""The Runner: what a run may use, and where it is kept."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic

from brain._runtime.attempt import attempt
from brain._runtime.budget import Budget, Meter
from brain._runtime.calls import Call
from brain._runtime.dispatch import pattern_name
from brain._runtime.events import Listener
from brain._runtime.frame import Frame
from brain._runtime.record import Record, exclusively
from brain._runtime.resuming import go_on, record_of
from brain._runtime.scope import Permit, Scope
from brain._values.span import Span
from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    StepLog,
    Value,
    checks,
)
from brain.errors import ConfigError, UnknownRunError, WrongTypeError

if TYPE_CHECKING:
    from brain.stores import Store


class Runner(BasePattern, Generic[Value]):
    """Run a pattern with a model, a budget, listeners and permissions for all below it.

    A Runner is a pattern, so it nests. An inner one narrows the budget or changes the model for
    its subtree; when its budget runs out, that is an ordinary failed result.

    Args:
        pattern: What to run.
        model: The model for every call below that names none.
        budget: The most that may be spent, over all threads and resumes.
        store: Where the run is kept, so that any process can go on with it: a path,
            `sqlite:///path`, `postgresql://...` or what `open_store` gives.
        on_event: A function of an `Event`, or a list of them. It is called from any thread.
        permit: `f(tool_name, arguments)` gives `"allow"`, `"deny"` or `"ask"` for each tool call.
            If it raises, the call is denied. Of nested ones, the strictest wins.
        max_concurrency: The most model calls in flight at once, in each run.
        max_depth: How deep patterns may nest. By default 64.
        max_threads: The most threads for branches, in each run; more wait their turn. By default
            1,024.

    >>> from brain.patterns import Agent, Budget, Loop
    >>> from brain.testing import ScriptedModel
    >>> model = ScriptedModel(["a", "b", "c"])
    >>> runner = Runner(Loop(Agent()), model=model, budget=Budget(model_calls=2))
    >>> result = runner.run("Go")
    >>> result.stop_reason, result.usage.model_calls
    ('budget', 2)
    """

    def __init__(
        self,
        pattern: ChildLike[Value],
        *,
        model: ModelLike | None = None,
        budget: Budget | None = None,
        store: str | os.PathLike[str] | Store | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
        permit: Permit | None = None,
        max_concurrency: int | None = None,
        max_depth: int | None = None,
        max_threads: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        [self.pattern] = Child.listed([pattern])
        if budget is not None and not isinstance(budget, Budget):
            raise WrongTypeError(f"budget must be a Budget(...), got {checks.describe(budget)}.")
        self.budget = budget
        self.store = None if store is None else _as_store(store)
        many = isinstance(on_event, Iterable) and not callable(on_event)
        listeners: Any = on_event if many else [on_event]
        self.on_event = [_checked_listener(f) for f in listeners if f is not None]
        self.permit = checks.function("permit", permit, "tool_name", "arguments")
        self.max_concurrency = checks.optional_cap("max_concurrency", max_concurrency)
        self.max_depth = checks.optional_cap("max_depth", max_depth)
        self.max_threads = checks.optional_cap("max_threads", max_threads)
        self._unfinished = _Unfinished()

    def run(
        self, /, task: str | Any, *, run_id: str | None = None, context: Any = None, **kwargs: Any
    ) -> PatternResult[Value]:
        """Run the pattern.

        Args:
            task: What to do.
            run_id: A name for the run. By default a random one. If the store has this run already,
                it goes on, or gives its result; with another task, that is an error.
            context: Any object, for `current_run().context`. No store or model ever sees it.
            **kwargs: These go on to the pattern.
        """
        steps = StepLog(None, **kwargs)
        return steps.pass_on(steps.run(self.pattern, task))

    def resume(
        self,
        run_id_or_paused: str | PatternResult,
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        context: Any = None,
        retry_failed: bool = False,
    ) -> PatternResult[Value]:
        """Go on with a run that was paused or stopped. Finished work is not done again.

        Args:
            run_id_or_paused: The run's id, or its last result.
            decision: The answer to its one open question.
            answers: `{question_id: decision}`, for some or all of the open questions.
            by: Who decided.
            context: As for `run`. This process remembers it, and another must be given it again.
            retry_failed: Also try again the failures that the run ended on.

        Raises:
            ValueError: A decision is not valid. Nothing was changed, and the run still waits.
            RunBusyError: Someone else is working on this run.
        """
        given = run_id_or_paused

        def work(record: Record) -> PatternResult:
            self._adopt(record, context)
            return go_on(self, record, decision, answers, by, retry_failed)

        if self.store is not None:
            return self.store._journal(_stored_id(given)).opened(work, reopen=retry_failed)
        record = self._unfinished.find(given) if isinstance(given, str) else record_of(given)
        return self._unfinished.work_on(record, work)

    def draw_flow(self, pen: Pen) -> Part:
        return pen.child(self.pattern)

    def _begin_run(self, call: Call) -> PatternResult:
        run_id = call.kwargs.pop("run_id", None)
        if run_id is not None and not checks.text("run_id", run_id):
            raise ConfigError("run_id is empty. Give a name, or leave it out for a random one.")
        context = call.kwargs.pop("context", None)

        def work(record: Record) -> PatternResult:
            record.check_task(call.task)
            self._adopt(record, context)
            if record.store is not None:
                call.kwargs = record.kwargs = record.kwargs | call.kwargs
            return attempt(record, call)

        new = Record(run_id, call.task, call.kwargs)
        new.use_context(context)
        if self.store is not None:
            return self.store._journal(new.id).opened(work, start=new)
        return self._unfinished.work_on(new, work)

    def _adopt(self, record: Record, context: Any) -> None:
        """Make this Runner the outermost pattern of a run, whatever started it."""
        if record.root is not None and not record.under_runner:
            inner = record.root
            outer = Span("pattern", "", inner.task, seconds=inner.seconds, usage=inner.usage)
            outer.entries, record.tree.entries = [inner], [outer]
        if record.root is not None:
            record.root.name = pattern_name(self)
        record.under_runner = True
        record.use_context(context)

    def _own_scope(self, parent: Frame, kwargs: dict[str, Any]) -> Scope:
        if self.store is not None and self.store._location != parent.run.record.store:
            raise ConfigError(
                f"A run is kept in one store, but an inner Runner names another: {self.store!r}. "
                "Give store= to the outermost Runner alone."
            )
        return Scope(
            (Meter(self.budget),) if self.budget else (),
            tuple(self.on_event),
            (self.permit,) if self.permit else (),
            (threading.Semaphore(self.max_concurrency),) if self.max_concurrency else (),
            kwargs.get("context"),
            self.max_depth,
            threading.Semaphore(self.max_threads) if self.max_threads else None,
        )


def _checked_listener(listener: Listener) -> Listener:
    if isinstance(listener, type):
        name = listener.__name__
        raise WrongTypeError(f"on_event got the class {name}. Pass an object: {name}().")
    return checks.function("on_event", listener, "event")


def _as_store(given: str | os.PathLike[str] | Store) -> Store:
    from brain.stores import Store

    return given if isinstance(given, Store) else Store(given)


def _stored_id(given: str | PatternResult) -> str:
    return checks.text("run_id", given.run_id if isinstance(given, PatternResult) else given)


class _Unfinished:
    """Finds runs by id where there is no store.

    A run that the caller named is held while it waits for a person. Any other lives only as long
    as its result does, so that a Runner in a server does not fill up.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
        self._waiting: dict[str, Record] = {}
        self._owners: dict[str, object] = {}

    def work_on(self, given: Record, work: Callable[[Record], PatternResult]) -> PatternResult:
        """A new record gives way to a waiting one with its id."""

        def noted() -> PatternResult:
            record = self._waiting.get(given.id, given) if given.root is None else given
            self._known[record.id] = record
            result = record.owned(lambda: work(record))
            if result.pending and record.named:
                self._waiting[record.id] = record
            else:
                self._waiting.pop(record.id, None)
            if result._record is None:
                del self._known[record.id]
            return result

        return exclusively(self._owners, given.id, noted)

    def find(self, run_id: str) -> Record:
        if (record := self._known.get(run_id)) is None:
            raise UnknownRunError(
                f"This Runner has no unfinished run {run_id!r}. Pass the paused result, or keep "
                "runs with Runner(store=...)."
            )
        return record

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unfinished, ()
