"""Reading Jupyter notebooks: their prose, code and printed results, but no images."""

from __future__ import annotations

import json
from typing import Any

from brain._files.text import UnreadableError
from brain._values.depth import check_depth
from brain.retrieval._documents import tidy
from brain.retrieval._passages import LIMIT
from brain.retrieval._readers import markdown
from brain.retrieval._readers.outline import Outline

_LONGEST_OUTPUT = 5 * LIMIT  # a training log would drown the notebook


def read(text: str, outline: Outline) -> None:
    check_depth(text)
    notebook = json.loads(text or "null")
    if not isinstance(notebook, dict) or not notebook.keys() & {"cells", "worksheets"}:
        raise UnreadableError("it has no cells, so it is not a notebook")
    for sheet in notebook.get("worksheets") or [notebook]:  # before format 4
        for cell in sheet.get("cells") or ():
            _read_cell(cell, outline)


def _read_cell(cell: dict[str, Any], outline: Outline) -> None:
    source = _text(cell.get("source") or cell.get("input"))
    if cell.get("cell_type") == "markdown":
        markdown.read(source, outline)
    elif cell.get("cell_type") == "heading":
        outline.heading(cell.get("level", 1), source)
    else:
        outline.code(source, "```\n", "\n```")
    for output in cell.get("outputs") or ():
        shown = _text(output.get("text") or (output.get("data") or {}).get("text/plain"))
        if len(shown) > _LONGEST_OUTPUT:
            shown = f"{shown[: _LONGEST_OUTPUT // 2]}\n[...]\n{shown[-_LONGEST_OUTPUT // 2 :]}"
        outline.code(shown)


def _text(lines: str | list[str] | None) -> str:
    return tidy("".join(lines or ""))
