"""The nodes and routes of a workflow, which wrap the user's functions and patterns.

A node does work and writes to the state. A route runs after a node, and chooses the next nodes.
Both run as children of the workflow, so that a resume reads their results from the record.

A route must declare every node that it may choose. Otherwise nobody could tell a branch, which
runs only when it is chosen, from a node that should always run.

Stored batches are found by a hash that covers the class and attribute names of `Reader`, `Route`
and the two kinds of node, so those names must not change.
"""

from __future__ import annotations

import enum
import functools
import inspect
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

import attrs

from brain.authoring import (
    BasePattern,
    Child,
    PatternResult,
    StepLog,
    argument_for,
    as_task,
    awaited,
    checks,
    detached,
    hint_of,
    to_text,
    within,
)
from brain.errors import ConfigError, WrongTypeError
from brain.tools import Tool

END: Final = "__end__"
"""In place of a node's name, ends that line of work."""

Values = dict[str, Any]  # a workflow's state, or the updates that a node makes to it
Targets = Mapping[Any, str | Iterable[str]] | Iterable[str]  # what `to=` accepts
Skipped = Callable[[str], bool]  # whether a key is the name of a node that has not run


class StateError(Exception):
    """A node, route, reducer or invariant cannot go on with the state. The run fails with it."""


class UnresolvedHintError(ConfigError):
    """A route's return hint cannot be evaluated, perhaps as it names something defined later."""


class Reader:
    """Wraps a user's function, and fills in its arguments from the workflow's state.

    The hash that finds a stored batch covers these objects, so their attributes must stay.

    Attributes:
        function: The user's function.
        what: What an error calls the function, such as "The node 'draft'".
        by_name: True if each parameter gets the state's value of the same name, as with
            `@flow.node`. False if the function gets the whole state as its one argument.
        keys: The keys that its parameters name. Each maps to whether it is required, which means
            that the parameter has no default.
    """

    def __init__(self, function: Callable[..., Any], what: str, *, by_name: bool) -> None:
        if not callable(function) or isinstance(function, type | BasePattern):
            raise checks.wrong_type(f"{what} must be a function", function)
        self.function, self.what, self.by_name = function, what, by_name
        if not by_name and (why := checks.misfit(function, 1)):
            raise WrongTypeError(f"{what} gets the state as its one argument: {why}.")
        try:
            listed = inspect.signature(function).parameters.values() if by_name else ()
        except ValueError:  # a built-in that does not tell its signature
            listed = ()
        named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.keys = {p.name: p.default is p.empty for p in named}
        self._positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in listed)

    @property
    def gets_all(self) -> bool:
        """Whether the function sees the whole state, as one argument or through `**kwargs`."""
        return self._takes_all or not self.by_name

    def __call__(self, state: Values, skipped: Skipped) -> Any:
        """Call the function on its own copy of the state's values, and await it if it is async.

        A text is converted to the type that its parameter's hint asks for, since the state holds
        the task and a pattern's answer as text, even where they were typed values.

        A required parameter gets None if it names a node that has not run, so that a join can take
        the values of branches that were not chosen.
        """
        if not self.by_name:
            return awaited(self.function(self._whole_state(state)))
        given = self._whole_state(state) if self._takes_all else {}
        for key, required in self.keys.items():
            if isinstance(state.get(key), str):
                given[key] = detached(argument_for(self.function, state[key], key))
            elif key in state:
                given[key] = detached(state[key])
            elif required and skipped(key):
                given[key] = None
            elif required:
                raise _missing(self.what, key, state, ", or give the parameter a default")
        ordered = [given.pop(p.name, p.default) for p in self._positional]
        return awaited(self.function(*ordered, **given))

    def _whole_state(self, state: Values) -> Any:
        """A copy of the whole state. See `_is_tracked` for the texts that need converting."""
        own = detached(state)
        return own | {k: _text_for(self.function, v) for k, v in own.items() if _is_tracked(v)}


@attrs.frozen
class FunctionNode:
    """A node that calls a function.

    What the function returns becomes the `value` of the node's result. The record keeps that value,
    so a resume can rebuild the state without calling the function again.
    """

    name: str
    reader: Reader
    timeout: float | None

    def job(self, task: str, state: Values, skipped: Skipped) -> tuple[Child, str]:
        """The `(child, task)` pair with which a `StepLog` runs this node on the state."""

        def work() -> PatternResult:
            return self._result(self.reader(state, skipped))

        return Child((self.name, lambda task: within(self.timeout, work, self.reader.what))), task

    def _result(self, value: Any) -> PatternResult:
        """Check what the function returned, and wrap it as the node's result."""
        if isinstance(value, PatternResult) and not value.ok:
            return attrs.evolve(value, value=None)
        if isinstance(value, PatternResult) and self.reader.by_name:
            return PatternResult(value.answer, value=value)
        if not self.reader.by_name:
            value = {} if value is None else value
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                rule = f"The node {self.name!r} must return a dict of updates with text keys"
                advice = "To store a value under its name, use @flow.node."
                raise checks.wrong_type(rule, value, advice)
            value = {key: _untracked(item) for key, item in value.items()}
        value = _untracked(value)
        shown = self._main_value(value)
        # The answer is abridged, since printing a large table could take longer than the node did.
        answer = shown if isinstance(shown, str) else "" if shown is None else reprlib.repr(shown)
        return PatternResult(answer, value=detached(value))

    def _main_value(self, value: Any) -> Any:
        """The one value that stands for what the function returned.

        From a dict of updates, that is the only entry, or else the entry under the node's own name,
        or else the whole dict.
        """
        if self.reader.by_name:
            return value
        if len(value) == 1:
            return next(iter(value.values()))
        return value.get(self.name, value or None)

    def updates(self, result: PatternResult) -> Values:
        """What the node's result writes to the state."""
        return {self.name: result.value} if self.reader.by_name else dict(result.value)

    def value(self, result: PatternResult) -> Any:
        """The value that becomes the workflow's answer if this node is the last to run."""
        return self._main_value(result.value)


@attrs.frozen
class PatternNode:
    """A node that runs a pattern or a tool on `state[input]`, and stores its answer by its name.

    Its methods `job`, `updates` and `value` are as described for `FunctionNode`.
    """

    name: str
    child: Child
    input: str
    timeout: float | None

    def job(self, task: str, state: Values, skipped: Skipped) -> tuple[Child, str]:
        if self.input not in state:
            raise _missing(f"The node {self.name!r}", self.input, state, "")
        in_time = functools.partial(self._run_in_time, chat_keywords(state))
        step: Any = self.child if self.timeout is None else in_time
        given = state[self.input]
        is_value = not (given is None or isinstance(given, PatternResult))
        return Child((self.name, step)), as_task(given) if is_value else text_of(given)

    def _run_in_time(self, keywords: Values, task: str) -> PatternResult:
        """Run the child under the timeout.

        This method is itself run as a step around the child. A timeout is then recorded as that
        step's failure, and a resume does not run the child again.
        """
        steps, what = StepLog(None, **keywords), f"The node {self.name!r}"
        return within(self.timeout, lambda: steps.pass_on(steps.run(self.child, task)), what)

    def updates(self, result: PatternResult) -> Values:
        return {self.name: result.answer}

    def value(self, result: PatternResult) -> Any:
        return result.answer


Node = FunctionNode | PatternNode


@attrs.frozen
class Route:
    """A decision that is made after a node, about which nodes run next.

    Attributes:
        after: The name of the node.
        reader: The user's function. It returns a label, a list of labels, or `END`.
        table: The nodes that each label leads to. With `to=["a", "b"]`, each name is its own label.
    """

    after: str
    reader: Reader
    table: dict[Any, list[str]]

    def child(self, state: Values, skipped: Skipped) -> Child:
        """The decision as a step of the run, so that a resume does not make it again.

        The `value` of the step's result lists the names of the chosen nodes.
        """

        def decide(task: str) -> PatternResult:
            labels = _as_list(self.reader(state, skipped))
            names = [name for label in labels for name in self._targets(label) if name != END]
            return PatternResult(", ".join(names) or "END", value=names)

        return Child((f"route after {self.after}", decide))

    def _targets(self, label: Any) -> list[str]:
        """The nodes that a label leads to. An enum's member also matches by its value."""
        plain = label.value if isinstance(label, enum.Enum) else label
        for known, names in self.table.items():
            if known in (label, plain):
                return names
        if isinstance(plain, str) and plain == END:
            return []
        raise StateError(
            f"It gave {checks.describe(label)}. Return one of {list(self.table)}, a list, or END."
        )


def node_for(
    name: str, step: Any, timeout: float | None = None, input: str = "input", by_name: bool = False
) -> Node:
    """Check what the user gave as a node, and wrap it in the kind of node that fits."""
    if timeout is not None:
        checks.amount("timeout", timeout)
    if by_name or (callable(step) and not isinstance(step, BasePattern | Tool | type)):
        if input != "input":
            raise ConfigError(f"input= is for a pattern. The function {name!r} gets the state.")
        return FunctionNode(name, Reader(step, f"The node {name!r}", by_name=by_name), timeout)
    return PatternNode(name, Child(step), checks.text("input", input), timeout)


def route_for(after: str, choose: Any, to: Targets | None = None, by_name: bool = False) -> Route:
    """Check what the user gave as a route, and wrap it.

    Raises:
        ConfigError: Neither `to` nor a `Literal` return hint declares the route's branches.
    """
    reader = Reader(choose, f"The route after {after!r}", by_name=by_name)
    if to is None:
        to = _hinted_branches(after, reader)
    checks.iterable("A route leads to {label: node} or a list of nodes", to)
    pairs = to.items() if isinstance(to, Mapping) else ((name, name) for name in to)
    table = {
        label: [checks.text("A node's name", name) for name in _as_list(names)]
        for label, names in pairs
    }
    return Route(after, reader, table)


def _hinted_branches(after: str, reader: Reader) -> list[str]:
    """The nodes that a route's `Literal` return hint names. Refuses a route with no such hint."""
    if reader.by_name:
        listed = f'@flow.route(after={after!r}, to=["a", "b"])'
    else:
        listed = f'add_conditional_edge({after!r}, choose, ["a", "b"])'
    refusal = (
        f"{reader.what} does not say which nodes it may choose. List them, as in {listed}, "
        'or give its function a return hint such as -> Literal["a", "b"].'
    )
    try:
        names = _literal_values(hint_of(reader.function, "return"))
    except Exception as error:
        raise UnresolvedHintError(f"{refusal} Its hint cannot be evaluated: {error}") from error
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(refusal)
    return names


def _literal_values(hint: Any) -> list[Any]:
    """The values of every `Literal` in a hint, such as `Literal["a"] | list[Literal["b"]]`.

    Each part of the hint that is not a `Literal`, such as `str`, adds a None to the list.
    """
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    if hasattr(hint, "__value__"):  # an alias that a `type` statement made
        return _literal_values(hint.__value__)
    notes = (..., *getattr(hint, "__metadata__", ()))  # as in `tuple[X, ...]` and `Annotated`
    parts = [part for part in typing.get_args(hint) if part not in notes]
    return [value for part in parts for value in _literal_values(part)] or [None]


def _as_list(given: Any) -> list[Any]:
    """One item or several, as a list. A set is sorted, so that every process has the same order."""
    if isinstance(given, set | frozenset):
        return sorted(given, key=repr)
    return list(given) if isinstance(given, list | tuple) else [given]


def chat_keywords(state: Values) -> Values:
    """The keywords of `run` that a `Chat` in a node may need. No others are passed to nodes."""
    return {name: state[name] for name in ("conversation", "history") if name in state}


def text_of(value: Any) -> str:
    """A value of the state as text. A result gives its answer, and None gives an empty text."""
    if isinstance(value, PatternResult):
        return value.answer
    return "" if value is None else to_text(value, by_alias=True)


def _is_tracked(value: Any) -> bool:
    """Whether a value may be a text that carries its origin. Such a text is a subclass of `str`.

    In a chat, the user's message is tracked through each step that changes it, so that an agent is
    shown earlier messages only as those same steps left them.
    """
    return isinstance(value, str) and type(value) is not str


def _text_for(function: Callable[..., Any], text: str) -> Any:
    """Prepare a tracked text as an argument of `function`, without applying any type hint."""
    return argument_for(function, text, "**")  # no parameter has that name, so no hint applies


def _untracked(value: Any) -> Any:
    """Drop the origin of a tracked text that a node returns: the node now counts as its author."""
    return _text_for(str, value) if _is_tracked(value) else value


def _missing(what: str, key: str, state: Values, other_fix: str) -> StateError:
    """The error for a node or a route that reads a key which the state does not have."""
    return StateError(
        f"{what} reads {key!r}, but the state has only {list(state)}. "
        f"Pass it to run(), or have an earlier node write it{other_fix}."
    )
