"""Which nodes are due in one run of a workflow."""

from __future__ import annotations

from brain.patterns._workflow.graph import Graph
from brain.patterns._workflow.schedule import reached


class Agenda:
    """It follows from the graph and the routes' choices alone, so a resume rebuilds it."""

    def __init__(self, graph: Graph) -> None:
        self.due = set(graph.entries)
        self._graph = graph
        self._ran: dict[str, int] = {}  # the step in which each node last ran
        self._unplanned: set[str] = set()  # due by a computed name, which the schedule cannot see
        self._supplies: set[str] = set()  # due only because a chosen node requires them

    def is_unrun(self, name: str) -> bool:
        return name in self._graph.nodes and name not in self._ran

    def ready(self) -> list[str]:
        """Those of the due nodes that run next."""
        waiting = {name for name in self._unplanned if self.due & self._graph.inputs(name)}
        return self._graph.schedule.ready(self.due - waiting or self.due)

    def finish(self, names: list[str], step: int) -> None:
        graph, supplies = self._graph, self._supplies.intersection(names)
        self._ran.update(dict.fromkeys(names, step))
        for each in (self.due, self._unplanned, self._supplies):
            each.difference_update(names)
        for name in names:
            # The other nodes that read a supply may be branches that were not chosen.
            self.due.update(graph.edges[name] if name in supplies else graph.follows[name])

    def choose(self, source: str, names: list[str]) -> None:
        """Make a route's choice due, with what it requires of the nodes that were held back."""
        self.due.update(names)
        self._supplies.difference_update(names)
        if (held := self._graph.held.get(source)) is None:
            return
        requires = self._graph.requires
        starts = [need for name in names for need in requires[name]]
        needed = reached(starts, requires, lambda name: name in held and self._is_stale(name))
        self._supplies |= needed - self.due
        self._unplanned.update(names, needed)
        self.due |= needed

    def _is_stale(self, name: str) -> bool:
        last = self._ran.get(name, 0)
        return not last or any(self._ran.get(each, 0) > last for each in self._graph.inputs(name))
