"""Declaring a state graph, and running it step by step."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

import attrs

from brain.authoring import (
    BasePattern,
    Child,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
    current_run,
    detached,
)
from brain.errors import ConfigError, PatternError, WrongTypeError
from brain.patterns._workflow.guessing import GuessingAgenda
from brain.patterns._workflow.guessing import GuessingGraph as Graph
from brain.patterns._workflow.nodes import Node, PatternNode, Reader, for_chats, node_for, text_of
from brain.patterns._workflow.routes import END, Route, Targets, route_for
from brain.patterns._workflow.state import (
    Reducer,
    StateError,
    Values,
    check,
    checked_reducers,
    merge,
)
from brain.tools import Tool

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
        nodes: `{name: step}`. This and the next four are what the methods below fill in, and are
            how `str` and `replace` give a whole graph at once.
        node_options: For a node's name, its `timeout`, its `input`, and `by_name` if it is as one
            from `@flow.node`.
        edges: Pairs of names.
        routes: Dicts of `after`, `choose`, `to`, and `by_name` if it is as one from `@flow.route`.
        entries: The nodes that start a run.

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
        nodes: Mapping[str, Any] | None = None,
        node_options: Mapping[str, Mapping[str, Any]] | None = None,
        edges: Iterable[tuple[str, str]] = (),
        routes: Iterable[Mapping[str, Any]] = (),
        entries: Iterable[str] = (),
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
        self.nodes: dict[str, Any] = {}
        self.node_options: dict[str, dict[str, Any]] = {}
        self.edges: list[tuple[str, str]] = []
        self.routes: list[dict[str, Any]] = []
        self.entries = list(entries)
        self._built: tuple[object, Graph] | None = None
        for key, step in (nodes or {}).items():
            self._add(key, step, **(node_options or {}).get(key, {}))
        for edge in edges:
            self.add_edge(*edge)
        for route in routes:
            self._add_route(**route)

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
        self._add(name, function, timeout=timeout, by_name=True)
        return function

    def route(self, after: str, *, to: Targets | None = None) -> Callable[[F], F]:
        """Let a function choose what follows a node: a name, a list of names, or `END`.

        Its parameters are read from the state, as a node's are.

        Args:
            after: The node.
            to: All that it may choose, as a list or `{label: node}`. A `Literal[...]` return
                annotation does the same. With neither, the branches are guessed.
        """
        checks.text("after", after)

        def add(function: F) -> F:
            self._add_route(after, function, to=to, by_name=True)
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
        return self._add(name, step, timeout=timeout, input=input)

    def add_edge(self, a: str, b: str) -> Self:
        """Run `b` after `a`. `b` may be `END`."""
        edge = checks.text("An edge's start", a), checks.text("An edge's end", b)
        self.edges.append(edge)
        return self

    def add_conditional_edge(
        self, a: str, choose: Callable[[State], object], mapping: Targets | None = None
    ) -> Self:
        """After `a`, run what `choose(state)` gives: a label, a list of labels, or `END`.

        `mapping` is all that it may choose, as `to=` is for `route`.
        """
        return self._add_route(checks.text("An edge's start", a), choose, to=mapping)

    def set_entry(self, name: str, *more: str) -> Self:
        """Start at these nodes.

        By default a run starts at the first node and each `@flow.node`, if nothing leads to it.
        """
        self.entries[:] = dict.fromkeys(checks.text("An entry", n) for n in (name, *more))
        return self

    def dry_run(self) -> list[list[str]]:
        """Check the graph, and give the nodes by level, as if every branch were taken once."""
        return self._graph().schedule.levels()

    def run(self, /, task: str | Any = "", **state: Any) -> PatternResult:
        """Run from the state `{"input": task, **state}`. The result's `value` is the last state."""
        graph, state = self._graph(), {"input": str(task), **state}
        decisions, steps = StepLog(None), StepLog("workflow_steps", **for_chats(state))
        try:
            result = self._walk(graph, task, state, steps, decisions)
        except StateError as error:
            result = steps.failed(error)
        except PatternError as ended:  # by a node's failure; the state is kept all the same
            result = ended.result
        result.value = detached(state)
        return result

    def _walk(
        self, graph: Graph, task: str, state: Values, steps: StepLog, decisions: StepLog
    ) -> PatternResult:
        agenda = GuessingAgenda(graph)
        # In a chat, these stand in for the state's texts, and say which node has written each.
        is_chat, texts = current_run().in_chat, {"input": task} if state["input"] == task else {}
        for round in range(1, self.max_steps + 1):
            names = agenda.ready()
            nodes = [graph.nodes[name] for name in names]
            jobs = [node.job(task, state | texts, agenda.is_unrun) for node in nodes]
            if len(jobs) == 1:
                results = [steps.need(*jobs[0], round=round)]
            else:
                results = steps.need_all(jobs, round=round, max_workers=self.max_workers)
            writes = [(n.name, n.updates(r)) for n, r in zip(nodes, results, strict=True)]
            merge(state, writes, self.reducers)
            for name, key in ((name, key) for name, updates in writes for key in updates):
                texts.pop(key, None)
                if is_chat and type(state[key]) is str:
                    texts[key] = steps.made_by(f"{name}: {key}", state[key])
            check(steps, state, self._invariants, names)
            agenda.finish(names, round)
            for name in names:
                for route in graph.routes.get(name, ()):
                    known = functools.partial(graph.check_choice, name)
                    choice = decisions.run(route.child(state | texts, agenda.is_unrun, known), task)
                    if not choice.ok:
                        return steps.failed(choice, f"{route.reader.what} failed: {choice.error}")
                    known(choice.value)  # a recorded choice may be older than the graph
                    agenda.choose(name, choice.value)
            if not agenda.due:
                agenda.warn_of_skipped()
                break
        output = state.get("output")
        answer = text_of(nodes[-1].value(results[-1]) if output is None else output)
        if agenda.due:
            return steps.finish(answer, "max_steps")
        return _with_stop_reason(steps.finish(answer), state)

    def draw_flow(self, pen: Pen) -> Part:
        graph, start = self._graph(), pen.node("START", "terminal")
        parts = {
            name: pen.child((name, node.child)) if isinstance(node, PatternNode) else pen.node(name)
            for name, node in graph.nodes.items()
        }
        parts[END] = pen.node("END", "terminal")
        for name in graph.entries:
            pen.link(start, parts[name])
        for name in graph.nodes:
            follows, branches = dict.fromkeys(graph.follows[name]), graph.branches.get(name, {})
            for target in follows if follows or branches else [END]:
                pen.link(parts[name], parts[target])
            for target, labels in branches.items():
                pen.link(parts[name], parts[target], ", ".join(labels), dashed=True)
            for target in graph.reads[name]:
                if target not in follows and target not in branches:
                    pen.link(parts[name], parts[target], "read by", dashed=True)
        return Part(start.entry, parts[END].exits)

    def _may_read(self, keyword: str) -> bool:
        nodes, _, routes, _ = self._resolved()
        readers = [
            each.reader for each in (*nodes.values(), *routes) if not isinstance(each, PatternNode)
        ]
        inputs = [each.input for each in nodes.values() if isinstance(each, PatternNode)]
        is_data = keyword in ("model", "store", "cache", "where")
        return keyword in inputs or any(
            keyword in r.keys or (is_data and r.gets_all) for r in readers
        )

    def _graph(self) -> Graph:
        declared = self.nodes, self.node_options, self.edges, self.routes, self.entries
        if (built := self._built) is None or built[0] != declared:
            self._built = built = tuple(map(copy.copy, declared)), Graph(*self._resolved())
        return built[1]

    def _resolved(self) -> tuple[dict[str, Node], list[tuple[str, str]], list[Route], list[str]]:
        nodes = {k: node_for(k, v, **self.node_options.get(k, {})) for k, v in self.nodes.items()}
        return nodes, self.edges, [route_for(**route) for route in self.routes], [*self.entries]

    def _add(self, name: str, step: Any, **options: Any) -> Self:
        if checks.text("A node's name", name) in ("", END):
            raise ConfigError(f"A node cannot be named {name!r}. Choose another name.")
        if name in self.nodes:
            raise ConfigError(f"There is already a node named {name!r}. Choose another name.")
        node_for(name, step, **options)  # refuses a wrong one now
        [self.nodes[name]] = Child.listed([step]) if isinstance(step, str) else [step]
        if options := {k: v for k, v in options.items() if v not in (None, "input")}:
            self.node_options[name] = options
        return self

    def _add_route(self, after: str, choose: Any, to: Any = None, **options: Any) -> Self:
        to = list(to) if isinstance(to, Iterator) else copy.copy(to)
        route = {"after": after, "choose": choose, **({} if to is None else {"to": to}), **options}
        route_for(**route)  # refuses a wrong one now
        self.routes.append(route)
        return self


def _with_stop_reason(result: PatternResult, state: Values) -> PatternResult:
    """The result with the state's stop reason. One such as `rejected` makes it not ok."""
    reason = text_of(state.get("stop_reason")) or "done"
    if reason == "suspended":
        raise StateError("A node set the stop reason to 'suspended'. To pause, call ask_human().")
    if reason in _NOT_OK:
        error = f"A node set the stop reason to {reason!r}."
        return attrs.evolve(result, ok=False, error=error, stop_reason=reason)
    return attrs.evolve(result, stop_reason=reason)
