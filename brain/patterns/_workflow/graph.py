"""One checked graph from a workflow's nodes, parameters, edges and routes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from brain.errors import ConfigError
from brain.patterns._workflow.nodes import FunctionNode, Node
from brain.patterns._workflow.routes import END, Route
from brain.patterns._workflow.schedule import Schedule, reached, reverse
from brain.patterns._workflow.state import StateError


class Graph:
    """How a workflow's nodes lead to each other. Every run of the workflow shares it.

    Attributes:
        entries: The nodes that start a run.
        follows: For each node, those that become due whenever it has run.
        reads: For each node, those that wait for its value but are made due by something else.
        routes: For each node, the routes after it.
        branches: For each node, what its routes may choose, END included, with the labels.
        edges: For each node, those that an edge leads to.
        requires: For each node, those that it or its routes cannot do without.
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
        # The links without those that close a loop, and the nodes that each one's parameters name.
        self._onward: dict[str, set[str]] = {name: set() for name in nodes}
        self._needs: dict[str, list[str]] = {name: [] for name in nodes}

        for source, target in edges:
            if target != END:
                self.follows[source].append(target)
                self._onward[source].add(target)
        self.edges = {name: list(targets) for name, targets in self.follows.items()}
        self._read_parameters(later=False)
        for source in self.branches:
            self._read_routes(source, entries)
        self.requires = self._requirements()
        self._find_entries(entries)
        self._link_parameters()

        chosen = {(a, b) for a, targets in self.branches.items() for b in targets if b != END}
        links = self._triggers()
        self._check_reachable(links)
        for source, targets in self.reads.items():
            links[source].update(targets)
        for route in routes:  # a route's node waits for all that the route reads
            for key in route.reader.keys:
                if key != route.after and key in nodes and key not in reached([route.after], links):
                    links[key].add(route.after)
        self.schedule = Schedule(links, self.entries, chosen)

    def check_choice(self, source: str, names: list[str]) -> None:
        for name in names:
            if name not in self.nodes:
                raise StateError(f"It chose {name!r}, but the nodes are {list(self.nodes)}.")

    def _keys(self, name: str) -> dict[str, bool]:
        node = self.nodes[name]
        return node.reader.keys if isinstance(node, FunctionNode) else {}

    def _is_decorated(self, name: str) -> bool:
        node = self.nodes[name]
        return isinstance(node, FunctionNode) and node.reader.by_name

    def _read_parameters(self, *, later: bool) -> None:
        """Make each parameter that names a node a dependency on that node.

        One with a default is no dependency if that would close a loop: it reads the previous
        lap's value. Those that name a node added later most often do, so they are read in a
        second pass, with `later`.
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
        """A branch comes after its route, unless it is an entry or leads back to the route."""
        for route in self.routes[source]:
            self._read_route(route)
        for name in self.branches[source]:
            if name != END and name not in entries and source not in reached([name], self._onward):
                self._onward[source].add(name)

    def _read_route(self, route: Route) -> None:
        for label, names in (route.table or {}).items():
            for name in names:
                labels = self.branches[route.after].setdefault(name, [])
                labels += [] if label == name else [str(label)]

    def _requirements(self) -> dict[str, set[str]]:
        requires = reverse(self.edges)
        for name in self.nodes:
            requires[name].update(need for need in self._needs[name] if self._keys(name)[need])
            for route in self.routes.get(name, ()):
                read = self.nodes.keys() & route.reader.keys
                requires[name] |= read - reached([name], self._onward)
        return requires

    def _find_entries(self, entries: list[str]) -> None:
        self._read_parameters(later=True)
        self.entries = entries or self._roots()

    def _without_sources(self) -> list[str]:
        led = set[str]().union(*self._onward.values())
        return [name for name in self.nodes if name not in led]

    def _roots(self) -> list[str]:
        first = next(iter(self.nodes))
        roots = [
            name for name in self._without_sources() if self._is_decorated(name) or name == first
        ]
        if roots or self._needs[first]:
            return roots
        return [first]

    def _link_parameters(self) -> None:
        """Sort each dependency into `follows` or `reads`.

        It only `reads` if making the node due would run it although a route did not choose it.
        """
        earlier = reverse(self._onward)
        choosers: dict[str, list[str]] = {name: [] for name in self.nodes}
        after = functools.cache(lambda source: reached([source], self._onward))
        for source, branches in self.branches.items():
            for name in self._onward[source]:
                if name in branches or source in self._needs[name]:
                    choosers[name].append(source)
        under = self._required_branches({name for name in self.nodes if choosers[name]})
        for name, needs in self._needs.items():
            implied: set[str] = set()
            if self.routes and len(needs) > 1:
                required = [need for need in needs if self._keys(name)[need]]
                starts = [source for need in required for source in earlier[need]]
                implied = reached(starts, earlier, name.__ne__)
                implied |= {n for n in needs if any(under[n] < under[other] for other in required)}
                implied = set() if implied.issuperset(needs) else implied
            for need in needs:
                by_route = (
                    need in self.routes
                    or (choosers[name] and not any(need in after(each) for each in choosers[name]))
                    or any(name in self.branches[c] and c in after(need) for c in choosers[name])
                )
                (self.reads if by_route or need in implied else self.follows)[need].append(name)

    def _required_branches(self, branches: set[str]) -> dict[str, set[str]]:
        """For each node, the branches that it requires, directly or through other nodes."""
        under: dict[str, set[str]] = {name: set() for name in self.nodes}
        required_by = reverse(self.requires)
        for branch in branches:
            for name in reached([branch], required_by):
                under[name].add(branch)
        return under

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
