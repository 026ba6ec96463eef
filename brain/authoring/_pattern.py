"""The base classes of all patterns.

`BasePattern` needs only a `run`, and assigning to it is plain Python. `DeclaredPattern` is the base
of the built-in ones: each setting is written once, with its type, its default and its check, and
attrs makes the constructor. Assigning such a setting is checked, and works, as passing it does.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import AsyncIterator, Callable, Collection, Generator, Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast, dataclass_transform

import attrs

from brain._runtime.dispatch import (
    NO_TASK,
    Ended,
    Giving,
    Resumption,
    Runnable,
    checked_task,
    go_on,
    pattern_name,
    record_of,
)
from brain._runtime.events import Event, answer_in, run_async, stream, stream_async
from brain._runtime.frame import Frame, Scope, current_frame
from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.messages import ModelLike, Value
from brain._values.plain import state_of
from brain._values.recipe import same, wrap_method
from brain._views.diagram import Part, Pen
from brain.errors import ConfigError, WrongTypeError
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
            object.__setattr__(self, "model", checked_model(model))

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
        return await run_async(cast(BasePattern, self)._starter(task, kwargs))

    def stream(self, /, task: str | Any = NO_TASK, **kwargs: Any) -> Generator[Event, None, None]:
        """Run, and yield the events from every depth. The last one has `.result`.

        New work waits until the events before it were taken. Closing the stream cancels the run.
        """
        return stream(self._starter(task, kwargs))

    def stream_text(self, /, task: Any = NO_TASK, **kwargs: Any) -> Generator[str, None, None]:
        """Run, and yield only the text of the answer.

        It comes token by token where it goes unchanged to the top, and else whole at the end. So
        nothing is shown that a check or a person may yet withhold.

        Raises:
            PatternError: The run failed, waits for a person, or cut text that had come off the end
                of its answer. The error has it as `.result`.
        """
        result = yield from answer_in(self.stream(task, **kwargs))
        result.raise_for_error()

    def astream(self, /, task: str | Any = NO_TASK, **kwargs: Any) -> AsyncIterator[Event]:
        """`stream`, for `async for`."""
        return stream_async(self._starter(task, kwargs))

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
        said = Resumption(decision, answers, by, retry_failed)
        return cast(BasePattern, self)._resume_here(paused, said)

    async def aresume(
        self: Giving[Value],
        paused: PatternResult,
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        retry_failed: bool = False,
    ) -> PatternResult[Value]:
        """`resume` in a thread, for async callers. Async tools run on the caller's loop."""
        said = Resumption(decision, answers, by, retry_failed)
        return await run_async(
            functools.partial(cast(BasePattern, self)._resume_here, paused, said)
        )

    def _resume_here(
        self, paused: PatternResult, said: Resumption, scope: Scope | None = None
    ) -> PatternResult[Any]:
        record = record_of(paused)
        if record.under_runner:
            raise ConfigError(
                "This run was started by a Runner, whose budget and permissions still apply. "
                "Resume it with that Runner: runner.resume(paused, decision)."
            )
        return record.owned(lambda: go_on(self, record, said, scope))

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., str]:
        """This pattern as a tool for an agent. Its one argument is `task`."""
        return pattern_tool(self, name, description)

    def draw_flow(self, pen: Pen) -> Part:
        """Override it to draw how the children are joined. Without it they are only listed."""
        raise NotImplementedError

    def to_mermaid(self) -> str:
        """What this pattern is made of, as a Mermaid flowchart. Nothing is run.

        Any name is shown as plain text, and a dashed arrow is one that a run need not take. A
        subclass with no `draw_flow` shows the patterns, `Child`s and tools in its attributes, also
        inside lists and dicts, but not the order in which it calls them.

        This gives the whole graph. In a notebook's diagram, inner frames of over 30 parts start
        folded, and beyond 250 parts inner frames become one box and long lists are cut.
        """
        from brain._views.diagram import to_mermaid
        from brain.authoring._showing import diagram_of

        return to_mermaid(diagram_of(self))

    def to_dot(self) -> str:
        """What this pattern is made of, in Graphviz's DOT language."""
        from brain._views.diagram import to_dot
        from brain.authoring._showing import diagram_of

        return to_dot(diagram_of(self))

    def _repr_html_(self) -> str:
        from brain._views.boxes import note_html, to_html
        from brain.authoring._showing import diagram_of

        try:
            return to_html(diagram_of(self))
        except ConfigError as error:  # a Workflow is built over several cells, and seen between
            return note_html(f"{self!r} cannot be drawn yet. {error}")

    def _starter(self, task: str, kwargs: dict[str, Any]) -> Callable[[Scope], PatternResult]:
        """What starts this run in another thread, under the scope of whoever watches it."""
        run: Any = self.run
        task = run._find_task(kwargs) if task is NO_TASK else task
        task = checked_task(pattern_name(self), task)
        return lambda scope: run.call(task, (), kwargs, scope)

    def _check_keywords(self, kwargs: dict[str, Any], handed_on: bool = False) -> None:
        from brain.authoring._keywords import check_keywords

        check_keywords(self, kwargs, handed_on)

    def _undo_abandoned(self, frame: Frame, error: BaseException | None) -> BaseException | None:
        from brain.tools._undo import undo_abandoned

        return undo_abandoned(frame, error, self._tools_held)

    def _tools_held(self) -> list[list[Tool[..., Any]]]:
        """The tools that it names as a Saga, those that any Saga in it names, and all it holds."""
        from brain.authoring._settings import parts, patterns_in, runnables

        def tools_of(patterns: list[Any]) -> list[Tool[..., Any]]:
            held = runnables([list(parts(each).values()) for each in patterns])
            return [each for each in held if isinstance(each, Tool)]

        every = patterns_in(self)
        sagas = [each for each in every if hasattr(each, "_undoes")]
        return [tools_of([each for each in sagas if each is self]), *map(tools_of, (sagas, every))]

    def _may_read(self, keyword: str) -> bool:
        """Whether its `run` may read this from its `**kwargs`, though it looks like a setting."""
        return False

    def _places(self, at_any_depth: bool = False) -> Callable[[object], str | None]:
        from brain.authoring._settings import Places

        return Places(self, at_any_depth)

    def _models(self) -> list[Any]:
        from brain.authoring._settings import patterns_in

        return [getattr(each, "model", None) for each in patterns_in(self)]

    def _copied_from(self, original: Any) -> None:
        """Called on a copy that `replace` has made, to take over what the two should share."""

    @classmethod
    def _wrap_methods(cls) -> None:
        if type(attrs.field()) in map(type, vars(cls).values()):
            raise ConfigError(f"{cls.__name__} has a setting(), so put @declared above the class.")
        super()._wrap_methods()
        wrap_method(cls, "run", _as_base_run)

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if "_recipe" in vars(self):
                self._assign_and_note({name: value}, super().__setattr__)
            else:  # it is being made
                super().__setattr__(name, value)

    def _assign_and_note(self, values: dict[str, Any], setter: Callable[[str, Any], None]) -> None:
        """Set attributes, and note that in the recipe, so that a copy gets them too."""
        recipe = vars(self)["_recipe"]
        # What a pattern sets during its own run, such as a counter, is no setting.
        if getattr(current_frame(), "pattern", None) is self or not recipe.concerns(values):
            self._assign(values, setter)
            return
        before = state_of(self)
        self._assign(values, setter)
        # What differed from its argument already, as after an `append`, must go on showing that.
        edited = [k for k, v in recipe.calls[-1].attributes.items() if not same(before.get(k), v)]
        now = {k: v for k, v in state_of(self).items() if k in values or k not in edited}
        changed = {k: v for k, v in now.items() if v is not before.get(k) or k in values}
        vars(self)["_recipe"] = recipe.with_assignments(values, changed)

    def _assign(self, values: dict[str, Any], setter: Callable[[str, Any], None]) -> None:
        for name, value in values.items():
            setter(name, value)

    def __getstate__(self) -> object:
        state: Any = super().__getstate__()
        if type(self).__getstate__ is not BasePattern.__getstate__ or type(state) is not dict:
            return state
        from brain.authoring._settings import portable_recipe

        return {**state, "_recipe": portable_recipe(self)} if "_recipe" in state else state

    def __str__(self) -> str:
        """The Python that builds it, with functions by their names, and no key or password."""
        from brain.authoring._showing import code_of

        return code_of(self)

    def __repr__(self) -> str:
        name, cls = pattern_name(self), type(self).__name__
        return f"<{cls}>" if name == cls else f"<{cls} {name!r}>"


def _as_base_run(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run`, so that it also works where a subclass calls it as `super().run()`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        frame = current_frame()
        # The caller may change the answer, so nothing in here can be streamed as that.
        is_base = frame and getattr(type(frame.pattern), "run", None) is not wrapper
        if frame and is_base:
            was_in_base, frame.in_base_run, frame.answer_follows = frame.in_base_run, True, False
        try:
            return run(*args, **kwargs)
        except Ended as ended:  # `StepLog.need` ends this body, and not the subclass's
            return ended.result
        finally:
            if frame and is_base:
                frame.in_base_run = was_in_base

    return wrapper


def checked_model(model: ModelLike | None) -> ModelLike | None:
    """A misspelt provider is refused now. Its key is not looked for until it is called."""
    for each in model if isinstance(model, list | tuple) else [model]:
        if isinstance(each, str) and each.strip().partition(":")[0] != "local":
            from brain.models._providers import split_name

            split_name(each)
    return checks.check_model(model)


Given = TypeVar("Given")
Kept = TypeVar("Kept")
C = TypeVar("C", bound=type)


class Converted(Generic[Given, Kept]):
    """The hint of a setting that is given as one type and kept as another.

    `Converted[ChildLike, Child]` tells a type checker that the constructor takes any kind of child,
    and that the attribute is a `Child`.
    """

    if TYPE_CHECKING:

        def __get__(self, pattern: object, cls: object = None) -> Kept: ...
        def __set__(self, pattern: object, value: Given) -> None: ...


def setting(
    check: Callable[..., Any], *more: Any, default: Any = attrs.NOTHING, optional: bool = False
) -> Any:
    """Declare a setting with a check, in a `@declared` class.

    Args:
        check: `check(value, *more)` gives what is kept, or raises. If its first parameter is called
            `name`, as in `checks`, it gets the setting's name before those.
        *more: More arguments for `check`.
        default: Without one the setting must be given. It goes through `check` too.
        optional: Whether None is kept as it is, with no check.
    """
    takes_name = getattr(getattr(check, "__code__", None), "co_varnames", ())[:1] == ("name",)

    def convert(name: str, value: Any) -> Any:
        if optional and value is None:
            return None
        return check(name, value, *more) if takes_name else check(value, *more)

    return attrs.field(default=default, metadata={"convert": convert})


@dataclass_transform(eq_default=False, field_specifiers=(setting, attrs.field))
def declared(cls: C) -> C:
    """Make the constructor of a `DeclaredPattern` from its annotated attributes.

    Those after a line `_: KW_ONLY` are given by name only, as in a dataclass.
    """
    if not hasattr(cls, "settings_changed"):
        raise WrongTypeError(f"To be @declared, {cls.__name__} must subclass DeclaredPattern.")
    made: Any = attrs.define(
        cls,
        slots=False,
        eq=False,
        repr=False,
        match_args=False,
        on_setattr=attrs.setters.NO_OP,  # `DeclaredPattern._assign` does that
        field_transformer=_settings_of,
    )
    made._declared, set_all = attrs.fields_dict(made), made.__init__
    # For `help`. attrs would show the hint of each converter's parameter, which is `Any`.
    set_all.__annotations__ = {name: field.type for name, field in made._declared.items()}

    # Not `__attrs_post_init__`, which a subclass that is an attrs class would inherit or override.
    @functools.wraps(set_all)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        super(DeclaredPattern, self).__init__()
        del vars(self)["_recipe"]  # this constructor makes its own
        set_all(self, *args, **kwargs)
        self.settings_changed(made._declared.keys())
        vars(self)["_is_set_up"] = True

    made.__init__ = __init__
    wrap_method(made, "run", _as_base_run)  # now, since `Agent.run` may be put in a wrapper
    return cls


def _settings_of(cls: type, fields: list[Any]) -> list[Any]:
    """Its bases' settings and its own, in the order of the signature.

    A plain value for a base's setting changes only its default. All are marked as inherited, since
    attrs hands no such field down: a plain attrs subclass keeps a constructor of its own.
    """
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        found |= vars(base).get("_declared", {})
    found |= {k: v.evolve(default=vars(cls)[k]) for k, v in found.items() if k in vars(cls)}
    of_bases, by_name_only = set(found), False
    for field in fields:
        by_name_only |= field.name == "_"
        if convert := field.metadata.get("convert"):
            field = field.evolve(converter=functools.partial(convert, field.name))
        elif field.name in found:
            field = found[field.name].evolve(default=field.default)
        found[field.name] = field.evolve(kw_only=field.kw_only or by_name_only, inherited=True)
    found.pop("_", None)
    last = {name for name in of_bases & {"name", "model"} if found[name].kw_only}
    return sorted(found.values(), key=lambda field: (field.kw_only, field.name in last))


@declared
class DeclaredPattern(BasePattern):
    """A pattern whose settings are checked when they are given, and when they are assigned.

    >>> from dataclasses import KW_ONLY
    >>> from brain.authoring import PatternResult
    >>> @declared
    ... class Repeat(DeclaredPattern):
    ...     _: KW_ONLY
    ...     times: int = setting(checks.whole_number, default=2)
    ...
    ...     def run(self, task, **kwargs):
    ...         return PatternResult(task * self.times)
    >>> Repeat().times = 0
    Traceback (most recent call last):
    brain.errors.ConfigError: times must be at least 1, got 0.
    """

    _: KW_ONLY
    name: str | None = setting(checks.text, default=None, optional=True)
    model: ModelLike | None = setting(checked_model, default=None)

    if TYPE_CHECKING:
        __attrs_attrs__: ClassVar[Any]
        _declared: ClassVar[dict[str, Any]]  # attrs' field for each setting
    _is_set_up = False  # while it is False, attributes are set as they come

    def settings_changed(self, names: Collection[str]) -> None:
        """Override it to check settings against each other, or to make what depends on them.

        In a subclass of a built-in pattern, call `super().settings_changed(names)` too.

        Args:
            names: All the settings when the pattern is made, and later the one that is assigned.
                If this method raises, the assignment is undone.
        """

    def _assign(self, values: dict[str, Any], setter: Callable[[str, Any], None]) -> None:
        fields = self._declared if self._is_set_up else {}
        if not (names := values.keys() & fields.keys()):
            return super()._assign(values, setter)
        before = dict(vars(self))
        try:
            vars(self)["_is_set_up"] = False
            for name, value in values.items():
                is_checked = name in names and "convert" in fields[name].metadata
                setter(name, fields[name].converter(value) if is_checked else value)
            self.settings_changed(names)
            vars(self)["_is_set_up"] = True
        except BaseException:
            object.__setattr__(self, "__dict__", before)
            raise

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            # A subclass may have its name or model on the class, and the default must not hide it.
            if self._is_set_up or value is not None or name not in ("name", "model"):
                super().__setattr__(name, value)
