"""`Child`: everything that may stand where a pattern takes a child, behind one interface.

That is a pattern, a function, a tool of one argument, or a name. Names come from `register`, and
from the entry points of installed packages.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from brain._runtime import result as outcome
from brain._runtime.current import current_run
from brain._runtime.deliveries import text_for, value_behind
from brain._runtime.dispatch import (
    Call,
    Giving,
    Runnable,
    checked_result,
    method_of,
    pattern_name,
    run_span,
)
from brain._runtime.effects import raise_recorded
from brain._runtime.frame import Frame, Scope, current_frame
from brain._runtime.result import PatternResult
from brain._runtime.threads import resolved
from brain._runtime.work import any_frame
from brain._values import checks
from brain._values.checks import (
    describe,
    hint_of,
    iterable,
    keywords_of,
    misfit,
    name_of,
    wrong_type,
)
from brain._values.messages import Value
from brain._values.plain import clip, detached, to_plain, to_text
from brain._values.span import DONE, Span, Step
from brain._values.task import HASH_KEY, Task, attachments_in, with_attachments
from brain.errors import ConfigError, UnknownPatternError, WrongTypeError
from brain.tools._call import call_tool, edited, text_of
from brain.tools._tool import Tool

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "brain.patterns"

Entry = tuple[Callable[[], Any], str]  # a factory and its description

_named: dict[str, Entry] = {}


class Named(str):
    """A registered name that was given as a child, with the pattern that it stood for then."""

    pattern: Any


def register(name: str, factory: Callable[[], Runnable], description: str = "") -> None:
    """Give a pattern a name, which then stands wherever a child does. It replaces an earlier one.

    Args:
        name: The name.
        factory: A class, or a function of no arguments, that makes a new pattern for each use.
        description: What the pattern is for, in a line.
    """
    if not checks.text("name", name) or name != name.strip() or re.search("[>|]", name):
        raise ConfigError(
            f"A pattern cannot be named {name!r}. Give a name with no > or |, nor spaces around it."
        )
    if not callable(factory):
        advice = "Pass its class, or `lambda: pattern`."
        raise wrong_type("factory must make the pattern", factory, advice)
    _named[name] = factory, checks.text("description", description)


def named(name: str) -> Named:
    """The name, with a new pattern for it."""
    entry = _named.get(name) or _installed().get(name)
    if entry is None:
        raise UnknownPatternError(
            f"No pattern is named {name!r}. Known: {list(descriptions())}. Add one with register()."
        )
    found = Named(name)
    found.pattern = entry[0]()
    checks.instance(f"The factory of {name!r} must return a pattern", found.pattern, Runnable)
    return found


def is_built_in(name: str) -> bool:
    factory: Any = _named.get(name, [None])[0]
    return getattr(getattr(factory, "func", None), "__module__", "") == "brain.patterns._registry"


def descriptions() -> dict[str, str]:
    """Every known name, sorted, with its description. No package is imported for this."""
    return {name: about for name, (_, about) in sorted((_installed() | _named).items())}


@functools.cache
def _installed() -> dict[str, Entry]:
    from importlib import metadata  # slow to import, and the built-in names do without it

    return {
        point.name: (functools.partial(_load, point), f"From {point.value}.")
        for point in metadata.entry_points(group=GROUP)
    }


def _load(point: EntryPoint) -> Any:
    try:
        found = point.load()
    except Exception as error:
        raise ConfigError(
            f"The pattern {point.name!r} could not be loaded from {point.value}: {error}. "
            "Mend or uninstall the package that provides it."
        ) from error
    return found() if callable(found) else found


ChildLike = Giving[Value] | Callable[..., Any] | str
"""A pattern, a function, a one-argument tool or a registered name."""
ChildrenLike = Iterable[ChildLike | tuple[str, ChildLike]] | Mapping[str, ChildLike]
"""A list of children or of `(name, child)` pairs, or a dict of children by name."""


class Child:
    """A pattern, a function, a one-argument tool or a registered name, checked and named.

    Make one in `__init__`, so that a wrong child is refused there, and run it with `StepLog`.

    Attributes:
        name: The name that it was given, or else its own.
        target: The pattern, function or tool.
        description: What it is for, where a model chooses among children.

    >>> [child.name for child in Child.each([str.upper, ("tidy", str.strip)])]
    ['upper', 'tidy']
    """

    description = ""
    _named: Named | None = None
    _is_changed = False  # whether it is a `Changed`

    def __init__(self, given: ChildLike | tuple[str, ChildLike] | Child) -> None:
        name, target = None, given
        if isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str):
            name, target = given
        if isinstance(target, Child):
            self._named, self.description = target._named, target.description
            name, target = name or target.name, target.target
        if isinstance(target, str):
            self._named = named(str(target))
            target = self._named.pattern
        self.target: Any = _runnable(target)
        is_pattern = isinstance(self.target, Runnable | Tool)
        self.name: str = name or (pattern_name if is_pattern else name_of)(self.target)
        if is_pattern and getattr(self.target, "_stands_for", None):
            old_name = self._old_name()
            self._is_changed, self.name = True, name or old_name
            self._label = None if name == old_name else name

    def _old_name(self) -> str:
        """A `Changed` keeps the name of the step that it was, which other names may rest on."""
        return str((self.target.old or self.target.new).name)

    def in_this_run(self) -> Child | None:
        """The child itself. For a `Changed`, what it stands for here, which is None for no step."""
        if not self._is_changed:
            return self
        if (child := self.target._stands_for()) is None:
            return None
        return (Child((self._label, child)) if self._label else child).in_this_run()

    @property
    def is_function(self) -> bool:
        """Whether it is plain code, which wants data where a pattern or a tool wants a prompt."""
        return not isinstance(self.target, Runnable | Tool)

    def _as_given(self) -> Any:
        given = self._named or self.target
        return given if self.name == Child(self.target).name else (self.name, given)

    @classmethod
    def each(cls, given: ChildrenLike) -> list[Child]:
        """The children in a list or a `{name: child}`."""
        iterable("Expected a list of children", given)
        if isinstance(given, Mapping):
            return [cls((str(name), child)) for name, child in given.items()]
        return [cls(child) for child in given]

    @classmethod
    def one_or_more(cls, given: ChildLike | ChildrenLike) -> list[Child]:
        """As `each`, where a single child may stand for a list of one."""
        many = isinstance(given, list | tuple | Mapping)
        return cls.each(given if many else [given])  # type: ignore[arg-type, list-item]

    @classmethod
    def listed(cls, given: ChildrenLike) -> list[Any]:
        """The children as they were given, in a list, once `each` has accepted them."""
        if isinstance(given, Iterable) and not isinstance(given, str):
            given = list(given.items() if isinstance(given, Mapping) else given)
        children = zip(given, cls.each(given), strict=True)
        return [_marked(each, child._named) for each, child in children]

    def span(
        self, parent: Frame, task: str, kwargs: dict[str, Any], handover: Any, scope: Scope | None
    ) -> Span:
        span = self._span(parent, task, kwargs, handover, scope)
        result = span._result
        names_files = type(result.answer) is str and HASH_KEY in result.answer
        if names_files and (files := attachments_in(result.value, result.answer)):
            result.answer = Task(result.answer).carrying(attachments=files)
        return span

    def _span(
        self, parent: Frame, task: str, kwargs: dict[str, Any], handover: Any, scope: Scope | None
    ) -> Span:
        target = self.target
        if type(target) is FunctionType:
            body = self._run_function
            return run_span(parent, None, self.name, body, task, scope, handover, True, target)
        if self._is_changed:
            child = self.in_this_run()
            return child.span(parent, task, kwargs, handover, scope) if child else no_step(task)
        if isinstance(target, Runnable):
            method = method_of(target)
            kwargs = _accepted(method, kwargs) if kwargs else {}
            return Call(target, method, task, (), kwargs, scope).span(parent, self.name, handover)
        body = self._run_tool if isinstance(target, Tool) else self._run_function
        return run_span(parent, None, self.name, body, task, scope, handover, True, target)

    def _run_function(self, task: str) -> PatternResult:
        target = self.target
        # The usual step has no hints, or only `str`, and must not pay for reading them.
        plain = (type(target) is FunctionType and not target.__annotations__) or is_plain(target)
        answer = target(task if plain and type(task) is str else argument_for(target, task))
        if type(answer) is str and plain:
            return outcome.of_text(answer)
        answer = resolved(answer)
        if (text := with_attachments(answer)) is not None:
            answer = PatternResult(
                text, value=[str(text), *text.attachments] if text is answer else answer
            )
        elif not isinstance(answer, PatternResult) and gives_value(target):
            written = "null" if answer is None else to_text(answer, by_alias=True)
            answer = PatternResult(written, value=answer)
        elif isinstance(answer, str):
            answer = PatternResult(answer)
        if not isinstance(answer, PatternResult):
            rule = f"The step {self.name} must return text or a PatternResult"
            raise wrong_type(rule, answer, "To pass on a value, give the function a return hint.")
        result = outcome.copy(checked_result(self.name, answer))
        if not result.steps and not result.iterations:
            result.steps, result.iterations = [Step(0, text=result.answer)], 1
        return result

    def _run_tool(self, task: str) -> PatternResult:
        arguments = {self.target.parameters.only(): str.__str__(task)}
        span = call_tool(any_frame(), self.target, arguments, from_model=True)
        answer, arguments = raise_recorded(span).answer, edited(span) or arguments
        step = Step(0, "", self.target.name, arguments, answer, answer)
        return PatternResult(
            text_of(span), [step], 1, value=span._returned and [answer, *span._returned]
        )

    def __repr__(self) -> str:
        return f"<Child {self.name!r}>"


def no_step(task: str) -> Span:
    """A span that is in no trace, and whose result is the task as it came."""
    span = Span("change", "", task, answer=task, ok=True, state=DONE)
    span._result = PatternResult(task, value=getattr(task, "value", current_run().value))
    return span


def _marked(given: Any, name: Named | None) -> Any:
    if name is None or isinstance(given, Child):
        return given
    return name if isinstance(given, str) else (given[0], _marked(given[1], name))


def _runnable(target: Any) -> Any:
    is_method = type(target) is types.MethodType
    if type(function := target.__func__ if is_method else target) is FunctionType:
        code = function.__code__
        if code.co_argcount == 1 + is_method and not code.co_kwonlyargcount:
            return target  # the usual step, for which reading a signature would be the main cost
    if isinstance(target, Runnable):
        return target
    if isinstance(target, Tool):
        if target.parameters.only() is None:
            raise ConfigError(
                f"As a step, a tool gets the task as its one argument, but {target!r} takes "
                f"{len(target.parameters.names)}. Wrap it in a tool of one argument."
            )
        return target
    if isinstance(target, type) and issubclass(target, Runnable):
        raise WrongTypeError(f"{target.__name__} is a class. Pass an object: {target.__name__}().")
    if not callable(target):
        raise WrongTypeError(
            f"{describe(target)} is not runnable. A child is a pattern (a BasePattern subclass), "
            "a function from text to text, a @tool of one argument, or a registered name."
        )
    if why := misfit(target, 1):
        raise WrongTypeError(
            f"As a step, {name_of(target)} gets the task as its one argument, but: {why}."
        )
    return target


def _accepted(method: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that a pattern's `run` takes."""
    names, rest = keywords_of(method)
    return {key: value for key, value in kwargs.items() if rest or key in names - {"self", "task"}}


# Giving a function text, or the typed value that its hint asks for.
#
# Patterns pass text to each other. A function whose hint is another type gets the value that the
# text stands for, if the run has it, and else the text parsed as that type.


_UNREAD: Any = object()  # a hint that names what cannot be found, such as a function's own class
_LISTS = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)


def argument_for(
    function: Callable[..., Any], given: str | Sequence[PatternResult], parameter: str | None = None
) -> Any:
    """What to pass to a function for a text, or for a list of results.

    That is the text, or the list of answers, unless the hint of `parameter` (by default the first)
    is another type. Then it is the value behind the text, or else the text parsed as that type.
    A hint that names what cannot be found, such as a class inside a function, takes the value if
    there is one, and else the text.

    Raises:
        ValueError: It does not fit the hint.
    """
    hint = _hint(function, parameter)
    if isinstance(given, str):
        if _is_text(hint):
            return text_for(function, given)
        value = (frame := current_frame()) and value_behind(frame, given)
        return _as(hint, function, text_for(None, given), value)
    answers = [result.answer for result in given]
    if (typing.get_origin(hint) or hint) in _LISTS or hint is _UNREAD:
        [item] = typing.get_args(hint) or [hint if hint is _UNREAD else Any]
        values = (_as(item, function, result.answer, result.value) for result in given)
        return answers if _is_text(item) else list(values)
    if _is_text(hint) or _fits(answers, hint) or _fits(tuple(answers), hint):
        return answers
    whole = [result.answer if result.value is None else result.value for result in given]
    return _as(hint, function, to_text(whole), whole)


def parse_as(hint: Any, text: str) -> Any:
    """The value of this type that a text holds, or a `ValueError` that says what is wrong."""
    from brain.models._ask import output_for

    return output_for(hint).read(text_for(None, text))


def takes_value(function: Callable[..., Any]) -> bool:
    """Whether the hint of its first parameter is another type than text."""
    return not _is_text(_hint(function, None))


def gives_value(function: Callable[..., Any]) -> bool:
    """Whether its return hint is another type than text, so that it gives a `value`."""
    hint = _hint(function, "return")
    options = typing.get_args(hint) if _is_union(hint) else [hint]
    plain = (PatternResult, type(None))
    return not all(_is_text(each) or (typing.get_origin(each) or each) in plain for each in options)


def is_plain(function: Any) -> bool:
    """Whether it surely has no hint but `str`. It reads no signature, which is slow."""
    while type(function) is functools.partial and not vars(function):
        function = function.func
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType and not vars(function):
        return all(hint is str or hint == "str" for hint in function.__annotations__.values())
    return type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType)


def _as(hint: Any, function: Callable[..., Any], text: str, value: Any) -> Any:
    """The argument for a hint: `value` if that fits, or else `text`, parsed if need be."""
    if value is not None and (hint is _UNREAD or _fits(value, hint)):
        if hint is not _UNREAD and _was_not_kept(value):
            with contextlib.suppress(ValueError):
                return parse_as(hint, text)
        return detached(value)  # a copy, since the record and other branches have it too
    if hint is _UNREAD or _fits(text, hint):
        return text
    if (typing.get_origin(hint) or hint) is PatternResult:
        raise ValueError(
            f"{name_of(function)} takes a PatternResult, but is given an answer or a value. Hint "
            "str or the value's type, or read the result in a pattern of your own."
        )
    try:
        return parse_as(hint, text)
    except ValueError as error:
        got = f"the text {clip(text, 80)!r}" if value is None else f"a {type(value).__name__}"
        why = "that type cannot be read from text" if isinstance(error, ConfigError) else error
        wanted = hint.__name__ if type(hint) is type else str(hint).replace("__main__.", "")
        raise ValueError(f"{name_of(function)} takes {wanted}, but got {got}: {why}") from None


def _was_not_kept(value: Any) -> bool:
    """Whether a resume has given it with a stand-in for some part that a store could not keep."""
    frame, others = current_frame(), list[object]()
    if frame is not None and (root := frame.run.record.root) is not None and root._is_resumed:
        to_plain(value, lambda part: others.append(part) or "")  # type: ignore[func-returns-value]
    return any(hasattr(type(part), "_refuse") for part in others)


def _is_text(hint: Any) -> bool:
    if hint is str or hint is Any or hint is typing.LiteralString or type(hint) is typing.TypeVar:
        return True
    if _is_union(hint):
        return all(_is_text(each) or each is type(None) for each in typing.get_args(hint))
    if typing.get_origin(hint) is typing.Annotated or hasattr(hint, "__supertype__"):
        return _is_text(getattr(hint, "__supertype__", None) or hint.__origin__)
    cls = typing.get_origin(hint) or hint  # such as `object`, `Sized` or `Sequence[str]`
    return _fits("", cls) and all(map(_is_text, typing.get_args(hint)))


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def _fits(value: Any, hint: Any) -> bool:
    """Whether it is of that type as it stands. Where that cannot be told, it is not."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or _is_union(hint):
        return hint is Any or any(_fits(value, each) for each in args)
    try:
        if origin is typing.Annotated or not isinstance(value, origin or hint):
            return False
    except TypeError:  # a Literal, or a TypedDict
        return False
    if args and isinstance(value, collections.abc.Mapping):
        return all(_fits(k, args[0]) and _fits(v, args[-1]) for k, v in value.items())
    if args and origin is tuple and args[-1] is not ...:
        return len(value) == len(args) and all(map(_fits, value, args))
    is_collection = args and isinstance(value, list | tuple | set | frozenset | str)
    return not is_collection or (type(value) is not str and all(_fits(v, args[0]) for v in value))


def _hint(function: Any, name: str | None) -> Any:
    try:
        return Any if is_plain(function) else hint_of(function, name)
    except Exception:
        return _UNREAD
