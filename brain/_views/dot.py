"""A diagram in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from brain._views.diagram import Diagram, Group, lines_of

_SHAPES = {
    "step": "box",
    "terminal": "oval",
    "decision": "diamond",
    "tool": "component",
    "person": "parallelogram",
}
# Graphviz expands backslash codes and HTML entities in a label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(diagram: Diagram) -> str:
    lines = ["digraph {", *_members(diagram.root, "    ")]
    for edge in diagram.edges:
        options = [f"label={_quoted(edge.label)}"] if edge.label else []
        options += ["style=dashed"] if edge.dashed else []
        listed = f" [{', '.join(options)}]" if options else ""
        lines.append(f"    {edge.source} -> {edge.target}{listed};")
    return "\n".join([*lines, "}"])


def _members(group: Group, indent: str) -> Iterator[str]:
    for member in group.members:
        label = f"label={_quoted(member.label)}"
        if isinstance(member, Group):
            yield f"{indent}subgraph cluster_{member.id} {{"
            yield f"{indent}    {label};"
            yield from _members(member, indent + "    ")
            yield f"{indent}}}"
        else:
            yield f"{indent}{member.id} [{label}, shape={_SHAPES[member.shape]}];"


def _quoted(label: str) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines_of(label)) + '"'
