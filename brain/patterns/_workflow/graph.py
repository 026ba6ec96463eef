"""One checked graph from a workflow's nodes, parameters, edges and routes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from brain.errors import ConfigError
from brain.patterns._workflow.nodes import FunctionNode, Node
from brain.patterns._workflow.routes import END, Route
from brain.patterns._workflow.schedule import Links, Schedule, reached, reverse
from brain.patterns._workflow.state import StateError


class Graph:
    """What was declared, resolved. Every run of the workflow shares it.

    Attributes:
        entries: The nodes that start a run.
        follows: For each node, those that become due whenever it has run.
        reads: For each node, those that wait for its value but are made due by something else.
        routes: For each node, the routes after it.
        branches: For each node, what its routes may choose, END included, with the labels.
        edges: For each node, those that an edge leads to.
        requires: For each node, those that it or its routes cannot do without.
        held: For each node whose route may choose any name, the nodes that wait only for that.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        edges: list[tuple[str, str]],
        routes: list[Route],
        entries: list[str],
    ) -> None:
        self.nodes = dict(nodes)
        self._check_names(edges, routes, entries)
        self.routes: dict[str, list[Route]] = {}
        for route in routes:
            self.routes.setdefault(route.after, []).append(route)
        self.follows: dict[str, list[str]] = {name: [] for name in nodes}
        self.reads: dict[str, list[str]] = {name: [] for name in nodes}
        self.branches: dict[str, dict[str, list[str]]] = {n: {} for n in nodes if n in self.routes}
        # What comes after what on a first pass. It tells a branch from a way back.
        self._onward: dict[str, set[str]] = {name: set() for name in nodes}
        self._needs: dict[str, list[str]] = {name: [] for name in nodes}
        self.held: dict[str, set[str]] = {}

        for source, target in edges:
            if target != END:
                self.follows[source].append(target)
                self._onward[source].add(target)
        self.edges = {name: list(targets) for name, targets in self.follows.items()}
        self._read_parameters(later=False)
        for source in self.branches:
            self._read_routes(source, entries)
        self.requires = self._requirements()
        self._sources = {name: {*self.requires[name], *self._needs[name]} for name in nodes}
        self._hold_back(entries)
        self._read_parameters(later=True)
        self.entries = entries or self._roots()
        self._guessed = {name for name in self.entries if not entries and self._is_decorated(name)}
        self._adopt_strays()
        self._link_parameters()

        chosen = {(a, b) for a, targets in self.branches.items() for b in targets if b != END}
        links = self._triggers()
        self._check_reachable(links)
        for source, targets in self.reads.items():
            links[source].update(targets)
        for route in routes:  # a route waits for what it reads, so its node does
            for key in route.reader.keys:
                if key != route.after and key in nodes and key not in reached([route.after], links):
                    links[key].add(route.after)
        self.schedule = Schedule(links, self.entries, chosen)

    def check_choice(self, source: str, names: list[str]) -> None:
        for name in names:
            if name not in self.nodes:
                raise StateError(f"It chose {name!r}, but the nodes are {list(self.nodes)}.")
            if self._started_unasked(source, name):
                raise ConfigError(
                    f"The route after {source!r} chose {name!r}, which had run at the start since "
                    "nothing marked it as a branch. List the branches: route(after=..., to=[...])."
                )

    def inputs(self, name: str) -> set[str]:
        """The nodes that lead to this one by parameters and edges, however far back."""
        return reached([name], self._sources) - {name}

    def _started_unasked(self, source: str, name: str) -> bool:
        if name not in self._guessed or name in self.branches[source]:
            return False
        return source not in reached([name], self._triggers())

    def _keys(self, name: str) -> dict[str, bool]:
        node = self.nodes[name]
        return node.reader.keys if isinstance(node, FunctionNode) else {}

    def _is_decorated(self, name: str) -> bool:
        node = self.nodes[name]
        return isinstance(node, FunctionNode) and node.reader.by_name

    def _read_parameters(self, *, later: bool) -> None:
        """A parameter with a default that would close a cycle only reads the lap before.

        `later` takes those that name a node added later, which are the likeliest to do so.
        """
        rank = {name: rank for rank, name in enumerate(self.nodes)}
        for name in self.nodes:
            for key, required in self._keys(name).items():
                if key not in rank or key == name:
                    continue
                if later != (not required and rank[key] > rank[name]):
                    continue
                if required or key not in reached([name], self._onward):
                    self._needs[name].append(key)
                    self._onward[key].add(name)

    def _read_routes(self, source: str, entries: list[str]) -> None:
        branches = self.branches[source]
        for route in self.routes[source]:
            for label, names in (route.table or {}).items():
                for name in names:
                    branches.setdefault(name, []).extend([] if label == name else [str(label)])
            if route.table is None:
                names, complete = route.foreseen(self.nodes)
                before = reached([source], reverse(self._onward))
                for name, needs in self._needs.items():
                    if source in needs and before.issuperset(needs):
                        names.append(name)
                branches.update({name: [] for name in names if name not in branches})
                if not complete:
                    self.held[source] = set()
        for name in branches:
            if name != END and name not in entries and source not in reached([name], self._onward):
                self._onward[source].add(name)

    def _requirements(self) -> dict[str, set[str]]:
        requires = reverse(self.edges)
        for name in self.nodes:
            requires[name].update(need for need in self._needs[name] if self._keys(name)[need])
            for route in self.routes.get(name, ()):
                read = self.nodes.keys() & route.reader.keys
                requires[name] |= read - reached([name], self._onward)
        return requires

    def _hold_back(self, entries: list[str]) -> None:
        """A route that may choose any name gets, as branches, all that would run without it."""
        if not self.held:
            return
        declared = {name: set(targets) for name, targets in self._onward.items()}
        earlier = reverse(declared)
        gated = set[str]()  # the nodes that nothing but a choice makes due as it is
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
        """Beside a branch that takes the route's node, one that does not may well be no branch."""
        takers = [name for name in declared[source] if source in self._needs[name]]
        decided = reached(takers, declared)
        for join, needs in self._needs.items():
            branches = [need for need in needs if need in decided]
            for name in (need for need in needs if need in held & self.requires[join]):
                if any(name not in self.inputs(branch) for branch in branches):
                    raise ConfigError(
                        f"{join!r} needs {name!r}, which may or may not be a branch of the route "
                        f"after {source!r}. List the branches: route(after=..., to=[...])."
                    )

    def _unled(self) -> list[str]:
        led = set[str]().union(*self._onward.values())
        return [name for name in self.nodes if name not in led]

    def _roots(self) -> list[str]:
        first = next(iter(self.nodes))
        roots = [name for name in self._unled() if self._is_decorated(name) or name == first]
        if roots or self._needs[first]:
            return roots
        return [first]

    def _adopt_strays(self) -> None:
        """A route without a table may name any node, so it is the way to those with no other."""
        found = reached(self.entries, self._onward)
        source = next((name for name in self._open() if name in found), None)
        if source is None:
            return
        for name in dict.fromkeys([*self._unled(), *self.nodes]):
            if name not in found and not self._needs[name]:
                self.branches[source].setdefault(name, [])
                self._onward[source].add(name)
                found |= reached([name], self._onward)

    def _open(self) -> list[str]:
        """The nodes that have a route without a table."""
        return [n for n, routes in self.routes.items() if any(r.table is None for r in routes)]

    def _link_parameters(self) -> None:
        """Decide which dependencies make a node due. None may go round a route's decision."""
        earlier = reverse(self._onward)
        choosers: dict[str, list[str]] = {name: [] for name in self.nodes}
        after = functools.cache(lambda source: reached([source], self._onward))
        for source, branches in self.branches.items():
            for name in self._onward[source]:
                if name in branches or source in self._needs[name]:
                    choosers[name].append(source)
        gates = self._gates(
            {name for name in self.nodes if choosers[name]}.union(*self.held.values())
        )
        for name, needs in self._needs.items():
            implied: set[str] = set()
            if self.routes and len(needs) > 1:
                required = [need for need in needs if self._keys(name)[need]]
                starts = [source for need in required for source in earlier[need]]
                implied = reached(starts, earlier, name.__ne__)
                implied |= {n for n in needs if any(gates[n] < gates[other] for other in required)}
                implied = set() if implied.issuperset(needs) else implied
            for need in needs:
                by_route = (
                    need in self.routes
                    or (choosers[name] and not any(need in after(each) for each in choosers[name]))
                    or any(name in self.branches[c] and c in after(need) for c in choosers[name])
                )
                (self.reads if by_route or need in implied else self.follows)[need].append(name)
        for source in self._open():
            if unnamed := [n for n in self.reads[source] if n not in self.branches[source]]:
                found = reached(self.entries, self._triggers())
                self.branches[source].update({name: [] for name in unnamed if name not in found})

    def _gates(self, branches: set[str]) -> dict[str, set[str]]:
        """For each node, the branches that it rests on."""
        gates: dict[str, set[str]] = {name: set() for name in self.nodes}
        required_by = reverse(self.requires)
        for branch in branches:
            for name in reached([branch], required_by):
                gates[name].add(branch)
        return gates

    def _triggers(self) -> dict[str, set[str]]:
        return {n: {*self.follows[n], *self.branches.get(n, ())} - {END} for n in self.nodes}

    def _check_names(
        self, edges: list[tuple[str, str]], routes: list[Route], entries: list[str]
    ) -> None:
        if not self.nodes:
            raise ConfigError("This Workflow has no nodes. Add one with @flow.node or add_node().")
        self._check_known("set_entry()", entries)
        for source, target in edges:
            names = [source] if target == END else [source, target]
            self._check_known(f"The edge {source!r} -> {target!r}", names)
        for route in routes:
            names = [name for each in (route.table or {}).values() for name in each if name != END]
            self._check_known(route.reader.what, [route.after, *names])

    def _check_known(self, what: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.nodes:
                raise ConfigError(
                    f"{what} names the unknown node {name!r}. The nodes are {list(self.nodes)}."
                )

    def _check_reachable(self, links: dict[str, set[str]]) -> None:
        found = reached(self.entries, links)
        if lost := [name for name in self.nodes if name not in found]:
            start = f"from {self.entries}" if self.entries else "as each waits for another"
            raise ConfigError(
                f"The nodes {lost} are unreachable {start}. "
                "Lead to them with an edge or a route, or name them in set_entry()."
            )
