"""Which nodes are due in one run of a workflow."""

from __future__ import annotations

from brain.patterns._workflow.graph import Graph


class Agenda:
    """It follows from the graph and the routes' choices alone, so a resume rebuilds it."""

    def __init__(self, graph: Graph) -> None:
        self.due = set(graph.entries)
        self._graph = graph
        self._ran: dict[str, int] = {}  # the step in which each node last ran

    def is_unrun(self, name: str) -> bool:
        return name in self._graph.nodes and name not in self._ran

    def ready(self) -> list[str]:
        """Those of the due nodes that run next."""
        return self._graph.schedule.ready(self.due)

    def finish(self, names: list[str], step: int) -> None:
        self._ran.update(dict.fromkeys(names, step))
        self.due.difference_update(names)
        for name in names:
            self.due.update(self._after(name))

    def choose(self, source: str, names: list[str]) -> None:
        """Make due the nodes that the route after `source` chose."""
        self.due.update(names)

    def _after(self, name: str) -> list[str]:
        return self._graph.follows[name]
