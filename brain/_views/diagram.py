"""A drawing of a pattern that any renderer can take: boxes, groups of them, and arrows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from brain._values.visible import visible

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
