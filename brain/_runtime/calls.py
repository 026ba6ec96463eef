"""`pattern.run` as it is handed out, and one call of it."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol

from brain._runtime.attempt import attempt
from brain._runtime.dispatch import checked_task, pattern_name, result_of, run_span
from brain._runtime.frame import INHERIT, Frame, current_frame
from brain._runtime.halts import Stop
from brain._runtime.record import Record
from brain._runtime.result import PatternResult
from brain._runtime.scope import Scope
from brain._values.messages import Value
from brain._values.recipe import Remembered
from brain._values.span import Span
from brain.errors import ConfigError, WrongTypeError

NO_TASK: Any = object()


class Runnable(Remembered):
    """All that the runtime knows of a pattern."""

    _is_shared = True  # `detached` leaves it as it is

    if TYPE_CHECKING:

        def run(self, task: str, **kwargs: Any) -> PatternResult: ...
        def as_tool(self, name: str | None = None, description: str | None = None) -> Any: ...

    else:
        # To make the span inside the method would make a second one of `super().run()`.
        def __getattribute__(self, name):
            found = object.__getattribute__(self, name)
            return BoundRun(self, found) if name == "run" else found

    def _begin_run(self, call: Call) -> PatternResult:
        """Be the outermost pattern of a new run. Only a Runner does this differently."""
        if call.kwargs:
            self._check_keywords(call.kwargs)
        return attempt(Record(None, call.task, call.kwargs), call)

    def _own_scope(self, parent: Frame, kwargs: dict[str, Any]) -> Scope | None:
        """What this pattern puts in force for its subtree. Only a Runner has any."""
        return None

    def _check_keywords(self, kwargs: dict[str, Any], handed_on: bool = False) -> None:
        """Refuse keywords of `run` that would be ignored. `handed_on` if a pattern gave them."""


class Giving(Protocol[Value]):
    """For a type checker: a pattern, by the type of value that its `run` gives."""

    _is_shared: bool

    def run(self, *args: Any, **kwargs: Any) -> PatternResult[Value]: ...


class BoundRun:
    """`pattern.run`: the method, joined to the current run."""

    __slots__ = ("__wrapped__", "_origin", "_pattern")

    def __init__(self, pattern: Runnable, method: Callable[..., Any]) -> None:
        self._pattern = pattern
        self.__wrapped__ = method
        # So that `pool.submit(child.run, task)` stays in the run, though its thread has no context.
        self._origin = current_frame()

    def __call__(self, /, task: str = NO_TASK, *args: Any, **kwargs: Any) -> PatternResult:
        return self.call(self._find_task(kwargs) if task is NO_TASK else task, args, kwargs)

    def call(
        self, task: str, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope | None = None
    ) -> PatternResult:
        parent = current_frame() or self._handed_to_thread()
        call = Call(self._pattern, self.__wrapped__, task, args, kwargs, scope)
        if parent is not None:
            record = parent.run.record
            if (own := kwargs.keys() - record.kwargs.keys()) and not record.is_before_owners:
                given = {name: kwargs[name] for name in own}
                self._pattern._check_keywords(given, handed_on=parent.pattern is not None)
            try:
                return call(parent)
            except Stop as stop:
                if parent.helpers is None or parent.helpers.stopped is None:
                    raise
                return PatternResult(ok=False, error=str(stop), stop_reason=stop.reason)
        call.task = checked_task(pattern_name(self._pattern), task)
        try:
            return self._pattern._begin_run(call)
        except ConfigError as error:
            error.__traceback__ = _users_frames(error.__traceback__)
            raise

    def _handed_to_thread(self) -> Frame | None:
        """The frame that gave this method to another thread. If it has ended, the work stops."""
        origin = self._origin
        if origin is None or (origin.run.pid != os.getpid() and origin.run.record.store):
            return None
        return None if origin.closed and origin.thread == threading.get_ident() else origin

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
        pattern: Runnable,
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
            scope,
            handover,
            # The outermost Runner is how a run was started, not a part of what it does.
            in_place=own is None or parent.span.kind != "run",
        )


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


def method_of(pattern: Runnable) -> Callable[..., Any]:
    """The pattern's `run` as its author wrote it."""
    return object.__getattribute__(pattern, "run")  # type: ignore[no-any-return]
