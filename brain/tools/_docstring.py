"""Reading a docstring in Google, NumPy or Sphinx style."""

from __future__ import annotations

import inspect
import re

_TITLES = (
    "Args|Arguments|Keyword Args|Params|Parameters|Returns?|Yields?|Raises|Examples?|Attributes"
)
_SECTION = re.compile(rf"^(?:({_TITLES})(?::[ \t]*$|[ \t]*\n-{{3,}}$)|(?=:\w+[^:\n]*:|>>> ))", re.M)
_SPHINX = re.compile(r":param\s+(?:[^:\n]+\s)?(\w+):(.*)", re.S)
_ENTRY = re.compile(r"\*{0,2}(\w+)\s*(?:\(.*?\))?\s*(?::(.*))?")


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's own."""
    summary, *rest = _SECTION.split(inspect.cleandoc(docstring or ""))
    parameters: dict[str, str] = {}
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title is None and (match := _SPHINX.match(body)):
            parameters[match[1]] = match[2]
        elif title and title.startswith(("Arg", "Keyword", "Param")):
            parameters.update(_entries(body))
    return summary.strip(), {name: " ".join(text.split()) for name, text in parameters.items()}


def _entries(section: str) -> dict[str, str]:
    lines = [line for line in section.splitlines() if line.strip()]
    indent = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    entries: dict[str, str] = {}
    name = None
    for line in lines:
        depth = len(line) - len(line.lstrip())
        if depth < indent:
            break
        if depth == indent and (match := _ENTRY.fullmatch(line.strip())):
            name = match[1]
            is_type = " : " in line and not indent  # NumPy has the type after the colon
            entries[name] = "" if is_type else match[2] or ""
        elif name is not None:
            entries[name] += f" {line}"
    return entries
