"""A pattern's diagram as data, the `Pen` that draws one, and its text in Mermaid or DOT.

A diagram has no layout and no format, so a pattern draws itself once for all renderers.
"""

from __future__ import annotations

import contextlib
import itertools
import re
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
    """A whole drawing. The `root` group has no frame, and its label is the diagram's name."""

    root: Group
    edges: list[Edge]


class Part(NamedTuple):
    """A piece of a diagram that arrows can join to other pieces.

    Attributes:
        entry: The id of the node at which arrows arrive.
        exits: The ids of the nodes from which arrows leave.
        label: The label of the arrows that leave.
    """

    entry: str
    exits: list[str]
    label: str = ""

    def saying(self, label: str) -> Part:
        """A copy with this label on the arrows that leave it."""
        return self._replace(label=label)


class Pen:
    """What a pattern's `draw_flow` draws with. Each method gives a `Part`, to join to others."""

    def __init__(self, name: str, draw_child: Callable[[Pen, Any], Part]) -> None:
        self.diagram = Diagram(Group("root", name, []), [])
        self._open_groups = [self.diagram.root]
        self._numbers = itertools.count(1)
        self._draw_child = draw_child

    def node(self, label: str, shape: Shape = "step") -> Part:
        """A box: a `"step"`, `"terminal"`, `"decision"`, `"tool"` or `"person"`."""
        node = Node(f"n{next(self._numbers)}", label, shape)
        self._open_groups[-1].members.append(node)
        return Part(node.id, [node.id])

    def child(self, child: Any, otherwise: str = "") -> Part:
        """Draw a child pattern in full. If `child` is None, draw a box that says `otherwise`."""
        return self.node(otherwise) if child is None else self._draw_child(self, child)

    @contextlib.contextmanager
    def group(self, label: str) -> Iterator[None]:
        """Put a frame around what the block draws. If it raises, all that it drew is removed."""
        group = Group(f"g{next(self._numbers)}", label, [])
        edges_before = len(self.diagram.edges)
        self._open_groups.append(group)
        try:
            yield
        except Exception:
            del self.diagram.edges[edges_before:]
            raise
        finally:
            self._open_groups.pop()
        self._open_groups[-1].members.append(group)

    def start(self) -> Part:
        """A box for the task, where several arrows begin."""
        return self.node("task", "terminal")

    def link(self, source: Part, target: Part, label: str = "", *, dashed: bool = False) -> None:
        """An arrow. It is dashed if a run need not take it."""
        label = ", ".join(filter(None, (source.label, label)))
        self.diagram.edges.extend(Edge(end, target.entry, label, dashed) for end in source.exits)

    def chain(self, *parts: Part) -> Part:
        """Join the parts one after another."""
        for source, target in itertools.pairwise(parts):
            self.link(source, target)
        return parts[-1]._replace(entry=parts[0].entry)

    def fan(self, source: Part, branches: Iterable[Part], target: Part) -> Part:
        """Join `source` to `target` through each of `branches`, side by side."""
        for branch in branches:
            self.chain(source, branch, target)
        return target._replace(entry=source.entry)

    def hub(self, centre: Part, spokes: Iterable[tuple[str, Part]]) -> Part:
        """Draw a dashed arrow from `centre` to each `(label, part)` that it may call."""
        for label, spoke in spokes:
            self.link(centre, spoke, label, dashed=True)
        return centre

    def repeat(self, body: Part, question: str, back: str) -> Part:
        """A loop: `body`, then a decision, then an arrow labelled `back` to `body` again."""
        choice = self.node(question, "decision")
        self.link(body, choice)
        self.link(choice, body, back, dashed=True)
        return Part(body.entry, choice.exits)

    def merge(self, entry: Part, parts: Iterable[Part], label: str = "") -> Part:
        """Join each of `parts` to one answer box. The new part starts at `entry`."""
        answer = self.node("answer", "terminal")
        for part in parts:
            self.link(part, answer, label)
        return Part(entry.entry, answer.exits)


# A diagram as source text for other tools: a Mermaid flowchart, or Graphviz's DOT.
#
# A label may hold any text. It is escaped so that the tool shows it literally.


_MERMAID_BRACKETS = {
    "step": ("[", "]"),
    "terminal": ("([", "])"),
    "decision": ("{", "}"),
    "tool": ("[[", "]]"),
    "person": ("[/", "/]"),
}
# Mermaid reads Markdown, HTML, maths, icons and its own directives even inside quotes. So all
# ASCII punctuation is written as an entity, except for the few marks that it ignores.
_MERMAID_SPECIAL = re.compile(
    r"""[!-'*+:-@\[-^`{-~]
    | (?<![^\W_])[-_] | _(?![^\W_])  # inside a word they are plain
    | (?<=\d)[.)](?!\S) | (?<=www)\.
    | ^[ ] | (?<=direction)\s
    """,
    re.VERBOSE,
)


def to_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart TD", *_mermaid_members(diagram.root, "    ")]
    for edge in diagram.edges:
        label = f"|{_mermaid_label(edge.label)}|" if edge.label else ""
        lines.append(f"    {edge.source} {'-.->' if edge.dashed else '-->'}{label} {edge.target}")
    return "\n".join(lines)


def _mermaid_members(group: Group, indent: str) -> Iterator[str]:
    for member in group.members:
        if isinstance(member, Group):
            yield f"{indent}subgraph {member.id} [{_mermaid_label(member.label)}]"
            yield from _mermaid_members(member, indent + "    ")
            yield f"{indent}end"
        else:
            opening, closing = _MERMAID_BRACKETS[member.shape]
            yield f"{indent}{member.id}{opening}{_mermaid_label(member.label)}{closing}"


def _mermaid_label(label: str) -> str:
    """The label in quotes. An empty label is written as a space."""
    lines = (_MERMAID_SPECIAL.sub(lambda m: f"#{ord(m[0])};", line) for line in _lines_of(label))
    return f'"{"<br>".join(lines) or "#32;"}"'


_DOT_SHAPES = {
    "step": "box",
    "terminal": "oval",
    "decision": "diamond",
    "tool": "component",
    "person": "parallelogram",
}
# Graphviz expands backslash codes and HTML entities in a label.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(diagram: Diagram) -> str:
    lines = ["digraph {", *_dot_members(diagram.root, "    ")]
    for edge in diagram.edges:
        options = [f"label={_dot_label(edge.label)}"] if edge.label else []
        options += ["style=dashed"] if edge.dashed else []
        listed = f" [{', '.join(options)}]" if options else ""
        lines.append(f"    {edge.source} -> {edge.target}{listed};")
    return "\n".join([*lines, "}"])


def _dot_members(group: Group, indent: str) -> Iterator[str]:
    for member in group.members:
        label = f"label={_dot_label(member.label)}"
        if isinstance(member, Group):
            yield f"{indent}subgraph cluster_{member.id} {{"
            yield f"{indent}    {label};"
            yield from _dot_members(member, indent + "    ")
            yield f"{indent}}}"
        else:
            yield f"{indent}{member.id} [{label}, shape={_DOT_SHAPES[member.shape]}];"


def _dot_label(label: str) -> str:
    return '"' + "\\n".join(line.translate(_DOT_ESCAPES) for line in _lines_of(label)) + '"'


def _lines_of(label: str) -> list[str]:
    """A label's lines, with control characters written as escapes: no format can hold them."""
    return [visible(line).replace("\t", r"\t") for line in label.splitlines()]
