"""The base class of all patterns."""

from __future__ import annotations

import abc
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, cast

from brain._runtime import streams
from brain._runtime.dispatch import (
    NO_TASK,
    Ended,
    Giving,
    Runnable,
    checked_task,
    go_on,
    pattern_name,
    record_of,
)
from brain._runtime.events import Event
from brain._runtime.frame import Scope, current_frame
from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.messages import ModelLike, Value
from brain._values.recipe import assign, parameters, recipe_of, wrap_method
from brain._views.diagram import Part, Pen
from brain.errors import ConfigError
from brain.tools._tool import Tool, pattern_tool


class BasePattern(Runnable, abc.ABC):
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
    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        """Do the task. Keep nothing of it on `self`: one object serves many threads.

        A caller may give text, a record, or a list of texts and attachments. The body gets text.
        """
        # A narrower hint than `Any` would forbid a subclass to write `task: str`.

    async def arun(
        self: Giving[Value], /, task: str | Any = NO_TASK, **kwargs: Any
    ) -> PatternResult[Value]:
        """`run` in a thread, for async callers. Cancelling it cancels the run."""
        return await streams.run_async(cast(BasePattern, self)._watched(task, kwargs))

    def stream(self, /, task: str | Any = NO_TASK, **kwargs: Any) -> Generator[Event, None, None]:
        """Run, and yield the events from every depth. The last one has `.result`.

        New work waits until the events before it were taken. Closing the stream cancels the run.
        """
        return streams.stream(self._watched(task, kwargs))

    def stream_text(self, /, task: Any = NO_TASK, **kwargs: Any) -> Generator[str, None, None]:
        """Run, and yield only the text of the answer.

        It comes token by token where it goes unchanged to the top, and else whole at the end. So
        nothing is shown that a check or a person may yet withhold.

        Raises:
            PatternError: The run failed or waits for a person. The error has it as `.result`.
        """
        result = yield from streams.answer_in(self.stream(task, **kwargs))
        result.raise_for_error()

    def astream(self, /, task: str | Any = NO_TASK, **kwargs: Any) -> AsyncIterator[Event]:
        """`stream`, for `async for`."""
        return streams.stream_async(self._watched(task, kwargs))

    def resume(
        self: Giving[Value],
        paused: PatternResult,
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        retry_failed: bool = False,
    ) -> PatternResult[Value]:
        """Go on with a run that this process paused. `Runner.resume` describes the arguments."""
        record = record_of(paused)
        if record.under_runner:
            raise ConfigError(
                "This run was started by a Runner, whose budget and permissions still apply. "
                "Resume it with that Runner: runner.resume(paused, decision)."
            )
        pattern = cast(BasePattern, self)
        return record.owned(lambda: go_on(pattern, record, decision, answers, by, retry_failed))

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., str]:
        """This pattern as a tool for an agent. Its one argument is `task`."""
        return pattern_tool(self, name, description)

    def draw_flow(self, pen: Pen) -> Part:
        """Override it to draw how the children are joined. Without it they are only listed."""
        raise NotImplementedError

    def to_mermaid(self) -> str:
        """What this pattern is made of, as a Mermaid flowchart. Nothing is run."""
        from brain._views.diagram_text import to_mermaid
        from brain.authoring._drawing import diagram_of

        return to_mermaid(diagram_of(self))

    def to_dot(self) -> str:
        """What this pattern is made of, in Graphviz's DOT language."""
        from brain._views.diagram_text import to_dot
        from brain.authoring._drawing import diagram_of

        return to_dot(diagram_of(self))

    def _repr_html_(self) -> str:
        from brain._views.boxes import note_html, to_html
        from brain.authoring._drawing import diagram_of

        try:
            return to_html(diagram_of(self))
        except ConfigError as error:  # a Workflow is built over several cells, and seen between
            return note_html(f"{self!r} cannot be drawn yet. {error}")

    def _watched(self, task: str, kwargs: dict[str, Any]) -> Callable[[Scope], PatternResult]:
        run: Any = self.run
        task = run._find_task(kwargs) if task is NO_TASK else task
        task = checked_task(pattern_name(self), task)
        return lambda scope: run.call(task, (), kwargs, scope)

    def _check_keywords(self, kwargs: dict[str, Any], handed_on: bool = False) -> None:
        from brain.authoring._keywords import check_keywords

        check_keywords(self, kwargs, handed_on)

    def _may_read(self, keyword: str) -> bool:
        """Whether its `run` may read this from its `**kwargs`, though it looks like a setting."""
        return False

    def _places(self, at_any_depth: bool = False) -> dict[int, str]:
        from brain.authoring._tree import places_in

        return places_in(self, at_any_depth)

    def _models(self) -> list[Any]:
        from brain.authoring._tree import patterns_in

        return [getattr(each, "model", None) for each in patterns_in(self)]

    def _copied_from(self, original: Any) -> None:
        """`replace` has made this pattern of another."""

    @classmethod
    def _wrap_methods(cls) -> None:
        super()._wrap_methods()
        wrap_method(cls, "run", _ending)

    def _assign(self, name: str, value: Any, setter: Any = None) -> None:
        # A subclass may keep anything under these two names, and None leaves them as they are.
        is_free = name in ("name", "model") and (value is None or not _takes(self, name))
        assign(self, name, value, setter or object.__setattr__.__get__(self), plainly=is_free)

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if "_recipe" not in vars(self) or getattr(current_frame(), "pattern", None) is self:
                super().__setattr__(name, value)  # it is being made, or keeps count as it runs
            else:
                self._assign(name, value, super().__setattr__)

    def __getstate__(self) -> object:
        state: Any = super().__getstate__()
        if type(self).__getstate__ is not BasePattern.__getstate__ or type(state) is not dict:
            return state
        from brain.authoring._pickling import portable

        return {**state, "_recipe": portable(self)} if "_recipe" in state else state

    def __str__(self) -> str:
        """The Python that builds it, with functions by their names, and no key or password."""
        from brain.authoring._printing import code_of

        return code_of(self)

    def __repr__(self) -> str:
        name, cls = pattern_name(self), type(self).__name__
        return f"<{cls}>" if name == cls else f"<{cls} {name!r}>"


def _ending(run: Callable[..., Any]) -> Callable[..., Any]:
    """So that `super().run()` gives a result too, where `StepLog.need` ends the base's body."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Ended as ended:
            return ended.result

    return wrapper


def _takes(pattern: BasePattern, name: str) -> bool:
    calls = recipe_of(pattern).calls
    return any(call.cls is not BasePattern and name in parameters(call.cls) for call in calls)


def _checked_model(model: ModelLike | None) -> ModelLike | None:
    """A misspelt provider is refused now. Its key is not looked for until it is called."""
    for each in model if isinstance(model, list | tuple) else [model]:
        if isinstance(each, str) and each.strip().partition(":")[0] != "local":
            from brain.models._providers import split_name

            split_name(each)
    return checks.check_model(model)
