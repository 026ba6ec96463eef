"""The kinds of node, and how each becomes a child of the run."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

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
    to_text,
    within,
)
from brain.errors import ConfigError, WrongTypeError
from brain.patterns._workflow.state import StateError, Values
from brain.tools import Tool


class Reader:
    """A function that is called on the state: on all of it, or on the keys that it names.

    Attributes:
        keys: For each key that it names, whether the parameter has no default.
    """

    def __init__(self, function: Callable[..., Any], what: str, *, by_name: bool) -> None:
        if not callable(function) or isinstance(function, type | BasePattern):
            raise WrongTypeError(f"{what} must be a function, got {checks.describe(function)}.")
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
        return self._takes_all or not self.by_name

    def __call__(self, state: Values, skipped: Callable[[str], bool]) -> Any:
        """`skipped(key)` says whether the key is that of a node which has not run."""
        if not self.by_name:
            return awaited(self.function(self._whole(state)))
        given = self._whole(state) if self._takes_all else {}
        for key, required in self.keys.items():
            if key in state:
                given[key] = detached(self._typed(key, state[key]))
            elif required and skipped(key):
                given[key] = None
            elif required:
                raise _missing(self.what, key, state, ", or give the parameter a default")
        ordered = [given.pop(p.name, p.default) for p in self._positional]
        return awaited(self.function(*ordered, **given))

    def _whole(self, state: Values) -> Any:
        own = detached(state)
        return own | {k: _text_for(self.function, v) for k, v in own.items() if _is_marked(v)}

    def _typed(self, key: str, value: Any) -> Any:
        """The state has a pattern's answer and the task as text. A hint may ask for the value."""
        return argument_for(self.function, value, key) if isinstance(value, str) else value


@attrs.frozen
class FunctionNode:
    """A function. What it writes is its result's `value`, which is what a resume reads back."""

    name: str
    reader: Reader
    timeout: float | None

    def job(self, task: str, state: Values, skipped: Callable[[str], bool]) -> tuple[Child, str]:
        def call(task: str) -> PatternResult:
            return _within_timeout(self, lambda: self._result(self.reader(state, skipped)))

        return Child((self.name, call)), task

    def _result(self, value: Any) -> PatternResult:
        if isinstance(value, PatternResult):
            if not value.ok:
                return attrs.evolve(value, value=None)
            if self.reader.by_name:
                return PatternResult(value.answer, value=value)
        if not self.reader.by_name:
            value = {} if value is None else value
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                raise WrongTypeError(
                    f"The node {self.name!r} must return a dict of updates with text keys, got "
                    f"{checks.describe(value)}. To store a value under its name, use @flow.node."
                )
            value = {key: _written(item) for key, item in value.items()}
        value = _written(value)
        shown = self._sole_value(value)
        # The full text of a large table would cost more than many a node does.
        answer = shown if isinstance(shown, str) else "" if shown is None else reprlib.repr(shown)
        return PatternResult(answer, value=detached(value))

    def _sole_value(self, value: Any) -> Any:
        if self.reader.by_name:
            return value
        if len(value) == 1:
            return next(iter(value.values()))
        return value.get(self.name, value or None)

    def updates(self, result: PatternResult) -> Values:
        return {self.name: result.value} if self.reader.by_name else dict(result.value)

    def value(self, result: PatternResult) -> Any:
        return self._sole_value(result.value)


@attrs.frozen
class PatternNode:
    """A pattern or a tool, from the text at one key to the text at its own name."""

    name: str
    child: Child
    input: str
    timeout: float | None

    def job(self, task: str, state: Values, skipped: Callable[[str], bool]) -> tuple[Child, str]:
        if self.input not in state:
            raise _missing(f"The node {self.name!r}", self.input, state, "")
        in_time = functools.partial(self._run_in_time, for_chats(state))
        step: Any = self.child if self.timeout is None else in_time
        given = state[self.input]
        is_value = not (given is None or isinstance(given, PatternResult))
        return Child((self.name, step)), as_task(given) if is_value else text_of(given)

    def _run_in_time(self, keywords: Values, task: str) -> PatternResult:
        """Run the child inside a step of its own, so that a resume knows that it timed out."""
        steps = StepLog(None, **keywords)
        return _within_timeout(self, lambda: steps.pass_on(steps.run(self.child, task)))

    def updates(self, result: PatternResult) -> Values:
        return {self.name: result.answer}

    def value(self, result: PatternResult) -> Any:
        return result.answer


Node = FunctionNode | PatternNode


def node_for(
    name: str, step: Any, timeout: float | None = None, input: str = "input", by_name: bool = False
) -> Node:
    if timeout is not None:
        checks.amount("timeout", timeout)
    if by_name or (callable(step) and not isinstance(step, BasePattern | Tool | type)):
        if input != "input":
            raise ConfigError(f"input= is for a pattern. The function {name!r} gets the state.")
        return FunctionNode(name, Reader(step, f"The node {name!r}", by_name=by_name), timeout)
    return PatternNode(name, Child(step), checks.text("input", input), timeout)


def for_chats(state: Values) -> Values:
    """Those keywords of `run` that go on to the nodes, where a `Chat` may need them."""
    return {name: state[name] for name in ("conversation", "history") if name in state}


def text_of(value: Any) -> str:
    if isinstance(value, PatternResult):
        return value.answer
    return "" if value is None else to_text(value)


def _is_marked(value: Any) -> bool:
    """Whether it may be a text that, in a chat, says where it comes from."""
    return isinstance(value, str) and type(value) is not str


def _text_for(function: Callable[..., Any], text: str) -> Any:
    return argument_for(function, text, "**")  # no parameter has that name, so no hint applies


def _written(value: Any) -> Any:
    """A text that a node gives back is that node's from then on, like any that it makes."""
    return _text_for(str, value) if _is_marked(value) else value


def _within_timeout(node: Node, work: Callable[[], PatternResult]) -> PatternResult:
    return within(node.timeout, work, f"The node {node.name!r}")


def _missing(what: str, key: str, state: Values, other_fix: str) -> StateError:
    return StateError(
        f"{what} reads {key!r}, but the state has only {list(state)}. "
        f"Pass it to run(), or have an earlier node write it{other_fix}."
    )
