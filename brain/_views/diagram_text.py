"""A diagram as source text for other tools: a Mermaid flowchart, or Graphviz's DOT.

A label may hold any text. It is escaped so that the tool shows it literally.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from brain._values.plain import visible
from brain._views.diagram import Diagram, Group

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
