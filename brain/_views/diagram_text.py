"""A diagram as a Mermaid flowchart.

A diagram in Graphviz's DOT language.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from brain._views.diagram import Diagram, Group, lines_of

_BRACKETS = {
    "step": ("[", "]"),
    "terminal": ("([", "])"),
    "decision": ("{", "}"),
    "tool": ("[[", "]]"),
    "person": ("[/", "/]"),
}
# Mermaid reads Markdown, HTML, maths, icons and its own directives even inside quotes. So all
# ASCII punctuation is written as an entity, but for the few marks that mean nothing there.
_SPECIAL = re.compile(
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
            opening, closing = _BRACKETS[member.shape]
            yield f"{indent}{member.id}{opening}{_mermaid_label(member.label)}{closing}"


def _mermaid_label(label: str) -> str:
    lines = (_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in lines_of(label))
    return f'"{"<br>".join(lines) or "#32;"}"'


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
            yield f"{indent}{member.id} [{label}, shape={_SHAPES[member.shape]}];"


def _dot_label(label: str) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines_of(label)) + '"'
