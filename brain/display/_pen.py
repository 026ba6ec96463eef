"""Building a diagram from parts that each have one way in."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from brain.display._diagram import Diagram, Edge, Group, Node, Shape


@attrs.frozen
class Part:
    """Something drawn: the node that arrows enter by, and those they leave by, with their label."""

    entry: str
    exits: list[str]
    label: str = ""

    def saying(self, label: str) -> Part:
        return attrs.evolve(self, label=label)


class Pen:
    """Draws into the innermost open group. `draw_child` knows how to draw any child."""

    def __init__(self, name: str, draw_child: Callable[[Pen, Any], Part]) -> None:
        self.diagram = Diagram(Group("root", name), [])
        self._open = [self.diagram.root]
        self._numbers = itertools.count(1)
        self._draw_child = draw_child

    def node(self, label: str, shape: Shape = "step") -> Part:
        node = Node(f"n{next(self._numbers)}", label, shape)
        self._open[-1].members.append(node)
        return Part(node.id, [node.id])

    def child(self, child: Any) -> Part:
        return self._draw_child(self, child)

    @contextlib.contextmanager
    def group(self, label: str) -> Iterator[None]:
        """If the block raises, all that it drew is taken back."""
        group, edges = Group(f"g{next(self._numbers)}", label), len(self.diagram.edges)
        self._open.append(group)
        try:
            yield
        except Exception:
            del self.diagram.edges[edges:]
            raise
        finally:
            self._open.pop()
        self._open[-1].members.append(group)

    def link(self, source: Part, target: Part, label: str = "", *, dashed: bool = False) -> None:
        label = ", ".join(filter(None, (source.label, label)))
        self.diagram.edges.extend(Edge(end, target.entry, label, dashed) for end in source.exits)

    def chain(self, *parts: Part) -> Part:
        for source, target in itertools.pairwise(parts):
            self.link(source, target)
        return attrs.evolve(parts[-1], entry=parts[0].entry)

    def fan(self, source: Part, branches: Iterable[Part], target: Part) -> Part:
        for branch in branches:
            self.chain(source, branch, target)
        return attrs.evolve(target, entry=source.entry)

    def hub(self, centre: Part, spokes: Iterable[tuple[str, Part]]) -> Part:
        """Parts that `centre` may call on."""
        for label, spoke in spokes:
            self.link(centre, spoke, label, dashed=True)
        return centre
