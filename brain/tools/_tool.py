"""Making tools of functions and patterns, and collecting them by name."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

import attrs

from brain._runtime.dispatch import Runnable, any_in_progress, pattern_name
from brain._runtime.effects import raise_recorded, replay
from brain._runtime.frame import current_frame
from brain._runtime.people import NO_DEFAULT, Reminder, Timing, checked
from brain._runtime.result import is_rejection
from brain._runtime.threads import AsyncCaller
from brain._runtime.work import any_frame
from brain._values import checks
from brain._values.checks import name_of, without_partial
from brain._values.messages import Message, ToolCall, ToolSpec
from brain._values.plain import snapshot, to_text
from brain._values.recipe import Remembered
from brain._values.secrets import masked
from brain._values.span import Span
from brain.errors import ConfigError, ToolError, WrongTypeError
from brain.tools._call import CHOICES, call_tool, edited, refuse_removed, text_of
from brain.tools._names import NAME, Remote, marked, prefixed, tool_name
from brain.tools._parameters import Parameters, read_docstring

P = ParamSpec("P")
R = TypeVar("R")

# Each live tool that has an undo, by its `serial`, which a call's record has too.
UNDOABLE: weakref.WeakValueDictionary[str, Tool[..., Any]] = weakref.WeakValueDictionary()
# The options that a tool keeps in attributes of the same name.
_OPTIONS = ["name", "description", "timeout", "approval", "idempotent", "untrusted", "undo"]
_OPTIONS += ["defer", "sequential", "pinned"]


class Tool(Remembered, Generic[P, R]):
    """A function that a model may call. Make one with `tool`, which describes the arguments.

    It can still be called as the function. Inside a run, such a call is a tool call like any
    other: budgeted, permitted, approved and recorded.

    Attributes:
        name: What the model calls it.
        description: What the model is told of it.
        schema: The JSON schema of its arguments.
        REUSED: The line that a model gets before a result that another try's call gave.
    """

    REUSED = "(This is the result of the same call in an earlier try. Calling again runs the tool.)"
    _kit: tuple[str, int, int] | None = None  # see `kit`

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        approval: bool | Literal["untrusted"] = False,
        idempotent: bool = False,
        untrusted: bool = False,
        undo: Callable[..., Any] | None = None,
        schema: dict[str, Any] | None = None,
        expires: float | None = None,
        default: Any = None,
        remind: Reminder | None = None,
        defer: bool = False,
        sequential: bool = False,
        pinned: bool = False,
    ) -> None:
        if not callable(function):
            raise checks.wrong_type("A tool must be a function", function)
        if name is not None and not NAME.fullmatch(checks.text("A tool's name", name)):
            raise ConfigError(
                f"Models cannot call a tool named {name!r}. Use up to 64 letters, digits, _ or -."
            )
        functools.update_wrapper(self, function, updated=())
        summary, notes = read_docstring(_docstring(function))
        self.function = function
        self.name = name or tool_name(name_of(function))
        self.description = summary if description is None else description
        self.timeout = None if timeout is None else checks.amount("timeout", timeout)
        self.approval = approval
        self._timing = Timing(expires, NO_DEFAULT if default is None else default, remind)
        if default is not None:
            checked({"question": f"Allow {self.name}?", "choices": CHOICES}, default)
        self.idempotent = idempotent
        self.untrusted = untrusted
        self.defer, self.sequential, self.pinned = defer, sequential, pinned
        self.undo, self.serial = undo, os.urandom(8).hex() if undo is not None else ""
        self._given_schema = schema
        # On a method, the model must not be offered `self`.
        callee: Any = function
        callee = functools.partial(callee, None) if _is_method(function) else callee
        self.parameters = Parameters(self.name, callee, notes, schema)
        self.schema = self.parameters.schema
        self.spec = ToolSpec(self.name, self.description, self.schema)
        if undo is not None:
            _check_undo(self, undo)
            UNDOABLE[self.serial] = self

    def invoke(self, arguments: Mapping[str, Any] | str) -> str:
        """Run it on a model's arguments, which are checked first, and give the result as text.

        If the tool gave attachments, the text has them as `.attachments`, for a task or a prompt.

        Raises what the function raises, or a `ToolError` if it was not run or timed out.
        """
        return text_of(raise_recorded(call_tool(any_frame(), self, arguments, from_model=True)))

    def respond(self, call: ToolCall) -> tuple[ToolCall, Message]:
        """Run a model's call. Gives the call as it was really made, and the message to send back.

        A failure, and a person's change to the arguments, are told in the message.
        """
        span = call_tool(any_frame(), self, call.arguments, from_model=True, id=call.id)
        return self._reply_for(call, span)

    def evaluate(self, call: ToolCall) -> tuple[ToolCall, Message, Any]:
        """As `respond`, for a call from a model's code. It also gives the result as data.

        A record becomes a dict, a set a sorted list, and any other object its text. Any rejection
        is raised, so that the caller can stop the code.
        """
        span = call_tool(
            any_frame(), self, call.arguments, from_model=True, id=call.id, for_code=True
        )
        if is_rejection(span.exception):
            raise_recorded(span)
        return *self._reply_for(call, span), snapshot(span._notes.data)

    def _reply_for(self, call: ToolCall, span: Span) -> tuple[ToolCall, Message]:
        """The call as it was really made, and the message that tells the model how it went."""
        text, error = span.answer, span.exception
        if isinstance(error, ToolError):
            text = f"Error: {error}"
        elif error is not None and is_rejection(error):
            raise error  # a person's rejection of a pattern's work is final
        elif error is not None:
            text = f"Error: {type(error).__name__}: {masked(str(error))}"
        if (arguments := edited(span)) is not None:
            call = attrs.evolve(call, arguments=arguments)
            text = f"(A person changed the arguments to {to_text(arguments)}.)\n{text}"
        if span.reused:
            text = f"{self.REUSED}\n{text}"
        failed, files = error is not None, span._returned or ()
        return call, Message("tool", text, (), call.id, failed, attachments=files)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        frame = current_frame()
        if frame is None and self.approval and any_in_progress():
            raise ConfigError(
                f"{self.name} needs approval, and this thread is not in a run that could ask for "
                f"it. Start threads with parallel_map(), or call {self.name}.function on purpose."
            )
        if frame is None:
            return self.function(*args, **kwargs)
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        arguments: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                raise WrongTypeError(f"A tool's arguments have names; {self.name} got *{name}.")
            arguments.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})

        def call() -> Any:
            span = call_tool(frame, self, arguments, from_model=False)
            return replay(frame, span)

        if inspect.iscoroutinefunction(self.function):
            return _awaited(call)  # type: ignore[return-value]
        return call()  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """On an instance, a tool that was made of a method is bound, and so is its undo."""
        if instance is None or not _is_method(self.function):
            return self
        undo: Any = self.undo
        if needs_self(undo):
            undo = undo.__get__(instance, owner)
        return _rebuilt(self.function.__get__(instance, owner), {**self._options(), "undo": undo})

    def _options(self) -> dict[str, Any]:
        """The keywords with which `Tool` would make this tool again."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        timing = attrs.asdict(self._timing, recurse=False, filter=lambda f, v: v is not f.default)
        return options | {"schema": self._given_schema} | timing

    def __reduce__(self) -> str | tuple[Any, ...]:
        # After `@tool`, the function's name refers to this tool, so pickle cannot find the function
        # by name. It can find the tool.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        if inspect.ismethod(self.function):
            owner, method = self.function.__self__, self.function.__name__
            if isinstance(inspect.getattr_static(owner, method, None), Tool):
                return _rebuilt_method, (owner, method, self._options())
        return _rebuilt, (self.function, self._options())

    def __repr__(self) -> str:
        return f"<Tool {self.name}({', '.join(self.parameters.names)})>"


def _check_undo(tool: Tool[..., Any], undo: Any) -> None:
    """Check the undo's signature at once, since it is too late by the time that it is needed."""
    function = undo.function if isinstance(undo, Tool) else undo
    given = [None] * (1 + _is_method(function))
    try:
        inspect.signature(function).bind(*given, **dict.fromkeys(tool.parameters.names))
    except ValueError:  # a built-in function with no signature
        pass
    except TypeError as error:
        call = ", ".join(["result", *(f"{name}=..." for name in tool.parameters.names)])
        raise ConfigError(f"{tool.name}'s undo is called as undo({call}), but {error}.") from None


async def _awaited(call: Callable[[], R]) -> R:
    import asyncio

    return await asyncio.to_thread(AsyncCaller().do, call)


def _rebuilt(function: Callable[..., Any], options: dict[str, Any]) -> Tool[..., Any]:
    return Tool(function, **options)


def _rebuilt_method(owner: object, method: str, options: dict[str, Any]) -> Tool[..., Any]:
    return Tool(getattr(owner, method).function, **options)


def needs_self(undo: object) -> bool:
    """Whether it is a method, or a tool made of one, that is not yet bound to an object."""
    return _is_method(undo.function if isinstance(undo, Tool) else undo)


def _is_method(function: object) -> bool:
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    return next(iter(names), None) == "self"


def _docstring(function: Any) -> str | None:
    function = without_partial(function)
    if inspect.isroutine(function) or inspect.isclass(function):
        return function.__doc__
    return type(function).__call__.__doc__ or function.__doc__


@overload
def tool(function: Callable[P, R], /, **options: Any) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | None = None,
    approval: bool | Literal["untrusted"] = False,
    idempotent: bool = False,
    untrusted: bool = False,
    undo: Callable[..., Any] | None = None,
    schema: dict[str, Any] | None = None,
    expires: float | None = None,
    default: Any = None,
    remind: Reminder | None = None,
    defer: bool = False,
    sequential: bool = False,
    pinned: bool = False,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a function, as `@tool` or `@tool(...)`.

    The schema comes from the hints, `Annotated` limits and the docstring. A parameter with no
    hint has its default's type, or else is text. The options, all by keyword:

    - `name`, `description`: by default the function's name and docstring. Providers take only ASCII
      letters, digits, `_` and `-`, so other characters in a function's name become `_`. If two
      names are then the same, each gets a suffix, and its description starts with its real name.
      Set `name` if `permit` looks at it.
    - `timeout`: seconds to wait. The function cannot be killed, so it may still finish, but it can
      start nothing more in the run.
    - `approval`: a person must approve each call. With `"untrusted"`, only once the run has read
      an untrusted result.
    - `expires`, `default`, `remind`: for an approval that nobody gives, as for `ask_human`.
    - `untrusted`: its result, or its error, may hold a stranger's text, as a page or a mail does.
    - `undo`: `f(result, **arguments)` takes a call back, for a `Saga`.
    - `idempotent`: it is safe to call again when a crash has hidden its outcome, and in another
      try. Mark so a tool that only reads.
    - `schema`: a JSON schema to use as it is, in place of the signature. Only the required names
      and the outer types are checked.
    - `defer`: an agent's model is not shown it, and cannot call it, until it finds it by a search.
    - `sequential`: if a turn calls it, that turn's calls run in order, and not side by side.
    - `pinned`: its latest result stays in an agent's prompt when older turns are shortened, up to
      4,000 characters.

    Given a tool, it makes a copy with these options changed.

    >>> @tool
    ... def add(a: int, b: int = 1) -> int:
    ...     '''Add two numbers.'''
    ...     return a + b
    >>> add.invoke({"a": "41"}), add(1, 2)
    ('42', 3)
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        function, options = function.function, function._options() | options
    return Tool(function, **options)


def kit(call: str, tools: list[Tool[..., Any]]) -> list[Tool[..., Any]]:
    """Note on each of these tools the call that has made them, for a pattern's printout."""
    for place, each in enumerate(tools):
        each._kit = call, place, len(tools)
    return tools


def removed_tool(name: str, parameters: Iterable[str] = ()) -> Tool[..., Any]:
    """Stands in for a tool that a resumed run has called, and that the code no longer has.

    A finished call is served from the record, and a new one fails. One that had only begun stops
    the run, as other changed code does.
    """
    return Tool(refuse_removed, name=name, schema={"properties": {key: {} for key in parameters}})


ToolLike = Callable[..., Any] | Runnable
Tools = Iterable[ToolLike | Sequence[ToolLike]] | Mapping[str, ToolLike]
"""A list of tools, functions, patterns and lists of those, or a dict of them by name."""


def toolbox(tools: Tools) -> dict[str, Tool[..., Any]]:
    """Tools by name, from a list or a `{name: function}` of functions, tools and patterns.

    A tool of an MCP server whose name another tool has too gets the server's name before it.

    >>> list(toolbox({"shout": lambda text: text.upper()}))
    ['shout']
    """
    if type(tools) is dict and all(type(t) is Tool and t.name == n for n, t in tools.items()):
        return dict(tools)  # already a toolbox, as an agent passes for each model call
    checks.iterable("tools must be a list or {name: function}", tools)
    pairs: Iterable[tuple[str | None, Any]]
    if isinstance(tools, Mapping):
        pairs = tools.items()
    else:
        lists: Any = (each if isinstance(each, list | tuple) else [each] for each in tools)
        pairs = ((None, each) for listed in lists for each in listed)
    made = list(dict.fromkeys(_as_tool(given, name) for name, given in pairs))
    counts = Counter(each.name for each in made)
    functions: list[object] = [each.function for each in made]
    servers = list(dict.fromkeys(f.server for f in functions if isinstance(f, Remote)))
    box: dict[str, Tool[..., Any]] = {}
    for each, remote in zip(made, functions, strict=True):
        if counts[each.name] > 1 and isinstance(remote, Remote):
            each = tool(each, name=prefixed(each.name, remote.server, servers, {*counts, *box}))
        elif counts[each.name] > 1:
            each = _with_distinct_name(each)
        if box.setdefault(each.name, each) is not each:
            raise ConfigError(
                f"Two tools are named {each.name!r}. Tell them apart with {{name: function}}."
            )
    return box


def _with_distinct_name(clashing: Tool[..., Any]) -> Tool[..., Any]:
    """Rename a tool whose name clashes only because its letters outside ASCII were dropped."""
    pattern = getattr(clashing.function, "pattern", None)
    own = pattern_name(pattern) if isinstance(pattern, Runnable) else name_of(clashing.function)
    if own.isascii() or tool_name(own) != clashing.name:
        return clashing
    description = f"{own}: {clashing.description}" if clashing.description else own
    return tool(clashing, name=marked(own), description=description)


def _as_tool(given: ToolLike, name: str | None) -> Tool[..., Any]:
    if isinstance(given, Tool):
        return given if name is None or name == given.name else tool(given, name=name)
    return given.as_tool(name) if isinstance(given, Runnable) else Tool(given, name=name)


# The function of a tool that is made of a pattern. Models read the docstring of its call.
class _Delegate:
    def __init__(self, pattern: Runnable) -> None:
        self.pattern = pattern

    def __call__(self, task: str) -> str:
        """
        Args:
            task: What to do, with all the facts that it needs.
        """
        return self.pattern.run(task).raise_for_error().answer


def pattern_in(value: object) -> Runnable | None:
    """The pattern that a tool was made of, if it is such a tool."""
    is_one = isinstance(value, Tool) and isinstance(value.function, _Delegate)
    return value.function.pattern if is_one else None  # type: ignore[attr-defined]


def with_pattern(tool: Tool[..., Any], pattern: Runnable) -> Tool[..., str]:
    """The same tool for another pattern. Options that differ from `as_tool`'s are kept."""
    return Tool(_Delegate(pattern), **pattern.as_tool()._options() | chosen_options(tool))


def chosen_options(tool: Tool[..., Any]) -> dict[str, Any]:
    """Those options of a pattern's tool that `as_tool()` alone would not have given it."""
    usual = pattern_in(tool).as_tool()._options()  # type: ignore[union-attr]
    return {name: value for name, value in tool._options().items() if value != usual.get(name)}


def pattern_tool(pattern: Runnable, name: str | None, description: str | None) -> Tool[..., str]:
    """A tool that hands its task to the pattern."""
    # Idempotent, because the pattern's own effects are each guarded where they happen.
    return Tool(
        _Delegate(pattern),
        name=name or tool_name(pattern_name(pattern)),
        description=_describe(pattern) if description is None else description,
        idempotent=True,
    )


def _describe(pattern: Runnable) -> str:
    instructions = getattr(pattern, "instructions", None)
    if instructions and isinstance(instructions, str):
        return f"Hand a task to an assistant with these instructions: {instructions}"
    summary = inspect.cleandoc(type(pattern).__doc__ or "").partition("\n\n")[0]
    return summary or f"Hand a task to {pattern_name(pattern)}."
