"""The shape of a workflow: which node leads to which, and when each node may run.

`Graph` combines the four ways to link nodes (parameters, edges, routes and entries), and refuses
a graph with an unknown or unreachable node. `Schedule` decides which of the nodes that are due run
next. A node is *due* once an earlier node or a route has called for it, and *ready* once it has
nothing left to wait for.

Both depend only on what was declared, and keep nothing of a run. So a resume that replays the
routes' choices gets the same order of nodes. For the same reason, any change to that order breaks
runs that are paused in a store.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from brain.errors import ConfigError
from brain.patterns._workflow.nodes import END, FunctionNode, Node, Route

Links = Mapping[str, Collection[str]]  # for each node's name, the nodes that it links to
Sources = Mapping[str, set[str]]  # for each node's name, the nodes that link to it


class Graph:
    """How a workflow's nodes lead to each other. Every run of the workflow shares it.

    Attributes:
        nodes: The nodes by name, in the order that they were added.
        entries: The nodes that start a run.
        follows: For each node, the nodes that become due whenever it has run.
        read_by: For each node, the nodes that read its value but do not become due when it has
            run. They wait for it if something else, such as a route, makes them due.
        routes: For each node that has routes, those routes.
        branches: For each node that has routes, what they may choose (`END` included), with the
            labels that a diagram shows for each choice.
        schedule: Decides which of the due nodes are ready.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        edges: list[tuple[str, str]],
        routes: list[Route],
        entries: list[str],
    ) -> None:
        self.nodes = dict(nodes)
        _check_names(nodes, edges, routes, entries)
        self._readers = {n: it.reader for n, it in nodes.items() if isinstance(it, FunctionNode)}
        self.routes: dict[str, list[Route]] = {}
        for route in routes:
            self.routes.setdefault(route.after, []).append(route)
        self.follows: dict[str, list[str]] = {name: [] for name in nodes}
        self.read_by: dict[str, list[str]] = {name: [] for name in nodes}
        self.branches: dict[str, dict[str, list[str]]] = {n: {} for n in nodes if n in self.routes}
        # For each node, the nodes that come directly after it, by an edge, a route or a parameter.
        # Branches and optional parameters that would close a loop are left out.
        self._onward: dict[str, set[str]] = {name: set() for name in nodes}
        # For each node, the nodes that it depends on because its parameters name them.
        self._needs: dict[str, list[str]] = {name: [] for name in nodes}

        # The order matters: whether a link would close a loop depends on the links made before it.
        for source, target in edges:
            if target != END:
                self.follows[source].append(target)
                self._onward[source].add(target)
        self._add_dependencies(second_pass=False)
        for source in self.branches:
            self._add_branches(source, entries)
        requires = self._requirements()
        self._add_dependencies(second_pass=True)
        self.entries = entries or self._default_entries()
        self._classify_dependencies(requires)
        self.schedule = self._checked_schedule(routes)

    def _add_dependencies(self, *, second_pass: bool) -> None:
        """Make each parameter that names a node a dependency on that node.

        A parameter with a default makes no dependency if that would close a loop. It then reads
        the value from the loop's previous iteration. A loop is most likely where such a parameter
        names a node that was added later, so those are left for the second pass, when all other
        links are known.
        """
        rank = {name: rank for rank, name in enumerate(self.nodes)}
        for name, reader in self._readers.items():
            for key, required in reader.keys.items():
                if key not in rank or key == name:
                    continue
                is_deferred = not required and rank[key] > rank[name]
                if is_deferred != second_pass:
                    continue
                if required or key not in _reached([name], self._onward):
                    self._needs[name].append(key)
                    self._onward[key].add(name)

    def _required(self, name: str) -> list[str]:
        """The nodes that a node depends on through parameters with no default."""
        return [need for need in self._needs[name] if self._readers[name].keys[need]]

    def _add_branches(self, source: str, entries: list[str]) -> None:
        """Record what the routes after `source` may choose.

        A branch is ordered after `source`, unless it is an entry or it loops back to `source`.
        """
        for route in self.routes[source]:
            for label, names in route.table.items():
                for name in names:
                    labels = self.branches[source].setdefault(name, [])
                    labels += [] if label == name else [str(label)]
        for name in self.branches[source]:
            if name != END and name not in entries and source not in _reached([name], self._onward):
                self._onward[source].add(name)

    def _requirements(self) -> dict[str, set[str]]:
        """For each node, the nodes that it cannot do without.

        Those are the sources of its edges, the nodes that its required parameters name, and the
        nodes that its routes read, unless they come after it.
        """
        requires = _reverse(self.follows)  # so far, `follows` has only the edges
        for name in self.nodes:
            requires[name].update(self._required(name))
            for route in self.routes.get(name, ()):
                read = self.nodes.keys() & route.reader.keys
                requires[name] |= read - _reached([name], self._onward)
        return requires

    def _default_entries(self) -> list[str]:
        """The nodes that start a run if `set_entry` was not called.

        The candidates are the first node and each `@flow.node`, and those that nothing leads to are
        taken. If something leads to all of them, as in a cycle of edges, the first node starts the
        run, unless its parameters make it wait for another.
        """
        first = next(iter(self.nodes))
        led_to = set[str]().union(*self._onward.values())
        decorated = [name for name, reader in self._readers.items() if reader.by_name]
        roots = [name for name in dict.fromkeys([first, *decorated]) if name not in led_to]
        return roots if roots or self._needs[first] else [first]

    def _classify_dependencies(self, requires: Links) -> None:
        """Put each dependency in `follows` or in `read_by`.

        A node normally becomes due when a node that it depends on has run. But that must not start
        a branch that no route chose, or a node that requires such a branch. In those cases the node
        only waits for the dependency's value, and something else has to make it due.
        """
        earlier = _reverse(self._onward)
        # A node, and all the nodes that come after it.
        after = functools.cache(lambda source: _reached([source], self._onward))
        # For each node, the nodes whose routes decide whether it runs.
        choosers: dict[str, list[str]] = {name: [] for name in self.nodes}
        for source, branches in self.branches.items():
            for name in self._onward[source]:
                if name in branches or source in self._needs[name]:
                    choosers[name].append(source)
        # For each node, the branches that it requires, directly or through other nodes.
        branches_of: dict[str, set[str]] = {name: set() for name in self.nodes}
        required_by = _reverse(requires)
        for branch in self.nodes:
            for name in _reached([branch], required_by) if choosers[branch] else ():
                branches_of[name].add(branch)

        for name, needs in self._needs.items():
            redundant = self._redundant_needs(name, earlier, branches_of)
            deciders = choosers[name]
            for need in needs:
                only_waits = (
                    need in redundant
                    # The dependency has routes, and only they say what runs after it.
                    or need in self.routes
                    # The node is a branch, and the dependency runs whatever the routes choose.
                    or (deciders and not any(need in after(each) for each in deciders))
                    # The node is a branch, and the dependency leads to the route that chooses it.
                    or any(name in self.branches[each] and each in after(need) for each in deciders)
                )
                (self.read_by if only_waits else self.follows)[need].append(name)

    def _redundant_needs(
        self, name: str, earlier: Links, branches_of: dict[str, set[str]]
    ) -> set[str]:
        """The dependencies that must not make a node due, because a required one will.

        A dependency is redundant if it comes before a required one, or if it needs only some of
        the branches that a required one needs. Either way, it may run although the required one
        does not. At least one dependency is always left to make the node due.
        """
        needs = self._needs[name]
        if not self.routes or len(needs) < 2:
            return set()
        required = self._required(name)
        starts = [source for need in required for source in earlier[need]]
        redundant = _reached(starts, earlier, name.__ne__)
        redundant |= {n for n in needs if any(branches_of[n] < branches_of[r] for r in required)}
        return set() if redundant.issuperset(needs) else redundant

    def _checked_schedule(self, routes: list[Route]) -> Schedule:
        """Check that every node can become due, and then schedule all the links."""
        links = {n: {*self.follows[n], *self.branches.get(n, ())} - {END} for n in self.nodes}
        found = _reached(self.entries, links)
        if lost := [name for name in self.nodes if name not in found]:
            start = f"from {self.entries}" if self.entries else "as each waits for another"
            raise ConfigError(
                f"The nodes {lost} are unreachable {start}. "
                "Lead to them with an edge or a route, or name them in set_entry()."
            )
        for source, readers in self.read_by.items():
            links[source].update(readers)
        for route in routes:  # a route's node waits for all the nodes that the route reads
            for key in route.reader.keys:
                if key in self.nodes and key not in _reached([route.after], links):
                    links[key].add(route.after)
        routed = {name: self.branches.get(name, {}).keys() - {END} for name in self.nodes}
        return Schedule(links, self.entries, _reverse(routed))


class Schedule:
    """Decides which due nodes are ready: each waits for all others that can still lead to it.

    So a join waits for the branches that were taken, however long they are, and for no others.

    In a loop every node leads to every other, so only paths within the current iteration count.
    To tell iterations apart, each loop is cut at its first node, its *head*. The nodes that link
    back to a head are its *tails*.

    Args:
        links: What may follow each node, with the nodes in the order that they were added.
        entries: The nodes that start a run.
        routed_from: For each node, the nodes whose routes may choose it. Where a loop could be cut
            in several places, it is cut at such a link.
    """

    def __init__(self, links: Links, entries: list[str], routed_from: Sources) -> None:
        self._rank = {name: rank for rank, name in enumerate(links)}
        self._sources = _reverse(links)
        # `_cut_loops` moves each link from a tail to its head out of `_forward`, into `_tails`.
        self._forward = {name: set(targets) for name, targets in links.items()}
        self._tails: dict[str, set[str]] = {}
        self._depth = self._cut_loops(entries, routed_from)
        self._on_loop: dict[str, set[str]] = {}  # for each head, the other nodes of its loop
        self._inside: dict[str, set[str]] = {}  # for each head, the nodes reached only through it
        for head, tails in self._tails.items():
            below = _reached([head], self._forward) - {head}
            self._on_loop[head] = _reached(tails, self._sources, below.__contains__)
            self._inside[head] = below - _reached(entries, links, head.__ne__)
        self._awaited: dict[str, set[str]] = {}  # a cache for `_upstream`

    def ready(self, due: set[str]) -> list[str]:
        """The due nodes that run next, in the order that they were added.

        If they all wait for each other, the earliest runs alone, so that a run never deadlocks.
        """
        if len(due) == 1:
            return list(due)
        free = [name for name in due if self._upstream(name).isdisjoint(due)]
        ready = free or [min(due, key=lambda name: (self._depth[name], self._rank[name]))]
        return sorted(ready, key=self._rank.__getitem__)

    def levels(self) -> list[list[str]]:
        """The nodes grouped by step, for a run that takes every branch and repeats no loop."""
        levels: list[list[str]] = [[] for _ in range(max(self._depth.values()) + 1)]
        for name in self._rank:
            levels[self._depth[name]].append(name)
        return levels

    def _upstream(self, name: str) -> set[str]:
        """The nodes that a node must wait for, if they are due."""
        if name not in self._awaited:
            # A node with only one way in has nothing to wait for, once it is due.
            is_join = len(self._sources[name]) > 1 or name in self._tails
            self._awaited[name] = self._leading_to(name) if is_join else set()
        return self._awaited[name]

    def _leading_to(self, name: str) -> set[str]:
        """The nodes that can lead to a node without starting a new iteration of its loop.

        For a head, that includes the nodes inside its own loop: it must wait for every branch of
        one iteration before it starts the next.
        """
        inside = self._inside.get(name, set())
        found = _reached(self._tails.get(name, ()), self._sources, inside.__contains__)
        todo = list(self._sources[name] - self._tails.get(name, set()))
        while todo:
            other = todo.pop()
            if other in found or other == name or name in self._inside.get(other, ()):
                continue
            found.add(other)
            same_loop = name in self._on_loop.get(other, ())
            todo += self._sources[other] - self._tails[other] if same_loop else self._sources[other]
        return found

    def _cut_loops(self, entries: list[str], routed_from: Sources) -> dict[str, int]:
        """Cut every loop, and return each node's depth: its longest distance from an entry.

        This is a topological sort (Kahn's algorithm). `left` has each node's unsorted sources. A
        node that has been reached is `free` if it has none, and `stuck` otherwise. When all are
        stuck, there is a loop, and one of them is made its head. In order of importance, the best
        head is one that:

        1. waits for no node outside its own loop,
        2. is reached from its tails only through routes,
        3. was added first.
        """
        left = {name: set(sources) for name, sources in self._sources.items()}
        depth = dict.fromkeys(entries, 0)
        free = [name for name in entries if not left[name]]
        stuck = set(entries) - set(free)
        while free or stuck:
            if not free:
                tails = {name: left[name] & _reached([name], self._forward) for name in stuck}
                ranks = {
                    name: (own != left[name], not own <= routed_from[name], self._rank[name])
                    for name, own in tails.items()
                    if own
                }
                head = min(ranks, key=ranks.__getitem__)
                self._tails.setdefault(head, set()).update(tails[head])
                left[head] -= tails[head]
                for tail in tails[head]:
                    self._forward[tail].remove(head)
                if left[head]:
                    continue
                free.append(head)
            name = free.pop()
            stuck.discard(name)
            for target in self._forward[name]:
                depth[target] = max(depth.get(target, 0), depth[name] + 1)
                left[target].remove(name)
                if left[target]:
                    stuck.add(target)
                else:
                    free.append(target)
        return depth


def _check_names(
    nodes: Collection[str], edges: list[tuple[str, str]], routes: list[Route], entries: list[str]
) -> None:
    if not nodes:
        raise ConfigError("This Workflow has no nodes. Add one with @flow.node or add_node().")
    uses = [("set_entry()", entries)]
    uses += [(f"The edge {a!r} -> {b!r}", [a] if b == END else [a, b]) for a, b in edges]
    for route in routes:
        targets = [name for each in route.table.values() for name in each if name != END]
        uses.append((route.reader.what, [route.after, *targets]))
    for what, names in uses:
        if unknown := [name for name in names if name not in nodes]:
            known = f"The nodes are {list(nodes)}."
            raise ConfigError(f"{what} names the unknown node {unknown[0]!r}. {known}")


def _reached(
    starts: Iterable[str], links: Links, within: Callable[[str], bool] | None = None
) -> set[str]:
    """`starts` and every node that `links` lead to from them.

    With `within`, a node for which it is false is left out, and no path goes through that node.
    """
    found, todo = set[str](), list(starts)
    while todo:
        name = todo.pop()
        if name not in found and (within is None or within(name)):
            found.add(name)
            todo += links[name]
    return found


def _reverse(links: Links) -> dict[str, set[str]]:
    """For each node, the nodes that link to it."""
    back: dict[str, set[str]] = {name: set() for name in links}
    for source, targets in links.items():
        for target in targets:
            back[target].add(source)
    return back
