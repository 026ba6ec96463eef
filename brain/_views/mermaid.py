"""A diagram as a Mermaid flowchart."""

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
    lines = ["flowchart TD", *_members(diagram.root, "    ")]
    for edge in diagram.edges:
        label = f"|{_quoted(edge.label)}|" if edge.label else ""
        lines.append(f"    {edge.source} {'-.->' if edge.dashed else '-->'}{label} {edge.target}")
    return "\n".join(lines)


def _members(group: Group, indent: str) -> Iterator[str]:
    for member in group.members:
        if isinstance(member, Group):
            yield f"{indent}subgraph {member.id} [{_quoted(member.label)}]"
            yield from _members(member, indent + "    ")
            yield f"{indent}end"
        else:
            opening, closing = _BRACKETS[member.shape]
            yield f"{indent}{member.id}{opening}{_quoted(member.label)}{closing}"


def _quoted(label: str) -> str:
    lines = (_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in lines_of(label))
    return f'"{"<br>".join(lines) or "#32;"}"'
