"""A drawing of a pattern that any renderer can take: boxes, groups of them, and arrows.

Building a diagram from parts that each have one way in.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from brain._values.plain import visible

Shape = Literal["step", "terminal", "decision", "tool", "person"]


class Node(NamedTuple):
    """A box. Its `id` is a plain word, and its `label` any text."""

    id: str
    label: str
    shape: Shape = "step"


class Group(NamedTuple):
    """A frame around nodes and other groups."""

    id: str
    label: str
    members: list[Node | Group]

    def nodes(self) -> Iterator[Node]:
        for member in self.members:
            yield from member.nodes() if isinstance(member, Group) else [member]


class Edge(NamedTuple):
    """An arrow between two nodes, never groups. It is dashed if a run need not take it."""

    source: str
    target: str
    label: str = ""
    dashed: bool = False


class Diagram(NamedTuple):
    """The outermost group has no frame, and its label is the diagram's name."""

    root: Group
    edges: list[Edge]


def lines_of(label: str) -> list[str]:
    """A label's lines, with what no format can hold, such as NUL, spelt out."""
    return [visible(line).replace("\t", r"\t") for line in label.splitlines()]


class Part(NamedTuple):
    """Something drawn: the node that arrows enter by, and those they leave by, with their label."""

    entry: str
    exits: list[str]
    label: str = ""

    def saying(self, label: str) -> Part:
        """The same, with this label on the arrows that leave it."""
        return self._replace(label=label)


class Pen:
    """What a pattern's `draw_flow` draws with. Each method gives a `Part`, to join to others."""

    def __init__(self, name: str, draw_child: Callable[[Pen, Any], Part]) -> None:
        self.diagram = Diagram(Group("root", name, []), [])
        self._open = [self.diagram.root]
        self._numbers = itertools.count(1)
        self._draw_child = draw_child

    def node(self, label: str, shape: Shape = "step") -> Part:
        """A box: a `"step"`, `"terminal"`, `"decision"`, `"tool"` or `"person"`."""
        node = Node(f"n{next(self._numbers)}", label, shape)
        self._open[-1].members.append(node)
        return Part(node.id, [node.id])

    def child(self, child: Any, otherwise: str = "") -> Part:
        """A child with all that is inside it. For None, a box that says `otherwise`."""
        return self.node(otherwise) if child is None else self._draw_child(self, child)

    @contextlib.contextmanager
    def group(self, label: str) -> Iterator[None]:
        """If the block raises, all that it drew is taken back."""
        group, edges = (
            Group(f"g{next(self._numbers)}", label, []),
            len(self.diagram.edges),
        )
        self._open.append(group)
        try:
            yield
        except Exception:
            del self.diagram.edges[edges:]
            raise
        finally:
            self._open.pop()
        self._open[-1].members.append(group)

    def start(self) -> Part:
        """A box for the task, where several arrows begin."""
        return self.node("task", "terminal")

    def link(self, source: Part, target: Part, label: str = "", *, dashed: bool = False) -> None:
        """An arrow. It is dashed if a run need not take it."""
        label = ", ".join(filter(None, (source.label, label)))
        self.diagram.edges.extend(Edge(end, target.entry, label, dashed) for end in source.exits)

    def chain(self, *parts: Part) -> Part:
        """One after another."""
        for source, target in itertools.pairwise(parts):
            self.link(source, target)
        return parts[-1]._replace(entry=parts[0].entry)

    def fan(self, source: Part, branches: Iterable[Part], target: Part) -> Part:
        """Side by side, from `source` to `target`."""
        for branch in branches:
            self.chain(source, branch, target)
        return target._replace(entry=source.entry)

    def hub(self, centre: Part, spokes: Iterable[tuple[str, Part]]) -> Part:
        """Parts that `centre` may call on."""
        for label, spoke in spokes:
            self.link(centre, spoke, label, dashed=True)
        return centre

    def repeat(self, body: Part, question: str, back: str) -> Part:
        """`body`, then a decision from which the arrow `back` leads to it again."""
        choice = self.node(question, "decision")
        self.link(body, choice)
        self.link(choice, body, back, dashed=True)
        return Part(body.entry, choice.exits)

    def merge(self, entry: Part, parts: Iterable[Part], label: str = "") -> Part:
        """From `entry` to one answer, which any of `parts` may give."""
        answer = self.node("answer", "terminal")
        for part in parts:
            self.link(part, answer, label)
        return Part(entry.entry, answer.exits)
