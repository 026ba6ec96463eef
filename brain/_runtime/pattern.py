"""The base class of all patterns."""

from __future__ import annotations

import abc
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any

from brain._runtime import streams
from brain._runtime.attempt import attempt
from brain._runtime.calls import NO_TASK, BoundRun, Call
from brain._runtime.dispatch import check_task, pattern_name
from brain._runtime.events import Event
from brain._runtime.frame import Frame
from brain._runtime.record import Record
from brain._runtime.resuming import go_on, record_of
from brain._runtime.scope import Scope
from brain._values import checks
from brain._values.messages import ModelLike
from brain._values.result import PatternResult
from brain.errors import ConfigError

if TYPE_CHECKING:
    from brain.tools import Tool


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
            object.__setattr__(self, "model", _checked_model(model))

    @abc.abstractmethod
    def run(self, task: str, **kwargs: Any) -> PatternResult:
        """Do the task. Keep nothing of it on `self`: one object serves many threads."""

    if not TYPE_CHECKING:
        # Wrapping `run` in `__init_subclass__` would break attrs classes, which are built twice,
        # and would make a second span of `super().run()`.
        def __getattribute__(self, name):
            found = object.__getattribute__(self, name)
            return BoundRun(self, found) if name == "run" else found

    async def arun(self, /, task: str = NO_TASK, **kwargs: Any) -> PatternResult:
        """`run` in a thread, for async callers. Cancelling it cancels the run."""
        return await streams.run_async(self._watched(task, kwargs))

    def stream(self, /, task: str = NO_TASK, **kwargs: Any) -> Generator[Event, None, None]:
        """Run, and yield the events from every depth. The last one has `.result`.

        New work waits until the events before it were taken. Closing the stream cancels the run.
        """
        return streams.stream(self._watched(task, kwargs))

    def astream(self, /, task: str = NO_TASK, **kwargs: Any) -> AsyncIterator[Event]:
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
        return record.owned(lambda: go_on(self, record, decision, answers, by, retry_failed))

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
        task = run._find_task(kwargs) if task is NO_TASK else task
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


def _checked_model(model: ModelLike | None) -> ModelLike | None:
    """A misspelt provider is refused now. Its key is not looked for until it is called."""
    for each in model if isinstance(model, list | tuple) else [model]:
        if isinstance(each, str) and each.strip().partition(":")[0] != "local":
            from brain.models._names import split_name

            split_name(each)
    return checks.check_model(model)
