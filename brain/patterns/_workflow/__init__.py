"""The `Workflow` pattern: declaring a graph of nodes, and running it step by step.

`nodes.py` wraps the user's functions and patterns as nodes and routes. `graph.py` works out which
node leads to which, and when each may run.

A run keeps no position of its own in the store. A resume starts from the top, gets each finished
node's result and each route's choice back from the record, and so rebuilds the same state. For
that reason a value in the state is only ever replaced. It is never changed in place, since the
record holds the same object.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from brain.authoring import (
    BasePattern,
    Child,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    StepLog,
    awaited,
    checks,
    current_run,
    declared,
    detached,
    setting,
)
from brain.errors import ConfigError, PatternError
from brain.patterns._workflow.graph import Graph
from brain.patterns._workflow.nodes import (
    END,
    Node,
    PatternNode,
    Reader,
    Route,
    StateError,
    Targets,
    UnresolvedHintError,
    Values,
    chat_keywords,
    node_for,
    route_for,
    text_of,
)
from brain.tools import Tool

if TYPE_CHECKING:  # a default for a type variable needs Python 3.13, or typing_extensions
    import typing_extensions

    State = typing_extensions.TypeVar("State", bound=Mapping[str, Any], default=dict[str, Any])
else:
    State = TypeVar("State")
F = TypeVar("F", bound=Callable[..., Any])
Reducer = Callable[[Any, Any], Any]
Reducers = Mapping[str, str | Reducer]
Invariants = Iterable[Callable[[State], object]] | Callable[[State], object]
Options = Mapping[str, Mapping[str, Any]]
Edge = tuple[str, str]

# A run is not ok if a node sets `state["stop_reason"]` to one of these.
_NOT_OK = ("error", "rejected", "stuck", "budget", "deadline", "cancelled")


def _extend(old: Any, new: Any) -> list[Any]:
    for items in (old, new):
        if isinstance(items, str | bytes | Mapping):  # these would be split into letters or keys
            raise TypeError(f"expected a list, got {checks.describe(items)}")
    return [*(() if old is None else old), *new]


# The reducers that a user can give by name. `old` is None if the key has no value yet.
_REDUCERS: dict[str, Reducer] = {
    "append": lambda old, new: _extend(old, [new]),
    "extend": _extend,
    "merge_dict": lambda old, new: {**({} if old is None else old), **new},
    "add": lambda old, new: new if old is None else old + new,
    "last": lambda old, new: new,
}


def _checked_reducers(given: Reducers | None) -> Reducers:
    """A copy of the `reducers` setting, if each one is a function or a built-in reducer's name."""
    checks.instance("reducers must be {key: reducer}", given, Mapping | None)
    for key, reducer in (given or {}).items():
        if not callable(reducer) and reducer not in list(_REDUCERS):
            raise ConfigError(
                f"The reducer for {key!r} is {checks.describe(reducer)}. "
                f"Use a function of (old, new), or one of {list(_REDUCERS)}."
            )
    return dict(given or {})


def _invariants(given: Invariants[Any]) -> list[Child]:
    listed = given if isinstance(given, Iterable) else [given]
    return [Child(Reader(each, "An invariant", by_name=False).function) for each in listed]


def _nodes(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the nodes, in which each registered name is tied to its pattern."""
    for name in given or ():
        if checks.text("A node's name", name) in ("", END):
            raise ConfigError(f"A node cannot be named {name!r}. Choose another name.")
    steps = (given or {}).items()
    return {k: Child.listed([step])[0] if isinstance(step, str) else step for k, step in steps}


def _options(given: Options | None) -> dict[str, Any]:
    return {name: dict(options) for name, options in (given or {}).items()}


def _edges(given: Iterable[Edge]) -> list[Edge]:
    return [(checks.text("An edge's start", a), checks.text("An edge's end", b)) for a, b in given]


def _routes(given: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    routes = [{k: v for k, v in route.items() if k != "to" or v is not None} for route in given]
    for route in routes:
        if (to := route.get("to")) is not None:
            route["to"] = list(to) if isinstance(to, Iterator) else copy.copy(to)
        # Refuse a wrong route now. But a return hint may name an alias that is defined further
        # down in the user's module, so such a hint is judged when the graph is built.
        with contextlib.suppress(UnresolvedHintError):
            route_for(**route)
    return routes


@declared
class Workflow(DeclaredPattern, Generic[State]):
    """A graph of nodes that share a state. `Workflow[State]` types it with a `TypedDict`.

    A run goes in steps. The nodes that are ready run side by side, each on its own view of the
    state; then their writes are merged, the invariants are checked, and the routes choose.

    Writes are merged in the order that the nodes were added. A key keeps its value from one
    iteration of a loop to the next, even that of a branch which is not taken this time.

    Each function gets its own copy of the state's containers, and of its attrs, dataclass, msgspec
    and pydantic values, so changing one in place has no effect. Other objects, such as a DataFrame
    or a client, are shared. The state does not become a child's keyword arguments.

    The answer is `state["output"]`. If that is missing or None, it is the last node's value as
    text, and of a dict with one key, the value under that key. `value` is the last state, even
    after a failure. `metadata["workflow_steps"]` has a row for each run of a node, with its step as
    `round`. A node may set `state["stop_reason"]`, and one such as `rejected` or `error` makes the
    result not ok. A node that fails ends the run after its step, and the error names it.

    In the trace, each node is a span of its name, and each decision a span named `route after
    <node>`. In a diagram, a dashed arrow is one that a run need not take, and `END` is drawn as a
    branch only if the route lists it.

    Args:
        reducers: `{key: reducer}`, to combine a write with the key's value: `"append"`,
            `"extend"`, `"merge_dict"`, `"add"`, `"last"` or `f(old, new)`. A key's first write is
            kept as it is, except that `"append"` and `"extend"` start from an empty list.
        invariants: Functions of the state. One fails the run by giving False, by giving a reason
            as text, or by raising.
        max_steps: The most steps. If nodes are still due after them, the result is not ok.
        best_effort: Makes that ok.
        max_workers: How many nodes run at once. By default all that are ready.
        nodes: `{name: step}`. The methods below normally fill in this and the next four arguments.
            They exist so that `str` and `replace` can give a whole graph in one call.
        node_options: For a node's name, a dict with its `timeout` and its `input`. With
            `by_name=True`, its parameters are read from the state, as with `@flow.node`.
        edges: Pairs of names.
        routes: Dicts with `after`, `choose` and `to`. With `by_name=True`, the parameters of
            `choose` are read from the state, as with `@flow.route`.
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

    _: KW_ONLY
    reducers: Converted[Reducers | None, Reducers] = setting(_checked_reducers, default=None)
    invariants: Converted[Invariants[State], list[Child]] = setting(_invariants, default=())
    max_steps: int = setting(checks.whole_number, default=64)
    best_effort: bool = False
    max_workers: int | None = setting(checks.optional_cap, default=None)
    nodes: Converted[Mapping[str, Any] | None, dict[str, Any]] = setting(_nodes, default=None)
    node_options: Converted[Options | None, dict[str, Any]] = setting(_options, default=None)
    edges: Converted[Iterable[Edge], list[Edge]] = setting(_edges, default=())
    routes: Converted[Iterable[Mapping[str, Any]], list[Any]] = setting(_routes, default=())
    entries: Converted[Iterable[str], list[str]] = setting(list, default=())

    def settings_changed(self, names: Collection[str]) -> None:
        self._built: tuple[object, Graph] | None = None
        for name, step in self.nodes.items():  # to refuse a wrong node now, not at the first run
            node_for(name, step, **self.node_options.get(name, {}))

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
        The return value is stored under the node's name. The function may be async.

        A parameter gets the value as it was stored, with or without a hint. Only a text, such as
        the task or a pattern's answer, is parsed if the parameter's hint is another type.

        A key that is not in the state gives the parameter's default, or else None if it names a
        node that has not run. Otherwise the node fails, and the error names the key.

        In a loop, a parameter with the node's own name gets its value from the iteration before.
        So does one that names a later node and has a default. Neither is a dependency.
        """
        if function is None:
            return functools.partial(self.node, name=name, timeout=timeout)
        name = getattr(function, "__name__", None) if name is None else name
        if name is None:
            advice = "Give a name with @flow.node(name=...), or add a pattern with add_node()."
            raise checks.wrong_type("@flow.node takes a named function", function, advice)
        self._add(name, function, timeout=timeout, by_name=True)
        return function

    def route(self, after: str, *, to: Targets | None = None) -> Callable[[F], F]:
        """Let a function choose what follows a node: a name, a list of names, or `END`.

        Its parameters are read from the state, as a node's are.

        Args:
            after: The node.
            to: All that it may choose, as a list or `{label: node}`. It can be left out only if
                the function has a `Literal[...]` return hint that names the nodes.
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
        self.edges.extend(_edges([(a, b)]))
        return self

    def add_conditional_edge(
        self, a: str, choose: Callable[[State], object], mapping: Targets | None = None
    ) -> Self:
        """After `a`, run what `choose(state)` gives: a label, a list of labels, or `END`.

        `mapping` is all that it may choose, as `to=` is for `route`. It can be left out only if
        `choose` has a `Literal[...]` return hint that names the nodes.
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
        run = _Run(graph := self._graph(), task, state)
        try:
            for step in range(1, self.max_steps + 1):
                names = graph.schedule.ready(run.due)
                writes = run.run_nodes(names, step, self.max_workers)
                run.merge(writes, self.reducers)
                run.check(self.invariants, names)
                run.advance(names)
                if not run.due:
                    return run.finished()
            why = f"The nodes {sorted(run.due)} were still due after max_steps={self.max_steps}."
            return run.steps.unfinished(run.outcome(), "max_steps", why, self.best_effort)
        except (StateError, PatternError) as error:
            result = error.result if isinstance(error, PatternError) else run.steps.failed(error)
            result.value = detached(run.state)
            return result

    def draw_flow(self, pen: Pen) -> Part:
        """Draw the graph. A dashed arrow is one that a run need not take."""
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
            for target in graph.read_by[name]:
                if target not in follows and target not in branches:
                    pen.link(parts[name], parts[target], "read by", dashed=True)
        return Part(start.entry, parts[END].exits)

    def _may_read(self, keyword: str) -> bool:
        """Whether a keyword of `run` that looks like a misplaced setting is meant for the state.

        It is if a node or a route names it. A few, such as `model`, are also likely names for data,
        so for those it is enough that some function gets the whole state.
        """
        nodes, _, routes, _ = self._resolved()
        inputs = [each.input for each in nodes.values() if isinstance(each, PatternNode)]
        readers = [r.reader for r in (*nodes.values(), *routes) if not isinstance(r, PatternNode)]
        is_data = keyword in ("model", "store", "cache", "where")
        is_read = any(keyword in each.keys or (is_data and each.gets_all) for each in readers)
        return keyword in inputs or is_read

    def _graph(self) -> Graph:
        """The checked graph. It is built again only if the declarations have changed."""
        declared = self.nodes, self.node_options, self.edges, self.routes, self.entries
        if (built := self._built) is None or built[0] != declared:
            self._built = built = tuple(map(copy.copy, declared)), Graph(*self._resolved())
        return built[1]

    def _resolved(self) -> tuple[dict[str, Node], list[tuple[str, str]], list[Route], list[str]]:
        nodes = {k: node_for(k, v, **self.node_options.get(k, {})) for k, v in self.nodes.items()}
        return nodes, self.edges, [route_for(**route) for route in self.routes], [*self.entries]

    def _add(self, name: str, step: Any, **options: Any) -> Self:
        [step] = _nodes({name: step}).values()
        if name in self.nodes:
            raise ConfigError(f"There is already a node named {name!r}. Choose another name.")
        node_for(name, step, **options)  # only to refuse a wrong node now, and not at the first run
        self.nodes[name] = step
        if options := {k: v for k, v in options.items() if v not in (None, "input")}:
            self.node_options[name] = options
        return self

    def _add_route(self, after: str, choose: Any, **options: Any) -> Self:
        self.routes.extend(_routes([{"after": after, "choose": choose, **options}]))
        return self


class _Run:
    """One run of a workflow: its state, and which nodes are due.

    A method that fails raises `StateError`, or `PatternError` if a node or a route has failed.
    """

    def __init__(self, graph: Graph, task: str, keywords: Values) -> None:
        self.due = set(graph.entries)
        self._graph, self._task = graph, task
        self.state = {"input": str(task), **keywords}
        self._ran: set[str] = set()
        self._last_value: Any = None  # of the node that ran last
        # The task and, in a chat, the texts that nodes wrote, each in a form that carries its
        # origin. Nodes and routes get these in place of the plain texts in the state.
        self._tracked: Values = {"input": task} if self.state["input"] == task else {}
        self._in_chat = current_run().in_chat
        # Routes have a log of their own, so that the result lists only the nodes. The nodes' log
        # is made last, because a run that is stopped reports the work of its newest log.
        self._decisions = StepLog(None)
        self.steps = StepLog("workflow_steps", **chat_keywords(self.state))

    def run_nodes(self, names: list[str], step: int, max_workers: int | None) -> dict[str, Values]:
        """Run these nodes side by side, and return what each one writes, by its name."""
        nodes = [self._graph.nodes[name] for name in names]
        jobs = [node.job(self._task, self.state | self._tracked, self._skipped) for node in nodes]
        if len(jobs) == 1:
            results = [self.steps.need(*jobs[0], round=step)]
        else:
            results = self.steps.need_all(jobs, round=step, max_workers=max_workers)
        self._last_value = nodes[-1].value(results[-1])
        return {node.name: node.updates(each) for node, each in zip(nodes, results, strict=True)}

    def merge(self, writes: dict[str, Values], reducers: Reducers) -> None:
        """Apply the writes of one step to the state: all of them or, on an error, none."""
        changes: Values = {}
        writers: dict[str, str] = {}
        for node, updates in writes.items():
            for key, value in updates.items():
                if key in reducers:
                    before = changes if key in changes else self.state
                    value = _reduced(reducers[key], before, key, value, node)
                elif writers.setdefault(key, node) != node:
                    raise StateError(
                        f"The nodes {writers[key]!r} and {node!r} both wrote {key!r} in one step. "
                        f'Give it a reducer, such as Workflow(reducers={{{key!r}: "append"}}).'
                    )
                changes[key] = value
        self.state.update(changes)
        for node, updates in writes.items():
            for key in updates:
                self._tracked.pop(key, None)
                if self._in_chat and type(changes[key]) is str:
                    self._tracked[key] = self.steps.made_by(f"{node}: {key}", changes[key])

    def check(self, invariants: Iterable[Child], names: list[str]) -> None:
        """Check the invariants after these nodes. One fails with False, a reason, or an error."""
        for invariant in invariants:
            broken = f"The invariant {invariant.name} failed after {', '.join(map(repr, names))}"
            reason, error = self.steps.objection(invariant.target, detached(self.state))
            if error is not None:
                raise StateError(f"{broken}: {error!r}") from error
            if reason is not None:
                raise StateError(f"{broken}: {reason}" if reason else f"{broken}.")

    def advance(self, names: list[str]) -> None:
        """Mark these nodes as done. Make due what follows them, and what their routes choose."""
        self._ran.update(names)
        self.due.difference_update(names)
        for name in names:
            self.due.update(self._graph.follows[name])
            for route in self._graph.routes.get(name, ()):
                self.due.update(self._choice(route))

    def _choice(self, route: Route) -> list[str]:
        """The names of the nodes that a route chooses."""
        decide = route.child(self.state | self._tracked, self._skipped)
        choice = self._decisions.run(decide, self._task)
        if not choice.ok:
            error = f"{route.reader.what} failed: {choice.error}"
            raise PatternError(error, self.steps.failed(choice, error))
        for name in choice.value:
            if name not in self._graph.nodes:  # the choice is from the record, and the node is gone
                raise StateError(f"It chose {name!r}, but the nodes are {list(self._graph.nodes)}.")
        return list(choice.value)

    def _skipped(self, key: str) -> bool:
        return key in self._graph.nodes and key not in self._ran

    def finished(self) -> PatternResult:
        """The result when no node is due. A node may have set `state["stop_reason"]`."""
        reason = text_of(self.state.get("stop_reason")) or "done"
        told = f"A node set the stop reason to {reason!r}."
        if reason == "suspended":
            raise StateError(f"{told} To pause, call ask_human().")
        result = self.steps.finish(self.outcome(), reason)
        if reason in _NOT_OK:
            result.ok, result.error = False, told
        return result

    def outcome(self) -> PatternResult:
        """The answer and the state so far."""
        output = self.state.get("output")
        answer = text_of(self._last_value if output is None else output)
        return PatternResult(answer, value=detached(self.state))


def _reduced(reducer: str | Reducer, before: Values, key: str, value: Any, node: str) -> Any:
    """Combine the value that `node` wrote to `key` with the value that the key had `before`.

    A user's reducer is not called for a key's first value. It gets copies, so it may change them.
    """
    try:
        if isinstance(reducer, str):
            return _REDUCERS[reducer](before.get(key), value)
        if key not in before:
            return value
        return awaited(reducer(detached(before[key]), detached(value)))
    except ConfigError:
        raise
    except Exception as error:
        raise StateError(f"The reducer for {key!r} failed on {node!r}'s write: {error}") from error
