"""Guessing the branches of a route that has neither `to=` nor a `Literal` return annotation.

This file is frozen. Released programs rely on its guesses, and so do their paused runs, so even a
better guess would change which of their nodes run. Change it only to keep the same guesses on a
new Python. Where a guess is wrong, the remedy is `to=`.

The guess is read from the route's bytecode. If that does not show every name that the route can
return, each node that could be a branch is held back: it runs only if it is chosen or required.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

import attrs

from brain.authoring import warn
from brain.errors import ConfigError
from brain.patterns._workflow.agenda import Agenda
from brain.patterns._workflow.graph import Graph
from brain.patterns._workflow.nodes import FunctionNode, Node
from brain.patterns._workflow.routes import END, Route, as_list, plain_label
from brain.patterns._workflow.schedule import Links, reached, reverse

UNKNOWN: Final = object()
_NULL: Final = object()  # what the interpreter keeps beside a function that it is about to call
_MAX_INSTRUCTIONS: Final = 5000
_MAX_DEPTH: Final = 3
_IDLE: Final = ("NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
_GOTO: Final = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")

Stack = tuple[Any, ...]
Scope = Mapping[str, Any]
_ASK_FOR_TO = "List the branches: route(after=..., to=[...])."


class GuessingGraph(Graph):
    """A graph in which a route need not declare its branches.

    Attributes:
        held: For each node whose route may choose any name, the nodes that wait only for that.
        matched: For each node, those taken for its branches only because they fit an f-string.
    """

    def __init__(self, *declared: Any) -> None:
        self.held: dict[str, set[str]] = {}
        self.matched: dict[str, set[str]] = {}
        super().__init__(*declared)

    def check_choice(self, source: str, names: list[str]) -> None:
        for name in names:
            super().check_choice(source, [name])
            unforeseen = name in self._guessed_entries and name not in self.branches[source]
            if unforeseen and source not in reached([name], self._triggers()):
                raise ConfigError(
                    f"The route after {source!r} chose {name!r}, which had run at the start since "
                    f"nothing marked it as a branch. {_ASK_FOR_TO}"
                )

    def inputs(self, name: str) -> set[str]:
        """The nodes that lead to this one by parameters and edges, however far back."""
        return reached([name], self._sources) - {name}

    def _read_route(self, route: Route) -> None:
        if route.table is not None:
            super()._read_route(route)
            return
        source, found = route.after, _route_outcomes(route, self.nodes)
        choices = {tuple(_spelled(each, self.nodes)) for each in found if each is not None}
        seen = {name for choice in choices for name in choice}
        names = [name for name in (*self.nodes, END) if name in seen]
        before = reached([source], reverse(self._onward))
        takers = [n for n, needs in self._needs.items() if source in needs and before >= {*needs}]
        for name in names + takers:
            self.branches[source].setdefault(name, [])
        literal = {name for each in found for name in _spelled(each, ())}
        self.matched.setdefault(source, set()).update({*names} - literal - {*takers})
        # With one outcome it is a stub or a setting, which says nothing of the other branches.
        varies = len(choices) > 1 or any(isinstance(each, re.Pattern) for each in found)
        if not varies or None in seen:
            self.held[source] = set()

    def _find_entries(self, entries: list[str]) -> None:
        self._sources = {name: {*self.requires[name], *self._needs[name]} for name in self.nodes}
        self._hold_back(entries)
        super()._find_entries(entries)
        self._guessed_entries = {n for n in self.entries if not entries and self._is_decorated(n)}
        self._branch_to_unreached()

    def _required_branches(self, branches: set[str]) -> dict[str, set[str]]:
        return super()._required_branches(branches.union(*self.held.values()))

    def _link_parameters(self) -> None:
        super()._link_parameters()
        for source in self._undeclared():
            if unnamed := [n for n in self.reads[source] if n not in self.branches[source]]:
                found = reached(self.entries, self._triggers())
                self.branches[source].update({name: [] for name in unnamed if name not in found})

    def _hold_back(self, entries: list[str]) -> None:
        """A route that may choose any name gets, as branches, all that would run without it."""
        if not self.held:
            return
        declared = {name: set(targets) for name, targets in self._onward.items()}
        earlier = reverse(declared)
        gated = set[str]()  # the nodes that already run only if they are chosen
        for source in self.routes:
            before = reached([source], earlier)
            gated.update(name for name in declared[source] if before.issuperset(self._needs[name]))
        led = {*entries, *(name for targets in self.edges.values() for name in targets)}
        first, todo = next(iter(self.nodes)), list(self.held)
        while todo:
            started = reached(entries or self._roots(), self._onward)
            source = next((name for name in todo if name in started), todo[0])
            todo.remove(source)
            before = reached([source, *self.requires[source]], reverse(self._onward))
            heads = [
                name
                for name, needs in self._needs.items()
                if (self._is_decorated(name) or name == first)
                and not (name in before or name in led or name in gated)
                and before.issuperset(needs)
            ]
            self.branches[source].update({n: [] for n in heads if n not in self.branches[source]})
            self._onward[source].update(heads)
            decided = reached(declared[source], declared)
            held = reached(heads, declared, lambda name: name not in gated) - decided
            self._check_joins(source, held.difference(*self.held.values()), declared)
            self.held[source] = held

    def _check_joins(self, source: str, held: set[str], declared: Links) -> None:
        """Refuse a join of a branch that reads `source` and a held node, which may be no branch."""
        takers = [name for name in declared[source] if source in self._needs[name]]
        decided = reached(takers, declared)
        for join, needs in self._needs.items():
            branches = [need for need in needs if need in decided]
            for name in (need for need in needs if need in held & self.requires[join]):
                if any(name not in self.inputs(branch) for branch in branches):
                    raise ConfigError(
                        f"{join!r} needs {name!r}, which may or may not be a branch of the route "
                        f"after {source!r}. {_ASK_FOR_TO}"
                    )

    def _branch_to_unreached(self) -> None:
        """A route without a table may name any node, so it is the way to those with no other."""
        found = reached(self.entries, self._onward)
        source = next((name for name in self._undeclared() if name in found), None)
        if source is None:
            return
        for name in dict.fromkeys([*self._without_sources(), *self.nodes]):
            if name not in found and not self._needs[name]:
                self.branches[source].setdefault(name, [])
                self._onward[source].add(name)
                found |= reached([name], self._onward)

    def _undeclared(self) -> list[str]:
        """The nodes that have a route without a table."""
        return [n for n, routes in self.routes.items() if any(r.table is None for r in routes)]


class GuessingAgenda(Agenda):
    """An agenda that also runs the held nodes which a chosen node requires."""

    _graph: GuessingGraph

    def __init__(self, graph: GuessingGraph) -> None:
        super().__init__(graph)
        self._unplanned: set[str] = set()  # due by a computed name, which the schedule cannot see
        self._only_required: set[str] = set()  # due only because a chosen node requires them

    def ready(self) -> list[str]:
        waiting = {name for name in self._unplanned if self.due & self._graph.inputs(name)}
        return self._graph.schedule.ready(self.due - waiting or self.due)

    def finish(self, names: list[str], step: int) -> None:
        super().finish(names, step)
        self._unplanned.difference_update(names)
        self._only_required.difference_update(names)

    def choose(self, source: str, names: list[str]) -> None:
        super().choose(source, names)
        self._only_required.difference_update(names)
        if (held := self._graph.held.get(source)) is None:
            return
        requires = self._graph.requires
        starts = [need for name in names for need in requires[name]]
        needed = reached(starts, requires, lambda name: name in held and self._is_stale(name))
        self._only_required |= needed - self.due
        self._unplanned.update(names, needed)
        self.due |= needed

    def warn_of_skipped(self) -> None:
        """Name the nodes that did not run, and that only a guess made branches."""
        for source, matched in self._graph.matched.items():
            guessed = matched.union(self._graph.held.get(source, ()))
            if skipped := sorted(filter(self.is_unrun, guessed)):
                warn(
                    f"The nodes {skipped} did not run, as they were guessed to be branches of the "
                    f"route after {source!r}, which has no to=. {_ASK_FOR_TO}"
                )

    def _after(self, name: str) -> list[str]:
        # The other nodes that read a required one may be branches that were not chosen.
        return self._graph.edges[name] if name in self._only_required else super()._after(name)

    def _is_stale(self, name: str) -> bool:
        last = self._ran.get(name, 0)
        return not last or any(self._ran.get(each, 0) > last for each in self._graph.inputs(name))


def _route_outcomes(route: Route, nodes: Mapping[str, Node]) -> list[Any]:
    """What a route can return, given each text that its node can return if those are known."""
    before = nodes[route.after]
    givens: list[Scope] = [{}]
    if route.after in route.reader.keys and isinstance(before, FunctionNode):
        values = _outcomes(before.reader.function, {}) if before.reader.by_name else []
        if values and all(isinstance(value, str | enum.Enum) for value in values):
            givens = [{route.after: value} for value in dict.fromkeys(values)]
    return [each for given in givens for each in _outcomes(route.reader.function, given)]


def _spelled(outcome: Any, nodes: Iterable[str]) -> Iterator[str | None]:
    """The names that an outcome stands for, with None for one that could be any."""
    for label in map(plain_label, as_list(outcome)):
        if isinstance(label, re.Pattern):
            yield from filter(label.fullmatch, nodes)
        else:
            yield label if isinstance(label, str) else None


@attrs.frozen
class _Table:
    """A dict, or its `get` method."""

    values: tuple[Any, ...]


@attrs.frozen
class _Variable:
    """The unknown value of a local variable, which a test with `in` may yet pin down."""

    name: str


@attrs.frozen
class _Test:
    """The result of a test with `in`. No other value rules out a path, as a setting may change."""

    passed: bool


@attrs.frozen
class _Result:
    """What a helper gives. Its code is read only if this is returned."""

    function: Callable[..., Any]


def _outcomes(function: Callable[..., Any], given: Scope, depth: int = 0) -> list[Any]:
    """What `function` can return when it is `given` some arguments.

    Every path through its code is followed, without running it. An f-string comes as a regular
    expression. What is not understood, such as an instruction of a newer Python, is `UNKNOWN`.
    """
    found = []
    helpers: dict[Callable[..., Any], None] = {}  # each once, in order
    for value in _returned(function, given) if depth <= _MAX_DEPTH else [UNKNOWN]:
        if isinstance(value, _Result):
            helpers[value.function] = None
        else:
            found.append(value)
    return found + [value for helper in helpers for value in _outcomes(helper, {}, depth + 1)]


def _returned(function: Callable[..., Any], given: Scope) -> list[Any]:
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        return [UNKNOWN]
    code = dis.Bytecode(function)
    ops = list(code)
    index = {op.offset: i for i, op in enumerate(ops)}
    outer = _outer(function, ops)
    # A handler and a loop's next lap are each followed once, with nothing known.
    restarts = {entry.target for entry in getattr(code, "exception_entries", ())}
    restarts |= {op.argval for op in ops if op.opcode in dis.hasjrel and op.argval <= op.offset}
    paths: list[tuple[int, Stack, Scope]] = [(index[at], (), {}) for at in sorted(restarts)]
    paths.append((0, (), given))
    found = [UNKNOWN] if inspect.isgeneratorfunction(function) else []
    for _ in range(_MAX_INSTRUCTIONS):
        if not paths:
            return found
        at, stack, scope = paths.pop()
        op = ops[at]
        if op.opname in ("RETURN_VALUE", "RETURN_CONST"):
            found.append(op.argval if op.opname == "RETURN_CONST" else _split(stack, 1)[1][0])
        elif op.opcode in dis.hasjrel:
            for jump in _jump_choices(op, stack):
                if not jump or op.argval > op.offset:
                    to = index[op.argval] if jump else at + 1
                    paths.append((to, _stack_after(op, stack, jump), scope))
        elif op.opname not in ("RAISE_VARARGS", "RERAISE"):
            paths += [(at + 1, *state) for state in _step(op, stack, scope, outer)]
    return [*found, UNKNOWN]


def _outer(function: Any, ops: list[dis.Instruction]) -> Scope:
    """The globals and closed-over variables that the function does not assign."""
    code = function.__code__
    outer = {**function.__globals__, **dict.fromkeys(code.co_freevars + code.co_cellvars, UNKNOWN)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            outer[name] = cell.cell_contents
    return outer | {
        op.argval: UNKNOWN for op in ops if op.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }


def _jump_choices(op: dis.Instruction, stack: Stack) -> list[bool]:
    """Whether a jump is taken: yes, no, or either."""
    if op.opname in _GOTO:
        return [True]
    top = _split(stack, 1)[1][0]
    if isinstance(top, _Test) and op.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return [top.passed == op.opname.endswith("IF_TRUE")]
    return [True, False]


def _step(
    op: dis.Instruction, stack: Stack, scope: Scope, outer: Scope
) -> Iterator[tuple[Stack, Scope]]:
    """Each state that an instruction may leave."""
    name, count = op.opname, op.arg or 0

    def loaded(rest: Stack, value: Any) -> Stack:
        nulls = len(stack) + dis.stack_effect(op.opcode, op.arg) - len(rest) - 1
        return (*rest, *[_NULL] * nulls, value)

    rest, (below, top) = _split(stack, 2)
    if name in _IDLE:
        yield stack, scope
    elif name in ("LOAD_CONST", "PUSH_NULL"):
        yield (*stack, op.argval if name == "LOAD_CONST" else _NULL), scope
    elif name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        yield loaded(stack, _constant(outer.get(op.argval, UNKNOWN))), scope
    elif name in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"):
        yield (*stack, scope.get(op.argval, _Variable(op.argval))), scope
    elif name == "STORE_FAST":  # once it has a name, a list or a dict can be changed
        kept = top if isinstance(top, str | enum.Enum | re.Pattern) else UNKNOWN
        yield (), {**scope, op.argval: kept}
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield loaded(stack[:-1], _attribute(top, op.argval)), scope
    elif name in ("BUILD_LIST", "BUILD_TUPLE"):
        rest, items = _split(stack, count)
        yield (*rest, list(items)), scope
    elif name == "LIST_EXTEND" and count == 1 and (type(below), type(top)) == (list, tuple):
        yield (*rest, [*below, *top]), scope
    elif name == "BUILD_STRING":
        rest, items = _split(stack, count)
        parts = [re.escape(item) if isinstance(item, str) else ".*" for item in items]
        yield (*rest, UNKNOWN if set(parts) == {".*"} else re.compile("".join(parts))), scope
    elif name == "BUILD_MAP" and count:
        rest, items = _split(stack, 2 * count)
        yield (*rest, _Table(items[1::2])), scope
    elif name == "BUILD_CONST_KEY_MAP":
        rest, items = _split(stack, count + 1)
        yield (*rest, _Table(items[:-1])), scope
    elif isinstance(below, _Table) and (
        name == "BINARY_SUBSCR" or (name, op.argrepr) == ("BINARY_OP", "[]")
    ):
        yield from (((*rest, value), scope) for value in below.values)
    elif name == "CONTAINS_OP" and isinstance(below, _Variable) and type(top) in (tuple, frozenset):
        for item in sorted(top, key=repr):
            yield (*rest, _Test(not count)), {**scope, below.name: item}
        yield (*rest, _Test(bool(count))), scope
    elif name == "CALL":
        rest, (first, second, *arguments) = _split(stack, count + 2)
        called = second if first is _NULL else first
        yield from (((*rest, value), scope) for value in _results(called, arguments))
    elif name == "COPY" and count == 1:
        yield (*stack, top), scope
    else:
        yield _stack_after(op, stack, False), {} if "STORE_FAST" in name else scope


def _stack_after(op: dis.Instruction, stack: Stack, jump: bool) -> Stack:
    """The stack after any other instruction, without the values that it may have written."""
    effect = dis.stack_effect(op.opcode, op.arg, jump=jump)
    if op.opname.startswith(("POP_JUMP", "POP_TOP", "JUMP")):
        return _split(stack, -effect)[0]
    if op.opname.startswith(("SWAP", "UNPACK")) or op.opname.endswith(("APPEND", "ADD")):
        return ()
    return (*_split(stack, max(1, 1 - effect))[0], *[UNKNOWN] * max(1, 1 + effect))


def _split(stack: Stack, count: int) -> tuple[Stack, Stack]:
    """The stack without its top `count` values, and those values."""
    stack = (UNKNOWN,) * (count - len(stack)) + stack
    return stack[: len(stack) - count], stack[len(stack) - count :]


def _constant(value: Any) -> Any:
    """A list, a set, an empty dict or None is no constant: it may be filled as runs go by."""
    if type(value) is dict and value:
        return _Table(tuple(tuple(v) if type(v) is list else v for v in value.values()))
    return UNKNOWN if value is None or isinstance(value, list | set) else value


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, _Table):
        return owner if name == "get" else UNKNOWN
    if isinstance(owner, enum.EnumType):
        return owner.__members__.get(name, UNKNOWN)
    if isinstance(owner, enum.Enum):
        return owner.value if name == "value" else UNKNOWN
    if inspect.ismodule(owner) or inspect.isclass(owner):
        return _constant(vars(owner).get(name, UNKNOWN))
    return UNKNOWN


def _results(called: Any, arguments: list[Any]) -> list[Any]:
    if isinstance(called, _Table):
        return [*called.values, arguments[1] if len(arguments) > 1 else None]
    if isinstance(called, enum.EnumType):
        return list(called.__members__.values())
    return [_Result(called) if inspect.isfunction(called) else UNKNOWN]
