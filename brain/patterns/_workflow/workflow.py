"""Declaring a state graph, and running it step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

import attrs

from brain._values import checks
from brain.errors import ConfigError, WrongTypeError
from brain.patterns._author import BasePattern, Child, ModelLike, PatternResult, StepLog
from brain.patterns._workflow.agenda import Agenda
from brain.patterns._workflow.graph import Graph
from brain.patterns._workflow.nodes import FunctionNode, Node, PatternNode, Reader, text_of
from brain.patterns._workflow.routes import END, Route, Targets, table_of
from brain.patterns._workflow.state import (
    Reducer,
    StateError,
    Values,
    check,
    checked_reducers,
    detached,
    merge,
)
from brain.tools._tool import Tool

if TYPE_CHECKING:
    import typing_extensions

    State = typing_extensions.TypeVar("State", bound=Mapping[str, Any], default=dict[str, Any])
else:
    State = TypeVar("State")
F = TypeVar("F", bound=Callable[..., Any])

_NOT_OK = ("error", "rejected", "stuck", "budget", "deadline", "cancelled")


class Workflow(BasePattern, Generic[State]):
    """A graph of nodes that share a state. `Workflow[State]` types it with a `TypedDict`.

    A run goes in steps. The nodes that are ready run side by side, each on its own view of the
    state; then their writes are merged, the invariants are checked, and the routes choose.

    Args:
        reducers: `{key: reducer}`, to combine a write with the key's value: `"append"`,
            `"extend"`, `"merge_dict"`, `"add"`, `"last"` or `f(old, new)`.
        invariants: Functions of the state. One fails the run by giving False, by giving a reason
            as text, or by raising.
        max_steps: The most steps. Reaching it is ok, with that as the stop reason.
        max_workers: How many nodes run at once. By default all that are ready.

    >>> flow = Workflow()
    >>> @flow.node
    ... def words(input):
    ...     return input.split()
    >>> @flow.node
    ... def longest(words):
    ...     return max(words, key=len)
    >>> flow.run("a state graph library").answer
    'library'
    """

    def __init__(
        self,
        *,
        reducers: Mapping[str, str | Reducer] | None = None,
        invariants: Iterable[Callable[[State], object]] | Callable[[State], object] = (),
        max_steps: int = 64,
        max_workers: int | None = None,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.reducers = checked_reducers(reducers)
        self.max_steps = checks.whole_number("max_steps", max_steps)
        self.max_workers = checks.optional_cap("max_workers", max_workers)
        self._invariants = [
            Child(Reader(each, "An invariant", by_name=False).function)
            for each in (invariants if isinstance(invariants, Iterable) else [invariants])
        ]
        self._nodes: dict[str, Node] = {}
        self._edges: list[tuple[str, str]] = []
        self._routes: list[Route] = []
        self._entries: list[str] = []
        self._built: Graph | None = None

    @overload
    def node(self, function: F, /) -> F: ...
    @overload
    def node(
        self, /, *, name: str | None = None, timeout: float | None = None
    ) -> Callable[[F], F]: ...
    def node(
        self, function: Any = None, /, *, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Add a function as a node, with `@flow.node` or `@flow.node(name=, timeout=)`.

        Each parameter is read from the state, and one that names another node is a dependency.
        The return value is stored under the node's name.
        """
        if function is None:
            return functools.partial(self.node, name=name, timeout=timeout)
        name = getattr(function, "__name__", None) if name is None else name
        if name is None:
            raise WrongTypeError(
                f"@flow.node takes a named function, got {checks.describe(function)}. "
                "Give a name with @flow.node(name=...), or add a pattern with add_node()."
            )
        reader = Reader(function, f"The node {name!r}", by_name=True)
        self._add(FunctionNode(name, reader, timeout))
        return function

    def route(self, after: str, *, to: Targets | None = None) -> Callable[[F], F]:
        """Let a function choose what follows a node: a name, a list of names, or `END`.

        Its parameters are read from the state, as a node's are.

        Args:
            after: The node.
            to: All that it may choose, as a list or `{label: node}`. By default what its `Literal`
                annotation or its code spells out. If it computes a name, every node that does not
                lead to `after` runs only if it is chosen, follows a chosen one or is needed by it.
        """
        checks.text("after", after)

        def add(function: F) -> F:
            self._add_route(after, function, to, by_name=True)
            return function

        return add

    def add_node(
        self,
        name: str,
        step: Callable[[State], object] | BasePattern | Tool[..., Any] | str,
        *,
        timeout: float | None = None,
        input: str = "input",
    ) -> Self:
        """Add a node that edges lead to.

        Args:
            name: Its name, in edges and in the trace.
            step: A function gets the state and returns a dict of updates. A pattern, a tool or a
                registered name gets `state[input]` as its task, and answers to `state[name]`.
            timeout: Seconds after which the node fails. Its thread cannot be killed.
            input: The key that holds a pattern's task.
        """
        if callable(step) and not isinstance(step, BasePattern | Tool | type):
            if input != "input":
                raise ConfigError(f"input= is for a pattern. The function {name!r} gets the state.")
            reader = Reader(step, f"The node {name!r}", by_name=False)
            return self._add(FunctionNode(name, reader, timeout))
        return self._add(PatternNode(name, Child(step), checks.text("input", input), timeout))

    def add_edge(self, a: str, b: str) -> Self:
        """Run `b` after `a`. `b` may be `END`."""
        edge = checks.text("An edge's start", a), checks.text("An edge's end", b)
        self._edges.append(edge)
        return self._changed()

    def add_conditional_edge(
        self, a: str, choose: Callable[[State], object], mapping: Targets | None = None
    ) -> Self:
        """After `a`, run what `choose(state)` gives: a name, a list of names, or `END`.

        With a `mapping`, which is `{label: node}` or a list of nodes, it gives labels from that.
        """
        return self._add_route(checks.text("An edge's start", a), choose, mapping, by_name=False)

    def set_entry(self, name: str, *more: str) -> Self:
        """Start at these nodes.

        By default a run starts at the first node and each `@flow.node`, if nothing leads to it.
        """
        self._entries = list(dict.fromkeys(checks.text("An entry", n) for n in (name, *more)))
        return self._changed()

    def dry_run(self) -> list[list[str]]:
        """Check the graph, and give the nodes by level, as if every branch were taken once."""
        return self._graph().schedule.levels()

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        from brain.display._dot import to_dot
        from brain.display._structure import structure

        return to_dot(structure(self))

    def run(self, /, task: str = "", **state: Any) -> PatternResult:
        """Run from the state `{"input": task, **state}`. The result's `value` is the last state."""
        graph, state = self._graph(), {"input": task, **state}
        decisions, steps = StepLog(None), StepLog("workflow_steps")
        try:
            result = self._walk(graph, task, state, steps, decisions)
        except StateError as error:
            result = steps.failed(error)
        result.value = detached(state)
        return result

    def _walk(
        self, graph: Graph, task: str, state: Values, steps: StepLog, decisions: StepLog
    ) -> PatternResult:
        agenda = Agenda(graph)
        for round in range(1, self.max_steps + 1):
            names = agenda.ready()
            nodes = [graph.nodes[name] for name in names]
            jobs = [node.job(task, state, agenda.is_unrun) for node in nodes]
            if len(jobs) == 1:
                results = [steps.run(*jobs[0], round=round)]
            else:
                results = steps.run_all(jobs, round=round, max_workers=self.max_workers)
            if (failure := steps.worst(results)) is not None:
                return steps.failed(
                    failure, "; ".join(steps.describe(r) for r in results if not r.ok)
                )
            writes = [(n.name, n.updates(r)) for n, r in zip(nodes, results, strict=True)]
            merge(state, writes, self.reducers)
            check(state, self._invariants, names)
            agenda.finish(names, round)
            for name in names:
                for route in graph.routes.get(name, ()):
                    known = functools.partial(graph.check_choice, name)
                    choice = decisions.run(route.child(state, agenda.is_unrun, known), task)
                    if not choice.ok:
                        return steps.failed(choice, f"{route.reader.what} failed: {choice.error}")
                    known(choice.value)  # a recorded choice may be older than the graph
                    agenda.choose(name, choice.value)
            if not agenda.due:
                break
        output = state.get("output")
        answer = text_of(nodes[-1].value(results[-1]) if output is None else output)
        if agenda.due:
            return steps.finish(answer, "max_steps")
        return _ended(steps.finish(answer), state)

    def _graph(self) -> Graph:
        if self._built is None:
            self._built = Graph(self._nodes, self._edges, self._routes, self._entries)
        return self._built

    def _add(self, node: Node) -> Self:
        if checks.text("A node's name", node.name) in ("", END):
            raise ConfigError(f"A node cannot be named {node.name!r}. Choose another name.")
        if node.name in self._nodes:
            raise ConfigError(f"There is already a node named {node.name!r}. Choose another name.")
        if node.timeout is not None:
            checks.amount("timeout", node.timeout)
        self._nodes[node.name] = node
        return self._changed()

    def _add_route(self, after: str, function: Any, to: Targets | None, *, by_name: bool) -> Self:
        reader = Reader(function, f"The route after {after!r}", by_name=by_name)
        self._routes.append(Route(after, reader, table_of(to, function)))
        return self._changed()

    def _changed(self) -> Self:
        self._built = None
        return self


def _ended(result: PatternResult, state: Values) -> PatternResult:
    """With the state's stop reason. One that means "no answer" elsewhere means that here too."""
    reason = text_of(state.get("stop_reason")) or "done"
    if reason == "suspended":
        raise StateError("A node set the stop reason to 'suspended'. To pause, call ask_human().")
    if reason in _NOT_OK:
        error = f"A node set the stop reason to {reason!r}."
        return attrs.evolve(result, ok=False, error=error, stop_reason=reason)
    return attrs.evolve(result, stop_reason=reason)
