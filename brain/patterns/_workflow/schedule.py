"""When each node of a graph may run. It knows only names and edges."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

Links = Mapping[str, Collection[str]]


def reached(
    starts: Iterable[str], links: Links, within: Callable[[str], bool] | None = None
) -> set[str]:
    """`starts` and all that `links` lead to from them, on paths that stay `within`."""
    found, todo = set[str](), list(starts)
    while todo:
        name = todo.pop()
        if name not in found and (within is None or within(name)):
            found.add(name)
            todo += links[name]
    return found


def reverse(links: Links) -> dict[str, set[str]]:
    back: dict[str, set[str]] = {name: set() for name in links}
    for source, targets in links.items():
        for target in targets:
            back[target].add(source)
    return back


class Schedule:
    """A node that is due waits for every other due node that can still lead to it.

    So a join waits for the branches that were taken, however long, and for no others. Within a
    loop, "can lead to it" means on this lap: the way round through the loop's head doesn't count.

    Args:
        links: What may follow each node, with the nodes in the order that they were added.
        entries: The nodes that start a run.
        chosen: The links that only a route takes. A loop most likely closes on one of these.
    """

    def __init__(self, links: Links, entries: list[str], chosen: set[tuple[str, str]]) -> None:
        self._rank = {name: rank for rank, name in enumerate(links)}
        self._sources = reverse(links)
        self._forward = {name: set(targets) for name, targets in links.items()}
        self._tails: dict[str, set[str]] = {}  # for each loop's head, the nodes that go back to it
        self._depth = self._cut_loops(entries, chosen)
        self._on_loop: dict[str, set[str]] = {}
        self._inside: dict[str, set[str]] = {}  # the nodes that only this head leads to
        for head, tails in self._tails.items():
            below = reached([head], self._forward) - {head}
            self._on_loop[head] = reached(tails, self._sources, below.__contains__)
            self._inside[head] = below - reached(entries, links, head.__ne__)
        self._awaited: dict[str, set[str]] = {}

    def ready(self, due: set[str]) -> list[str]:
        """Those of the due nodes that run next, in the order that they were added."""
        if len(due) == 1:
            return list(due)
        free = [name for name in due if self._upstream(name).isdisjoint(due)]
        return sorted(free or [min(due, key=self._earliness)], key=self._rank.__getitem__)

    def levels(self) -> list[list[str]]:
        """The steps of a run that takes every branch and goes round no loop."""
        levels: list[list[str]] = [[] for _ in range(max(self._depth.values()) + 1)]
        for name in self._rank:
            levels[self._depth[name]].append(name)
        return levels

    def _earliness(self, name: str) -> tuple[int, int]:
        return self._depth[name], self._rank[name]

    def _upstream(self, name: str) -> set[str]:
        if name not in self._awaited:
            # With one way in there is nothing to join.
            is_join = len(self._sources[name]) > 1 or name in self._tails
            self._awaited[name] = self._leading_to(name) if is_join else set()
        return self._awaited[name]

    def _leading_to(self, name: str) -> set[str]:
        inside = self._inside.get(name, set())
        found = reached(self._tails.get(name, ()), self._sources, inside.__contains__)
        todo = list(self._sources[name] - self._tails.get(name, set()))
        while todo:
            other = todo.pop()
            if other in found or other == name or name in self._inside.get(other, ()):
                continue
            found.add(other)
            same_loop = name in self._on_loop.get(other, ())
            todo += self._sources[other] - self._tails[other] if same_loop else self._sources[other]
        return found

    def _cut_loops(self, entries: list[str], chosen: set[tuple[str, str]]) -> dict[str, int]:
        """Each node's depth, by a topological sort that cuts each loop at its first node (head)."""
        left = {name: set(sources) for name, sources in self._sources.items()}
        depth = dict.fromkeys(entries, 0)
        free = [name for name in entries if not left[name]]
        stuck = set(entries) - set(free)
        while free or stuck:
            if not free:
                tails = {name: left[name] & reached([name], self._forward) for name in stuck}
                *_, head = min(
                    (
                        tails[name] != left[name],
                        any((tail, name) not in chosen for tail in tails[name]),
                        self._rank[name],
                        name,
                    )
                    for name in stuck
                    if tails[name]
                )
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
