"""The base class of all patterns."""

from __future__ import annotations

import abc
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from brain._runtime import decisions, streams
from brain._runtime.attempt import attempt
from brain._runtime.budget import Budget
from brain._runtime.dispatch import check_task, pattern_name, result_of, run_span
from brain._runtime.events import Event
from brain._runtime.frame import CURRENT, INHERIT, Frame, current_frame
from brain._runtime.halts import Stop
from brain._runtime.log import logger
from brain._runtime.past import reopen_failures
from brain._runtime.record import Record
from brain._runtime.scope import Scope
from brain._values import checks
from brain._values.messages import ModelLike
from brain._values.result import PatternResult
from brain._values.span import Span
from brain.errors import ConfigError, WrongTypeError

if TYPE_CHECKING:
    from brain.tools import Tool

_NO_TASK: Any = object()


class BasePattern(abc.ABC):
    """Subclass it and write `run`. Each call is then traced, budgeted, streamed and resumable.

    A subclass need not call `super().__init__()`. If it has a `name`, that names it in traces; if
    it has a `model`, that serves every model call below it that names none.

    >>> class Shout(BasePattern):
    ...     def run(self, task, **kwargs):
    ...         return PatternResult(answer=task.upper())
    >>> Shout().run("hello").trace.name
    'Shout'
    """

    def __init__(self, *, name: str | None = None, model: ModelLike | None = None) -> None:
        super().__init__()
        if name is not None or not hasattr(self, "name"):
            object.__setattr__(self, "name", name if name is None else checks.text("name", name))
        if model is not None or not hasattr(self, "model"):
            object.__setattr__(self, "model", check_model(model))

    @abc.abstractmethod
    def run(self, task: str, **kwargs: Any) -> PatternResult:
        """Do the task. Keep nothing of it on `self`: one object serves many threads."""

    if not TYPE_CHECKING:
        # Wrapping `run` in `__init_subclass__` would break attrs classes, which are built twice,
        # and would make a second span of `super().run()`.
        def __getattribute__(self, name):
            found = object.__getattribute__(self, name)
            return BoundRun(self, found) if name == "run" else found

    async def arun(self, /, task: str = _NO_TASK, **kwargs: Any) -> PatternResult:
        """`run` in a thread, for async callers. Cancelling it cancels the run."""
        return await streams.run_async(self._watched(task, kwargs))

    def stream(self, /, task: str = _NO_TASK, **kwargs: Any) -> Generator[Event, None, None]:
        """Run, and yield the events from every depth. The last one has `.result`.

        New work waits until the events before it were taken. Closing the stream cancels the run.
        """
        return streams.stream(self._watched(task, kwargs))

    def astream(self, /, task: str = _NO_TASK, **kwargs: Any) -> AsyncIterator[Event]:
        """`stream`, for `async for`."""
        return streams.stream_async(self._watched(task, kwargs))

    def resume(
        self,
        paused: PatternResult,
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        retry_failed: bool = False,
    ) -> PatternResult:
        """Go on with a run that this process paused. `Runner.resume` describes the arguments."""
        record = record_of(paused)
        if record.under_runner:
            raise ConfigError(
                "This run was started by a Runner, whose budget and permissions still apply. "
                "Resume it with that Runner: runner.resume(paused, decision)."
            )
        with record.owned():
            return go_on(self, record, decision, answers, by, retry_failed)

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., str]:
        """This pattern as a tool for an agent. Its one argument is `task`."""
        from brain.tools._pattern import pattern_tool

        return pattern_tool(self, name, description)

    def to_mermaid(self) -> str:
        """What this pattern is made of, as a Mermaid flowchart. Nothing is run."""
        from brain.display._mermaid import to_mermaid
        from brain.display._structure import structure

        return to_mermaid(structure(self))

    def _repr_html_(self) -> str:
        from brain.display._svg import to_html

        return to_html(self)

    def _watched(self, task: str, kwargs: dict[str, Any]) -> Callable[[Scope], PatternResult]:
        run: Any = self.run
        task = run._find_task(kwargs) if task is _NO_TASK else task
        check_task(pattern_name(self), task)
        return lambda scope: run.call(task, (), kwargs, scope)

    def _begin_run(self, call: Call) -> PatternResult:
        """Be the outermost pattern of a new run. Only a Runner does this differently."""
        return attempt(Record(None, call.task, call.kwargs), call)

    def _own_scope(self, parent: Frame, kwargs: dict[str, Any]) -> Scope | None:
        """What this pattern puts in force for its subtree. Only a Runner has any."""
        return None

    def __repr__(self) -> str:
        name, cls = pattern_name(self), type(self).__name__
        return f"<{cls}>" if name == cls else f"<{cls} {name!r}>"


class BoundRun:
    """`pattern.run`: the method, joined to the current run."""

    __slots__ = ("__wrapped__", "_origin", "_pattern")

    def __init__(self, pattern: BasePattern, method: Callable[..., Any]) -> None:
        self._pattern = pattern
        self.__wrapped__ = method
        # So that `pool.submit(child.run, task)` stays in the run, though its thread has no context.
        self._origin = CURRENT.get()

    def __call__(self, /, task: str = _NO_TASK, *args: Any, **kwargs: Any) -> PatternResult:
        return self.call(self._find_task(kwargs) if task is _NO_TASK else task, args, kwargs)

    def call(
        self, task: str, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope | None = None
    ) -> PatternResult:
        parent = current_frame()
        if parent is None and self._origin is not None and not self._origin.closed:
            parent = self._origin
        call = Call(self._pattern, self.__wrapped__, task, args, kwargs, scope)
        if parent is not None:
            return call(parent)
        check_task(pattern_name(self._pattern), task)
        if kwargs:
            _notice_misplaced(self.__wrapped__, kwargs)
        try:
            return self._pattern._begin_run(call)
        except ConfigError as error:
            error.__traceback__ = _users_frames(error.__traceback__)
            raise

    def _find_task(self, kwargs: dict[str, Any]) -> Any:
        """The first parameter may have a default, or another name than `task`."""
        first = next(iter(inspect.signature(self.__wrapped__).parameters.values()), None)
        if first is not None and (first.name in kwargs or first.default is not first.empty):
            return kwargs.pop(first.name, first.default)
        raise WrongTypeError(f'{pattern_name(self._pattern)}.run() needs a task: run("...").')

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__wrapped__.__doc__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundRun) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._pattern, "run")

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class Call:
    """One call of a pattern's `run`, ready to be made below any frame."""

    def __init__(
        self,
        pattern: BasePattern,
        method: Callable[..., Any],
        task: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scope: Scope | None = None,
    ) -> None:
        self.pattern, self.method, self.task = pattern, method, task
        self.args, self.kwargs, self.scope = args, kwargs, scope

    def __call__(self, parent: Frame) -> PatternResult:
        return result_of(self.span(parent, pattern_name(self.pattern)))

    def span(self, parent: Frame, name: str, handover: Any = INHERIT) -> Span:
        scope = own = self.pattern._own_scope(parent, self.kwargs)
        if self.scope is not None:
            scope = self.scope if own is None else self.scope.narrowed(own)
        return run_span(
            parent,
            self.pattern,
            name,
            lambda task: self.method(task, *self.args, **self.kwargs),
            self.task,
            scope=scope,
            handover=handover,
            # The outermost Runner is how a run was started, not a part of what it does.
            in_place=own is None or parent.span.kind != "run",
        )


def _notice_misplaced(method: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """A Runner's settings, given to `run`, would be passed on like any keyword and never used."""
    model, store = kwargs.get("model"), kwargs.get("store")
    misplaced = {
        "budget": isinstance(kwargs.get("budget"), Budget),
        "model": is_model(model)
        and (not isinstance(model, str) or ":" in model or model == "local"),
        "store": store is not None and (str(store).endswith(".db") or "://" in str(store)),
    }
    for name in (name for name, wrong in misplaced.items() if wrong):
        if name not in inspect.signature(method).parameters:
            message = f"run({name}=...) sets nothing. Write Runner(pattern, {name}=...).run(task)."
            if name == "budget":  # to go on would spend what the caller meant to cap
                raise ConfigError(message)
            logger().warning(message)


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A wrong set-up is explained by its message. The frames of the library would only bury it."""
    entries = []
    while traceback is not None:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("brain."):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def method_of(pattern: BasePattern) -> Callable[..., Any]:
    """The pattern's `run` as its author wrote it."""
    return object.__getattribute__(pattern, "run")  # type: ignore[no-any-return]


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
    pattern: BasePattern,
    record: Record,
    decision: Any,
    answers: Mapping[str, Any] | None,
    by: str | None,
    retry_failed: bool,
) -> PatternResult:
    """Take the decisions, then make another attempt at a run that the caller owns."""
    # If a store fails here, the attempt stops on that at once.
    with contextlib.suppress(Stop):
        if record.final is None:
            decisions.apply(record, decision, answers, by)
        if record.final is None and retry_failed:
            record.rewrite(reopen_failures(record.tree))
    return attempt(record, Call(pattern, method_of(pattern), record.task, (), record.kwargs))


def is_model(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(is_model(item) for item in value)
    has_method = callable(getattr(value, "complete", None)) and not isinstance(value, type)
    return isinstance(value, str) or has_method


def check_model(model: ModelLike | None) -> ModelLike | None:
    if model is not None and not is_model(model):
        raise WrongTypeError(
            f'model= takes a name such as "local" or "openai:gpt-5-mini", or an object with '
            f"complete(request), got {checks.describe(model)}."
        )
    return model
